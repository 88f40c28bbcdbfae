"""P(label, attribute | input) under any mix of groups.

If P(x | y, z) is the same everywhere, only the mix of the groups (y, z) differs between places. So the group is
modelled under a flat mix, and the log of any other is added. A mix is an array of classes × contexts with a sum of 1.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from threadpoolctl import ThreadpoolController

# How far each part of the calibration is expected to move a logit, for heads whose outputs have a size of 1.
_OF_A_HEAD, _OF_THE_OTHER_OUTPUTS, _OF_A_BIAS, _OF_ONE_GROUP = 4.0, 1.5, 2.0, 0.4
_THIN_GROUP = 5  # rows. The groups weigh the same, but a lone row must not weigh as much as a whole group
_ROWS_OF_THE_PRIOR, _MOST_STEPS, _SETTLED = 2.0, 500, 1e-5

_threads = cache(ThreadpoolController)  # finding the libraries takes longer than a small fit


@dataclass(frozen=True, eq=False)
class Calibration:
    """A multinomial regression from the outputs of two heads, the classes' and then the contexts', to the group."""

    weight: np.ndarray  # outputs × classes × contexts
    bias: np.ndarray

    @classmethod
    def fit(
        cls, heads: np.ndarray, group: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator | None = None
    ) -> "Calibration":
        """On held-out rows. `group` counts through a mix of this `shape`, row by row.

        Few rows or many groups shrink it towards the sum of the two heads, each with a temperature of its own.
        With `rng` it is one that the rows leave possible: their weights are drawn, and what it shrinks towards.
        """
        (n_classes, n_contexts), n_outputs = shape, heads.shape[1]
        scaling = _scaling(heads, n_classes)
        inputs = np.vstack([(heads @ scaling).T, np.ones(len(heads))])  # by column, since short rows add up slowly
        sizes = np.bincount(group, minlength=n_classes * n_contexts)
        even = 1 / (sizes[group] + _THIN_GROUP)
        weight = even * even.sum() / (even @ even)  # they add up to the rows that they are worth
        weight *= rng.exponential(size=len(group)) if rng else 1
        # What is left of the rows' own mix goes in as an offset. So a group without rows is not learned to be absent.
        offset = np.log(np.maximum(sizes / (sizes + _THIN_GROUP), 1e-30))[:, None]

        own = np.eye(n_outputs + 1)
        by_input = np.r_[np.full(n_outputs, n_outputs**-0.5), 1.0][:, None, None]
        shared = by_input * np.r_[np.full(n_outputs, _OF_THE_OTHER_OUTPUTS), _OF_A_BIAS][:, None, None]
        parts = [  # each is a scale, and the shape of the parameters that it multiplies
            (_OF_A_HEAD * own[:, :n_classes, None], (1, 1, 1)),
            (_OF_A_HEAD * own[:, None, n_classes:-1], (1, 1, 1)),
            (shared, (n_outputs + 1, n_classes, 1)),
            (shared, (n_outputs + 1, 1, n_contexts)),
            (_OF_ONE_GROUP * by_input, (n_outputs + 1, n_classes, n_contexts)),
        ]
        ends = np.cumsum([np.prod(size) for _, size in parts])
        expected = rng.normal(size=ends[-1]) if rng else np.zeros(ends[-1])

        def matrix_of(flat: np.ndarray) -> np.ndarray:
            pieces = zip(parts, np.split(flat, ends[:-1]), strict=True)
            return np.asarray(sum(scale * piece.reshape(size) for (scale, size), piece in pieces))

        def loss_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(matrix_of(flat).reshape(len(inputs), -1).T @ inputs + offset, axis=0)
            errors, answers = np.exp(logs), (group, np.arange(len(group)))
            errors[answers] -= 1
            slope = (inputs @ (errors * weight).T).reshape(-1, n_classes, n_contexts)
            slopes = [(slope * scale).sum(tuple(np.flatnonzero(np.equal(size, 1)))).ravel() for scale, size in parts]
            away = flat - expected
            return away @ away / 2 - weight @ logs[answers], away + np.concatenate(slopes)

        with _threads().limit(limits=1, user_api="blas"):  # on such small products, threads only wait for one another
            found = minimize(loss_and_slope, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", options={"ftol": 1e-7})
        matrix = matrix_of(found.x)
        return cls(np.tensordot(scaling, matrix[:-1], 1), matrix[-1])

    def flat_logits(self, heads: np.ndarray) -> np.ndarray:
        """Rows × classes × contexts, under a mix in which all groups are equally common."""
        return np.tensordot(heads, self.weight, 1) + self.bias


def _scaling(heads: np.ndarray, n_classes: int) -> np.ndarray:
    """The matrix that centres each head's outputs on their row's mean, and gives them a size of 1."""
    scaling = np.zeros((heads.shape[1],) * 2)
    for own in (slice(n_classes), slice(n_classes, None)):
        width = heads[:, own].shape[1]
        centring = np.eye(width) - 1 / width
        size = np.sqrt(np.square(heads[:, own] @ centring).mean())
        scaling[own, own] = centring / size if size > 1e-9 else 0
    return scaling


def log_posterior(flat_logits: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """log P(y, z | x), as rows × classes × contexts."""
    with np.errstate(divide="ignore"):
        return log_softmax(flat_logits + np.log(mix), axis=(1, 2))


def class_logits(flat_logits: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """log P(y | x)."""
    return logsumexp(log_posterior(flat_logits, mix), axis=2)


def dialled_mix(train_mix: np.ndarray, t: float) -> np.ndarray:
    """The training mix at 0, and a flat one at 1."""
    mix = train_mix ** (1 - t)
    return mix / mix.sum()


def estimated_mix(flat_logits: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """The likeliest mix of these rows, by EM (Saerens et al., 2002; for groups, Sun et al., 2023).

    A few imagined rows, spread over all groups, keep a small sample from ruling one out.
    """
    logits = flat_logits.reshape(len(flat_logits), -1)
    likelihood = np.exp(logits - logits.max(axis=1, keepdims=True)).T.copy()
    weights, mix = np.ones(len(logits)) if weights is None else weights, np.full(len(likelihood), 1 / len(likelihood))
    for _ in range(_MOST_STEPS):
        counts = mix * (likelihood @ (weights / (mix @ likelihood))) + _ROWS_OF_THE_PRIOR / len(mix)
        before, mix = mix, counts / counts.sum()
        if np.abs(mix - before).max() < _SETTLED:
            break
    return mix.reshape(flat_logits.shape[1:])
