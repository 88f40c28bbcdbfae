"""Temperature scaling (Guo et al., 2017), for context models and for classifiers alike."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

_LARGEST = 20.0


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """The T between 1/20 and 20 that gives softmax(logits / T) the lowest log loss."""
    logits, index = logits.astype(np.float64), np.arange(len(targets))

    def loss(log_temperature: float) -> float:
        return -log_softmax(logits / np.exp(log_temperature), axis=1)[index, targets].mean()

    return float(np.exp(minimize_scalar(loss, bounds=(-np.log(_LARGEST), np.log(_LARGEST))).x))
