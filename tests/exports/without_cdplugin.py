"""Uses exported folders as their README.md says, in a process that cannot import cdplugin.

Reads jobs from standard input, and prints each one's probabilities.
"""

import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path

from scipy.special import softmax

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["cdplugin"] = None


def probabilities(folder, inputs, classes):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    code = code.replace("THIS_FOLDER", folder)
    inputs = [tuple(x) if isinstance(x, list) else x for x in inputs]
    if "onnxruntime" in code:
        exec(re.sub(r"(?m)^inputs = .*", "", code), names := {"inputs": inputs})
        assert names["steps"]["classes"] == classes
        return softmax(names["logits"], axis=1).tolist()
    inputs = [{"text": x[0], "text_pair": x[1]} if isinstance(x, tuple) else x for x in inputs]
    code = re.sub(r"(?m)^print\((.*)\)\)$", r"answers = \1, top_k=None, batch_size=4)", code)
    exec(re.sub(r"(?m)^inputs = .*", "", code), names := {"inputs": inputs})
    answers = names["answers"]
    return [[next(one["score"] for one in row if one["label"] == str(name)) for name in classes] for row in answers]


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        found = {job["folder"]: probabilities(**job) for job in json.load(sys.stdin)}
    print(json.dumps(found))
