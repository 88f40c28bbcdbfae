"""95% intervals for one model's metrics: how much they owe to the sample of test rows.

None is a bootstrap, which repeats the bias of a minimum or of an absolute correlation.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from cdplugin.core.rows import Groups
from cdplugin.evaluation.correlations import Correlations
from cdplugin.evaluation.metrics import group_accuracies
from cdplugin.evaluation.predictions import Predictions

TAIL = 0.025
INTERVALS_VERSION = 2  # a summary without this number holds bootstrap intervals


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


def effective_size(ids: np.ndarray) -> float:
    """Kish's, as if the rows that share an id always agreed."""
    return len(ids) ** 2 / max(int((np.unique(ids, return_counts=True)[1] ** 2).sum()), 1)


def exact_bounds(share: Any, n: Any, tail: float = TAIL) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's bounds. Each misses with a probability of at most `tail`."""
    right, wrong = share * n, (1 - share) * n
    low = np.where(right > 0, betaincinv(right, wrong + 1, tail), 0.0)
    high = np.where(wrong > 0, betaincinv(right + 1, wrong, 1 - tail), 1.0)
    return low, high


def intervals(
    predictions: Predictions, pairs: Predictions | None = None, correlations: Correlations | None = None
) -> dict[str, Any]:
    groups, accuracies = predictions.rows.groups, group_accuracies(predictions)
    reported = np.flatnonzero(~np.isnan(accuracies))
    sizes = _independent_rows(groups, predictions.id)[reported]
    average = (predictions.pred == predictions.y).mean()
    correlations = correlations or Correlations(predictions)
    result = {
        "acc_avg": [float(end) for end in exact_bounds(average, effective_size(predictions.id))],
        **_of_groups([groups.names[g] for g in reported], accuracies[reported], sizes),
        "corr_within_y": correlations.intervals(TAIL),
        "corr_within_y_largest": correlations.interval_of_largest(TAIL),
    }
    if pairs is not None:
        flips = pairs.flips()
        result["flip_rate"] = wilson(int(flips.sum()), len(flips))
    return result


def intervals_of(summary: Mapping[str, Any]) -> dict[str, Any]:
    """A summary's intervals. Where it has none, or bootstrap ones, those that its counts allow."""
    if summary.get("intervals_version") == INTERVALS_VERSION:
        return summary["intervals"]
    names = [name for name, n in summary["count_by_group"].items() if n]
    accuracies, sizes = (np.array([summary[key][name] for name in names]) for key in ("acc_by_group", "count_by_group"))
    result = {"acc_avg": [float(end) for end in exact_bounds(summary["acc_avg"], summary["n"])]}
    result |= _of_groups(names, accuracies, sizes)
    if summary.get("n_pairs"):
        result["flip_rate"] = wilson(round(summary["flip_rate"] * summary["n_pairs"]), summary["n_pairs"])
    return result


def _of_groups(names: list[str], accuracies: np.ndarray, sizes: np.ndarray) -> dict[str, Any]:
    """The worst group's lower bound fails only if one group's does, but its upper bound if any group's does."""
    if not names:
        return {"acc_wg": [np.nan, np.nan], "acc_by_group": {}}
    low, high = exact_bounds(accuracies, sizes)
    _, jointly_high = exact_bounds(accuracies, sizes, TAIL / len(names))
    return {
        "acc_wg": [float(low.min()), float(jointly_high.min())],
        "acc_by_group": dict(zip(names, np.column_stack([low, high]).tolist(), strict=True)),
    }


def _independent_rows(groups: Groups, ids: np.ndarray) -> np.ndarray:
    """Kish's effective size of each group, as if the rows that share an id were always right or wrong together."""
    distinct, unit = np.unique(ids, return_inverse=True)
    if len(distinct) == len(ids):
        return groups.sizes()
    cells, n_rows = np.unique(groups.group * len(distinct) + unit[groups.row], return_counts=True)
    squares = np.bincount(cells // len(distinct), n_rows**2, len(groups.names))
    return groups.sizes() ** 2 / np.maximum(squares, 1)
