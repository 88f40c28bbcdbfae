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
_ROUNDING = 1e-6  # more than single precision puts a loss of 1 off by


class Fit(NamedTuple):
    """The head at one L2 strength."""

    strength: float
    weight: Tensor  # classes × features
    bias: Tensor
    n_iterations: int
    is_converged: bool


def fit_path(
    features: Any, loss: Callable[[Tensor], Tensor], n_classes: int, strengths: Sequence[float], has_bias: bool = True
) -> list[Fit]:
    """For each strength, the head that minimises loss(logits) + strength / 2 · |weight|². The bias is free.

    `features` is a tensor, or one of SciPy's sparse matrices.
    """
    device = features.device if isinstance(features, Tensor) else torch.device("cpu")
    if isinstance(features, Tensor):
        features = (features.cpu() if features.is_mps else features).double()  # Apple's GPU has no float64
    shape = n_classes, features.shape[1] + 1  # the bias is the last column

    def value_and_gradient(flat: np.ndarray, strength: float, refined: "_Refined") -> tuple[float, np.ndarray]:
        head = torch.from_numpy(flat).view(shape).to("cpu" if device.type == "mps" else device)
        weight, bias = head[:, :-1], head[:, -1]
        logits = (_product(weight, features.T).T + bias).requires_grad_()  # quicker than features @ weight.T
        with torch.enable_grad():
            value = loss(logits.float().to(device) if device.type == "mps" else logits)
        (by_logit,) = torch.autograd.grad(value, logits)
        gradient = torch.column_stack([_product(by_logit.T, features) + strength * weight, by_logit.sum(dim=0)])
        if not has_bias:
            gradient[:, -1] = 0
        objective, slope = value.item() + strength / 2 * weight.square().sum().item(), gradient.cpu().numpy().ravel()
        return (objective if value.dtype == torch.float64 else refined(flat, objective, slope)), slope

    flat, fits = np.zeros(shape).ravel(), []
    limits = {"gtol": _LARGEST_GRADIENT, "ftol": 0, "maxiter": _MOST_ITERATIONS, "maxcor": 30}
    with threadpool_limits(1, "blas"):  # SciPy's idle threads would spin on the cores that torch needs
        for strength in strengths:
            found = minimize(value_and_gradient, flat, (strength, _Refined()), "L-BFGS-B", jac=True, options=limits)
            flat = found.x
            head = torch.from_numpy(flat).view(shape).float()
            is_converged = np.abs(found.jac).max() <= 10 * _LARGEST_GRADIENT  # rounding may end the search just short
            fits.append(Fit(strength, head[:, :-1], head[:, -1], found.nit, bool(is_converged)))
    return fits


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
