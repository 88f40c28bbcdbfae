"""WILDS's optimisers and schedules, fused where torch allows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cdplugin.core.devices import is_launched
from cdplugin.core.errors import UserError
from cdplugin.core.options import PER_STEP_SCHEDULES
from cdplugin.core.patches import ADAMW_DEFAULTS
from cdplugin.runs.config import RunConfig

_LARGE_TABLE = 2**20  # numbers in an embedding


class Optimization:
    """The optimiser, schedule, clipping and loss scale of a model and of its algorithm's `own` parameters.

    Under AdamW, the model's parameters whose names hold one of `spared` do not decay.
    """

    def __init__(
        self, model: nn.Module, config: RunConfig, n_steps: int, spared: Sequence[str] = (), own: Sequence[Tensor] = ()
    ) -> None:
        self.config, self.parameters = config, [*model.parameters(), *own]
        device, is_adamw = self.parameters[0].device.type, config.optimizer == "AdamW"
        self.scaler = torch.amp.GradScaler(device, enabled=config.precision == "fp16")
        decay, by_decay = config.weight_decay or 0.0, defaultdict[float, list[Tensor]](list)
        for name, parameter in model.named_parameters():
            by_decay[0.0 if is_adamw and any(part in name for part in spared) else decay].append(parameter)
        by_decay[decay] += own
        groups = [{"params": parameters, "weight_decay": decay} for decay, parameters in by_decay.items()]
        options = {"fused": device != "mps", **(ADAMW_DEFAULTS if is_adamw else {}), **config.optimizer_kwargs}
        if config.optimizer == "SGD" and self.scaler.is_enabled():
            options["fused"] = False  # when it skips an overflowing first step, its momentum is left uninitialised
        try:
            self.optimizer = getattr(torch.optim, config.optimizer)(groups, lr=config.lr, **options)
            self.schedule = _schedule(config.scheduler, self.optimizer, n_steps, **config.scheduler_kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"--optimizer_kwargs or --scheduler_kwargs do not fit: {error}.") from None
        is_alone_on_a_cpu = device == "cpu" and not is_launched()  # sparse gradients make a GPU wait
        keeps_zeros = options["fused"]  # others may use a gradient's memory as scratch
        self._zeros = _with_sparse_gradients(model) if is_alone_on_a_cpu and keeps_zeros else {}

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        gradients = [p.grad.coalesce() if p.grad.is_sparse else p.grad for p in self.parameters if p.grad is not None]
        with self._as_dense():
            self._update(gradients)
        self.optimizer.zero_grad()
        if self.config.scheduler in PER_STEP_SCHEDULES:
            self.schedule.step()

    @contextmanager
    def _as_dense(self) -> Iterator[None]:
        """The optimiser sees whole tables, so momentum and decay act on every row as they always do."""
        written = []
        for table, zeros in self._zeros.items():
            if table.grad is not None and table.grad.is_sparse:  # a table that another layer shares has a dense one
                rows = table.grad.coalesce()
                table.grad = zeros.index_copy_(0, rows.indices()[0], rows.values())
                written.append((zeros, rows.indices()[0]))
        yield
        for zeros, rows in written:
            zeros.index_fill_(0, rows, 0)

    def _update(self, gradients: list[Tensor]) -> None:
        if most := self.config.max_grad_norm:
            if self.scaler.is_enabled() or not self.optimizer.defaults["fused"]:
                self.scaler.unscale_(self.optimizer)
                nn.utils.clip_grad_norm_(self.parameters, most)
            else:  # the fused kernel divides as it goes, which saves a pass over every gradient
                norm = _total_norm(gradients)
                self.optimizer.grad_scale = ((norm + 1e-6) / most).clamp(min=1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        if self.config.scheduler_metric_name:
            self.schedule.step(metrics[self.config.scheduler_metric_name])
        elif self.schedule and self.config.scheduler not in PER_STEP_SCHEDULES:
            self.schedule.step()

    def is_finite(self) -> bool:
        return bool(torch.stack([parameter.detach().sum() for parameter in self.parameters]).isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        schedule = self.schedule and self.schedule.state_dict()
        return {"optimizer": self.optimizer.state_dict(), "schedule": schedule, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        if self.schedule:
            self.schedule.load_state_dict(state["schedule"])


def _with_sparse_gradients(model: nn.Module) -> dict[Tensor, Tensor]:
    """A batch touches few rows of a vocabulary. Each large table gets one matrix of zeros that all steps reuse."""
    tables = [one for one in model.modules() if type(one) is nn.Embedding and one.weight.numel() >= _LARGE_TABLE]
    for table in tables:
        table.sparse = True
    return {table.weight: torch.zeros_like(table.weight) for table in tables}


def _schedule(name: str, optimizer: torch.optim.Optimizer, n_steps: int, /, **options: Any) -> Any:
    if name == "none":
        if options:
            raise TypeError("there is no --scheduler")
        return None
    if name in PER_STEP_SCHEDULES:
        from transformers import get_scheduler

        n_warmup_steps = options.pop("num_warmup_steps", 0)
        return get_scheduler(name.removesuffix("_schedule_with_warmup"), optimizer, n_warmup_steps, n_steps, options)
    if name == "StepLR":
        options.setdefault("step_size", 1)
    return getattr(torch.optim.lr_scheduler, name)(optimizer, **options)


def _total_norm(gradients: list[Tensor]) -> Tensor:
    if not gradients[0].is_cpu:
        return nn.utils.get_total_norm(gradients)
    flat = [(gradient.values() if gradient.is_sparse else gradient).flatten() for gradient in gradients]
    return torch.stack([values @ values for values in flat]).sum().sqrt()  # BLAS is the quicker on a CPU
