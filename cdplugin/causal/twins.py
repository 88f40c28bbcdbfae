"""An attribute from no labels of it, by the twins of cross-risk minimisation (XRM; Pezeshki et al., 2024).

Two linear heads each learn from half of the training rows, and keep handing their predictions to the other as labels.
They settle on the easiest cue, and the rows that they get wrong are those where it disagrees with the label.
The attribute has one value for each class: the class that this cue points to.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from cdplugin.causal.attribute_probe import probed

RATES = (1.0, 10.0, 100.0)  # for features whose rows have a length of about 1
_N_STEPS = 100
_SUREST_SHARE, _FEWEST_SUREST = 0.25, 30
_PROBE_PENALTY = 2.5e-3  # on the mean loss. It is strong, so that the probe cannot learn the twins' mistakes.


class Twins(NamedTuple):
    """Two heads after training."""

    logits: np.ndarray  # rows × 2 × classes
    changed_share: float  # of the training labels


class Discovery(NamedTuple):
    """What the twins found."""

    z: np.ndarray
    rate: float
    changed_share: float


def discover(
    features: Any, y: np.ndarray, train: np.ndarray, val: np.ndarray, rng: np.random.Generator
) -> Discovery | None:
    """None if at every rate some class is left without a minority, or without a majority.

    `train` and `val` are positions in `features` and `y`. Other rows get a value too, but their labels are not read.
    """
    tried = {rate: train_twins(features, y[train], train, rate, rng) for rate in RATES}
    working = [rate for rate, twins in tried.items() if _splits_every_class(twins.logits[train], y[train])]
    if not working:
        return None
    rate = max(working, key=lambda rate: tried[rate].changed_share)
    rows = np.r_[train, val]
    sure, z = surest_rows(tried[rate].logits[rows], y[rows])
    z = probed(features, rows[sure], y[rows[sure]], z, 1 / (_PROBE_PENALTY * len(sure)))
    return Discovery(z, rate, tried[rate].changed_share)


def train_twins(features: Any, labels: np.ndarray, train: np.ndarray, rate: float, rng: np.random.Generator) -> Twins:
    """Full-batch steps from zero. `labels` are those of the rows at `train`."""
    x, n_rows, n_classes = features[train], len(train), int(labels.max()) + 1
    centre = np.asarray(x.mean(axis=0)).ravel()  # subtracted by way of the logits, so that sparse rows stay sparse
    weight = np.zeros((x.shape[1], 2 * n_classes), np.float32)
    everyone, owner, current = np.arange(n_rows), rng.integers(2, size=n_rows), labels

    def logits_of(rows: Any) -> np.ndarray:
        return (rows @ weight - centre @ weight).reshape(-1, 2, n_classes)

    for _ in range(_N_STEPS):
        probabilities = softmax(logits_of(x), axis=2)
        errors = np.zeros_like(probabilities)
        errors[everyone, owner] = probabilities[everyone, owner] - np.eye(n_classes)[current]
        errors = errors.reshape(n_rows, -1) / np.bincount(current).astype(errors.dtype)[current, None]  # by class
        weight -= rate * (x.T @ errors - np.outer(centre, errors.sum(axis=0)))
        held_out = probabilities[everyone, 1 - owner]
        is_changed = rng.random(n_rows) < (held_out.max(axis=1) * n_classes - 1) / (n_classes - 1)
        current = np.where(is_changed, held_out.argmax(axis=1), current)
    return Twins(logits_of(features), float((current != labels).mean()))


def surest_rows(logits: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that both twins get right, and each class's surest errors, with the class that the twins see in each.

    The less sure errors are mostly hard rows of the majority.
    """
    is_minority, mean = _is_minority(logits, y), logits.mean(axis=1)
    is_own = y[:, None] == np.arange(mean.shape[1])
    others = np.where(is_own, -np.inf, mean)
    margin, is_sure = others.max(axis=1) - mean[is_own], ~is_minority
    for label in np.unique(y):
        errors = np.flatnonzero(is_minority & (y == label))
        n_kept = max(int(_SUREST_SHARE * len(errors)), _FEWEST_SUREST)
        is_sure[errors[np.argsort(-margin[errors], kind="stable")[:n_kept]]] = True
    return np.flatnonzero(is_sure), np.where(is_minority, others.argmax(axis=1), y)[is_sure]


def _is_minority(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (logits.argmax(axis=2) != y[:, None]).any(axis=1)


def _splits_every_class(logits: np.ndarray, y: np.ndarray) -> bool:
    n_wrong, sizes = np.bincount(y, _is_minority(logits, y)), np.bincount(y)
    return bool(((n_wrong > 0) & (n_wrong < sizes)).all())
