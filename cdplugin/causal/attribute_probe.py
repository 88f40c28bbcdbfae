"""A linear probe that fills in an attribute. It learns from some labels, or else from what XRM's twins find.

Features are dense or sparse, and their rows have a length of about 1, so that one penalty and one rate suit them all.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from cdplugin.causal.crossfit import Features, dealt, out_of_sample
from cdplugin.core.exact_head import l1_head
from cdplugin.core.rows import balancing_weights
from cdplugin.core.selection import Selection

Probe = Callable[[Features, np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # as `probed`
RELIABLE_ACCURACY = 0.75  # on held-out labels. Below it, a run warns.
_INVERSE_PENALTY, _INVERSE_L1_PENALTY = 100.0, 1.0
_TWINS_RATES, _TWINS_STEPS = (1.0, 10.0, 100.0), 100
_SUREST_SHARE, _FEWEST_SUREST = 0.25, 30
_PENALTY_AFTER_TWINS = 2.5e-3  # on the mean loss. It is strong, so that the probe cannot learn the twins' mistakes.


class ProbeQuality(NamedTuple):
    """Accuracy on labels that the probe was not fitted on, by group: a label with a value of the attribute."""

    mean: float
    worst: float
    n_worst: int  # the rows of that group


def best_probed(
    features_by_name: Mapping[str, Features], labelled: np.ndarray, y: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, str, ProbeQuality]:
    """Every row's value by the probe that does best on held-out labels, with what it reads and how well it does."""
    probes: dict[str, tuple[Probe, Features]] = {}
    for name, features in features_by_name.items():
        if sparse.issparse(features):  # first, so that the simpler probe wins a tie
            probes[f"a few {name}"] = _probed_by_few, (features > 0).astype(np.float32)
        probes[name] = probed, features
    qualities = {name: _quality(probe, features[labelled], y, z) for name, (probe, features) in probes.items()}
    name = Selection().best(qualities, lambda name: qualities[name].mean)
    probe, features = probes[name]
    return probe(features, labelled, y, z), name, qualities[name]


def probed(
    features: Features, fitted_on: np.ndarray, y: np.ndarray, z: np.ndarray, inverse_penalty: float = _INVERSE_PENALTY
) -> np.ndarray:
    """A value for every row of `features`. `y` and `z` belong to the rows at the positions `fitted_on`.

    The groups weigh the same. Otherwise a probe would read the attribute off the label, and miss the minority.
    """
    if len(np.unique(z)) == 1:
        return np.full(features.shape[0], z[0])
    model = LogisticRegression(C=inverse_penalty, max_iter=300)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(features[fitted_on], z, sample_weight=balancing_weights(_groups(y, z))).predict(features)


def _probed_by_few(words: Features, fitted_on: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """An attribute of a text often lies in a handful of words, which few labels are enough to find."""
    values, codes = np.unique(z, return_inverse=True)
    if len(values) == 1:
        return np.full(words.shape[0], z[0])
    with warnings.catch_warnings(action="ignore"):
        weight, bias = l1_head(words[fitted_on], codes, _INVERSE_L1_PENALTY, weight=balancing_weights(_groups(y, z)))
    return values[(words @ weight.T + bias).argmax(axis=1)]


def _quality(probe: Probe, features: Features, y: np.ndarray, z: np.ndarray) -> ProbeQuality:
    """By cross-validation over these rows, which all have a label. A single one leaves nothing to fit on."""
    group, is_right = _groups(y, z), np.zeros(len(z), bool)
    if len(z) > 1:
        folds = dealt(np.argsort(group, kind="stable"))
        is_right = z == out_of_sample(lambda rest, asked: probe(features, rest, y[rest], z[rest])[asked], folds)
    sizes = np.bincount(group)
    accuracies = np.bincount(group, is_right) / sizes
    return ProbeQuality(float(accuracies.mean()), float(accuracies.min()), int(sizes[accuracies.argmin()]))


def _groups(y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.unique(y * (z.max() + 1) + z, return_inverse=True)[1]


class Twins:
    """Cross-risk minimisation (XRM; Pezeshki et al., 2024), by full-batch steps from zero.

    Two linear heads each learn from half of the training rows, and keep handing their predictions to the other as
    labels. They settle on the easiest cue, so they get those rows wrong where it disagrees with the label.
    `labels` are those of the first rows of `features`, which are the training rows.
    """

    def __init__(self, features: Features, labels: np.ndarray, rate: float, rng: np.random.Generator) -> None:
        n_rows, n_classes = len(labels), int(labels.max()) + 1
        everyone, owner, current = np.arange(n_rows), rng.integers(2, size=n_rows), labels
        x = features[everyone]
        centre = np.asarray(x.mean(axis=0)).ravel()  # subtracted by way of the logits, so that sparse rows stay sparse
        weight = np.zeros((x.shape[1], 2 * n_classes), np.float32)

        def logits_of(rows: Features) -> np.ndarray:
            return (rows @ weight - centre @ weight).reshape(-1, 2, n_classes)

        for _ in range(_TWINS_STEPS):
            probabilities = softmax(logits_of(x), axis=2)
            errors = np.zeros_like(probabilities)
            errors[everyone, owner] = probabilities[everyone, owner] - np.eye(n_classes)[current]
            errors = errors.reshape(n_rows, -1) / np.bincount(current).astype(errors.dtype)[current, None]  # by class
            weight -= rate * (x.T @ errors - np.outer(centre, errors.sum(axis=0)))
            held_out = probabilities[everyone, 1 - owner]
            is_changed = rng.random(n_rows) < (held_out.max(axis=1) * n_classes - 1) / (n_classes - 1)
            current = np.where(is_changed, held_out.argmax(axis=1), current)
        self.rate, self.changed_share = rate, float((current != labels).mean())
        self._features, self._logits = features, logits_of(features)  # rows × 2 × classes

    @classmethod
    def best(cls, features: Features, labels: np.ndarray, rng: np.random.Generator) -> "Twins | None":
        """At the rate that changes most labels. None if each leaves some class without a minority, or a majority."""
        working, sizes = [], np.bincount(labels)
        for rate in _TWINS_RATES:
            twins = cls(features, labels, rate, rng)
            n_wrong = np.bincount(labels, twins._is_minority(labels))
            if ((n_wrong > 0) & (n_wrong < sizes)).all():
                working.append(twins)
        return Selection().best(working, lambda twins: twins.changed_share) if working else None

    def cue(self, y: np.ndarray) -> np.ndarray:
        """For every row, the class that the cue points to. `y` has the labels of the first rows.

        Of those, a probe learns from the rows that both twins get right, and from each class's surest errors. The less
        sure errors are mostly hard rows of the majority.
        """
        is_minority, mean = self._is_minority(y), self._logits[: len(y)].mean(axis=1)
        is_own = y[:, None] == np.arange(mean.shape[1])
        others = np.where(is_own, -np.inf, mean)
        margin, is_sure = others.max(axis=1) - mean[is_own], ~is_minority
        for label in np.unique(y):
            errors = np.flatnonzero(is_minority & (y == label))
            n_kept = max(int(_SUREST_SHARE * len(errors)), _FEWEST_SUREST)
            is_sure[errors[np.argsort(-margin[errors], kind="stable")[:n_kept]]] = True
        sure, z = np.flatnonzero(is_sure), np.where(is_minority, others.argmax(axis=1), y)
        return probed(self._features, sure, y[sure], z[sure], 1 / (_PENALTY_AFTER_TWINS * len(sure)))

    def _is_minority(self, y: np.ndarray) -> np.ndarray:
        return (self._logits[: len(y)].argmax(axis=2) != y[:, None]).any(axis=1)
