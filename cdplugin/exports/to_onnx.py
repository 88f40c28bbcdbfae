"""model.onnx, with preprocessing.json to say what it must be fed."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cdplugin.core.errors import UserError, first_line
from cdplugin.core.patches import import_onnxruntime
from cdplugin.data.records import NUMBER
from cdplugin.data.spellings import MISSING_AMONG_NUMBERS
from cdplugin.data.stored import FORMAT
from cdplugin.data.tables import ALWAYS_MISSING
from cdplugin.data.writing import write_json
from cdplugin.exports import card as code
from cdplugin.exports.plain import Plain
from cdplugin.models.huggingface_text import TextClassifier
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.small import HashedWords, Vectors
from cdplugin.models.tokens import Tokens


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
    """bag_of_words would trim a bare tensor to its longest text, and tracing would fix that length."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(Tokens(ids, []))


class _Calibrated(nn.Module):
    """Divides the logits by the run's temperature, whatever a network ends in."""

    def __init__(self, network: nn.Module, temperature: float) -> None:
        super().__init__()
        self.network, self.temperature = network, temperature

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.network(*tensors) / self.temperature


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
                _Calibrated(graph.network, plain.run.temperature).eval(),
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
    return code.ONNX.format(**graph.usage)


def _graph(plain: Plain, folder: Path) -> _Graph:
    preprocess = plain.classifier.preprocess
    example = '("The first text.", "The second text.")' if plain.run.spec.modality == "text_pair" else '"A text."'
    if isinstance(plain.classifier, TextClassifier):
        return _tokenizer_graph(plain, folder, example)
    if isinstance(preprocess, HashedWords):
        ids = [preprocess.collate(preprocess.once(trials)).ids for trials in (plain.trials, plain.trials[:2])]
        steps: dict[str, Any] = {"word_pattern": preprocess.WORD.pattern, "prefixes": ["", preprocess.SECOND]}
        steps |= {"max_length": preprocess.max_length, "n_buckets": preprocess.n_buckets}
        notes, imports = "A word's id is its CRC-32, and -1 pads.", "import regex\nimport unicodedata\nimport zlib\n"
        usage = {"imports": imports, "preparing": code.HASHING.format(example=example), "notes": notes}
        return _Graph(_FromHashes(plain.network), {"input_ids": ids[0]}, {"input_ids": ids[1]}, steps, usage)
    if isinstance(preprocess, ImagePreprocess):
        name, notes = "pixel_values", "Images are turned upright, and laid on white."
        steps = {"steps": [{"name": step, "height": size[0], "width": size[1]} for step, size in preprocess.steps]}
        steps |= {"mean": list(preprocess.mean), "std": list(preprocess.std)}
        usage = {"imports": "from PIL import Image, ImageOps\n", "preparing": code.SCALING_PIXELS, "notes": notes}
    elif isinstance(preprocess, Vectors):
        name, steps = "features", {"columns": plain.run.inputs.encoding.columns}
        steps |= {"number_pattern": NUMBER.pattern, "empty": sorted(ALWAYS_MISSING)}
        steps |= {"empty_among_numbers": sorted(MISSING_AMONG_NUMBERS)}
        notes = "A vector is a list of numbers, and a time without a zone counts as UTC."
        imports = (
            "import re\nimport unicodedata\nfrom datetime import datetime, timezone\nfrom decimal import Decimal\n"
        )
        usage = {"imports": imports, "preparing": code.SCALING_COLUMNS, "notes": notes}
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
    preparing = code.TOKENIZING.format(example=example)
    usage = {
        "imports": "import re\nimport unicodedata\nfrom tokenizers import Tokenizer\n",
        "preparing": preparing,
        "notes": notes,
    }
    steps = {"tokenizer": "tokenizer.json", "max_length": tokenizer.model_max_length, **plain.text_steps()}
    return _Graph(_FromTokens(plain.network, names), feed, traced, steps, usage)
