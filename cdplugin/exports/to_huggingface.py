"""A folder for transformers.pipeline."""

import json
import runpy
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.data.writing import write_json, write_text
from cdplugin.exports.plain import OPENING_IMAGES, PlainModel
from cdplugin.models.building import library_settings
from cdplugin.models.dialled import DialledClassifier, DialledConfig
from cdplugin.models.huggingface import ImageClassifier
from cdplugin.models.huggingface_text import Tokenize
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.pooled import PooledClassifier
from cdplugin.models.torchvision_models import torchvision_name

_TEXT_USAGE = """```python
from transformers import pipeline

inputs = [{example}]
classify = pipeline("text-classification", model="THIS_FOLDER", trust_remote_code=True)
print(classify(inputs))
```

`trust_remote_code` lets transformers run `run_tokenizer.py` from this folder, which prepares each text as training did
and cuts it at {length} tokens.
"""
_IMAGE_USAGE = """```python
import numpy as np
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, pipeline


{opening}

inputs = ["photo.jpg"]
{processor}classify = pipeline("image-classification", model="THIS_FOLDER"{options})
print(classify([opened(x) for x in inputs]))
```

"""
_OWN_MODELS: dict[type, str] = {
    PooledClassifier: """\
The model is a linear layer on an encoder's embedding. transformers has no class for that, so `trust_remote_code`
lets it run `pooled.py` from this folder.
""",
    DialledClassifier: """\
The model adds up the probabilities of groups. transformers has no class for that, so `trust_remote_code` lets it run
`dialled.py` and `pooled.py` from this folder.
""",
}
_NEEDS_TIMM = "It also needs the package `timm`.\n"
_WITHOUT_CODE = "Where no such code may run, pass `truncation=True` in its place.\n"
# torchvision, which transformers prefers, resizes a little differently from PIL.
_WITH_PIL = 'processor = AutoImageProcessor.from_pretrained("THIS_FOLDER", backend="pil")\n'
_PIXEL_ROUNDING = 3 / 255  # where a release of transformers has no choice of backend
_TOKENIZER_FILE = Path(__file__).with_name("run_tokenizer.py")


def write_huggingface(plain: PlainModel, folder: Path) -> str:
    """Returns how to use the folder, in Markdown."""
    if plain.spec.name in registry.models:
        _refuse(plain, "transformers has no such architecture")
    if plain.record.repair:
        _refuse(plain, "a pipeline cannot be given the scores of the model that it repairs")
    if plain.offsets is None:
        _fold_temperature(plain)
    steps = plain.classifier.preprocess
    if isinstance(steps, Tokenize):
        return _write_text_model(plain, steps, folder)
    assert isinstance(steps, ImagePreprocess)
    if [name for name, _ in steps.steps] not in (["resize"], ["resize", "center_crop"]):
        _refuse(plain, "the run crops images before it resizes them, which no image processor does")
    if isinstance(plain.classifier, ImageClassifier):
        return _write_image_model(plain, steps, folder)
    plain.network = _in_timm(plain)
    return (_write_timm_model if plain.offsets is None else _write_image_model)(plain, steps, folder)


def _fold_temperature(plain: PlainModel) -> None:
    """A distilled network averages two heads, of which the last one registered is only one."""
    network = plain.network
    heads = [network.classifier if isinstance(network, PooledClassifier) else plain.classifier.last_layer()]
    if hasattr(network, "head_dist") or hasattr(network, "distillation_classifier"):
        linear = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
        heads = [layer for layer in linear[-2:] if layer.out_features == len(plain.record.classes)]
    for head in heads:
        for parameter in head.parameters():
            parameter /= plain.record.temperature


def _refuse(plain: PlainModel, reason: str) -> NoReturn:
    raise UserError(f"This run of {plain.spec.name} cannot become a Hugging Face folder: {reason}. Use --to onnx.")


def _save(plain: PlainModel, folder: Path, auto_class: str) -> None:
    if plain.offsets is not None:
        plain.network = _with_dial(plain, plain.offsets)
    config, classes = plain.network.config, plain.record.classes
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    if type(plain.network) in _OWN_MODELS:
        config.register_for_auto_class()
        plain.network.register_for_auto_class(auto_class)
    plain.network.save_pretrained(folder)


def _with_dial(plain: PlainModel, offsets: torch.Tensor) -> DialledClassifier:
    network, n_groups = plain.network, offsets.numel()
    if isinstance(network, transformers.PreTrainedModel):
        network.config.num_labels, kind = n_groups, type(network).__name__
        settings = {key: value for key, value in network.config.to_dict().items() if not key.startswith("_")}
    else:
        kind, settings = "timm", library_settings(plain.spec.name, plain.record.config.model_kwargs)
        settings |= {"model_name": network.pretrained_cfg["architecture"], "num_classes": n_groups}
    dial = {"offsets": offsets.tolist(), "calibration": plain.record.temperature}
    dial["n_tokens"] = 0 if plain.on_tokens is None else len(plain.on_tokens)
    config = DialledConfig(inner_class=kind, inner_settings=settings, pad_token_id=settings.get("pad_token_id"), **dial)
    dialled = DialledClassifier(config, network).eval()
    if dialled.tokens is not None:
        dialled.tokens.load_state_dict({"weight": plain.on_tokens})
    return dialled


def _write_text_model(plain: PlainModel, steps: Tokenize, folder: Path) -> str:
    """No setting makes a pipeline cut its texts, so the folder has a class of tokenizer that does."""
    tokenizer, code = plain.tokenizer(steps), _TOKENIZER_FILE.read_text("utf-8")
    _save(plain, folder, "AutoModelForSequenceClassification")
    tokenizer.save_pretrained(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        code = code.replace("PreTrainedTokenizerFast", type(tokenizer).__name__)
    write_text(folder / _TOKENIZER_FILE.name, code)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    settings |= {"text_prompt": steps.prompt, "hidden_markers": steps.hidden_markers}
    settings["auto_map"] = {"AutoTokenizer": [None, f"{_TOKENIZER_FILE.stem}.RunTokenizer"]}
    write_json(folder / "tokenizer_config.json", settings)

    saved = runpy.run_path(str(folder / _TOKENIZER_FILE.name))["RunTokenizer"].from_pretrained(folder)
    tokens = saved(plain.trials, padding=True, return_tensors="pt")
    plain.check(type(plain.network).from_pretrained(folder)(**tokens).logits.numpy())
    is_pair = plain.spec.modality == "text_pair"
    example = '{"text": "The first text.", "text_pair": "The second text."}' if is_pair else '"A text."'
    note = _OWN_MODELS.get(type(plain.network), _WITHOUT_CODE)
    return _TEXT_USAGE.format(example=example, length=steps.max_length) + note


def _write_image_model(plain: PlainModel, steps: ImagePreprocess, folder: Path) -> str:
    _save(plain, folder, "AutoModelForImageClassification")
    (height, width), (crop_height, crop_width) = steps.steps[0][1], steps.steps[-1][1]
    transformers.BitImageProcessor(  # the general one: it resizes, crops and normalises as it is told
        size={"height": height, "width": width},
        resample=2,  # bilinear
        do_center_crop=len(steps.steps) > 1,
        crop_size={"height": crop_height, "width": crop_width},
        image_mean=list(steps.mean),
        image_std=list(steps.std),
    ).save_pretrained(folder)
    _check_image_model(plain, steps, folder, type(plain.network), backend="pil")
    options, note = ", image_processor=processor", _OWN_MODELS.get(type(plain.network), "")
    if note:
        options += ", trust_remote_code=True"
    if not isinstance(plain.classifier, ImageClassifier):
        note += _NEEDS_TIMM
    return _IMAGE_USAGE.format(opening=OPENING_IMAGES, processor=_WITH_PIL, options=options) + note


def _in_timm(plain: PlainModel) -> Any:
    """torchvision's ResNets and their kin have the same layers there."""
    import timm

    if hasattr(plain.network, "pretrained_cfg"):
        return plain.network
    try:
        n_outputs = len(plain.record.classes) if plain.offsets is None else plain.offsets.numel()
        network = timm.create_model(torchvision_name(plain.spec.name), num_classes=n_outputs)
        network.load_state_dict(plain.network.state_dict())
    except RuntimeError:
        _refuse(plain, "neither transformers nor timm has this torchvision architecture")
    return network


def _write_timm_model(plain: PlainModel, steps: ImagePreprocess, folder: Path) -> str:
    """transformers loads timm's own folders, and takes the preprocessing from their configuration."""
    import timm

    network, name, classes = plain.network, plain.spec.name, list(plain.record.classes)
    (height, _), final_size = steps.steps[0][1], steps.steps[-1][1]
    share = final_size[0] / (height + 1e-6) if len(steps.steps) > 1 else 1.0  # timm rounds the size down
    stated = {"input_size": [3, *final_size], "crop_pct": share, "crop_mode": "squash", "interpolation": "bilinear"}
    arguments = library_settings(name, plain.record.config.model_kwargs)
    timm.models.save_for_hf(network, folder, {"label_names": classes}, arguments, safe_serialization=True)
    config = json.loads((folder / "config.json").read_bytes())
    kept = {key: value for key, value in config["pretrained_cfg"].items() if not key.startswith(("test_", "label_"))}
    config["pretrained_cfg"] = kept | stated | {"mean": list(steps.mean), "std": list(steps.std)}
    config.get("model_args", {}).pop("num_classes", None)  # transformers passes it too
    write_json(folder / "config.json", config)
    _check_image_model(plain, steps, folder, transformers.AutoModelForImageClassification)
    return _IMAGE_USAGE.format(opening=OPENING_IMAGES, processor="", options="") + _NEEDS_TIMM


def _check_image_model(plain: PlainModel, steps: ImagePreprocess, folder: Path, kind: Any, **options: str) -> None:
    ours = torch.stack(steps.once(plain.trials))
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **options)
    theirs = processor(plain.trials, return_tensors="pt")["pixel_values"]
    is_alike = ours.shape == theirs.shape and (ours - theirs).abs().max() <= _PIXEL_ROUNDING / min(steps.std)
    if not is_alike or (isinstance(plain.classifier, ImageClassifier) and plain.classifier.reads_blue_first):
        _refuse(plain, "no image processor prepares images just as the run did")
    plain.check(kind.from_pretrained(folder)(pixel_values=ours).logits.numpy())
