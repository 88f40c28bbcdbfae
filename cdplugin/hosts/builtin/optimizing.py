"""WILDS's optimisers and schedules, fused where torch allows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import lr_scheduler

from cdplugin.core.errors import UserError
from cdplugin.core.options import PER_STEP_SCHEDULES
from cdplugin.core.patches import ADAMW_DEFAULTS
from cdplugin.runs.config import RunConfig


def _linear(step: int, n_steps: int, num_warmup_steps: int = 0) -> float:
    if step < num_warmup_steps:
        return step / num_warmup_steps
    return max(0.0, (n_steps - step) / max(1, n_steps - num_warmup_steps))


def _cosine(step: int, n_steps: int, num_warmup_steps: int = 0, num_cycles: float = 0.5) -> float:
    remaining = _linear(step, n_steps, num_warmup_steps)
    return remaining if step < num_warmup_steps else (1 + math.cos(2 * math.pi * num_cycles * (1 - remaining))) / 2


_PER_STEP: dict[str, Any] = dict(zip(PER_STEP_SCHEDULES, (_linear, _cosine), strict=True))


class Optimization:
    """The optimiser, schedule, clipping and loss scale of a model and of its algorithm's `own_parameters`.

    Under AdamW, the model's parameters whose names hold one of `without_decay` do not decay.
    """

    def __init__(
        self,
        model: nn.Module,
        config: RunConfig,
        n_steps: int,
        without_decay: Sequence[str] = (),
        own_parameters: Sequence[nn.Parameter] = (),
    ) -> None:
        self.config, self.parameters = config, [*model.parameters(), *own_parameters]
        self._device = self.parameters[0].device.type
        self.scaler = torch.amp.GradScaler(self._device, enabled=config.precision == "fp16")
        try:
            self.optimizer = self._optimizer(model, without_decay, own_parameters)
            self.schedule = self._schedule(n_steps)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"--optimizer_kwargs or --scheduler_kwargs do not fit: {error}.") from None

    def _optimizer(
        self, model: nn.Module, without_decay: Sequence[str], own_parameters: Sequence[nn.Parameter]
    ) -> torch.optim.Optimizer:
        config, is_adamw = self.config, self.config.optimizer == "AdamW"
        groups: dict[float, list[Tensor]] = {}
        weight_decay = config.weight_decay or 0.0
        for name, parameter in model.named_parameters():
            is_exempt = is_adamw and any(part in name for part in without_decay)
            groups.setdefault(0.0 if is_exempt else weight_decay, []).append(parameter)
        groups.setdefault(weight_decay, []).extend(own_parameters)
        options = {"fused": self._device != "mps", **(ADAMW_DEFAULTS if is_adamw else {}), **config.optimizer_kwargs}
        if config.optimizer == "SGD" and self.scaler.is_enabled():
            options["fused"] = False  # when it skips an overflowing first step, its momentum is left uninitialised
        decayed = [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]
        return getattr(torch.optim, config.optimizer)(decayed, lr=config.lr, **options)

    def _schedule(self, n_steps: int) -> Any:
        name, options = self.config.scheduler, self.config.scheduler_kwargs
        if name == "none":
            if options:
                raise TypeError("there is no --scheduler")
            return None
        if name in _PER_STEP:
            factor = partial(_PER_STEP[name], n_steps=n_steps, **options)
            return lr_scheduler.LambdaLR(self.optimizer, lambda step: factor(step))
        if name == "StepLR":
            options = {"step_size": 1, **options}
        return getattr(lr_scheduler, name)(self.optimizer, **options)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        if most := self.config.max_grad_norm:
            if self.scaler.is_enabled() or not self.optimizer.defaults["fused"]:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.parameters, most)
            else:  # the fused kernel divides as it goes, which saves a pass over every gradient
                norm = _total_norm([p.grad for p in self.parameters if p.grad is not None])
                vars(self.optimizer)["grad_scale"] = ((norm + 1e-6) / most).clamp(min=1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.config.scheduler in _PER_STEP:
            self.schedule.step()

    def end_epoch(self, metrics: dict[str, float]) -> None:
        if self.config.scheduler == "ReduceLROnPlateau":
            assert self.config.scheduler_metric_name is not None
            self.schedule.step(metrics[self.config.scheduler_metric_name])
        elif self.schedule is not None and self.config.scheduler not in _PER_STEP:
            self.schedule.step()

    def state_dict(self) -> dict[str, Any]:
        schedule = None if self.schedule is None else self.schedule.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "schedule": schedule, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        if self.schedule is not None:
            self.schedule.load_state_dict(state["schedule"])


def _total_norm(gradients: list[Tensor]) -> Tensor:
    if not gradients[0].is_cpu:
        return nn.utils.get_total_norm(gradients)
    flat = [gradient.flatten() for gradient in gradients]
    return torch.stack([values @ values for values in flat]).sum().sqrt()  # BLAS is the quicker on a CPU
