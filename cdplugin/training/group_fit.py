"""Fits a run's group model: a head for the attribute on training rows, and the calibration on validation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from sklearn.utils.extmath import randomized_svd

from cdplugin.algorithms.prior_corrected import corrected_loss
from cdplugin.causal.crossfit import Features
from cdplugin.causal.group_model import Calibration
from cdplugin.core.exact_head import fit_path
from cdplugin.core.labels import group_in_words
from cdplugin.core.rows import MOST_JOINT_VALUES, Rows, are_many, group_key
from cdplugin.core.selection import Selection
from cdplugin.runs.groups import MOST_CLASSES, GroupModel, Parts, Probe
from cdplugin.runs.scoring import Scorer

Read = Callable[[np.ndarray], Parts]  # runs the selected model on some rows of the dataset
_MOST_GROUPS, _N_AXES = 128, 8
_MOST_ROWS, _MOST_NUMBERS = 5000, 2**25  # the second bounds the memory that very wide features take
_STRENGTHS = (1e-3, 1e-4, 1e-5)  # of the L2 penalty, for features with a length of 1
_LARGEST_GRADIENT = 3e-5  # the calibration makes up for a head that has stopped a little short


class Cells:
    """The groups of the model: each class in each context. The rarest of many values of z share one context."""

    def __init__(self, scorer: Scorer) -> None:
        rows, self._train = scorer.dataset.rows, scorer.splits["train"]
        sizes, n_classes = scorer.train_counts.sum(axis=0), len(rows.classes)
        seen, most = np.flatnonzero(sizes), int(np.clip(_MOST_GROUPS // n_classes, 2, MOST_JOINT_VALUES))
        own = seen if len(seen) <= most else np.sort(np.argsort(-sizes, kind="stable")[: most - 1])
        context_of = np.full(len(sizes), -1 if len(own) == len(seen) else len(own))
        context_of[own] = np.arange(len(own))
        contexts = [*_spelt_out(rows, own), *[[("attribute", "other")]] * (len(own) < len(seen))]
        self.shape = n_classes, len(contexts)
        self.keys = [group_key(y, context) for y in rows.classes for context in contexts]
        self.names = [group_in_words(rows.label.name, y, context) for y in rows.classes for context in contexts]
        context = context_of[rows.z.codes]
        self.group = np.where(context < 0, -1, rows.y * len(contexts) + context)  # -1 where training lacks the value
        val = scorer.splits["val"][scorer.scored["val"]]
        self.val = val[self.group[val] >= 0]
        self.calibrating = self._sample(self.val, _MOST_ROWS)
        self.train_counts = np.bincount(self.group[self._train], minlength=len(self.keys)).reshape(self.shape)

    def obstacle(self) -> str | None:
        """Why there can be no group model."""
        if self.shape[0] > MOST_CLASSES:
            return f"it takes at most {MOST_CLASSES} classes, and the data has {self.shape[0]:,}"
        if len(np.unique(self.group[self.val] // self.shape[1])) < 2:
            return "it needs validation rows of two classes, with values of the attribute that training has"
        return None

    def fitted(self, read: Read, base_logits: np.ndarray | None) -> GroupModel:
        """In a repair, `base_logits` take the place of the model's own. They are by row of the dataset."""
        _, one_row = _joined(read(self._train[:1]))
        most = int(np.clip(_MOST_NUMBERS // max(one_row.size, 1), 4 * len(self.keys), _MOST_ROWS))
        train, val = self._sample(self._train, most), self._sample(self.calibrating, most)
        (_, train_features), (logits, val_features) = _joined(read(train)), _joined(read(val))
        logits, group = logits if base_logits is None else base_logits[val], self.group[val]
        probe = _probe(train_features, self.group[train], val_features, group, self.shape)
        readings = probe.readings(logits, val_features)
        calibration = Calibration.fit(readings[:, : sum(self.shape)], group, self.shape)
        counts = np.maximum(self.train_counts, 0.5)  # or no setting of the dial below 1 would admit the group
        return GroupModel(self.keys, self.names, counts / counts.sum(), probe, calibration, readings, group)

    def _sample(self, rows: np.ndarray, most: int) -> np.ndarray:
        """Only the largest groups lose rows."""
        shuffled = np.random.default_rng(0).permutation(rows)
        by_group = shuffled[np.argsort(self.group[shuffled], kind="stable")]
        rank = np.arange(len(rows)) - np.searchsorted(self.group[by_group], self.group[by_group])
        return np.sort(by_group[rank < np.sort(rank)[most]] if len(rows) > most else rows)


def _spelt_out(rows: Rows, z: np.ndarray) -> list[list[tuple[str, str]]]:
    """Each attribute's name and value. Of many flags, only those that are set."""
    columns, every = rows.attributes_at(z), not are_many(rows.attributes) or len(rows.attributes) == 1
    return [
        [(c.name, c.values[c.codes[i]]) for c in columns if every or c.codes[i] >= c.first_marked_code]
        for i in range(len(z))
    ]


def _joined(parts: Parts) -> tuple[np.ndarray, Features]:
    logits, features = zip(*parts, strict=True)
    return np.vstack(logits), (sparse.vstack if sparse.issparse(features[0]) else np.vstack)(features)


def _probe(
    features: Features, group: np.ndarray, val_features: Features, val_group: np.ndarray, shape: tuple[int, int]
) -> Probe:
    """The head is prior-corrected with the roles swapped, so that it cannot read the attribute off the label."""
    is_sparse, (n_rows, width) = sparse.issparse(features), features.shape
    centre = np.zeros(width, np.float32) if is_sparse else features.mean(axis=0)
    used = np.flatnonzero((features != 0).sum(axis=0) > 1) if is_sparse else np.arange(width)  # most words are rare
    centred = features[:, used] if is_sparse else features - centre
    size = float(np.linalg.norm(centred.data if is_sparse else centred)) / n_rows**0.5
    n_axes = min(_N_AXES, *centred.shape) if size else 0
    probe = Probe(np.zeros((width, shape[1] + n_axes), np.float32), np.zeros(shape[1]), centre)
    if n_axes:
        probe.weight[used, shape[1] :] = randomized_svd(centred, n_axes, n_iter=2, random_state=0)[2].T
    if not size or shape[1] == 1:
        return probe

    def loss_on(group: np.ndarray) -> Callable[[torch.Tensor], torch.Tensor]:
        counts = np.bincount(group, minlength=shape[0] * shape[1]).reshape(shape) + 0.5
        y, z = np.divmod(group, shape[1])
        log_prior = torch.from_numpy(np.log(counts / counts.sum(axis=1, keepdims=True))[y])
        return lambda logits: corrected_loss(logits, torch.from_numpy(z), log_prior, 1.0)

    matrix = (centred / size).astype(float) if is_sparse else torch.from_numpy(centred / size)
    candidates = []
    for fit in fit_path(matrix, loss_on(group), shape[1], _STRENGTHS, largest_gradient=_LARGEST_GRADIENT):
        candidates.append(replace(probe, weight=probe.weight.copy(), bias=fit.bias.double().numpy()))
        candidates[-1].weight[used, : shape[1]] = fit.weight.numpy().T / size
    val_loss, nothing = loss_on(val_group), np.zeros((len(val_group), 0))
    return Selection(lower_is_better=True).best(
        candidates, lambda one: float(val_loss(torch.from_numpy(one.readings(nothing, val_features)[:, : shape[1]])))
    )
