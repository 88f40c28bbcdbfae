"""Batch norm cannot learn from a single value a channel, which is all that a last batch of one row may give it."""

from typing import Any

from torch import nn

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
