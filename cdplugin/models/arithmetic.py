"""How a network multiplies: in which precision, and through which library. Its weights are never changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from cdplugin.core.devices import has_slow_blas
from cdplugin.models.classifier import Classifier

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FEWEST_WEIGHTS = 2**17  # a smaller layer does not repay a detour
_Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # from rows × inputs, a layer's weight and its bias


class Arithmetic:
    """Runs a model's forward passes in one precision. The last layer is always computed in single precision."""

    def __init__(self, model: Classifier, precision: str, device: torch.device) -> None:
        self._device, self._half_type = device, _HALF_TYPES.get(precision)
        self._head = model.last_layer() if model.find_head() else None
        self._product: _Product | None = None
        if precision == "int8":
            self._product = InIntegers()
        elif precision == "fp32" and has_slow_blas(device) and _has_large_layers(model, self._head):
            self._product = InOneDNN.apply

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self._device.type, self._half_type, enabled=bool(self._half_type)))
            if self._half_type and self._head is not None:
                stack.enter_context(self._head.register_forward_hook(_again_in_single, prepend=True))
            if self._product:
                stack.enter_context(_LinearLayers(self._product, spared=getattr(self._head, "weight", None)))
            yield


def _has_large_layers(model: nn.Module, head: nn.Module | None) -> bool:
    layers = (module for module in model.modules() if isinstance(module, nn.Linear) and module is not head)
    return any(layer.weight.numel() >= _FEWEST_WEIGHTS for layer in layers)


def _again_in_single(head: nn.Module, inputs: Sequence[Tensor], _: Tensor) -> Tensor:
    """bf16 has three digits, so logits would tie, and probabilities would come in steps."""
    with torch.autocast(inputs[0].device.type, enabled=False):
        return head.forward(inputs[0].float())


class _LinearLayers(TorchFunctionMode):
    """Hands the work of every large linear layer to `product`, however a library's model calls it."""

    def __init__(self, product: _Product, spared: Tensor | None) -> None:
        super().__init__()
        self._product, self._spared = product, spared

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3:
            x, weight, bias = args
            is_plain = x.dtype == weight.dtype == torch.float32 and weight.dim() == 2 and x.numel() > 0
            if is_plain and weight.numel() >= _FEWEST_WEIGHTS and weight is not self._spared:
                return self._product(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
        return function(*args, **(kwargs or {}))


class InOneDNN(torch.autograd.Function):
    """torch multiplies in single precision through MKL alone, though oneDNN is in the same wheel."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            InOneDNN.apply(by_output, weight.T, None) if for_x else None,
            by_output.T @ x if for_weight else None,  # oneDNN would first copy the transpose
            by_output.sum(dim=0) if for_bias else None,
        )


class InIntegers:
    """For weights that never change. Each row has its own scale, so the rest of its batch does not matter."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(weight, nn.Parameter):  # it is made anew for each batch
            return F.linear(x, weight, bias)
        if weight not in self._packed:
            steps = weight.abs().amax(dim=1).clamp(min=1e-30) / 63  # with a bit more, sums overflow under AVX2
            whole = (weight / steps[:, None]).round().to(torch.int8)
            self._packed[weight] = torch.ops.onednn.qlinear_prepack(whole, None), steps
        packed, steps = self._packed[weight]
        step = torch.maximum(x.amax(dim=1), -x.amin(dim=1)).clamp(min=1e-30)[:, None] / 127
        whole = torch.addcdiv(torch.tensor(128.5), x, step).to(torch.uint8)  # the half makes the cut a rounding
        zeros = torch.zeros(len(steps), dtype=torch.long)
        y = torch.ops.onednn.qlinear_pointwise(
            whole, 1.0, 128, packed, steps, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y.mul_(step) if bias is None else torch.addcmul(bias, y, step, out=y)
