"""From a name to a Classifier."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdplugin import registry
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.hub import folder_identity, model_folder
from cdplugin.options import checked_options


def pretrained_model(
    spec: ModelSpec, *, pretrained: bool = True, freeze_batchnorm: bool = False, packed: bool = True, **settings: Any
) -> Classifier:
    """Any Hugging Face encoder, timm or torchvision classifier, by name or folder."""
    source = _source(spec)
    if isinstance(source, Path) and "architecture" not in json.loads((source / "config.json").read_bytes()):
        from cdplugin.models import huggingface

        model = huggingface.load(spec, source, pretrained, packed, settings)
    else:
        from cdplugin.models import vision

        if isinstance(source, str) and (name := vision.torchvision_name(source)):
            model = vision.load_torchvision(spec, name, pretrained, settings)
        else:
            model = vision.load_timm(spec, source, pretrained, settings)
    model.freeze_batchnorm = freeze_batchnorm
    return model


def builder_of(name: str) -> Any:
    return registry.models.load(name) if name in registry.models else pretrained_model


def build_model(spec: ModelSpec, options: Mapping[str, Any]) -> Classifier:
    builder = builder_of(spec.name)
    return builder(spec, **checked_options(builder, options, spec.name))


def weights_identity(spec: ModelSpec) -> str:
    """Changes whenever the pretrained weights do, and is found without loading them."""
    source = spec.name if spec.name in registry.models else _source(spec)
    return folder_identity(source) if isinstance(source, Path) else source


def _source(spec: ModelSpec) -> Path | str:
    """A folder, or a bare name that torchvision or timm knows."""
    if spec.modality == "image" and "/" not in spec.name and not Path(spec.name).is_dir():
        from cdplugin.models.vision import torchvision_name

        if torchvision_name(spec.name):
            return spec.name
        import timm

        if timm.is_model(spec.name):
            return spec.name
    return model_folder(spec.name)
