"""From a name to a Classifier."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdplugin import registry
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.hub import folder_identity, model_folder
from cdplugin.options import checked_with_common


def pretrained_model(spec: ModelSpec, *, pretrained: bool = True, packed: bool = True, **settings: Any) -> Classifier:
    """Any Hugging Face encoder, timm or torchvision classifier, by name or folder."""
    source = _source(spec)
    if isinstance(source, Path) and "architecture" not in json.loads((source / "config.json").read_bytes()):
        from cdplugin.models import huggingface

        return huggingface.load(spec, source, pretrained, packed, settings)
    from cdplugin.models import vision

    if isinstance(source, str) and (name := vision.torchvision_name(source)):
        return vision.load_torchvision(spec, name, pretrained, settings)
    return vision.load_timm(spec, source, pretrained, settings)


def with_common_options(model: Classifier, *, freeze_batchnorm: bool = False) -> Classifier:
    """Options that every model takes."""
    model.freeze_batchnorm = freeze_batchnorm
    return model


def checked_model_options(name: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's own options, and the common ones."""
    return checked_with_common(_builder(name), with_common_options, options, name)


def build_model(spec: ModelSpec, options: Mapping[str, Any]) -> Classifier:
    own, common = checked_model_options(spec.name, options)
    return with_common_options(_builder(spec.name)(spec, **own), **common)


def _builder(name: str) -> Any:
    return registry.models.load(name) if name in registry.models else pretrained_model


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
