"""Deep feature reweighting (Kirichenko, Izmailov and Wilson, 2023)."""

import logging
import warnings

import numpy as np

from cdplugin.algorithms.arguments import HeldOut, TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.core.options import Positive

_FEW_FEATURES = 16
log = logging.getLogger(__name__)


class DFR(Algorithm):
    """ERM, with the last layer refitted on group-balanced validation rows.

    Weighting the groups equally stands in for the paper's average over balanced subsamples.
    """

    requires = frozenset({"features", "val_attribute"})
    search_space = {"inverse_penalty": {"loguniform": [1e-4, 1]}}

    def __init__(self, train: TrainingSummary, *, inverse_penalty: Positive = 0.01) -> None:
        super().__init__(train)
        self.inverse_penalty = inverse_penalty

    def refit(self, held_out: HeldOut) -> tuple[np.ndarray, np.ndarray | None]:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        features, has_bias = held_out.features, held_out.bias is not None
        if features.shape[1] < _FEW_FEATURES:
            log.warning(
                "DFR can only reweight the last layer's %d inputs, which may be too few to hold the shortcut "
                "apart. Give it a pretrained encoder for a fair comparison.",
                features.shape[1],
            )
        balance = 1 / np.bincount(held_out.group)[held_out.group]
        scaler = StandardScaler(with_mean=has_bias).fit(features)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model = LogisticRegression(C=self.inverse_penalty, max_iter=300, fit_intercept=has_bias)
            model.fit(scaler.transform(features), held_out.y, sample_weight=balance / balance.mean())
        weight = model.coef_ / scaler.scale_
        bias = model.intercept_ - weight @ scaler.mean_
        if len(held_out.weight) == 2:  # scikit-learn gives two classes one row: their difference
            weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
        return weight, (bias if has_bias else None)
