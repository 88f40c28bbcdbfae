"""How far a model's confidence can be believed."""

import numpy as np

from cdplugin.evaluation.predictions import Predictions

N_BINS = 15


def row_losses(predictions: Predictions) -> np.ndarray:
    assert predictions.log_probabilities is not None
    return -predictions.log_probabilities[np.arange(len(predictions.y)), predictions.y]


def expected_error(predictions: Predictions, weights: np.ndarray | None = None) -> float:
    bins, confidence, correct = _binned(predictions)
    weights = np.ones(len(bins)) if weights is None else weights
    return float(np.abs(np.bincount(bins, weights * (correct - confidence))).sum() / weights.sum())


def by_group(predictions: Predictions) -> dict[str, np.ndarray]:
    groups = predictions.rows.groups
    bins, confidence, correct = _binned(predictions)
    cells, cell = np.unique(groups.group * N_BINS + bins[groups.row], return_inverse=True)  # most may be empty
    gaps = np.bincount(cell, (correct - confidence)[groups.row])
    with np.errstate(invalid="ignore"):
        errors = np.bincount(cells // N_BINS, np.abs(gaps), len(groups.names)) / groups.sizes()
    return {"ece": errors, "log_loss": groups.means(row_losses(predictions))}


def reliability(predictions: Predictions) -> dict[str, list[float]]:
    """Mean confidence, accuracy and size of each bin that has rows."""
    bins, confidence, correct = _binned(predictions)
    sizes = np.bincount(bins)
    used = sizes > 0
    return {
        "confidence": (np.bincount(bins, confidence)[used] / sizes[used]).tolist(),
        "accuracy": (np.bincount(bins, correct)[used] / sizes[used]).tolist(),
        "count": sizes[used].tolist(),
    }


def _binned(predictions: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    assert predictions.log_probabilities is not None
    confidence = np.exp(predictions.log_probabilities[np.arange(len(predictions.y)), predictions.pred])
    bins = np.minimum((confidence * N_BINS).astype(np.int64), N_BINS - 1)
    return bins, confidence, (predictions.pred == predictions.y).astype(float)
