"""Out-of-sample predictions, in which no row's own target shapes what it is given."""

import warnings
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit

from cdplugin.core.selection import Selection

Features: TypeAlias = np.ndarray | sparse.csr_array
N_FOLDS = 5
_INVERSE_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_FLOOR = np.log(1e-6)


def dealt(order: np.ndarray, n_folds: int = N_FOLDS) -> np.ndarray:
    """Each row's fold, when they are dealt out like cards in this order. Sorting by a group first stratifies them.

    Unlike StratifiedKFold, this works where no group has a row for every fold, as with a few dozen labels.
    """
    return np.argsort(order) % n_folds


def out_of_sample(predict: Callable[[np.ndarray, np.ndarray], np.ndarray], folds: np.ndarray) -> np.ndarray:
    """For each row, what `predict(fitted_on, asked)` gives it when its fold is asked. Both are sorted positions."""
    splits = list(PredefinedSplit(folds).split())
    answers = np.concatenate([predict(fitted_on, asked) for fitted_on, asked in splits])
    return answers[np.argsort(np.concatenate([asked for _, asked in splits]))]


class CrossFit:
    """Logistic regression. `held_out` has each training row's log-probabilities from the folds that left it out.

    The L2 penalty is the one with the best log loss on the first fold. Rows that share a `unit`, such as the members
    of a pair, share a fold.
    """

    def __init__(
        self, features: Features, targets: np.ndarray, n_targets: int, unit: np.ndarray, weights: np.ndarray
    ) -> None:
        self._n_targets, self._models = n_targets, list[LogisticRegression | None]()
        units, unit_of_row = np.unique(unit, return_inverse=True)
        folds = (np.random.default_rng(0).permutation(len(units)) % N_FOLDS)[unit_of_row]
        first, others = np.flatnonzero(folds == 0), np.flatnonzero(folds != 0)

        def fitted(rows: np.ndarray, inverse_penalty: float) -> LogisticRegression | None:
            if len(np.unique(targets[rows])) < 2:
                return None
            # With thousands of rare values, Newton steps reach the optimum six times sooner than L-BFGS.
            model = LogisticRegression(C=inverse_penalty, solver="newton-cg", tol=1e-5)
            with warnings.catch_warnings(action="ignore"):
                return model.fit(features[rows], targets[rows], sample_weight=weights[rows])

        def likelihood(inverse_penalty: float) -> float:
            predicted = self._predict(features[first], trials[inverse_penalty])
            return predicted[np.arange(len(first)), targets[first]] @ weights[first]

        def predict(fitted_on: np.ndarray, asked: np.ndarray) -> np.ndarray:
            is_first = folds[asked[0]] == 0
            self._models.append(trials[self.inverse_penalty] if is_first else fitted(fitted_on, self.inverse_penalty))
            return self._predict(features[asked], self._models[-1])

        trials = {inverse_penalty: fitted(others, inverse_penalty) for inverse_penalty in _INVERSE_PENALTIES}
        self.inverse_penalty = Selection().best(trials, likelihood)
        self.held_out = out_of_sample(predict, folds)

    def log_probabilities(self, features: Features) -> np.ndarray:
        """For rows outside the training set: the folds' models, averaged."""
        return log_softmax(np.mean([self._predict(features, model) for model in self._models], axis=0), axis=1)

    def _predict(self, features: Features, model: LogisticRegression | None) -> np.ndarray:
        result = np.full((features.shape[0], self._n_targets), _FLOOR)
        if model is not None:
            result[:, model.classes_] = np.log(np.maximum(model.predict_proba(features), np.exp(_FLOOR)))
        return log_softmax(result, axis=1)
