"""The last layer of DFR as it was published: an average of L1 fits on group-balanced subsamples."""

import logging

import numpy as np

Head = tuple[np.ndarray, np.ndarray]  # classes × features, and a bias for each class
INVERSE_PENALTIES = (0.01, 0.03, 0.07, 0.1, 0.3, 0.7, 1.0)
N_FITS = 20
log = logging.getLogger(__name__)


def published_head(features: np.ndarray, y: np.ndarray, group: np.ndarray, has_bias: bool) -> Head:
    """The penalty is the one whose fit on half of the rows has the best worst group on the other half."""
    rng = np.random.default_rng(0)
    members = [rng.permutation(np.flatnonzero(group == g)) for g in np.unique(group)]
    first_half = balanced([rows[::2] for rows in members], rng)
    other_half = [rows[1::2] for rows in members if len(rows) > 1]

    def worst_group(inverse_penalty: float) -> float:
        weight, bias = l1_head(features[first_half], y[first_half], inverse_penalty, has_bias)
        is_right = (features @ weight.T + bias).argmax(axis=1) == y
        return min((is_right[rows].mean() for rows in other_half), default=0)

    chosen = max(INVERSE_PENALTIES, key=worst_group)
    log.info("DFR chose C=%g, and averages %d fits on %d rows a group.", chosen, N_FITS, min(map(len, members)))
    subsamples = [balanced(members, rng) for _ in range(N_FITS)]
    weights, biases = zip(*(l1_head(features[rows], y[rows], chosen, has_bias) for rows in subsamples), strict=True)
    return np.mean(weights, axis=0), np.mean(biases, axis=0)


def balanced(groups: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    size = min(map(len, groups))
    return np.concatenate([rng.choice(rows, size, replace=False) for rows in groups])


def l1_head(features: np.ndarray, y: np.ndarray, inverse_penalty: float, has_bias: bool) -> Head:
    """With more than two classes, each is fitted against the rest."""
    from sklearn import __version__
    from sklearn.linear_model import LogisticRegression

    has_penalty_option = tuple(map(int, __version__.split(".")[:2])) < (1, 8)
    l1 = {"penalty": "l1"} if has_penalty_option else {"l1_ratio": 1}
    options = {"C": inverse_penalty, "solver": "liblinear", "fit_intercept": has_bias, "random_state": 0, **l1}
    classes = [1] if y.max() == 1 else range(y.max() + 1)
    models = [LogisticRegression(**options).fit(features, y == k) for k in classes]
    return as_two_rows(np.vstack([m.coef_ for m in models]), np.hstack([m.intercept_ for m in models]))


def as_two_rows(weight: np.ndarray, bias: np.ndarray) -> Head:
    """scikit-learn gives two classes one row: their difference. More rows stay as they are."""
    if len(weight) > 1:
        return weight, bias
    return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
