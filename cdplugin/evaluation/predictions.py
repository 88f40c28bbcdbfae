"""The one record that every metric reads."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_softmax

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's outputs for some rows. Metrics are given one, and `run_stage` returns one.

    Attributes:
        id: Each row's id. The members of a counterfactual pair share one.
        y, z, group: The codes of each row's label, attribute value and evaluation group.
        pred: The code of the predicted label.
        logits: Rows × classes, or None in an audit of labels alone.

    Example:
        def error_rate(predictions: Predictions) -> float:
            return float((predictions.pred != predictions.y).mean())
    """

    rows: Rows
    logits: np.ndarray | None  # None where a model gave only labels
    pred: np.ndarray
    offsets: np.ndarray | None = None  # logits + offsets is the corrected output G
    train_weight: np.ndarray | None = None  # reweights the split to the training mix, which G describes

    @classmethod
    def of(cls, rows: Rows, logits: np.ndarray, **correction: np.ndarray | None) -> "Predictions":
        return cls(rows, logits.astype(np.float64), logits.argmax(axis=1), **correction)

    @property
    def id(self) -> np.ndarray:
        return self.rows.id

    @property
    def y(self) -> np.ndarray:
        return self.rows.y

    @property
    def z(self) -> np.ndarray:
        return self.rows.z.codes

    @property
    def group(self) -> np.ndarray:
        return self.rows.group.codes

    @cached_property
    def log_probabilities(self) -> np.ndarray | None:
        return None if self.logits is None else log_softmax(self.logits, axis=1)

    def corrected(self) -> "Predictions | None":
        if self.logits is None or self.offsets is None:
            return None
        return Predictions.of(self.rows, self.logits + self.offsets, train_weight=self.train_weight)

    def scaled(self, temperature: float) -> "Predictions":
        return replace(self, logits=None if self.logits is None else self.logits / temperature)

    def joined(self, other: "Predictions") -> "Predictions":
        """Both sets of rows, as a metric on pairs reads them. They must come from one dataset."""
        logits = None if self.logits is None or other.logits is None else np.vstack([self.logits, other.logits])
        return Predictions(self.rows.followed_by(other.rows), logits, np.concatenate([self.pred, other.pred]))

    def flips(self) -> np.ndarray:
        """For each id seen in two or more contexts, whether any prediction differs."""
        order = np.argsort(self.id, kind="stable")
        ids = self.id[order]
        starts = np.flatnonzero(np.r_[True, ids[1:] != ids[:-1]])

        def varies(values: np.ndarray) -> np.ndarray:
            return np.minimum.reduceat(values[order], starts) != np.maximum.reduceat(values[order], starts)

        if (relabelled := varies(self.y)).any():
            raise UserError(
                f"The label changes within {relabelled.sum():,} pair(s), first at id {ids[starts[relabelled][0]]}. "
                "Flip rate needs pairs that keep their label."
            )
        return varies(self.pred)[varies(self.z)]
