"""timm's classifiers."""

from typing import Any

from safetensors import SafetensorError
from torch import nn

from cdplugin.core.errors import UserError
from cdplugin.models.checkpoints import Checkpoint
from cdplugin.models.classifier import Classifier
from cdplugin.models.family import Family, Settings, match_head
from cdplugin.models.pixels import ConvolutionalClassifier, ImagePreprocess, with_pixels
from cdplugin.models.spec import ModelSpec


class Timm(Family[Checkpoint | str]):
    """By bare name, hub name or folder."""

    @staticmethod
    def accepts(source: Checkpoint | str) -> bool:
        if isinstance(source, Checkpoint):
            return "architecture" in source.config
        import timm

        return timm.is_model(source)

    def identity(self) -> str:
        if isinstance(self.source, Checkpoint):
            return super().identity()
        stated = self._stated()
        return ".".join(filter(None, [stated.get("architecture") or self.source, stated.get("tag")]))

    def published(self, spec: ModelSpec, settings: Settings) -> ModelSpec:
        stated = self._stated(settings.get("pretrained_cfg")) | settings.get("pretrained_cfg_overlay", {})
        return with_pixels(spec, (stated.get("input_size") or (3, 224, 224))[1:], stated.get("mean"), stated.get("std"))

    def build(self, spec: ModelSpec, settings: Settings, pretrained: bool, packed: bool) -> Classifier:
        import timm

        spec.require("image")
        source = self.source
        if isinstance(source, Checkpoint) and source.base:
            raise UserError(f"{spec.name} adapts a timm model. Merge it with peft's merge_and_unload, and save that.")
        name = f"local-dir:{source.folder}" if isinstance(source, Checkpoint) else source
        try:
            network = timm.create_model(name, pretrained=pretrained, num_classes=spec.n_classes, **settings)
        except (TypeError, RuntimeError, OSError, SafetensorError) as error:
            raise UserError(f"timm cannot build {spec.name} with its weights: {str(error)[:300]}") from None
        head = network.get_classifier()
        if pretrained and isinstance(head, nn.Module) and network.pretrained_cfg["num_classes"] == spec.n_classes:
            names = network.pretrained_cfg.get("label_names") or range(spec.n_classes)
            match_head(head, [str(name) for name in (names.values() if isinstance(names, dict) else names)], spec)
        return ConvolutionalClassifier(network, ImagePreprocess(spec))

    def _stated(self, tag: str | None = None) -> dict[str, Any]:
        """What timm says of the weights and their preprocessing."""
        if isinstance(self.source, Checkpoint):
            return self.source.config.get("pretrained_cfg", self.source.config)
        import timm

        name = timm.models.get_deprecated_models().get(self.source, self.source)
        try:
            found = timm.models.get_pretrained_cfg(f"{name.partition('.')[0]}.{tag}" if tag else name)
        except RuntimeError as error:
            raise UserError(f"timm has no weights named {name}: {error}") from None
        return found.to_dict() if found else {}
