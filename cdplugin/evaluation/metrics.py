"""Each metric returns a number, a number for each class, or None where it does not apply."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from scipy.special import logsumexp

from cdplugin.core.rows import Column
from cdplugin.evaluation import metrics as calibration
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


Function = TypeVar("Function", bound=Callable[[Predictions], Any])
NO_SPREAD = 1e-24  # a variance that is only rounding


def metric(*, lower_is_better: bool = False, on_pairs: bool = False) -> Callable[[Function], Function]:
    """Marks a function of `Predictions` as a metric.

    Args:
        lower_is_better: The direction in which --val_metric selects by it.
        on_pairs: Whether it is given a split joined with its flipped twin.

    Example:
        @metric(lower_is_better=True)
        def error_rate(predictions): ...
    """

    def mark(function: Function) -> Function:
        vars(function).update(lower_is_better=lower_is_better, on_pairs=on_pairs)
        return function

    return mark


def acc_avg(predictions: Predictions) -> float:
    """Accuracy over all rows."""
    return float((predictions.pred == predictions.y).mean())


def group_accuracies(predictions: Predictions) -> np.ndarray:
    """NaN for a group that is empty or under the minimum size."""
    groups = predictions.rows.groups
    accuracies = groups.means(predictions.pred == predictions.y)
    return np.where(groups.sizes() >= predictions.rows.min_group_size, accuracies, np.nan)


def acc_wg(predictions: Predictions) -> float:
    """Accuracy in the worst group."""
    return float(np.fmin.reduce(group_accuracies(predictions)))


def worst_class_accuracy(predictions: Predictions) -> float:
    _, label, sizes = np.unique(predictions.y, return_inverse=True, return_counts=True)
    return float((np.bincount(label, predictions.pred == predictions.y) / sizes).min())


@metric(lower_is_better=True)
def corr_within_y(predictions: Predictions) -> dict[str, float]:
    """|Correlation| of the predicted probability with the attribute, within each class."""
    return _within_y(predictions, own_class_score(predictions))


@metric(lower_is_better=True)
def corr_within_y_logit(predictions: Predictions) -> dict[str, float] | None:
    """The same for the log-odds."""
    if predictions.logits is None:
        return None
    is_own = predictions.y[:, None] == np.arange(predictions.logits.shape[1])
    others = logsumexp(np.where(is_own, -np.inf, predictions.logits), axis=1)
    return _within_y(predictions, predictions.logits[is_own] - others)


@metric(lower_is_better=True)
def corr_within_y_label(predictions: Predictions) -> dict[str, float]:
    """The same for the predicted label."""
    return _within_y(predictions, (predictions.pred == predictions.y).astype(float))


@metric(lower_is_better=True, on_pairs=True)
def flip_rate(predictions: Predictions) -> float:
    """Share of edited examples whose prediction changes with the context."""
    return predictions.flips().rate


@metric(lower_is_better=True)
def ece(predictions: Predictions) -> float | None:
    """Expected calibration error, over 15 bins of confidence."""
    return None if predictions.logits is None else calibration.expected_error(predictions)


@metric(lower_is_better=True)
def log_loss(predictions: Predictions) -> float | None:
    """Mean negative log-probability of the label."""
    return None if predictions.logits is None else float(calibration.row_losses(predictions).mean())


@metric(lower_is_better=True)
def ece_corrected(predictions: Predictions) -> float | None:
    """Calibration error of the prior-corrected output G, under the training mix of groups."""
    corrected = predictions.corrected()
    return calibration.expected_error(corrected, corrected.train_weight) if corrected else None


@metric(lower_is_better=True)
def log_loss_corrected(predictions: Predictions) -> float | None:
    """Log loss of G, under the training mix of groups."""
    corrected = predictions.corrected()
    return float(np.average(calibration.row_losses(corrected), weights=corrected.train_weight)) if corrected else None


def own_class_score(predictions: Predictions) -> np.ndarray:
    """The probability given to each row's label; for a model with only labels, 1 or 0."""
    if predictions.logits is None:
        return (predictions.pred == predictions.y).astype(float)
    return np.exp(-calibration.row_losses(predictions))


def _within_y(predictions: Predictions, scores: np.ndarray) -> dict[str, float]:
    """By class, the largest over attributes of the correlation ratio, or of |Pearson| for a continuous one.

    The two agree for two values.
    """
    y, classes = predictions.y, predictions.rows.classes

    def total(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(y, values, len(classes))

    def centred(values: np.ndarray) -> np.ndarray:
        return values - (total(values) / np.maximum(n, 1))[y]

    def explained_by(column: Column) -> np.ndarray:
        """The scores' scatter that the attribute explains; NaN where the attribute is constant."""
        if column.numbers is not None:
            numbers = centred(column.numbers)
            own = total(numbers**2)
            return np.where(own > NO_SPREAD * n, total(scores * numbers) ** 2 / own, np.nan)
        width = len(column.values)
        cell = y * width + column.codes
        sizes = np.bincount(cell, None, len(classes) * width).reshape(-1, width)
        sums = np.bincount(cell, scores, len(classes) * width).reshape(-1, width)
        between = (sums**2 / np.maximum(sizes, 1)).sum(axis=1) - sums.sum(axis=1) ** 2 / n
        return np.where((sizes > 0).sum(axis=1) > 1, between, np.nan)

    n = total(None)
    scores = centred(scores)
    with np.errstate(invalid="ignore", divide="ignore"):
        explained = np.fmax.reduce([explained_by(column) for column in predictions.rows.attributes])
        spread = total(scores**2) - total(scores) ** 2 / n
        strongest = np.where(spread > NO_SPREAD * n, np.sqrt(np.clip(explained / spread, 0, 1)), np.nan)
    return dict(zip(classes, strongest.tolist(), strict=True))
