"""95% intervals for one model's metrics: how much they owe to the sample of test rows.

None is a bootstrap, which repeats the bias of a minimum or of an absolute correlation.
"""

from typing import TypedDict

import numpy as np
from scipy.special import betaincinv, ndtri

from cdplugin.evaluation.copies import Copies
from cdplugin.evaluation.correlations import Correlations
from cdplugin.evaluation.predictions import Flips, Predictions

TAIL = 0.025
Interval = list[float]  # its two ends


class Intervals(TypedDict, total=False):
    """Each under its figure's key."""

    acc_avg: Interval
    acc_wg: Interval
    acc_wc: Interval
    acc_by_group: dict[str, Interval]
    flip_rate: Interval
    corr_within_y: dict[str, Interval]
    corr_within_y_debiased: dict[str, Interval]
    corr_within_y_largest: Interval
    demographic_parity: Interval
    equalized_odds: Interval


def intervals(
    predictions: Predictions, pairs: Predictions | None = None, correlations: Correlations | None = None
) -> Intervals:
    found, correlations = accuracy_intervals(predictions), correlations or Correlations(predictions)
    found["corr_within_y"] = correlations.intervals(TAIL)
    found["corr_within_y_largest"] = correlations.interval_of_largest(TAIL)
    if pairs is not None:
        found["flip_rate"] = flip_interval(pairs.flips(), pairs.id, pairs.copies)
    if correlations.are_biased:
        found["corr_within_y_debiased"] = found["corr_within_y"]
    return found


def accuracy_intervals(predictions: Predictions) -> Intervals:
    groups, accuracies, is_right = predictions.rows.groups, predictions.group_accuracies, predictions.is_right
    members = np.split(groups.row[np.argsort(groups.group, kind="stable")], groups.sizes().cumsum())

    def size_of(rows: np.ndarray) -> float:
        return effective_size(rows, is_right[rows], predictions.id, predictions.copies)

    by_group = {groups.names[g]: (accuracies[g], size_of(members[g])) for g in np.flatnonzero(~np.isnan(accuracies))}
    return of_accuracies(is_right.mean(), size_of(np.arange(len(is_right))), by_group)


def weighted_interval(share: float, weight: np.ndarray) -> Interval:
    """For a weighted mean of right answers, whose rows are worth as many as Kish's rule says."""
    return list(map(float, exact_bounds(min(share, 1.0), weight.sum() ** 2 / (weight @ weight))))


def of_accuracies(average: float, n: float, by_group: dict[str, tuple[float, float]]) -> Intervals:
    """`by_group` has each group's accuracy and size.

    The worst group's lower bound fails only if one group's does, but its upper bound if any group's does.
    """
    found: Intervals = {"acc_avg": list(map(float, exact_bounds(average, n))), "acc_wg": [np.nan, np.nan]}
    accuracies, sizes = np.reshape(list(by_group.values()), (-1, 2)).T
    low, high = exact_bounds(accuracies, sizes)
    if by_group:
        _, jointly_high = exact_bounds(accuracies, sizes, TAIL / len(by_group))
        found["acc_wg"] = [float(low.min()), float(jointly_high.min())]
    found["acc_by_group"] = dict(zip(by_group, np.column_stack([low, high]).tolist(), strict=True))
    return found


def flip_interval(flips: Flips, ids: np.ndarray, copies: Copies | None) -> Interval:
    n = effective_size(flips.first_row, flips.is_flipped, ids, copies)
    return wilson(flips.rate * n, n)


def exact_bounds(share: float | np.ndarray, n: float | np.ndarray, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's bounds. Each misses with a probability of at most `tail`."""
    right, wrong = share * n, (1 - share) * n
    low = np.where(right > 0, betaincinv(right, wrong + 1, tail), 0.0)
    high = np.where(wrong > 0, betaincinv(right + 1, wrong, 1 - tail), 1.0)
    return low, high


def wilson(successes: float, n: float) -> Interval:
    """`n` may be an effective size, and so need not be whole, as it must for SciPy's."""
    if not n:
        return [np.nan, np.nan]
    return list(map(float, wilson_bounds(np.array(successes / n), np.array(n))))


def wilson_bounds(share: np.ndarray, n: np.ndarray, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
    z = ndtri(1 - tail)
    centre, reach = share * n + z**2 / 2, z * np.sqrt(n * share * (1 - share) + z**2 / 4)
    low, high = (centre - reach) / (n + z**2), (centre + reach) / (n + z**2)
    return np.where(share > 0, low, 0.0), np.where(share < 1, high, 1.0)


def effective_size(rows: np.ndarray, outcome: np.ndarray, ids: np.ndarray, copies: Copies | None) -> float:
    """Of some rows, given the outcome of each. Rows that share an id are taken always to agree, as by Kish."""
    by_id = len(rows) ** 2 / max(int((np.unique(ids[rows], return_counts=True)[1] ** 2).sum()), 1)
    return by_id if copies is None else min(by_id, copies.effective_size(rows, outcome))
