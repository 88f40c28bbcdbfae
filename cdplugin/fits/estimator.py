"""Prior correction as a scikit-learn estimator, and a scorer to select it by."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import make_scorer
from sklearn.model_selection import cross_validate
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cdplugin.algorithms.prior_corrected import corrected_loss
from cdplugin.causal.crossfit import dealt, out_of_sample
from cdplugin.causal.priors import fit_prior
from cdplugin.causal.temperature import calibrating_temperature
from cdplugin.core.errors import UserError
from cdplugin.core.exact_head import L2_PATH, Fit, fit_path
from cdplugin.core.options import DEFAULT_PRIOR, NonNegative, PriorKind, checked_options
from cdplugin.core.rows import Column, Rows
from cdplugin.core.selection import Selection
from cdplugin.data.features import scales_of
from cdplugin.data.spec import as_array, named_columns, one_column, order_conflict
from cdplugin.data.splits import first_alike
from cdplugin.data.tables import Table

_NOT_ROUTED = (
    "Pass it as attribute=. Through a Pipeline or a search, first call "
    "sklearn.set_config(enable_metadata_routing=True)."
)


class PriorCorrectedClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression on standardised features, fitted so that it ignores the `attribute` given to `fit`.

    Args:
        prior: "balanced" adds log P(y|z) to the logits in training, and "paper" adds log P(z|y).
        tau: The strength of the correction, where 0 is plain logistic regression.
        l2: The L2 strength. By default, five folds of the training rows choose it by worst-group accuracy.

    Attributes:
        classes_, coef_, intercept_: As in `LogisticRegression`, for the features as they were given.
        l2_: The strength that was used.
        temperature_: What `predict_proba` divides the logits by. The folds that choose `l2_` fit it, or else it is 1.

    Example:
        PriorCorrectedClassifier().fit(X, y, attribute=z).predict(X)
    """

    __metadata_request__fit = {"attribute": True}

    def __init__(
        self, *, prior: PriorKind = DEFAULT_PRIOR, tau: NonNegative = 1.0, l2: NonNegative | None = None
    ) -> None:
        self.prior, self.tau, self.l2 = prior, tau, l2

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, *misplaced: Any, attribute: Any = None) -> Self:
        """`attribute` has one column or several. Without it, only the classes' sizes can be corrected for."""
        if misplaced:
            raise UserError(
                "fit takes only X and y by position, since a third argument may be meant as sample weights. It takes "
                "no weights. Name the attribute: fit(X, y, attribute=z)."
            )
        given = {name: x.item() if isinstance(x, np.generic) else x for name, x in self.get_params().items()}
        checked_options(PriorCorrectedClassifier, given, "PriorCorrectedClassifier")
        if conflict := order_conflict({"X": X, "y": y, "attribute": attribute}):
            raise UserError(conflict)
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=np.float64)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError("y holds only one class, and a classifier needs two or more.")
        if attribute is None:
            warnings.warn(f"There is no attribute, so no shortcut is removed. {_NOT_ROUTED}", stacklevel=2)
        rows = _rows_of(codes, np.zeros(len(codes), np.int64) if attribute is None else attribute)
        offsets = fit_prior(rows, np.ones(len(rows)), self.prior, "auto", None).train_offsets

        # The bias is free, so centring only speeds the fit up, and a sparse matrix does without.
        scaler = StandardScaler(with_mean=False).fit(X)
        low, high = (np.ravel(end.toarray() if sparse.issparse(X) else end) for end in (X.min(axis=0), X.max(axis=0)))
        scale = scales_of(np.sqrt(scaler.var_), low, high, lambda i: len(np.unique(as_array(X[:, [i]]))))
        mean = np.zeros_like(scale) if sparse.issparse(X) else scaler.mean_
        features = X @ sparse.diags(1 / scale) if sparse.issparse(X) else (X - mean) / scale
        self.l2_, self.temperature_ = self._validated(features, rows, offsets) if self.l2 is None else (self.l2, 1.0)
        (head,) = self._fits(features, codes, offsets, [self.l2_])
        if not head.is_converged:
            warnings.warn(f"The fit has not converged at l2={self.l2_:g}. Raise it.", ConvergenceWarning, stacklevel=2)
        weight = head.weight.double().numpy() / scale
        bias = head.bias.double().numpy() - weight @ mean
        if len(self.classes_) == 2:
            weight, bias = weight[1:] - weight[:1], bias[1:] - bias[:1]
        self.coef_, self.intercept_ = weight, bias
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits, or for two classes the second one's lead."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", dtype=np.float64, reset=False)
        logits = X @ self.coef_.T + self.intercept_
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X) / self.temperature_
        return softmax(np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits, axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _fits(self, features: Any, y: np.ndarray, offsets: np.ndarray, strengths: Sequence[float]) -> list[Fit]:
        labels, log_prior = torch.from_numpy(y), torch.from_numpy(offsets)
        matrix = features if sparse.issparse(features) else torch.from_numpy(features)
        n_classes = len(self.classes_)
        return fit_path(
            matrix, lambda logits: corrected_loss(logits, labels, log_prior, self.tau), n_classes, strengths
        )

    def _validated(self, features: Any, rows: Rows, offsets: np.ndarray) -> tuple[float, float]:
        """The strength that five folds choose by their worst group, and its temperature. The stronger wins a tie."""

        def predict(rest: np.ndarray, asked: np.ndarray) -> np.ndarray:
            heads = self._fits(features[rest], rows.y[rest], offsets[rest], L2_PATH)
            return np.stack([features[asked] @ head.weight.numpy().T + head.bias.numpy() for head in heads], axis=1)

        shuffled = np.random.default_rng(0).permutation(len(rows))
        folds = dealt(np.lexsort((shuffled, first_alike(rows.group.codes.tolist()))))
        logits = out_of_sample(predict, folds).astype(np.float32)  # rows × strengths × classes
        is_right = rows.y == logits.argmax(axis=2).T
        best = Selection().best(range(len(L2_PATH)), lambda i: (_worst_group(rows, is_right[i]), is_right[i].mean()))
        return L2_PATH[best], calibrating_temperature(logits[:, best], rows.y)


class _Refusal:
    """scikit-learn's searches make NaN of a scorer's error and go on, but they stop at a score that is no number."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __rmul__(self, sign: int) -> Self:
        return self

    def __str__(self) -> str:
        raise UserError(self._message)


def worst_group_accuracy(y_true: Any, y_pred: Any, *, attribute: Any = None) -> Any:
    """The lowest accuracy among the groups of a label with an attribute value."""
    if attribute is None:
        message = f"Worst-group accuracy needs the attribute. {_NOT_ROUTED}"
        if any(call.frame.f_globals.get("__name__") == cross_validate.__module__ for call in inspect.stack(0)):
            return _Refusal(message)
        raise UserError(message)
    truth, predicted = one_column("y", y_true), one_column("y_pred", y_pred)
    return _worst_group(_rows_of(np.unique(truth, return_inverse=True)[1], attribute), truth == predicted)


with config_context(enable_metadata_routing=True):
    worst_group_scorer = make_scorer(worst_group_accuracy).set_score_request(attribute=True)


def _rows_of(y: np.ndarray, attribute: Any) -> Rows:
    columns = named_columns("attribute", attribute)
    table = Table.read(columns, list(columns))
    if len(table) != len(y):
        raise UserError(f"There are {len(y):,} labels but {len(table):,} values of the attribute.")
    return Rows.build(Column.of("y", y), list(map(table.complete(table.names).attribute, table.names)))


def _worst_group(rows: Rows, is_right: np.ndarray) -> float:
    """Where every group is under the least size that counts, they all count."""
    groups = rows.groups
    sizes = groups.sizes()
    counts = sizes >= rows.min_group_size
    return float(groups.means(is_right.astype(float))[counts if counts.any() else sizes > 0].min())
