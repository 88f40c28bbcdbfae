"""The interface between a method and any host."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from cdplugin.algorithms.arguments import Batch, HeldOut, Outputs, RunStage, TrainingSummary
from cdplugin.causal.protocols import Example
from cdplugin.core.rows import Rows


class Algorithm(nn.Module):
    """Empirical risk minimisation: the mean cross-entropy.

    It is also the base of every other method, which overrides only the hooks that it needs.

    Args:
        train: The training split. A subclass's further keyword-only parameters are its options.

    Attributes:
        requires: Some of "features", "editor", "train_attribute" and "val_attribute". They are checked before
            training, and shown on leaderboards.
        needs: Any further words for leaderboards to show.
        defaults: The flags of run_expt.py that the method trains with, unless others are typed.
        search_space: The ranges that a sweep's search draws the method's options from, written as in a sweep file.
            It may be a static function that gives them for the flags that the sweep fixes.
        has_convex_loss: Whether `loss` keeps no state and is convex in the logits, so that --solver exact can fit
            it on all rows at once. A class that overrides `loss` must say so anew.
        refit_on: The rows that `refit` is given: "half_val", "all_val", or the training rows "left_out"
            by `rows_to_train_on`.

    Example:
        class Smoothed(Algorithm):
            def loss(self, logits, batch):
                return F.cross_entropy(logits, batch.y, label_smoothing=0.1)
    """

    requires: Collection[str] = frozenset()
    needs: tuple[str, ...] = ()
    defaults: ClassVar[dict[str, Any]] = {}
    search_space: ClassVar[Any] = {}
    has_convex_loss: ClassVar[bool] = True
    refit_on: Literal["half_val", "all_val", "left_out"] = "half_val"

    def __init__(self, train: TrainingSummary) -> None:
        super().__init__()

    def build(self, n_features: int) -> None:
        """Assigns modules or parameters of the method's own to `self`. They are optimised with the model."""

    def rows_to_train_on(self, rng: np.random.Generator) -> np.ndarray:
        """The ids of the training rows to train on. An epoch goes round them, and keeps its number of steps."""
        raise NotImplementedError("Only an algorithm that overrides this hook is asked.")

    def prepare(self, run_stage: RunStage) -> None:
        """Comes before training, and again on a resume. It may train earlier stages with `run_stage`."""

    def augment(self, example: Example, rng: np.random.Generator) -> Example:
        """May rewrite a training example's raw input. Runs in loader workers, so it must keep no state."""
        return example

    def views(self, example: Example, rng: np.random.Generator) -> Sequence[Example]:
        """Several inputs for one row, equally many for every row. The first gives the batch its labels."""
        return [self.augment(example, rng)]

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Called once a training batch, and never on other splits."""
        return F.cross_entropy(logits, batch.y)

    def objective(self, out: Outputs, batch: Batch) -> Tensor:
        """What is minimised, for a method that needs more than the logits."""
        return self.loss(out.logits, batch)

    def refit(self, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray | None]:
        """The weight and bias of the last layer to score and save after each epoch. Training keeps its own."""
        return held_out.weight, held_out.bias

    def offsets(self, rows: Rows) -> np.ndarray | None:
        """What `loss` would add to these held-out rows' logits, if anything."""
        return None
