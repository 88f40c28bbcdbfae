"""The one record that every metric reads, and the flips among its rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Rows
from cdplugin.evaluation.copies import Copies


class Flips(NamedTuple):
    """The examples that were seen in two or more versions. One that no editor changed cannot flip, and is left out."""

    first_row: np.ndarray
    is_flipped: np.ndarray  # whether any two of its predictions differ

    @classmethod
    def among(cls, example: np.ndarray, version: np.ndarray, pred: np.ndarray) -> "Flips":
        """Each argument has a code for each row."""
        _, first_row, unit = np.unique(example, return_index=True, return_inverse=True)

        def varies(values: np.ndarray) -> np.ndarray:
            return np.bincount(unit, values != values[first_row][unit], len(first_row)) > 0

        counts = varies(version)
        return cls(first_row[counts], varies(pred)[counts])

    @property
    def rate(self) -> float:
        return float(self.is_flipped.mean()) if len(self.is_flipped) else np.nan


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
    example: np.ndarray | None = None  # with an editor: what a row and its edits share, or -1 where nothing changed
    copies: Copies | None = None  # where an audit knows the texts

    @classmethod
    def of(cls, rows: Rows, logits: np.ndarray, **optional: Any) -> "Predictions":
        return cls(rows, logits.astype(np.float64), logits.argmax(axis=1), **optional)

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
    def is_right(self) -> np.ndarray:
        return self.pred == self.y

    @cached_property
    def group_accuracies(self) -> np.ndarray:
        """NaN for a group that is empty or under the minimum size."""
        groups = self.rows.groups
        return np.where(groups.sizes() >= self.rows.min_group_size, groups.means(self.is_right), np.nan)

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        return log_softmax(self.logits, axis=1)

    @property
    def losses(self) -> np.ndarray:
        return -self.log_probabilities[np.arange(len(self.y)), self.y]

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.exp(self.log_probabilities[np.arange(len(self.y)), self.pred])

    @property
    def label_probabilities(self) -> np.ndarray:
        """For a model that gave only labels, 1 or 0."""
        return self.is_right.astype(float) if self.logits is None else np.exp(-self.losses)

    def corrected(self) -> "Predictions | None":
        if self.logits is None or self.offsets is None:
            return None
        return Predictions.of(self.rows, self.logits + self.offsets)

    def joined(self, other: "Predictions") -> "Predictions":
        """Both sets of rows, as a metric on pairs reads them. They must come from one dataset."""
        logits = None if self.logits is None or other.logits is None else np.vstack([self.logits, other.logits])
        example = None if self.example is None or other.example is None else np.r_[self.example, other.example]
        return Predictions(self.rows.followed_by(other.rows), logits, np.r_[self.pred, other.pred], example=example)

    def flips(self) -> Flips:
        """Of a row and its edits, or without an editor, of the rows that share an id and differ in their context."""
        if self.example is not None:
            return Flips.among(self.example, np.where(self.example < 0, -1, np.arange(len(self.pred))), self.pred)
        if len(relabelled := Flips.among(self.id, self.y, self.y).first_row):
            raise UserError(
                f"The label changes within {len(relabelled):,} pair(s), first at id {self.id[relabelled[0]]}. "
                "Flip rate needs pairs that keep their label."
            )
        return Flips.among(self.id, self.z, self.pred)
