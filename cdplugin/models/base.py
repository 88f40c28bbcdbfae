"""What a host needs of a model: a network, and the preprocessing that feeds it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cdplugin.errors import UserError

Modality = Literal["text", "image"]


@dataclass(frozen=True)
class ModelSpec:
    name: str
    n_classes: int
    modality: Modality
    max_token_length: int | None = None
    transform: str | None = None
    target_resolution: Sequence[int] | None = None
    original_resolution: Sequence[int] | None = None
    resize_scale: float | None = None
    weak_augmentation: bool = False

    def require(self, modality: Modality) -> None:
        if self.modality != modality:
            raise UserError(f"The model {self.name} reads {modality}, but this dataset holds {self.modality}.")


class Preprocess:
    """Turns one raw input into a tensor, and tensors into a batch."""

    def __call__(self, x: Any) -> Tensor:
        raise NotImplementedError

    def for_training(self, x: Any) -> Tensor:
        return self(x)

    def collate(self, items: list[Tensor]) -> Any:
        return torch.stack(items)

    def prime(self, inputs: Iterable[Any]) -> None:
        """A chance to do the work for many inputs at once."""


class _Function(Preprocess):
    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, x: Any) -> Tensor:
        return self.function(x)


class Classifier(nn.Module):
    """A network that maps a batch to logits, with the function that makes one input a tensor.

    It shares the network's own parameter names, so its weights load into the plain network.
    """

    network: Any

    def __init__(self, network: nn.Module, preprocess: Any) -> None:
        super().__init__()
        vars(self).update(
            network=network, _modules=network._modules, _parameters=network._parameters, _buffers=network._buffers
        )
        self._non_persistent_buffers_set = network._non_persistent_buffers_set
        self.preprocess: Preprocess = preprocess if isinstance(preprocess, Preprocess) else _Function(preprocess)
        self.freeze_batchnorm = False

    def forward(self, batch: Any) -> Tensor:
        return self.network(batch)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.network.train(mode)
        for module in self.modules() if self.freeze_batchnorm else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def last_layer_name(self) -> str:
        names = [name for name, module in self.named_modules() if isinstance(module, nn.Linear)]
        if not names:
            raise UserError("This model does not end in a linear layer, so it has no features to reuse.")
        return names[-1]

    def last_layer(self) -> Any:
        return self.network.get_submodule(self.last_layer_name())

    def features(self, batch: Any) -> Tensor:
        """The input of the last layer."""
        seen: list[Tensor] = []
        with self.last_layer().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            self(batch)
        return seen[-1]

    def pretrained_features(self, batch: Any) -> Tensor:
        """Features that no freshly initialised layer has touched."""
        return self.features(batch)
