"""The offsets that prior correction adds to the logits: log P(z|y), or log P(y|z) when balanced."""

import logging
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.stats import chi2_contingency
from sklearn.preprocessing import SplineTransformer

from cdplugin.causal.crossfit import N_FOLDS, CrossFit
from cdplugin.core.errors import UserError
from cdplugin.core.options import PriorKind
from cdplugin.core.rows import MOST_JOINT_VALUES, Rows
from cdplugin.data.writing import aligned

Estimator = Literal["auto", "counts", "learned"]
ROWS_PER_CLASS_TO_COUNT = 10  # a value of z with fewer rows a class than this is thin
MOST_THIN_SHARE = 0.05
_FLAT_INFORMATION, _FLAT_LOSS = 0.01, 0.998  # in nats, and as a share of the log loss without the attribute
_SMALLEST_PROBABILITY = 1e-12  # keeps the loss finite under smoothing=0
log = logging.getLogger(__name__)


def fit_prior(
    rows: Rows, weights: np.ndarray, kind: PriorKind, estimator: Estimator, smoothing: float | None
) -> "CountedPrior | LearnedPrior":
    """`weights` says how often the sampler delivers each row: the prior must be the one the model meets."""
    if estimator == "auto":
        estimator, reason = _choose_estimator(rows)
        log.info("estimator=auto chose %s: %s.", estimator, reason)
    if estimator == "counts":
        return CountedPrior(rows, weights, kind, smoothing)
    if smoothing is not None:
        raise UserError("smoothing applies to counts, but this prior is learned. Drop it, or set estimator=counts.")
    return LearnedPrior(rows, weights, kind)


def offset_table(counts: np.ndarray, kind: PriorKind, smoothing: float | None = None) -> np.ndarray:
    """Offsets as [z, y], from counts as [y, z]. A z that training never saw says nothing about y."""
    seen = counts.sum(axis=0) > 0
    cells = counts[:, seen].astype(float)
    n_empty = int((cells == 0).sum())
    if smoothing is None:
        smoothing = 1.0 if n_empty else 0.0
    if n_empty:
        log.warning("%d label × attribute cell(s) have no training rows; smoothing is %g.", n_empty, smoothing)
    cells += smoothing
    table: np.ndarray
    if kind == "paper":
        table, totals = np.ones(counts.shape), cells.sum(axis=1, keepdims=True)
    else:
        table, totals = np.outer(cells.sum(axis=1) / cells.sum(), np.ones(len(seen))), cells.sum(axis=0, keepdims=True)
    table[:, seen] = cells / np.maximum(totals, _SMALLEST_PROBABILITY)
    return np.log(np.maximum(table, _SMALLEST_PROBABILITY)).T


def count_table(rows: Rows, counts: np.ndarray) -> str:
    header = [f"y \\ {rows.z.name}", *rows.z.values]
    return aligned([header, *([y, *(f"{n:.0f}" for n in row)] for y, row in zip(rows.classes, counts, strict=True))])


class CountedPrior:
    """From the table of labels by attribute values."""

    def __init__(self, rows: Rows, weights: np.ndarray, kind: PriorKind, smoothing: float | None) -> None:
        counts = rows.counts(weights)
        if counts.shape[1] <= MOST_JOINT_VALUES:
            source = "on the training split" if np.allclose(weights, 1) else "as the sampler delivers it"
            log.info("The prior, counted %s:\n%s", source, count_table(rows, counts))
        self.table = offset_table(counts, kind, smoothing)
        _warn_if_flat(counts, kind)
        self.train_offsets = self.offsets(rows)

    def offsets(self, rows: Rows) -> np.ndarray:
        return self.table[rows.z.codes]


class LearnedPrior:
    """Learns P(y|z). By Bayes' rule log P(z|y) is log P(y|z) - log P(y), plus a term that softmax cancels."""

    def __init__(self, rows: Rows, weights: np.ndarray, kind: PriorKind) -> None:
        n_classes = len(rows.classes)
        # Common combinations get a term of their own, so with enough data the fit equals the counts.
        self._is_common = rows.counts().sum(axis=0) >= ROWS_PER_CLASS_TO_COUNT * n_classes
        self._splines = {
            column.name: SplineTransformer(knots="quantile", n_knots=6, sparse_output=True).fit(
                np.unique(column.numbers)[:, None]
            )
            for column in rows.attributes
            if column.numbers is not None
        }
        self._fit = CrossFit(self._features(rows), rows.y, n_classes, rows.id, weights)
        class_prior = np.maximum(np.bincount(rows.y, weights, n_classes), 1) / weights.sum()
        self._shift = np.log(class_prior) if kind == "paper" else 0.0
        self.train_offsets = self._fit.held_out - self._shift
        loss = -np.average(self._fit.held_out[np.arange(len(rows)), rows.y], weights=weights)
        loss_without = -class_prior @ np.log(class_prior)
        log.info(
            "The prior, learned in %d folds with C=%g: held-out log loss %.3f (%.3f without the attributes).",
            *(N_FOLDS, self._fit.inverse_penalty, loss, loss_without),
        )
        if loss > _FLAT_LOSS * loss_without:
            _warn_of_a_flat_prior(class_prior, kind)

    def offsets(self, rows: Rows) -> np.ndarray:
        return self._fit.log_probabilities(self._features(rows)) - self._shift

    def _features(self, rows: Rows) -> sparse.csr_array:
        def one_hot(codes: np.ndarray, has_term: np.ndarray) -> sparse.csr_array:
            return sparse.diags_array(has_term.astype(float), format="csr")[codes]

        blocks = [
            self._splines[column.name].transform(column.numbers[:, None])
            if column.numbers is not None
            else one_hot(column.codes, np.arange(len(column.values)) >= column.first_marked_code)
            for column in rows.attributes
        ]
        if len(rows.attributes) > 1:
            blocks.append(one_hot(rows.z.codes, self._is_common))
        return sparse.hstack(blocks, format="csr")


def _warn_if_flat(counts: np.ndarray, kind: PriorKind) -> None:
    """Where the label and the attribute are tied by little, and by no more than chance would tie them."""
    cells = counts[counts.sum(axis=1) > 0][:, counts.sum(axis=0) > 0]
    if cells.shape[1] == 1 and kind == "balanced":  # a run without an attribute has said so already
        return
    test = chi2_contingency(cells, correction=False, lambda_="log-likelihood")
    if test.pvalue > 0.01 and test.statistic / (2 * cells.sum()) < _FLAT_INFORMATION:
        _warn_of_a_flat_prior(cells.sum(axis=1), kind)


def _warn_of_a_flat_prior(class_sizes: np.ndarray, kind: PriorKind) -> None:
    balances = kind == "balanced" and class_sizes.max() > 1.1 * class_sizes.min()
    log.warning(
        "The prior is flat: in the training rows, the attribute says next to nothing of the label. There is no "
        "shortcut for prior correction to remove, so it trains as ERM%s.",
        " with balanced classes" if balances else "",
    )


def _choose_estimator(rows: Rows) -> tuple[Estimator, str]:
    for column in rows.attributes:
        if column.numbers is not None:
            return "learned", f"{column.name} is continuous"
    sizes = rows.counts().sum(axis=0)
    n_values, enough = int((sizes > 0).sum()), ROWS_PER_CLASS_TO_COUNT * len(rows.classes)
    if n_values <= MOST_JOINT_VALUES:
        return "counts", f"z takes only {n_values} values"
    thin = sizes[sizes < enough].sum() / len(rows)
    reason = f"z takes {n_values:,} values, and {thin:.0%} of rows have one seen under {enough} times"
    return ("learned" if thin > MOST_THIN_SHARE else "counts"), reason
