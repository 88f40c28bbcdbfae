"""A linear probe that fills in an attribute from the rows that have one.

Features are dense or sparse, and their rows have a length of about 1, so that one penalty suits them all.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from cdplugin.core.l1_head import l1_head
from cdplugin.core.rows import balancing_weights

_N_FOLDS = 5
_INVERSE_PENALTY, _INVERSE_L1_PENALTY = 100.0, 1.0
Probe = Callable[[Any, np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # as `probed`


class ProbeQuality(NamedTuple):
    """Accuracy on labels that the probe was not fitted on, by group: a label with a value of the attribute."""

    mean: float
    worst: float
    n_worst: int  # the rows of that group


def best_probed(
    features_by_name: Mapping[str, Any], labelled: np.ndarray, y: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, str, ProbeQuality]:
    """Every row's value by the probe that does best on held-out labels, with what it reads and how well it does."""
    probes: dict[str, tuple[Probe, Any]] = {}
    for name, features in features_by_name.items():
        if sparse.issparse(features):  # first, so that the simpler probe wins a tie
            probes[f"a few {name}"] = _probed_by_few, (features > 0).astype(np.float32)
        probes[name] = probed, features
    qualities = {name: _quality(probe, features[labelled], y, z) for name, (probe, features) in probes.items()}
    name = max(qualities, key=lambda name: qualities[name].mean)
    probe, features = probes[name]
    return probe(features, labelled, y, z), name, qualities[name]


def probed(
    features: Any, fitted_on: np.ndarray, y: np.ndarray, z: np.ndarray, inverse_penalty: float = _INVERSE_PENALTY
) -> np.ndarray:
    """A value for every row of `features`. `y` and `z` belong to the rows at the positions `fitted_on`."""
    from sklearn.linear_model import LogisticRegression

    if len(np.unique(z)) == 1:
        return np.full(features.shape[0], z[0])
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(C=inverse_penalty, max_iter=300)
        return model.fit(features[fitted_on], z, sample_weight=_balance(y, z)).predict(features)


def _probed_by_few(words: Any, fitted_on: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """An attribute of a text often lies in a handful of words, which few labels are enough to find."""
    values, codes = np.unique(z, return_inverse=True)
    if len(values) == 1:
        return np.full(words.shape[0], z[0])
    with warnings.catch_warnings(action="ignore"):
        weight, bias = l1_head(words[fitted_on], codes, _INVERSE_L1_PENALTY, weight=_balance(y, z))
    return values[(words @ weight.T + bias).argmax(axis=1)]


def _quality(probe: Probe, features: Any, y: np.ndarray, z: np.ndarray) -> ProbeQuality:
    """By cross-validation over these rows, which all have a label."""
    group = _groups(y, z)
    fold, is_right = np.empty(len(z), np.int64), np.zeros(len(z), bool)
    fold[np.argsort(group, kind="stable")] = np.arange(len(z)) % _N_FOLDS
    for k in np.unique(fold):
        if len(rest := np.flatnonzero(fold != k)):
            is_right[fold == k] = (probe(features, rest, y[rest], z[rest]) == z)[fold == k]
    sizes = np.bincount(group)
    accuracies = np.bincount(group, is_right) / sizes
    return ProbeQuality(float(accuracies.mean()), float(accuracies.min()), int(sizes[accuracies.argmin()]))


def _balance(y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The groups weigh the same. Otherwise a probe would read the attribute off the label, and miss the minority."""
    return balancing_weights(_groups(y, z))


def _groups(y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.unique(y * (z.max() + 1) + z, return_inverse=True)[1]
