"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, 2023)."""

import logging
import warnings

import numpy as np

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.core.options import Positive
from cdplugin.core.rows import Rows

_FEW_FEATURES = 16
log = logging.getLogger(__name__)


class DFR(Algorithm):
    """ERM, with the last layer refitted on group-balanced validation rows.

    Weighting the groups equally stands in for the paper's average over balanced subsamples.
    """

    needs = ("attribute labels", "validation data")
    fits_on_validation = True

    def __init__(self, train: TrainingSummary, *, inverse_penalty: Positive = 0.01) -> None:
        super().__init__(train)
        self.inverse_penalty = inverse_penalty

    def refit(self, features: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        if features.shape[1] < _FEW_FEATURES:
            log.warning(
                "DFR can only reweight the last layer's %d inputs, which may be too few to hold the shortcut "
                "apart. Give it a pretrained encoder for a fair comparison.",
                features.shape[1],
            )
        balance = 1 / np.bincount(rows.group.codes)[rows.group.codes]
        scaler = StandardScaler().fit(features)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=self.inverse_penalty, max_iter=300)
            model.fit(scaler.transform(features), rows.y, sample_weight=balance / balance.mean())
        weight = model.coef_ / scaler.scale_
        bias = model.intercept_ - weight @ scaler.mean_
        if len(rows.classes) == 2:  # scikit-learn gives two classes one row: their difference
            weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        return weight, bias
