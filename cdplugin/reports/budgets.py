"""Budgets of attribute labels. A board keeps methods apart by the labels that they really used."""

from collections.abc import Mapping
from typing import NamedTuple


class Budget(NamedTuple):
    """The larger of two budgets sorts first."""

    rank: tuple[int, int]
    words: str

    @property
    def heading(self) -> str:
        return f"With {self.words}"


FOR_TRAINING = Budget((0, 0), "attribute labels for training")
FOR_VALIDATION = Budget((1, 0), "attribute labels for validation only")
NO_LABELS = Budget((3, 0), "no attribute labels")
DOMAINS = Budget((4, 0), "domain labels")
NOT_STATED = Budget((5, 0), "labels that the source does not state")


def budget_of(used: Mapping[str, int], n_rows: Mapping[str, int]) -> Budget:
    """Both are by split."""
    total = used["train"] + used["val"]
    if not total:
        return NO_LABELS
    if used["train"] >= n_rows["train"]:
        return FOR_TRAINING
    if not used["train"] and used["val"] >= n_rows["val"]:
        return FOR_VALIDATION
    return Budget((2, -total), f"{total:,} attribute labels")
