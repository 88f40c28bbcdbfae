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

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["cdplugin"] = None


def probabilities(folder, inputs, classes):
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    code, names = code.replace("THIS_FOLDER", folder), {}
    inputs = [tuple(x) if isinstance(x, list) else x for x in inputs]
    if "onnxruntime" in code:
        exec(re.sub(r"(?m)^inputs = .*", "", code), names := {"inputs": inputs})
        assert names["steps"]["classes"] == classes
        return (np.exp(names["logits"]) / np.exp(names["logits"]).sum(axis=1, keepdims=True)).tolist()
    exec(re.sub(r"(?m)^print.*", "", code), names)
    inputs = [{"text": x[0], "text_pair": x[1]} if isinstance(x, tuple) else x for x in inputs]
    options = {"truncation": True, "batch_size": 4} if "truncation" in code else {}
    answers = names["classify"](inputs, top_k=None, **options)
    return [[next(one["score"] for one in row if one["label"] == name) for name in classes] for row in answers]


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()):
        found = {job["folder"]: probabilities(**job) for job in json.load(sys.stdin)}
    print(json.dumps(found))
