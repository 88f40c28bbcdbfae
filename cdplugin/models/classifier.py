"""What a host needs of a model: a network, and the preprocessing that feeds it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cdplugin.core.errors import UserError, unknown
from cdplugin.data.kinds import IMAGE, TEXT
from cdplugin.models.preprocessing import Preprocess, TextPreprocess, Vectors, to_device
from cdplugin.models.traced import FinalLogits

_IMAGES_AT_ONCE, _VECTORS_AT_ONCE, _OTHERS_AT_ONCE = 32, 16_384, 1024
BatchNorm = nn.modules.batchnorm._BatchNorm


def tolerate_single_rows(model: nn.Module) -> None:
    """Such a batch is normalised by the running statistics instead, so its row is still trained on."""
    for module in model.modules():
        if isinstance(module, BatchNorm) and _pause not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_pause)
            module.register_forward_hook(_go_on)


def _pause(module: nn.Module, inputs: Any) -> None:
    if module.training and inputs[0].numel() == inputs[0].shape[1]:
        vars(module).update(training=False, is_paused=True)


def _go_on(module: nn.Module, inputs: Any, output: Any) -> None:
    if vars(module).pop("is_paused", False):
        module.training = True


class _Function(Preprocess):
    """A user's plain function of one input."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, x: Any) -> Tensor:
        return self.function(x)


class Classifier(nn.Module):
    """A network that maps a batch to logits, with the function that makes one input a tensor.

    It shares the network's own parameter names, so its weights load into the plain network.

    Args:
        network: Any module from a batch of tensors to logits.
        preprocess: A function from one input to a tensor of fixed shape.
        head: The name of the linear layer that gives the logits, whose inputs are the features. By default it is
            the last one registered.

    Example:
        Classifier(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), to_tensor)
    """

    network: Any
    without_decay: tuple[str, ...] = ()  # AdamW spares the parameters whose names hold one of these
    final_logits: FinalLogits | None = None  # what an algorithm makes of the last layer outside training

    def __init__(self, network: nn.Module, preprocess: Any, head: str | None = None) -> None:
        super().__init__()
        vars(self).update(
            network=network, _modules=network._modules, _parameters=network._parameters, _buffers=network._buffers
        )
        self._non_persistent_buffers_set = network._non_persistent_buffers_set
        self.preprocess: Preprocess = preprocess if isinstance(preprocess, Preprocess) else _Function(preprocess)
        self.freeze_batchnorm = False
        self._head_name = head
        if head is not None and head not in self._linear_layers():
            raise unknown("linear layer", head, self._linear_layers(), "A Classifier's head must name one.")
        tolerate_single_rows(network)

    def forward(self, batch: Any) -> Tensor:
        return self.network(batch)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.network.train(mode)
        if self.freeze_batchnorm:
            for module in self.modules():
                if isinstance(module, BatchNorm):
                    module.eval()
        return self

    @torch.no_grad()
    def logits_of(self, inputs: Iterable[Any]) -> np.ndarray:
        """For any number of inputs, of which nothing is kept. Without any, there are no columns either."""
        device = next(self.parameters()).device
        parts = list(self._in_parts(inputs, lambda x: self(to_device(x, device)).cpu().numpy()))
        return np.concatenate(parts, dtype=float) if parts else np.empty((0, 0))

    def read(self, inputs: Iterable[Any]) -> Iterator[tuple[np.ndarray, Any]]:
        """The logits of some inputs at a time, with the features that a head for the attribute reads.

        Those of a text are its tokens, since a network that was trained against the attribute loses it on the way.
        """
        if isinstance(self.preprocess, TextPreprocess):
            return self._with_tokens(iter(inputs), self.preprocess)
        n_logits = 0

        def side_by_side(batch: Any) -> np.ndarray:
            nonlocal n_logits
            logits, features = self.read_batch(batch)
            n_logits = logits.shape[1]
            return np.hstack([logits, features])

        return ((both[:, :n_logits], both[:, n_logits:]) for both in self._in_parts(inputs, side_by_side))

    @torch.no_grad()
    def _with_tokens(self, inputs: Iterator[Any], steps: TextPreprocess) -> Iterator[tuple[np.ndarray, Any]]:
        def logits_of(batch: Any) -> np.ndarray:
            return self(to_device(batch, next(self.parameters()).device)).float().cpu().numpy()

        for items in map(steps.once, iter(lambda: list(islice(inputs, _OTHERS_AT_ONCE)), [])):
            yield steps.in_batches(items, TEXT.length_a_batch, logits_of), steps.counts(items)

    @torch.no_grad()
    def read_batch(self, batch: Any) -> tuple[np.ndarray, np.ndarray]:
        """A model that does not end in a linear layer has no features."""
        batch = to_device(batch, next(self.parameters()).device)
        try:
            logits, features = self.with_features(lambda: self(batch))
        except UserError:
            logits = self(batch)
            features = logits[:, :0]
        return logits.float().cpu().numpy(), features.float().cpu().numpy()

    def widen(self, on_logits: Tensor, on_features: Tensor | float) -> None:
        """From now on it gives logits @ on_logits + features @ on_features.T."""
        head = self.last_layer()
        weight = on_logits.T @ head.weight.double() + on_features
        if head.bias is not None:
            head.bias = nn.Parameter((head.bias.double() @ on_logits).float())
        head.weight, (head.out_features, head.in_features) = nn.Parameter(weight.float()), weight.shape

    def _in_parts(self, inputs: Iterable[Any], compute: Callable[[Any], np.ndarray]) -> Iterator[np.ndarray]:
        are_vectors = isinstance(self.preprocess, Vectors)
        if are_vectors and isinstance(inputs, np.ndarray):
            yield from map(compute, torch.from_numpy(inputs).float().split(_VECTORS_AT_ONCE))
            return
        for first in (stream := iter(inputs)):
            some = [first, *islice(stream, (_IMAGES_AT_ONCE if IMAGE.holds(first) else _OTHERS_AT_ONCE) - 1)]
            if are_vectors:
                yield compute(torch.from_numpy(np.array(some, np.float32)))
                continue
            items = self.preprocess.once(some)
            budget = TEXT.length_a_batch if self.preprocess.varies_in_length else len(items) * len(items[0])
            yield self.preprocess.in_batches(items, budget, compute)

    def predict_through(self, final: FinalLogits) -> None:
        if self.final_logits is None:
            self.last_layer().register_forward_hook(self._finished)
        vars(self)["final_logits"] = final  # a module must not become part of the weights

    def _finished(self, head: nn.Module, inputs: Sequence[Tensor], logits: Tensor) -> Tensor | None:
        if head.training or self.final_logits is None:
            return None
        with torch.autocast(logits.device.type, enabled=False):
            return self.final_logits(logits.float(), inputs[0].float())

    def find_head(self) -> str | None:
        return self._head_name or next(reversed(self._linear_layers()), None)

    def last_layer_name(self) -> str:
        if (name := self.find_head()) is None:
            raise UserError("This model does not end in a linear layer, so it has no features to reuse.")
        return name

    def last_layer(self) -> Any:
        return self.network.get_submodule(self.last_layer_name())

    def features(self, batch: Any) -> Tensor:
        """The input of the last layer."""
        return self.with_features(lambda: self(batch))[1]

    def with_features(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits and the features of one pass. `forward` runs this model, perhaps through a host's wrapper."""
        seen: list[tuple[Tensor, Tensor]] = []
        with self.last_layer().register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
            logits = forward()
        if not seen or seen[-1][1].shape != logits.shape:
            raise UserError(
                f"The layer {self.last_layer_name()!r} does not give this model's logits, so its inputs are not the "
                'features. Name the layer that does: Classifier(network, preprocess, head="NAME").'
            )
        return logits, seen[-1][0]

    def pretrained_features(self, batch: Any) -> Tensor:
        """Features that no freshly initialised layer has touched."""
        return self.features(batch)

    def _linear_layers(self) -> list[str]:
        return [name for name, module in self.network.named_modules() if isinstance(module, nn.Linear)]
