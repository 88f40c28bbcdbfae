"""95% intervals for one model's metrics: how much they owe to the sample of test rows."""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from cdplugin.evaluation import metrics
from cdplugin.evaluation.predictions import Predictions

N_REPLICATES = 1000
_MOST_BLOCKS = 2000
_MOST_NUMBERS = 20_000_000  # replicates × cells, which bounds memory under thousands of groups
_NORMAL_975 = 1.959963984540054


def wilson(successes: float, n: int) -> list[float]:
    if not n:
        return [np.nan, np.nan]
    square = _NORMAL_975**2
    centre = (successes + square / 2) / (n + square)
    half = _NORMAL_975 * np.sqrt(successes * (n - successes) / n + square / 4) / (n + square)
    return [0.0 if successes == 0 else float(centre - half), 1.0 if successes == n else float(centre + half)]


class _Bootstrap:
    """Resamples ids, so pairs stay whole. Many ids are first dealt into blocks, to keep it linear in rows."""

    def __init__(self, ids: np.ndarray, n_cells: int) -> None:
        rng = np.random.default_rng(0)
        distinct, id_of_row = np.unique(ids, return_inverse=True)
        self.n_ids, self._n_blocks = len(distinct), min(len(distinct), _MOST_BLOCKS)
        self._block = (rng.permutation(len(distinct)) % self._n_blocks)[id_of_row]
        n_replicates = int(np.clip(_MOST_NUMBERS // n_cells, 100, N_REPLICATES))
        draws = rng.multinomial(self._n_blocks, np.full(self._n_blocks, 1 / self._n_blocks), n_replicates)
        self._draws = np.ascontiguousarray(draws.T, float)  # as the product wants it, or each call would copy it

    def total(self, cell: np.ndarray, values: np.ndarray, n_cells: int, row: Any = slice(None)) -> np.ndarray:
        """Like np.bincount, with a leading axis of replicates."""
        by_block = sparse.coo_array((values, (cell, self._block[row])), (n_cells, self._n_blocks)).tocsr()
        return (by_block @ self._draws).T


def intervals(predictions: Predictions, pairs: Predictions | None = None) -> dict[str, Any]:
    groups, n_rows = predictions.rows.groups, len(predictions.y)
    bootstrap = _Bootstrap(predictions.id, len(groups.names))
    correct = (predictions.pred == predictions.y).astype(float)
    accuracies = metrics.group_accuracies(predictions)
    reported = np.flatnonzero(~np.isnan(accuracies))

    def means(cell: np.ndarray, row: np.ndarray, n_cells: int) -> np.ndarray:
        sizes = bootstrap.total(cell, np.ones(len(row)), n_cells, row)
        return bootstrap.total(cell, correct[row], n_cells, row) / sizes

    def of_share(estimate: float, replicates: np.ndarray, n: int) -> list[float]:
        # Resampling cannot move a share of exactly 0 or 1, and would claim certainty.
        return wilson(estimate * n, n) if estimate in (0, 1) else _percentiles(replicates)

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        overall = means(np.zeros(n_rows, np.int64), np.arange(n_rows), 1)[:, 0]
        by_group = means(groups.group, groups.row, len(groups.names))
        scores = metrics.own_class_score(predictions)
        correlations = metrics.strongest_association(predictions, scores, bootstrap.total)
        sizes = np.minimum(groups.sizes(), bootstrap.n_ids)
        result: dict[str, Any] = {
            "acc_avg": of_share(correct.mean(), overall, bootstrap.n_ids),
            "acc_wg": [np.nan, np.nan],
            "acc_by_group": {groups.names[g]: of_share(accuracies[g], by_group[:, g], sizes[g]) for g in reported},
            "corr_within_y": dict(zip(predictions.rows.classes, map(_percentiles, correlations.T), strict=True)),
        }
        if len(reported):
            worst = reported[np.lexsort((sizes[reported], accuracies[reported]))[0]]
            result["acc_wg"] = of_share(accuracies[worst], np.nanmin(by_group[:, reported], axis=1), sizes[worst])
    if pairs is not None:
        flips = pairs.flips()
        result["flip_rate"] = wilson(int(flips.sum()), len(flips))
    return result


def _percentiles(replicates: np.ndarray) -> list[float]:
    return np.nanpercentile(replicates, [2.5, 97.5]).tolist()
