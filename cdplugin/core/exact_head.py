"""A linear head, fitted to convergence on all its rows at once: for any loss under L2, or sparse under L1."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import sklearn
import torch
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

Head = tuple[np.ndarray, np.ndarray]  # classes × features, and a bias for each class
# From strong to weak, so that each fit starts near its optimum.
L2_PATH = (10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_LARGEST_GRADIENT = 1e-6
_MOST_ITERATIONS = 2000
_MOST_DECORRELATED = 512  # features. For more, or with few rows, their axes cost more than the steps that they save
_ROWS_A_COPY = 1024
_ROUNDING = 1e-6  # more than single precision puts a loss of 1 off by


class Fit(NamedTuple):
    """The head at one L2 strength."""

    strength: float
    weight: Tensor  # classes × features
    bias: Tensor
    n_iterations: int
    is_converged: bool


def fit_path(
    features: Any,
    loss: Callable[[Tensor], Tensor],
    n_classes: int,
    strengths: Sequence[float],
    has_bias: bool = True,
    largest_gradient: float = _LARGEST_GRADIENT,
) -> list[Fit]:
    """For each strength, the head that minimises loss(logits) + strength / 2 · |weight|². The bias is free.

    `features` is a tensor, or one of SciPy's sparse matrices.
    """
    fits = []
    with threadpool_limits(1, "blas"):  # SciPy's idle threads would spin on the cores that torch needs
        search = _Search(features, loss, n_classes, has_bias)
        del features  # the search may have its own copy
        for strength in strengths:
            n_iterations = search.minimise(strength, largest_gradient)
            head, (_, slope) = torch.from_numpy(search.point.head).float(), search.point.penalised(strength)
            is_converged = np.abs(slope).max() <= 10 * largest_gradient  # rounding may end the search just short
            fits.append(Fit(strength, head[:, :-1], head[:, -1], n_iterations, bool(is_converged)))
    return fits


class _Point(NamedTuple):
    """A head, whose last column is the bias, with the loss there and its gradient. Neither has the penalty."""

    head: np.ndarray
    loss: Tensor
    gradient: np.ndarray

    def penalised(self, strength: float) -> tuple[float, np.ndarray]:
        """The objective and its slope."""
        pull = strength * self.head
        pull[:, -1] = 0
        return self.loss.item() + float(np.vdot(pull, self.head)) / 2, self.gradient + pull


class _Search:
    """L-BFGS, in coordinates in which the objective would be round if the loss curved alike in every logit.

    Correlated features then take no more steps than independent ones.
    """

    def __init__(self, features: Any, loss: Callable[[Tensor], Tensor], n_classes: int, has_bias: bool) -> None:
        self._loss, self._has_bias, (n_rows, width) = loss, has_bias, features.shape
        self._loss_device = features.device if isinstance(features, Tensor) else torch.device("cpu")
        self._device = torch.device("cpu") if self._loss_device.type == "mps" else self._loss_device  # no float64 there
        self._axes: np.ndarray | None = None  # the features' principal ones, along which they have `_variances`
        self._mean, self._variances, self._curvature = np.zeros(width), np.ones(width), 1 / n_classes
        if not isinstance(features, Tensor):
            self._columns = features.T
        elif width > min(n_rows // 4, _MOST_DECORRELATED):
            self._columns = features.to(self._device).double().T
        else:  # products with short rows take up to four times as long as those with long columns
            self._columns = torch.empty((width, n_rows), dtype=torch.float64, device=self._device)
            for block, rows in zip(self._columns.split(_ROWS_A_COPY, 1), features.split(_ROWS_A_COPY), strict=True):
                block.copy_(rows.to(self._device).T)
            self._mean = self._columns.mean(dim=1).cpu().numpy() * has_bias
            moments = (self._columns @ self._columns.T).cpu().numpy() / n_rows - np.outer(self._mean, self._mean)
            if np.isfinite(moments).all() and moments.any():
                variances, self._axes = np.linalg.eigh(moments)
                self._variances = variances.clip(1e-6 * np.abs(variances).max())  # columns may repeat one another
        self.point = self._at(np.zeros((n_classes, width + 1)))

    def minimise(self, strength: float, largest_gradient: float) -> int:
        """Moves `point` to the optimum, and returns the number of steps."""
        start, latest, refined = self.point, self.point, _Refined()
        _, slope = start.penalised(strength)
        if not np.abs(slope).max() > largest_gradient:
            return 0
        scales = np.r_[self._curvature * self._variances + strength, self._curvature] ** -0.5
        # SciPy's first step has a length of 1, which is then Newton's.
        scales *= np.linalg.norm(self._along_axes(slope) * scales)

        def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal latest, slope
            step = self._from_axes(flat.reshape(start.head.shape) * scales)
            latest = self._at(start.head + step) if flat.any() else start
            value, slope = latest.penalised(strength)
            by_flat = (self._along_axes(slope) * scales).ravel()
            return (value if latest.loss.dtype == torch.float64 else refined(flat, value, by_flat)), by_flat

        def after_step(_: np.ndarray) -> None:
            self.point = latest
            if np.abs(slope).max() <= largest_gradient:  # SciPy's own test would be in its coordinates
                raise StopIteration

        limits = {"gtol": 0, "ftol": 0, "maxiter": _MOST_ITERATIONS, "maxcor": 30}
        origin = np.zeros(start.head.size)
        found = minimize(value_and_gradient, origin, method="L-BFGS-B", jac=True, callback=after_step, options=limits)
        # The next strength starts from the curvature that this one met on its way.
        mean_square = (np.square(found.x.reshape(start.head.shape) * scales) @ np.r_[self._variances, 1]).sum()
        if mean_square and (bend := np.vdot(self.point.head - start.head, self.point.gradient - start.gradient)) > 0:
            self._curvature = bend / mean_square
        return found.nit

    def _at(self, head: np.ndarray) -> _Point:
        on_device = torch.from_numpy(head).to(self._device)
        by_class = _product(on_device[:, :-1], self._columns).add_(on_device[:, -1:])
        logits = by_class.T.requires_grad_()
        with torch.enable_grad():
            loss = self._loss(logits if self._device == self._loss_device else logits.float().to(self._loss_device))
        by_logit = torch.autograd.grad(loss, logits)[0].T.contiguous()
        gradient = torch.column_stack([_product(by_logit, self._columns.T), by_logit.sum(dim=1) * self._has_bias])
        return _Point(head, loss.detach(), gradient.cpu().numpy())

    def _along_axes(self, slope: np.ndarray) -> np.ndarray:
        """The slope of a head on the features, as that of a head on their centred components."""
        if self._axes is None:
            return slope
        return np.column_stack([(slope[:, :-1] - np.outer(slope[:, -1], self._mean)) @ self._axes, slope[:, -1]])

    def _from_axes(self, head: np.ndarray) -> np.ndarray:
        """A head on the centred components, as one on the features."""
        if self._axes is None:
            return head
        weight = head[:, :-1] @ self._axes.T
        return np.column_stack([weight, head[:, -1] - weight @ self._mean])


class _Refined:
    """An objective in single precision, with the digits that a line search needs near the optimum.

    Rounding hides a small step's gain, but not the slopes at its two ends, whose mean gives that gain.
    """

    def __init__(self) -> None:
        self._best: tuple[float, np.ndarray, float, np.ndarray] | None = None  # the result so far, and its arguments

    def __call__(self, point: np.ndarray, value: float, slope: np.ndarray) -> float:
        best, best_point, best_value, best_slope = self._best or (value, point, value, slope)
        measured, estimated = value - best_value, float((slope + best_slope) @ (point - best_point)) / 2
        refined = best + (estimated if abs(estimated - measured) <= _ROUNDING * max(abs(value), 1) else measured)
        if refined <= best:
            self._best = refined, point.copy(), value, slope.copy()
        return refined


def _product(dense: Tensor, matrix: Any) -> Tensor:
    return dense @ matrix if isinstance(matrix, Tensor) else torch.from_numpy(dense.numpy() @ matrix)


def l1_head(
    features: Any, y: np.ndarray, inverse_penalty: float, has_bias: bool = True, weight: np.ndarray | None = None
) -> Head:
    """A logistic regression that leaves most weights at zero. Of more than two classes, each is against the rest."""
    has_penalty_option = tuple(map(int, sklearn.__version__.split(".")[:2])) < (1, 8)
    l1 = {"penalty": "l1"} if has_penalty_option else {"l1_ratio": 1}
    options = {"C": inverse_penalty, "solver": "liblinear", "fit_intercept": has_bias, "random_state": 0, **l1}
    classes = [1] if y.max() == 1 else range(y.max() + 1)
    return head_from([LogisticRegression(**options).fit(features, y == k, sample_weight=weight) for k in classes])


def head_from(models: Sequence[LogisticRegression]) -> Head:
    """scikit-learn gives two classes one row, their difference, which is split here."""
    weight, bias = np.vstack([model.coef_ for model in models]), np.hstack([model.intercept_ for model in models])
    if len(weight) > 1:
        return weight, bias
    return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
