"""The README.md of an exported model. Its code prepares inputs as the run does, without cdplugin."""

from pathlib import Path

from cdplugin.core.errors import listing
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import PREDICTIONS, SCHEMA, read_versioned_json
from cdplugin.evaluation.readable import figure_rows, notes_on
from cdplugin.pages.markup import markdown_text
from cdplugin.predictors.run import Run

OPENING_IMAGES = """def opened(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
"""
TEXT_PIPELINE = """```python
from transformers import pipeline

inputs = [{example}]
classify = pipeline("text-classification", model="THIS_FOLDER", trust_remote_code=True)
print(classify(inputs))
```

`trust_remote_code` lets transformers run `run_tokenizer.py` from this folder, which prepares each text as training did
and cuts it at {length} tokens.
"""
IMAGE_PIPELINE = """```python
import numpy as np
from PIL import Image, ImageOps
from transformers import {names}


{opening}

inputs = ["photo.jpg"]
{loading}
print(classify([opened(x) for x in inputs]))
```

"""
OWN_MODEL = """\
The model is a linear layer on an encoder's embedding. transformers has no class for that, so `trust_remote_code`
lets it run `pooled.py` from this folder.
"""
ONNX = """```python
import json

import numpy as np
import onnxruntime
{imports}
steps = json.load(open("THIS_FOLDER/preprocessing.json", encoding="utf-8"))
{preparing}
(logits,) = onnxruntime.InferenceSession("THIS_FOLDER/model.onnx").run(["logits"], feed)
print([steps["classes"][k] for k in logits.argmax(axis=1)])
```

{notes} The softmax of the logits gives the probabilities, which are calibrated on validation.
"""
TOKENIZING = """inputs = [{example}]


def tidy(text):
    text = unicodedata.normalize("NFC", text.strip().replace("\\r\\n", "\\n"))
    return re.sub(steps["hidden_markers"] or "(?!)", lambda found: found[0][:-1] + " " + found[0][-1], text)


prompt = steps["prompt"]
texts = [prompt + tidy(x) if isinstance(x, str) else (prompt + tidy(x[0]), tidy(x[1])) for x in inputs]
encoded = Tokenizer.from_file("THIS_FOLDER/tokenizer.json").encode_batch(texts)
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
feed = {{name: np.array([getattr(one, fields[name]) for one in encoded]) for name in steps["inputs"]}}"""
HASHING = """inputs = [{example}]
rows = []
for x in inputs:
    texts = [unicodedata.normalize("NFC", text) for text in ([x] if isinstance(x, str) else x)]
    found = [regex.findall(steps["word_pattern"], text.lower())[: steps["max_length"] // len(texts)] for text in texts]
    words = [prefix + word for prefix, own in zip(steps["prefixes"], found) for word in own] or [""]
    rows.append([zlib.crc32(word.encode()) % steps["n_buckets"] for word in words])
feed = {{"input_ids": np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])}}"""
SCALING_PIXELS = (
    """inputs = ["photo.jpg"]


"""
    + OPENING_IMAGES
    + """

rows = []
for x in inputs:
    image = opened(x)
    for step in steps["steps"]:
        height, width = step["height"], step["width"]
        if step["name"] == "resize":
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        else:
            top, left = round((image.height - height) / 2), round((image.width - width) / 2)
            image = image.crop((left, top, left + width, top + height))
    rows.append(((np.asarray(image) / 255 - steps["mean"]) / steps["std"]).transpose(2, 0, 1))
feed = {"pixel_values": np.array(rows, np.float32)}"""
)
SCALING_COLUMNS = """inputs = [{}]  # a dict for each row, by column. What is absent, None, NaN or "" counts as empty.


def key_of(value):
    key = "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split()).casefold()
    if re.fullmatch(steps["number_pattern"], key):
        return f"{Decimal(key).normalize():f}"
    return "" if key in steps["empty"] else {"true": "1", "false": "0"}.get(key, key)


def seconds_of(value, column):
    text = str(value).strip()
    if column["date_format"] == "duration":
        parts = re.fullmatch(r"(?:(-?\\d+) days?,? \\+?)?(\\d+):(\\d+)(?::(.+))?", text).groups("0")
        return sum(float(part) * unit for part, unit in zip(parts, (86400, 3600, 60, 1)))
    is_iso = re.match(r"\\d{4}-\\d\\d-\\d\\d", text) or column["date_format"] == "ISO8601"
    time = datetime.fromisoformat(text) if is_iso else datetime.strptime(text, column["date_format"])
    return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


rows = []
for x in inputs:
    row = []
    for column in steps["columns"]:
        value = x.get(column["name"])
        if column["kind"] == "category":
            key = key_of(value)
            row += [key == category for category in column["categories"]]
        else:
            if not np.ndim(value) and key_of(value) in [*steps["empty_among_numbers"], "nat"]:
                value = None
            if column["kind"] == "time" and key_of(value):
                value = seconds_of(value, column)
            numbers = np.array(value if np.ndim(value) else key_of(value) or np.nan, float)
            row += list(np.nan_to_num((numbers - column["mean"]) / column["scale"]))
            row += [np.isnan(numbers).all()] if column["marks_empty"] else []
    rows.append(row)
feed = {"features": np.array(rows, np.float32)}"""


def model_card(run: Run, usage: str, for_the_hub: bool) -> str:
    """It names no file or folder of the user's, since a card is often published."""
    config, results = run.config, run.results
    is_from_hub = run.spec.revision and not run.spec.folder  # a local LoRA folder has its base's revision
    model = config.model if is_from_hub else Path(config.model).name
    algorithm = Path(config.algorithm).name
    if options := ", ".join(f"{name}={value}" for name, value in config.algorithm_kwargs.items()):
        algorithm += f" ({options})"
    attributes = [column["name"] for column in read_versioned_json(run.log_dir / PREDICTIONS / SCHEMA)["attributes"]]
    what = f"a linear head on the frozen encoder {model}" if config.freeze_featurizer else f"the model {model}"
    summary = (
        f"This is {what}, trained with {algorithm} on {results['data']['rows']['train']:,} rows by cdplugin "
        f"{results['versions']['cdplugin']}. Its classes are {listing(run.class_names)}. It is scored on groups, "
        f"each of which is a class with a value of {listing(attributes)}."
    )
    if words := config.dataset_kwargs.get("attribute_words"):
        summary += f" has_words says whether a text holds one of these (attribute_words): {words}."
    header, *rows = ([markdown_text(cell.strip()) for cell in row] for row in figure_rows(results["splits"]))
    table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    limits = (
        f"Brackets are 95% intervals. Validation chose the model, by {config.val_metric}, so its figures are a little "
        "high. It also calibrated the probabilities. The figures say nothing of other groups, or of data unlike "
        "the training data."
    )
    blocks = [
        f"# {markdown_text(model)} with {markdown_text(Path(config.algorithm).name)}",
        markdown_text(summary),
        "## Figures",
        "\n".join(table),
        *map(markdown_text, [limits, *notes_on(results["splits"])]),
        "## Use",
        "Put the path of this folder in place of `THIS_FOLDER`.",
        usage,
    ]
    if for_the_hub:
        task = "image-classification" if run.inputs.kind is IMAGE else "text-classification"
        base = f"base_model: {model}\n" if is_from_hub else ""
        blocks.insert(0, f"---\nlibrary_name: transformers\npipeline_tag: {task}\n{base}---")
    return "\n\n".join(blocks)
