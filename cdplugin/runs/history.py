"""A run's scores epoch by epoch, and the choice of the best."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch

from cdplugin.core.selection import Selection
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import Epoch, L2Search
from cdplugin.runs.scoring import Logits

log = logging.getLogger(__name__)


@dataclass
class History:
    """Every finished epoch's scores, and the logits of the best and the latest."""

    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = -1
    best_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    last_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    train_seconds: float = 0.0
    l2: L2Search | None = None
    requires: list[str] = field(default_factory=list)  # the algorithm's, with what it was seen to read

    @property
    def best_score(self) -> float:
        score = self.epochs[self.best_epoch]["val_score"]
        return np.nan if score is None else score

    def would_be_best(self, validation: Summary, config: RunConfig) -> bool:
        if not self.epochs:
            return True
        rank, best = Selection(config.val_metric_decreasing).rank, self.epochs[self.best_epoch]["splits"]["val"]
        return rank(flat(validation)[config.val_metric], validation["acc_avg"]) > rank(self.best_score, best["acc_avg"])

    def add(self, summaries: dict[str, Summary], logits: Logits, config: RunConfig) -> bool:
        """Whether this epoch is the best so far."""
        is_best, score = self.would_be_best(summaries["val"], config), flat(summaries["val"])[config.val_metric]
        self.epochs.append({"epoch": len(self.epochs), "val_score": score, "splits": summaries})
        self.last_logits = {split: torch.from_numpy(values) for split, values in logits.items()}
        if is_best:
            self.best_epoch, self.best_logits = len(self.epochs) - 1, self.last_logits
        return is_best

    def note_requires(self, requires: Collection[str]) -> None:
        self.requires = sorted({*self.requires, *requires})

    def log_tie(self, metric: str) -> None:
        if len(self.epochs) > 1 and all(entry["val_score"] == self.best_score for entry in self.epochs):
            log.warning(
                f"Validation {metric} is the same in every epoch, as happens when a group is tiny or is never learned. "
                "The tie goes to the highest average accuracy, and then to the earliest epoch."
            )
