"""A linear probe that fills in an attribute from the rows that have one.

Features are dense or sparse, and their rows have a length of about 1, so that one penalty suits them all.
"""

import warnings
from typing import Any, NamedTuple

import numpy as np

from cdplugin.causal.crossfit import N_FOLDS

_INVERSE_PENALTY = 100.0


class ProbeQuality(NamedTuple):
    """Accuracy on labels that the probe was not fitted on, by group: a label with a value of the attribute."""

    mean: float
    worst: float
    n_worst: int  # the rows of that group


def probed(
    features: Any, fitted_on: np.ndarray, y: np.ndarray, z: np.ndarray, inverse_penalty: float = _INVERSE_PENALTY
) -> np.ndarray:
    """A value for every row of `features`. `y` and `z` belong to the rows at the positions `fitted_on`.

    The groups weigh the same. Otherwise the probe would read the attribute off the label, and miss the minority rows.
    """
    from sklearn.linear_model import LogisticRegression

    if len(np.unique(z)) == 1:
        return np.full(features.shape[0], z[0])
    group = _groups(y, z)
    weight = 1 / np.bincount(group)[group]
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(C=inverse_penalty, max_iter=300)
        return model.fit(features[fitted_on], z, sample_weight=weight / weight.mean()).predict(features)


def probe_quality(features: Any, y: np.ndarray, z: np.ndarray) -> ProbeQuality:
    """By cross-validation over these rows, which all have a label."""
    group = _groups(y, z)
    fold, is_right = np.empty(len(z), np.int64), np.zeros(len(z), bool)
    fold[np.argsort(group, kind="stable")] = np.arange(len(z)) % N_FOLDS
    for k in np.unique(fold):
        if len(rest := np.flatnonzero(fold != k)):
            is_right[fold == k] = (probed(features, rest, y[rest], z[rest]) == z)[fold == k]
    sizes = np.bincount(group)
    accuracies = np.bincount(group, is_right) / sizes
    return ProbeQuality(float(accuracies.mean()), float(accuracies.min()), int(sizes[accuracies.argmin()]))


def _groups(y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.unique(y * (z.max() + 1) + z, return_inverse=True)[1]
