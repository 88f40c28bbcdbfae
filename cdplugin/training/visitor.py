"""From a training row to the inputs that the algorithm makes of it, in a loader's workers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core.errors import UserError
from cdplugin.editors.base import Example
from cdplugin.training.requirements import edits_inputs, overrides, use_of

_ROWS_WATCHED = 32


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
        if any(np.ndim(y) or y % 1 for y in (view.y for view in views) if y is not None):
            raise UserError("An Example's y is one class. For soft labels, as in mixup, use the hook mix_batch.")
        return views
