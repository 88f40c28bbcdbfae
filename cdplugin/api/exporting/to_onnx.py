"""model.onnx, with preprocessing.json to say what it must be fed."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cdplugin.api.exporting.plain import Plain
from cdplugin.core.errors import UserError, first_line
from cdplugin.core.patches import import_onnxruntime
from cdplugin.files.records import NUMBER
from cdplugin.files.stored import FORMAT
from cdplugin.files.tables import ALWAYS_MISSING
from cdplugin.files.writing import write_json
from cdplugin.models.huggingface_text import TextClassifier
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.small import HashedWords
from cdplugin.models.tabular import Vectors
from cdplugin.models.tokens import PAD

_USAGE = """```python
import json

import numpy as np
import onnxruntime
{imports}
steps = json.load(open("THIS_FOLDER/preprocessing.json", encoding="utf-8"))
{preparing}
(logits,) = onnxruntime.InferenceSession("THIS_FOLDER/model.onnx").run(["logits"], feed)
print([steps["classes"][k] for k in logits.argmax(axis=1)])
```

{notes} The softmax of the logits gives the probabilities.
"""
_TOKENIZING = """inputs = [{example}]


def tidy(x):
    return unicodedata.normalize("NFC", x.strip()) if isinstance(x, str) else tuple(map(tidy, x))


encoded = Tokenizer.from_file("THIS_FOLDER/tokenizer.json").encode_batch([tidy(x) for x in inputs])
fields = {{"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}}
feed = {{name: np.array([getattr(one, fields[name]) for one in encoded]) for name in steps["inputs"]}}"""
_HASHING = """inputs = [{example}]
rows = []
for x in inputs:
    texts = [unicodedata.normalize("NFC", text) for text in ([x] if isinstance(x, str) else x)]
    found = [re.findall(steps["word_pattern"], text.lower())[: steps["max_length"] // len(texts)] for text in texts]
    words = [prefix + word for prefix, own in zip(steps["prefixes"], found) for word in own] or [""]
    rows.append([zlib.crc32(word.encode()) % steps["n_buckets"] for word in words])
feed = {{"input_ids": np.array([row + [-1] * (max(map(len, rows)) - len(row)) for row in rows])}}"""
_SCALING_PIXELS = """inputs = ["photo.jpg"]
rows = []
for x in inputs:
    image = ImageOps.exif_transpose(Image.open(x)).convert("RGB")
    for step in steps["steps"]:
        height, width = step["height"], step["width"]
        if step["name"] == "resize":
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        else:
            top, left = round((image.height - height) / 2), round((image.width - width) / 2)
            image = image.crop((left, top, left + width, top + height))
    rows.append(((np.asarray(image) / 255 - steps["mean"]) / steps["std"]).transpose(2, 0, 1))
feed = {"pixel_values": np.array(rows, np.float32)}"""
_SCALING_COLUMNS = """inputs = [{}]  # a dict for each row, by column. What is absent, None, NaN or "" counts as empty.


def key_of(value):
    key = "" if value is None else " ".join(unicodedata.normalize("NFC", str(value)).split()).casefold()
    if re.fullmatch(steps["number_pattern"], key):
        return f"{Decimal(key).normalize():f}"
    return "" if key in steps["empty"] else {"true": "1", "false": "0"}.get(key, key)


rows = []
for x in inputs:
    row = []
    for column in steps["columns"]:
        value = x.get(column["name"])
        if column["kind"] == "category":
            key = key_of(value)
            row += [key == category for category in column["categories"]]
        else:
            numbers = np.array(value if np.ndim(value) else key_of(value) or np.nan, float)
            row += list(np.nan_to_num((numbers - column["mean"]) / column["scale"]))
            row += [np.isnan(numbers).all()] if column["marks_empty"] else []
    rows.append(row)
feed = {"features": np.array(rows, np.float32)}"""


class _Graph(NamedTuple):
    """What to export for one kind of model. The first dimension of each input varies, and of tokens the second too."""

    network: nn.Module
    feed: dict[str, Tensor]  # for all trials
    example: dict[str, Tensor]  # of another size, to trace with
    steps: dict[str, Any]
    usage: dict[str, str]


class _FromTokens(nn.Module):
    """A Hugging Face network that takes its tensors in order, and gives the logits alone."""

    def __init__(self, network: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.network(**dict(zip(self.names, tensors, strict=True))).logits


class _FromHashes(nn.Module):
    """bag_of_words without its EmbeddingBag, which ONNX would run as a loop."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        is_word = (ids != PAD).float()[..., None]
        total = (self.network.words.weight[ids.clamp(min=0)] * is_word).sum(dim=1)
        return self.network.head(total * is_word.sum(dim=1).rsqrt())


def write_onnx(plain: Plain, folder: Path) -> str:
    """Returns how to use the folder, in Markdown."""
    graph, file = _graph(plain, folder), str(folder / "model.onnx")
    names = list(graph.feed)
    axes = {name: {0: "batch"} if graph.feed[name].is_floating_point() else {0: "batch", 1: "length"} for name in names}
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # its errors become our message
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                graph.network.eval(),
                tuple(graph.example.values()),
                file,
                input_names=names,
                output_names=["logits"],
                dynamic_axes={**axes, "logits": {0: "batch"}},
                dynamo=False,
            )
        session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        (logits,) = session.run(None, {name: tensor.numpy() for name, tensor in graph.feed.items()})
    except OSError:
        raise
    except Exception as error:  # the exporter and the runtime each have errors of their own
        cause = first_line(error)
        raise UserError(f"ONNX cannot express {plain.run.spec.name} ({cause}). Use cdplugin predict.") from None
    plain.check(logits)
    described = {"format": FORMAT, "classes": plain.run.classes, "kind": plain.run.spec.modality, "inputs": names}
    write_json(folder / "preprocessing.json", described | graph.steps)
    return _USAGE.format(**graph.usage)


def _graph(plain: Plain, folder: Path) -> _Graph:
    preprocess = plain.classifier.preprocess
    example = '("The first text.", "The second text.")' if plain.run.spec.modality == "text_pair" else '"A text."'
    if isinstance(plain.classifier, TextClassifier):
        return _tokenizer_graph(plain, folder, example)
    if isinstance(preprocess, HashedWords):
        ids = [preprocess.collate(preprocess.once(trials)).ids for trials in (plain.trials, plain.trials[:2])]
        steps: dict[str, Any] = {"word_pattern": preprocess.WORD.pattern, "prefixes": ["", preprocess.SECOND]}
        steps |= {"max_length": preprocess.max_length, "n_buckets": preprocess.n_buckets}
        notes, imports = "A word's id is its CRC-32, and -1 pads.", "import re\nimport unicodedata\nimport zlib\n"
        usage = {"imports": imports, "preparing": _HASHING.format(example=example), "notes": notes}
        return _Graph(_FromHashes(plain.network), {"input_ids": ids[0]}, {"input_ids": ids[1]}, steps, usage)
    if isinstance(preprocess, ImagePreprocess):
        name, notes = "pixel_values", "Training laid transparent images on white."
        steps = {"steps": [{"name": step, "height": size[0], "width": size[1]} for step, size in preprocess.steps]}
        steps |= {"mean": list(preprocess.mean), "std": list(preprocess.std)}
        usage = {"imports": "from PIL import Image, ImageOps\n", "preparing": _SCALING_PIXELS, "notes": notes}
    elif isinstance(preprocess, Vectors):
        name, steps = "features", {"columns": plain.run.inputs.encoding.columns}
        steps |= {"number_pattern": NUMBER.pattern, "empty": sorted(ALWAYS_MISSING)}
        notes = "A vector is a list of numbers."
        imports = "import re\nimport unicodedata\nfrom decimal import Decimal\n"
        usage = {"imports": imports, "preparing": _SCALING_COLUMNS, "notes": notes}
    else:
        raise UserError(
            f"{plain.run.spec.name} prepares its inputs with a function of its own, which an export cannot describe. "
            "Use cdplugin predict."
        )
    batch = torch.stack(preprocess.once(plain.trials))
    return _Graph(plain.classifier, {name: batch}, {name: batch[:2]}, steps, usage)


def _tokenizer_graph(plain: Plain, folder: Path, example: str) -> _Graph:
    tokenizer = plain.tokenizer()
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {plain.run.spec.name} has no tokenizer.json. Use --to huggingface.")
    names = tokenizer.model_input_names
    feed, traced = ({name: plain.tokenized(tokenizer, n)[name] for name in names} for n in (None, 2))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))  # it pads and cuts as it just did
    notes = "The tokenizer pads and cuts by itself."
    preparing = _TOKENIZING.format(example=example)
    usage = {
        "imports": "import unicodedata\nfrom tokenizers import Tokenizer\n",
        "preparing": preparing,
        "notes": notes,
    }
    steps = {"tokenizer": "tokenizer.json", "max_length": tokenizer.model_max_length}
    return _Graph(_FromTokens(plain.network, names), feed, traced, steps, usage)
