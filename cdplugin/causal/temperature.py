"""Temperature scaling (Guo et al., 2017), for context models and for classifiers alike."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax


def fit_temperature(logits: np.ndarray, targets: np.ndarray, widest: float = 20.0, doubt: float = 0.0) -> float:
    """The T from 1 / `widest` to `widest` that gives softmax(logits / T) the lowest log loss.

    `doubt` is the share of each target that is spread evenly over the classes.
    """
    logits, index = logits.astype(np.float64), np.arange(len(targets))

    def loss(log_temperature: float) -> float:
        log_probabilities = log_softmax(logits / np.exp(log_temperature), axis=1)
        return -(1 - doubt) * log_probabilities[index, targets].mean() - doubt * log_probabilities.mean()

    return float(np.exp(minimize_scalar(loss, bounds=(-np.log(widest), np.log(widest))).x))


def calibrating_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """For a classifier, whose logits a penalty may have shrunk to any size.

    One more row, of which nothing is known, keeps a model that made no mistake from claiming certainty.
    """
    logits = logits.astype(np.float64) - logits.mean(axis=1, keepdims=True)
    size = float(np.abs(logits).mean())
    return size * fit_temperature(logits / size, targets, widest=1000.0, doubt=1 / (len(targets) + 1)) if size else 1.0
