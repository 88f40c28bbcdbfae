"""torchvision and timm classifiers."""

from pathlib import Path
from typing import Any

import torch
import torchvision
from safetensors import SafetensorError
from torch import Tensor, nn

from cdplugin.core.errors import UserError, listing
from cdplugin.models.base import Classifier, ModelSpec
from cdplugin.models.heads import match_head
from cdplugin.models.pixels import ImagePreprocess


class ConvolutionalClassifier(Classifier):
    """Runs in the channels-last layout, in which convolutions need no reordering."""

    def forward(self, batch: Tensor) -> Tensor:
        return self.network(batch.contiguous(memory_format=torch.channels_last))


def torchvision_name(name: str) -> str | None:
    name = {"wideresnet50": "wide_resnet50_2"}.get(name, name)  # WILDS's spelling
    return name if name in torchvision.models.list_models(torchvision.models) else None


def load_torchvision(spec: ModelSpec, name: str, pretrained: bool, settings: dict[str, Any]) -> Classifier:
    # The first weights are the ones that pretrained=True gives under WILDS.
    weights = next(iter(torchvision.models.get_model_weights(name)))
    steps = weights.transforms()
    side = steps.crop_size[0]
    preprocess = ImagePreprocess(spec, (side, side))
    if spec.input_rules > 1:
        preprocess = ImagePreprocess(spec, (side, side), steps.mean, steps.std)
        if name.startswith("vit_"):
            settings = {"image_size": side, **settings}
    if name in ("googlenet", "inception_v3"):
        settings = {"aux_logits": False, "init_weights": False, "transform_input": True, **settings}
    try:
        network = torchvision.models.get_model(name, num_classes=spec.n_classes, **settings)
    except TypeError as error:
        raise UserError(f"--model_kwargs do not fit {name}: {error}.") from None
    if pretrained:
        try:
            source = torchvision.models.get_model(name, weights=weights).state_dict()
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The weights of {name} could not be fetched ({error}). Try a timm model such as "
                "timm/resnet50.a1_in1k, or --model_kwargs pretrained=false."
            ) from None
        own = network.state_dict()
        fitting = {key: source[key] for key in own if key in source and source[key].shape == own[key].shape}
        head = next(reversed(own)).rpartition(".")[0]
        if (random := [key for key in own if key not in fitting and not key.startswith(head)]) and spec.input_rules > 1:
            raise UserError(
                f"With these --model_kwargs, {len(random)} weights of {name} ({listing(random, 2)}) would be random. "
                "Drop them, or add pretrained=false to train from scratch."
            )
        network.load_state_dict(fitting, strict=False)
    return ConvolutionalClassifier(network, preprocess)


def load_timm(spec: ModelSpec, source: str | Path, pretrained: bool, settings: dict[str, Any]) -> Classifier:
    import timm

    spec.require("image")
    name = f"local-dir:{source}" if isinstance(source, Path) else source
    try:
        network = timm.create_model(name, pretrained=pretrained, num_classes=spec.n_classes, **settings)
    except (TypeError, RuntimeError, OSError, SafetensorError) as error:
        raise UserError(f"timm cannot build {spec.name} with its weights: {str(error)[:300]}") from None
    head = network.get_classifier()
    if pretrained and isinstance(head, nn.Module) and network.pretrained_cfg["num_classes"] == spec.n_classes:
        names = network.pretrained_cfg.get("label_names") or range(spec.n_classes)
        match_head(head, [str(name) for name in (names.values() if isinstance(names, dict) else names)], spec)
    data = timm.data.resolve_model_data_config(network)
    return ConvolutionalClassifier(network, ImagePreprocess(spec, data["input_size"][1:], data["mean"], data["std"]))
