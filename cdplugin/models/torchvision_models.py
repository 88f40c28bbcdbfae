"""torchvision's classifiers, with the weights that pretrained=True gives under WILDS."""

from typing import Any

from torch import nn

from cdplugin.core.errors import UserError
from cdplugin.models.checkpoints import Checkpoint
from cdplugin.models.classifier import Classifier
from cdplugin.models.family import Family, Settings, refuse_random_weights
from cdplugin.models.pixels import ConvolutionalClassifier, ImagePreprocess, with_pixels
from cdplugin.models.spec import ModelSpec


def torchvision_name(name: str) -> str:
    return {"wideresnet50": "wide_resnet50_2"}.get(name, name)  # from WILDS's spelling


class Torchvision(Family[str]):
    """By bare name."""

    def __init__(self, source: str) -> None:
        from torchvision import models

        super().__init__(torchvision_name(source))
        self._weights: Any = next(iter(models.get_model_weights(self.source)))

    @staticmethod
    def accepts(source: Checkpoint | str) -> bool:
        if not isinstance(source, str):
            return False
        from torchvision import models

        return torchvision_name(source) in models.list_models(models)

    def identity(self) -> str:
        return self._weights.url.rpartition("/")[2]  # the file is named by its digest

    def published(self, spec: ModelSpec, settings: Settings) -> ModelSpec:
        steps = self._weights.transforms()
        return with_pixels(spec, (steps.crop_size[0],) * 2, steps.mean, steps.std)

    def build(self, spec: ModelSpec, settings: Settings, pretrained: bool, packed: bool) -> Classifier:
        from torchvision.models import get_model

        if self.source.startswith("vit_") and spec.image_size_from == "processor":
            settings = {"image_size": self._weights.transforms().crop_size[0], **settings}
        if self.source in ("googlenet", "inception_v3"):
            settings = {"aux_logits": False, "init_weights": False, "transform_input": True, **settings}
        try:
            network = get_model(self.source, num_classes=spec.n_classes, **settings)
            if pretrained:
                _copy_body(get_model(self.source, weights=self._weights), network, spec)
        except TypeError as error:
            raise UserError(f"--model_kwargs do not fit {spec.name}: {error}.") from None
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"The weights of {spec.name} could not be fetched ({error}). Try a timm model such as "
                "timm/resnet50.a1_in1k, or --model_kwargs pretrained=false."
            ) from None
        return ConvolutionalClassifier(network, ImagePreprocess(spec))


def _copy_body(published: nn.Module, network: nn.Module, spec: ModelSpec) -> None:
    theirs, own = published.state_dict(), network.state_dict()
    fitting = {key: theirs[key] for key in own if key in theirs and theirs[key].shape == own[key].shape}
    head = next(reversed(own)).rpartition(".")[0]
    refuse_random_weights(spec, [key for key in own if key not in fitting and not key.startswith(head)])
    network.load_state_dict(fitting, strict=False)
