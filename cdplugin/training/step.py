"""The training step that every host shares: from a row's views to the algorithm's loss."""

import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from cdplugin.algorithms.base import Algorithm, Batch, Outputs, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.editors.base import Example
from cdplugin.models.classifier import Classifier, tolerate_single_rows
from cdplugin.training.requirements import edits_inputs, overrides, own_hook, use_of

_ROWS_WATCHED = 32
log = logging.getLogger(__name__)


class Visitor:
    """Gives each visit a random stream of its own, so results depend neither on loader workers nor on resuming."""

    def __init__(self, algorithm: Algorithm, train: TrainingSummary, seed: int) -> None:
        self.edits_inputs, self._seed = edits_inputs(algorithm), seed
        # A twin whose buffers stay on the CPU when the algorithm moves to a GPU, which workers cannot use.
        self._algorithm = copy.copy(algorithm)
        self._algorithm._buffers = dict(algorithm._buffers)
        self._has_views, self.n_views = overrides(type(algorithm), "views"), 1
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
        with torch.random.fork_rng(devices=[], enabled=is_random):
            if is_random:
                torch.default_generator.manual_seed(int(rng.integers(2**63)))
            return [Example(id, transform(x), y, z) for id, x, y, z in views]

    def _views(self, example: Example, rng: np.random.Generator) -> Sequence[Example]:
        views = self._algorithm.views(example, rng) if self._has_views else [self._algorithm.augment(example, rng)]
        if not views or not all(isinstance(view, Example) and view.x is not None for view in views):
            raise UserError(
                "augment must return an Example that has an input, such as example._replace(x=new_input), and views "
                "must return a list of Examples. An editor may give None."
            )
        return views


class Step:
    """An algorithm joined to a model. A host runs the model, and optimises `own_parameters` along with it.

    `count_features` runs the model on one row. It is called only if the algorithm may want features.
    `before_loss` is given each batch's logits and labels.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        model: Classifier,
        count_features: Callable[[], int],
        before_loss: Callable[[Tensor, Tensor], None] = lambda logits, y: None,
    ) -> None:
        self._algorithm, self._model, self._before_loss = algorithm, model, before_loss
        self._objective, build = own_hook(algorithm, "objective"), own_hook(algorithm, "build")
        n_features = None
        if "features" in algorithm.requires or build or own_hook(algorithm, "refit"):
            n_features = count_features()
        elif self._objective:
            with suppress(UserError):  # it may well use the logits alone
                n_features = count_features()
        self.has_features = self._objective is not None and n_features is not None
        self.own_parameters = _built(algorithm, lambda: build(n_features)) if build else []
        own = set(self.own_parameters)
        if idle := [name for name, p in algorithm.named_parameters() if p.requires_grad and p not in own]:
            log.warning("The algorithm's %s is not optimised: only what its build method makes is.", idle[0])

    def outputs(
        self, forward: Callable[[], Tensor], n_views: int, gather: Callable[[Tensor], Tensor] = lambda share: share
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
        by_view = [gather(values)] if n_views == 1 else gather(values.unflatten(0, (-1, n_views))).unbind(1)
        parts = [view.split(widths, dim=1) if self.has_features else (view, None) for view in by_view]
        return Outputs(parts[0][0], parts[0][1], tuple(Outputs(logits, features) for logits, features in parts[1:]))

    def loss(self, out: Outputs, batch: Batch) -> Tensor:
        self._before_loss(out.logits, batch.y)
        if use := use_of(self._algorithm):
            batch = use.batch(batch)
        loss = self._objective(out, batch) if self._objective else self._algorithm.loss(out.logits, batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise UserError(
                f"The {'objective' if self._objective else 'loss'} of {type(self._algorithm).__name__} must return one "
                "tensor that holds a single number and has a gradient. Take the mean over rows, and do not detach it."
            )
        return loss


def _built(algorithm: Algorithm, build: Callable[[], object]) -> list[nn.Parameter]:
    """The parameters that `build` adds to the algorithm."""
    before, names_before = set(algorithm.parameters()), set(vars(algorithm))
    returned = build()
    own = [parameter for parameter in algorithm.parameters() if parameter not in before]
    if returned is not None and not own:
        raise UserError("build must assign its modules to self, so that they are saved with the run.")
    for name in vars(algorithm).keys() - names_before:
        modules = [leaf for leaf in tree_leaves(vars(algorithm)[name]) if isinstance(leaf, nn.Module)]
        if not set(nn.ModuleList(modules).parameters()) <= {*before, *own}:
            raise UserError(f"build must make {name} an nn.ModuleList or nn.ModuleDict, or it would never train.")
    tolerate_single_rows(algorithm)
    return own
