"""Whether a cue is tied to a class, and whether a model errs more where cue and label disagree.

They disagree on a row that has the cue and another label, and on a row that has the class and lacks the cue.
Errors are compared within each class, so a class that is merely harder does not count.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.signal import convolve
from scipy.stats import hypergeom

Matrix: TypeAlias = np.ndarray | sparse.sparray


class Counts(NamedTuple):
    """Rows and errors by class: `with_cue` and `errors_with_cue` are cues × classes."""

    sizes: np.ndarray
    errors: np.ndarray
    with_cue: np.ndarray
    errors_with_cue: np.ndarray

    @classmethod
    def of(cls, has_cue: Matrix, y: np.ndarray, is_wrong: np.ndarray, n_classes: int) -> "Counts":
        """`has_cue` is rows × cues."""

        def by_class(weights: np.ndarray) -> np.ndarray:
            in_class = sparse.csr_array((weights, (y, np.arange(len(y)))), (n_classes, len(y)))
            return sparse.csr_array(in_class @ has_cue).toarray().T.round().astype(np.int64)

        sizes, errors = np.bincount(y, minlength=n_classes), np.bincount(y[is_wrong], minlength=n_classes)
        return cls(sizes, errors, by_class(np.ones(len(y))), by_class(is_wrong.astype(float)))

    def ties(self) -> np.ndarray:
        """For each cue and class, a z-score for the cue being commoner in that class than in the others."""
        expected, variance = _drawn(self.sizes.sum(), self.sizes, self.with_cue.sum(axis=1, keepdims=True))
        return _z_score(self.with_cue - expected, variance)

    def leanings(self, tied_class: np.ndarray) -> np.ndarray:
        """For each cue, Cochran, Mantel and Haenszel's z-score for more errors where it disagrees with the label."""
        expected, variance = _drawn(self.sizes, self.errors, self.with_cue)
        sign = np.where(np.arange(len(self.sizes)) == tied_class[:, None], -1, 1)
        return _z_score((sign * (self.errors_with_cue - expected)).sum(axis=1), variance.sum(axis=1))

    def p_value(self, cue: int, tied_class: int) -> float:
        """Exact and one-sided. It is the larger of the two tests', since a shortcut must pass both.

        A model leans on whatever was tied to the label in its training rows by chance, so the second is not enough.
        """
        with_cue, wrong = self.with_cue[cue], self.errors_with_cue[cue]
        of_tie = hypergeom.sf(with_cue[tied_class] - 1, self.sizes.sum(), self.sizes[tied_class], with_cue.sum())
        is_tied = np.arange(len(self.sizes)) == tied_class
        n_disagreeing = np.where(is_tied, self.sizes - with_cue, with_cue)
        chances = np.ones(1)  # of each number of errors among the disagreeing rows, if the cue did not matter
        for size, errors, n in zip(self.sizes, self.errors, n_disagreeing, strict=True):
            if errors and n:
                chances = convolve(chances, hypergeom.pmf(np.arange(min(errors, n) + 1), size, errors, n))
        seen = np.where(is_tied, self.errors - wrong, wrong).sum()
        return float(np.clip(max(of_tie, chances[seen:].sum()), 0, 1))


def holm(p_values: np.ndarray) -> np.ndarray:
    """Adjusted for the number of tests, so that any false finding is as rare as one would be in a single test."""
    order, adjusted = np.argsort(p_values, kind="stable"), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1)


def _drawn(total: np.ndarray, marked: np.ndarray, n: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of the marked rows among `n` that are drawn without replacement."""
    share = marked / np.maximum(total, 1)
    return n * share, n * share * (1 - share) * (total - n) / np.maximum(total - 1, 1)


def _z_score(excess: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.divide(excess, np.sqrt(variance), out=np.zeros_like(excess), where=variance > 0)
