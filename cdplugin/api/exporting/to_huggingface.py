"""A folder for transformers.pipeline."""

import json
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from cdplugin.api.exporting.plain import Plain
from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.options import options_of
from cdplugin.files.writing import write_json
from cdplugin.inputs.text_pair import TEXT_PAIR
from cdplugin.models.building import checked_model_options, pretrained_model
from cdplugin.models.huggingface_images import ImageClassifier
from cdplugin.models.huggingface_text import TextClassifier
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.vision import torchvision_name

_TEXT_USAGE = """```python
from transformers import pipeline

classify = pipeline("text-classification", model="THIS_FOLDER"{trust})
print(classify([{example}], truncation=True))
```

Pass `truncation=True`, since training cut each input at {length} tokens.
"""
_OWN_CODE = """
The model is a linear layer on the mean of an encoder's last hidden states. transformers has no class for that, so
`trust_remote_code` lets it run `mean_pooled.py` from this folder.
"""
_IMAGE_USAGE = """```python
from transformers import pipeline

classify = pipeline("image-classification", model="THIS_FOLDER")
print(classify("photo.jpg"))
```

Training laid transparent images on white, and the pipeline does not.
"""
_PIXEL_ROUNDING = 3 / 255  # PIL and torchvision resize a little differently


def write_huggingface(plain: Plain, folder: Path) -> str:
    """Returns how to use the folder, in Markdown."""
    if plain.run.spec.name in registry.models:
        _refuse(plain, "transformers has no such architecture")
    if isinstance(plain.classifier, TextClassifier):
        return _write_text_model(plain, folder)
    preprocess = plain.classifier.preprocess
    assert isinstance(preprocess, ImagePreprocess)
    if [name for name, _ in preprocess.steps] not in (["resize"], ["resize", "center_crop"]):
        _refuse(plain, "the run crops images before it resizes them, which no image processor does")
    if isinstance(plain.classifier, ImageClassifier):
        _save(plain, folder)
        _processor(preprocess).save_pretrained(folder)
        usage = _IMAGE_USAGE
    else:
        _write_timm_model(plain, preprocess, folder)
        usage = f"{_IMAGE_USAGE}It also needs the package `timm`.\n"
    _check_image_model(plain, preprocess, folder)
    return usage


def _refuse(plain: Plain, reason: str) -> NoReturn:
    raise UserError(f"This run of {plain.run.spec.name} cannot become a Hugging Face folder: {reason}. Use --to onnx.")


def _save(plain: Plain, folder: Path) -> None:
    config, classes = plain.network.config, plain.run.classes
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    plain.network.save_pretrained(folder)


def _write_text_model(plain: Plain, folder: Path) -> str:
    has_own_code, tokenizer = plain.run.config.freeze_featurizer, plain.tokenizer()
    if has_own_code:
        plain.network.config.register_for_auto_class()
        plain.network.register_for_auto_class("AutoModelForSequenceClassification")
    _save(plain, folder)
    tokenizer.save_pretrained(folder)
    saved = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=has_own_code)
    plain.check(type(plain.network).from_pretrained(folder)(**plain.tokenized(saved)).logits.numpy())
    is_pair = plain.run.inputs.kind is TEXT_PAIR
    usage = _TEXT_USAGE.format(
        trust=", trust_remote_code=True" if has_own_code else "",
        example='{"text": "The first text.", "text_pair": "The second text."}' if is_pair else '"A text."',
        length=tokenizer.model_max_length,
    )
    return usage + _OWN_CODE if has_own_code else usage


def _processor(preprocess: ImagePreprocess) -> Any:
    """BiT's is the general one: it resizes, crops and normalises as it is told."""
    (height, width), (crop_height, crop_width) = preprocess.steps[0][1], preprocess.steps[-1][1]
    return transformers.BitImageProcessor(
        size={"height": height, "width": width},
        resample=2,  # bilinear
        do_center_crop=len(preprocess.steps) > 1,
        crop_size={"height": crop_height, "width": crop_width},
        image_mean=list(preprocess.mean),
        image_std=list(preprocess.std),
    )


def _write_timm_model(plain: Plain, preprocess: ImagePreprocess, folder: Path) -> None:
    """transformers loads timm's own folders, and takes the preprocessing from their configuration."""
    import timm

    network, classes = plain.network, plain.run.classes
    if not hasattr(network, "pretrained_cfg"):
        network = _as_timm_model(plain)
    (height, _), final_size = preprocess.steps[0][1], preprocess.steps[-1][1]
    share = final_size[0] / (height + 1e-6) if len(preprocess.steps) > 1 else 1.0  # timm rounds the size down
    steps = {"input_size": [3, *final_size], "crop_pct": share, "crop_mode": "squash", "interpolation": "bilinear"}
    steps |= {"mean": list(preprocess.mean), "std": list(preprocess.std)}
    timm.models.save_for_hf(network, folder, {"label_names": classes}, _model_arguments(plain), safe_serialization=True)
    config = json.loads((folder / "config.json").read_bytes())
    kept = {key: value for key, value in config["pretrained_cfg"].items() if not key.startswith(("test_", "label_"))}
    config["pretrained_cfg"] = kept | steps
    config.get("model_args", {}).pop("num_classes", None)  # transformers passes it too
    write_json(folder / "config.json", config)


def _model_arguments(plain: Plain) -> dict[str, Any]:
    options, _ = checked_model_options(plain.run.spec.name, plain.run.config.model_kwargs)
    return {key: value for key, value in options.items() if key not in options_of(pretrained_model)}


def _as_timm_model(plain: Plain) -> Any:
    """torchvision's ResNets and their kin have the same layers in timm."""
    import timm

    try:
        network = timm.create_model(torchvision_name(plain.run.spec.name), num_classes=len(plain.run.classes))
        network.load_state_dict(plain.network.state_dict())
    except RuntimeError:
        _refuse(plain, "neither transformers nor timm has this torchvision architecture")
    return network


def _check_image_model(plain: Plain, preprocess: ImagePreprocess, folder: Path) -> None:
    ours = torch.stack(preprocess.once(plain.trials))
    theirs = transformers.AutoImageProcessor.from_pretrained(folder)(plain.trials, return_tensors="pt")["pixel_values"]
    is_alike = ours.shape == theirs.shape and (ours - theirs).abs().max() <= _PIXEL_ROUNDING / min(preprocess.std)
    if not is_alike or getattr(plain.classifier, "reads_blue_first", False):
        _refuse(plain, "no image processor prepares images just as the run did")
    plain.check(transformers.AutoModelForImageClassification.from_pretrained(folder)(ours).logits.numpy())
