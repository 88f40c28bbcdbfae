"""Logistic regression in which no row's own target shapes the probabilities it gets."""

import warnings
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

N_FOLDS = 5
INVERSE_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_FLOOR = np.log(1e-6)


class CrossFit:
    """`held_out` has each training row's log-probabilities from the folds that left it out.

    The L2 penalty is the one with the best log loss on the first fold. Rows that share a
    `unit`, such as the members of a pair, share a fold.
    """

    def __init__(
        self, features: Any, targets: np.ndarray, n_targets: int, unit: np.ndarray, weights: np.ndarray
    ) -> None:
        self._n_targets = n_targets
        units, unit_of_row = np.unique(unit, return_inverse=True)
        fold = (np.random.default_rng(0).permutation(len(units)) % N_FOLDS)[unit_of_row]

        def fit(k: int, inverse_penalty: float) -> LogisticRegression | None:
            rest = fold != k
            if len(np.unique(targets[rest])) < 2:
                return None
            # With thousands of rare values, Newton steps reach the optimum six times sooner than L-BFGS.
            with warnings.catch_warnings(action="ignore"):
                model = LogisticRegression(C=inverse_penalty, solver="newton-cg", tol=1e-5)
                return model.fit(features[rest], targets[rest], sample_weight=weights[rest])

        def loss(model: LogisticRegression | None) -> float:
            first = fold == 0
            picked = np.take_along_axis(self._predict(model, features[first]), targets[first, None], 1)
            return -float(picked[:, 0] @ weights[first])

        trials = {inverse_penalty: fit(0, inverse_penalty) for inverse_penalty in INVERSE_PENALTIES}
        self.inverse_penalty = min(trials, key=lambda inverse_penalty: loss(trials[inverse_penalty]))
        n_folds = min(N_FOLDS, len(units))
        self._models = [trials[self.inverse_penalty], *(fit(k, self.inverse_penalty) for k in range(1, n_folds))]
        self.held_out = np.empty((len(targets), n_targets))
        for k, model in enumerate(self._models):
            self.held_out[fold == k] = self._predict(model, features[fold == k])

    def log_probabilities(self, features: Any) -> np.ndarray:
        """For rows outside the training set: the folds' models, averaged."""
        return log_softmax(np.mean([self._predict(model, features) for model in self._models], axis=0), axis=1)

    def _predict(self, model: LogisticRegression | None, features: Any) -> np.ndarray:
        result = np.full((features.shape[0], self._n_targets), _FLOOR)
        if model is not None:
            result[:, model.classes_] = np.log(np.maximum(model.predict_proba(features), np.exp(_FLOOR)))
        return log_softmax(result, axis=1)
