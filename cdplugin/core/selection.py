"""The one rule by which an epoch, a penalty, a draw or a method is chosen."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Candidate = TypeVar("Candidate")
Score = float | None  # None is how a stored result spells NaN
Scores = tuple[Score, float]  # with the average accuracy on the same rows
Rank = tuple[float, float]


@dataclass(frozen=True)
class Selection:
    """The best score wins, and NaN is worse than any number.

    Average accuracy, where there is one, breaks a tie. After that the earlier candidate wins.
    """

    lower_is_better: bool = False

    def best(self, candidates: Iterable[Candidate], scores_of: Callable[[Candidate], Score | Scores]) -> Candidate:
        def rank(candidate: Candidate) -> Rank:
            scores = scores_of(candidate)
            return self.rank(*scores) if isinstance(scores, tuple) else self.rank(scores)

        return max(candidates, key=rank)

    def rank(self, score: Score, accuracy: float = 0.0) -> Rank:
        """A key to sort by, in which higher is better."""
        if score is None or math.isnan(score):
            return -math.inf, accuracy
        return (-score if self.lower_is_better else score), accuracy


def mean_scores(seeds: Iterable[Scores]) -> tuple[float, float]:
    """NaN in any seed makes the mean NaN. It is rounded, so that equal sums tie."""
    score, accuracy = np.array(list(seeds), float).mean(axis=0).round(12).tolist()
    return score, accuracy
