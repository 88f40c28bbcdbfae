"""The training step that every host shares: from a row's views to the algorithm's loss."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cdplugin.algorithms.base import Algorithm, Batch, Outputs, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.editors.base import Example
from cdplugin.models.base import Classifier, tolerate_single_rows
from cdplugin.training.hooks import edits_inputs, own_hook, use_of

_ROWS_WATCHED = 32


class Visitor:
    """Gives each visit a random stream of its own, so results depend neither on loader workers nor on resuming."""

    def __init__(self, algorithm: Algorithm, train: TrainingSummary, seed: int) -> None:
        self.edits_inputs = edits_inputs(algorithm)
        self._algorithm, self._seed = _on_the_cpu(algorithm), seed
        self._has_views = own_hook(algorithm, "views") is not None
        self.n_views = 1
        if self._has_views:
            self.n_views = len(self._views(next(train.examples()), np.random.default_rng(0)))
        if self.edits_inputs and (use := use_of(algorithm)):  # a loader's workers could not tell what they saw
            for example in train.examples(step=max(1, len(train.id) // _ROWS_WATCHED)):
                self._views(use.example(example), np.random.default_rng(example.id))

    def visit(
        self, example: Example, epoch: int, position: int, transform: Callable[[Any], Any], is_random: bool
    ) -> list[Example]:
        """`is_random` says whether `transform` draws from torch's stream."""
        rng = np.random.Generator(np.random.PCG64([self._seed, epoch, position, 1]))
        views = self._views(example, rng)
        if len(views) != self.n_views:
            raise UserError(
                f"views must give equally many inputs for every row, but gave {self.n_views} for the first and "
                f"{len(views)} for row {example.id}. Where a row has no edit, give the example itself."
            )
        if not is_random:
            return [Example(id, transform(x), y, z) for id, x, y, z in views]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return [Example(id, transform(x), y, z) for id, x, y, z in views]

    def _views(self, example: Example, rng: np.random.Generator) -> Sequence[Example]:
        if not self._has_views:
            augmented = self._algorithm.augment(example, rng)
            if not isinstance(augmented, tuple):
                raise UserError("augment must return an Example, such as example._replace(x=new_input).")
            return [augmented]
        views = self._algorithm.views(example, rng)
        if not views or not all(isinstance(view, Example) and view.x is not None for view in views):
            raise UserError("views must return a list of Examples that each have an input. An editor may give None.")
        return views


def _on_the_cpu(algorithm: Algorithm) -> Algorithm:
    """A twin whose buffers stay on the CPU when the algorithm moves to a GPU, which workers cannot use."""
    twin = copy.copy(algorithm)
    twin._buffers = dict(algorithm._buffers)
    return twin


log = logging.getLogger(__name__)


class Step:
    """An algorithm joined to a model. A host runs the model, and optimises `own_parameters` along with it.

    `count_features` runs the model on one row. It is called only if the algorithm may want features.
    """

    def __init__(self, algorithm: Algorithm, model: Classifier, count_features: Callable[[], int]) -> None:
        self._algorithm, self._model = algorithm, model
        self._objective, build = own_hook(algorithm, "objective"), own_hook(algorithm, "build")
        self._n_features = None
        if "features" in algorithm.requires or build or own_hook(algorithm, "refit"):
            self._n_features = count_features()
        elif self._objective:
            with suppress(UserError):  # it may well use the logits alone
                self._n_features = count_features()
        self.has_features = self._objective is not None and self._n_features is not None
        self.own_parameters = self._built(build) if build else []
        self._warn_of_idle_parameters()

    def outputs(
        self, forward: Callable[[], Tensor], n_views: int, gather: Callable[[Tensor], Tensor] | None = None
    ) -> Outputs:
        """`forward` runs the model on a batch in which each row's views follow one another.

        `gather` turns this process's rows into the whole batch's.
        """
        if self.has_features:
            logits, features = self._model.with_features(forward)
            widths = [logits.shape[1], features.shape[1]]
            values = torch.cat([logits.float(), features.float()], dim=1)
        else:
            values = forward().float()
        by_row = values if n_views == 1 else values.unflatten(0, (-1, n_views))
        if gather:
            by_row = gather(by_row)
        by_view = [by_row] if n_views == 1 else by_row.unbind(1)
        parts = [view.split(widths, dim=1) if self.has_features else (view, None) for view in by_view]
        return Outputs(parts[0][0], parts[0][1], tuple(Outputs(logits, features) for logits, features in parts[1:]))

    def loss(self, out: Outputs, batch: Batch) -> Tensor:
        if use := use_of(self._algorithm):
            batch = use.batch(batch)
        loss = self._objective(out, batch) if self._objective else self._algorithm.loss(out.logits, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError(
                f"The {'objective' if self._objective else 'loss'} of {type(self._algorithm).__name__} must return one "
                "tensor that holds a single number and has a gradient. Take the mean over rows, and do not detach it."
            )
        return loss

    def _built(self, build: Callable[[int | None], object]) -> list[nn.Parameter]:
        before, names_before = set(self._algorithm.parameters()), set(vars(self._algorithm))
        returned = build(self._n_features)
        own = [parameter for parameter in self._algorithm.parameters() if parameter not in before]
        if returned is not None and not own:
            raise UserError("build must assign its modules to self, so that they are saved with the run.")
        for name, value in vars(self._algorithm).items():
            if name not in names_before and not _parameters_in(value) <= {*before, *own}:
                raise UserError(f"build must make {name} an nn.ModuleList or nn.ModuleDict, or it would never train.")
        tolerate_single_rows(self._algorithm)
        return own

    def _warn_of_idle_parameters(self) -> None:
        own = set(self.own_parameters)
        idle = [name for name, p in self._algorithm.named_parameters() if p.requires_grad and p not in own]
        if idle:
            log.warning("The algorithm's %s is not optimised: only what its build method makes is.", idle[0])


def _parameters_in(value: object) -> set[nn.Parameter]:
    """Of the modules in a plain list or dict."""
    items = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(items, list | tuple):
        return set()
    return {parameter for item in items if isinstance(item, nn.Module) for parameter in item.parameters()}
