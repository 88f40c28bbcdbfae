"""A folder for transformers.pipeline."""

import json
import runpy
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.options import options_of
from cdplugin.data.kinds import TEXT_PAIR
from cdplugin.data.writing import write_json, write_text
from cdplugin.exports import card as usage
from cdplugin.exports.plain import Plain
from cdplugin.models.building import checked_model_options, pretrained_model
from cdplugin.models.huggingface_images import ImageClassifier
from cdplugin.models.huggingface_text import TextClassifier
from cdplugin.models.pixels import ImagePreprocess
from cdplugin.models.pooled import PooledClassifier
from cdplugin.models.vision import torchvision_name

_TOKENIZER_FILE = Path(__file__).with_name("run_tokenizer.py")
_WITHOUT_CODE = "Where no such code may run, pass `truncation=True` in its place.\n"
# torchvision, which transformers prefers, resizes a little differently from PIL.
_WITH_PIL = 'processor = AutoImageProcessor.from_pretrained("THIS_FOLDER", backend="pil")\n'
_PIXEL_ROUNDING = 3 / 255  # where a release of transformers has no choice of backend


def write_huggingface(plain: Plain, folder: Path) -> str:
    """Returns how to use the folder, in Markdown."""
    if plain.run.spec.name in registry.models:
        _refuse(plain, "transformers has no such architecture")
    _fold_temperature(plain)
    if isinstance(plain.classifier, TextClassifier):
        return _write_text_model(plain, folder)
    preprocess = plain.classifier.preprocess
    assert isinstance(preprocess, ImagePreprocess)
    if [name for name, _ in preprocess.steps] not in (["resize"], ["resize", "center_crop"]):
        _refuse(plain, "the run crops images before it resizes them, which no image processor does")
    has_own_code, is_timm = (
        isinstance(plain.network, PooledClassifier),
        not isinstance(plain.classifier, ImageClassifier),
    )
    if is_timm:
        _write_timm_model(plain, preprocess, folder)
    else:
        _save(plain, folder, "AutoModelForImageClassification")
        _processor(preprocess).save_pretrained(folder)
    _check_image_model(plain, preprocess, folder, is_timm)
    options = ("" if is_timm else ", image_processor=processor") + (", trust_remote_code=True" if has_own_code else "")
    loading = f'{"" if is_timm else _WITH_PIL}classify = pipeline("image-classification", model="THIS_FOLDER"{options})'
    names = "pipeline" if is_timm else "AutoImageProcessor, pipeline"
    note = "It also needs the package `timm`.\n" if is_timm else usage.OWN_MODEL if has_own_code else ""
    return usage.IMAGE_PIPELINE.format(names=names, opening=usage.OPENING_IMAGES, loading=loading) + note


def _fold_temperature(plain: Plain) -> None:
    """A distilled network averages two heads, of which the last one registered is only one."""
    network = plain.network
    heads = [network.classifier if isinstance(network, PooledClassifier) else plain.classifier.last_layer()]
    if hasattr(network, "head_dist") or hasattr(network, "distillation_classifier"):
        linear = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)]
        heads = [layer for layer in linear[-2:] if layer.out_features == len(plain.run.classes)]
    for head in heads:
        for parameter in head.parameters():
            parameter /= plain.run.temperature


def _refuse(plain: Plain, reason: str) -> NoReturn:
    raise UserError(f"This run of {plain.run.spec.name} cannot become a Hugging Face folder: {reason}. Use --to onnx.")


def _save(plain: Plain, folder: Path, auto_class: str) -> None:
    config, classes = plain.network.config, plain.run.class_names
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    if isinstance(plain.network, PooledClassifier):
        config.register_for_auto_class()
        plain.network.register_for_auto_class(auto_class)
    plain.network.save_pretrained(folder)


def _write_text_model(plain: Plain, folder: Path) -> str:
    _save(plain, folder, "AutoModelForSequenceClassification")
    saved = _saved_tokenizer(plain, folder)
    tokens = saved(plain.trials, padding=True, return_tensors="pt")
    plain.check(type(plain.network).from_pretrained(folder)(**tokens).logits.numpy())
    is_pair = plain.run.inputs.kind is TEXT_PAIR
    example = '{"text": "The first text.", "text_pair": "The second text."}' if is_pair else '"A text."'
    note = usage.OWN_MODEL if isinstance(plain.network, PooledClassifier) else _WITHOUT_CODE
    return usage.TEXT_PIPELINE.format(example=example, length=saved.model_max_length) + note


def _saved_tokenizer(plain: Plain, folder: Path) -> Any:
    """No setting makes a pipeline cut its texts, so the folder has a class that does. Gives that, as it loads."""
    tokenizer, code, steps = plain.tokenizer(), _TOKENIZER_FILE.read_text("utf-8"), plain.text_steps()
    tokenizer.save_pretrained(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        code = code.replace("PreTrainedTokenizerFast", type(tokenizer).__name__)
    write_text(folder / _TOKENIZER_FILE.name, code)
    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    settings |= {"text_prompt": steps["prompt"], "hidden_markers": steps["hidden_markers"]}
    settings["auto_map"] = {"AutoTokenizer": [None, f"{_TOKENIZER_FILE.stem}.RunTokenizer"]}
    write_json(folder / "tokenizer_config.json", settings)
    return runpy.run_path(str(folder / _TOKENIZER_FILE.name))["RunTokenizer"].from_pretrained(folder)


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

    network, classes = plain.network, plain.run.class_names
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


def _check_image_model(plain: Plain, preprocess: ImagePreprocess, folder: Path, is_timm: bool) -> None:
    ours = torch.stack(preprocess.once(plain.trials))
    options = {} if is_timm else {"backend": "pil"}
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **options)
    theirs = processor(plain.trials, return_tensors="pt")["pixel_values"]
    is_alike = ours.shape == theirs.shape and (ours - theirs).abs().max() <= _PIXEL_ROUNDING / min(preprocess.std)
    if not is_alike or getattr(plain.classifier, "reads_blue_first", False):
        _refuse(plain, "no image processor prepares images just as the run did")
    kind = transformers.AutoModelForImageClassification if is_timm else type(plain.network)
    plain.check(kind.from_pretrained(folder)(pixel_values=ours).logits.numpy())
