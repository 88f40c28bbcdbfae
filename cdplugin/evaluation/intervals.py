"""95% intervals for one model's metrics: how much they owe to the sample of test rows.

None is a bootstrap, which repeats the bias of a minimum or of an absolute correlation.
"""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from scipy.special import betaincinv, ndtri

from cdplugin.evaluation.copies import Copies
from cdplugin.evaluation.correlations import Correlations
from cdplugin.evaluation.metrics import group_accuracies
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


def wilson(successes: float, n: float) -> list[float]:
    """`n` may be an effective size, and so need not be whole."""
    if not n:
        return [np.nan, np.nan]
    z = float(ndtri(1 - TAIL))
    centre, reach = successes + z**2 / 2, z * (successes * (n - successes) / n + z**2 / 4) ** 0.5
    return [
        (centre - reach) / (n + z**2) if successes else 0.0,
        (centre + reach) / (n + z**2) if successes < n else 1.0,
    ]


def effective_size(rows: np.ndarray, outcome: np.ndarray, ids: np.ndarray, copies: Copies | None) -> float:
    """Of some rows, given the outcome of each. Rows that share an id are taken always to agree, as by Kish."""
    by_id = len(rows) ** 2 / max(int((np.unique(ids[rows], return_counts=True)[1] ** 2).sum()), 1)
    return by_id if copies is None else min(by_id, copies.effective_size(rows, outcome))


def flip_interval(flips: Flips, ids: np.ndarray, copies: Copies | None) -> list[float]:
    n = effective_size(flips.first_row, flips.is_flipped, ids, copies)
    return wilson(flips.rate * n, n)


def exact_bounds(share: Any, n: Any, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's bounds. Each misses with a probability of at most `tail`."""
    right, wrong = share * n, (1 - share) * n
    low = np.where(right > 0, betaincinv(right, wrong + 1, tail), 0.0)
    high = np.where(wrong > 0, betaincinv(right + 1, wrong, 1 - tail), 1.0)
    return low, high


def intervals(
    predictions: Predictions, pairs: Predictions | None = None, correlations: Correlations | None = None
) -> Intervals:
    groups, accuracies = predictions.rows.groups, group_accuracies(predictions)
    reported, is_right = np.flatnonzero(~np.isnan(accuracies)), predictions.pred == predictions.y
    members = np.split(groups.row[np.argsort(groups.group, kind="stable")], groups.sizes().cumsum())

    def size_of(rows: np.ndarray) -> float:
        return effective_size(rows, is_right[rows], predictions.id, predictions.copies)

    sizes = np.array([size_of(members[g]) for g in reported])
    correlations = correlations or Correlations(predictions)
    result: Intervals = {
        "acc_avg": [float(end) for end in exact_bounds(is_right.mean(), size_of(np.arange(len(is_right))))],
        **_of_groups([groups.names[g] for g in reported], accuracies[reported], sizes),
        "corr_within_y": correlations.intervals(TAIL),
        "corr_within_y_largest": correlations.interval_of_largest(TAIL),
    }
    if pairs is not None:
        result["flip_rate"] = flip_interval(pairs.flips(), pairs.id, pairs.copies)
    return result


def intervals_of_counts(summary: Mapping[str, Any]) -> Intervals:
    names = [name for name, n in summary["count_by_group"].items() if n]
    accuracies, sizes = (np.array([summary[key][name] for name in names]) for key in ("acc_by_group", "count_by_group"))
    result: Intervals = {"acc_avg": [float(end) for end in exact_bounds(summary["acc_avg"], summary["n"])]}
    result |= _of_groups(names, accuracies, sizes)
    if summary.get("n_pairs"):
        result["flip_rate"] = wilson(round(summary["flip_rate"] * summary["n_pairs"]), summary["n_pairs"])
    return result


def _of_groups(names: list[str], accuracies: np.ndarray, sizes: np.ndarray) -> Intervals:
    """The worst group's lower bound fails only if one group's does, but its upper bound if any group's does."""
    if not names:
        return {"acc_wg": [np.nan, np.nan], "acc_by_group": {}}
    low, high = exact_bounds(accuracies, sizes)
    _, jointly_high = exact_bounds(accuracies, sizes, TAIL / len(names))
    return {
        "acc_wg": [float(low.min()), float(jointly_high.min())],
        "acc_by_group": dict(zip(names, np.column_stack([low, high]).tolist(), strict=True)),
    }
