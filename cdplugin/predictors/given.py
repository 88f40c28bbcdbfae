"""Predictions that exist already: a column of labels, a column of scores, or all that `predict_proba` returned."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.examples import Examples
from cdplugin.data.spec import TableSpec, as_array
from cdplugin.data.spellings import cell_text, value_key
from cdplugin.data.tables import Table
from cdplugin.predictors.base import Answers, Predictor, are_distributions
from cdplugin.predictors.classes import check_direction, class_named, spelt_as_labels

_NAME_THE_COLUMNS = "Say which is which, with pd.DataFrame(scores, columns=model.classes_)."
_MATRIX = "The matrix of scores"
log = logging.getLogger(__name__)


class GivenPredictions(Predictor):
    """The columns `pred` and `score` of some examples. `score` is that argument as the user gave it."""

    def __init__(self, examples: Examples, score: object) -> None:
        spec, table = examples.spec, examples.table
        self.name, labels, scores = f"The column {spec.pred or spec.score!r}", None, None
        if spec.pred:
            table.check_spellings(spec.pred)
            column = table.categories(spec.pred)
            labels = pd.Categorical.from_codes(column.codes, column.values)
        if _is_a_matrix(score):
            scores = _by_class(score, examples)
            self.classes = list(scores)
        elif spec.score:
            numbers = table.numbers(spec.score)
            if len(odd := np.flatnonzero((numbers < 0) | (numbers > 1))):
                raise UserError(f"{table.where(odd[0])}: the score {numbers[odd[0]]:g} is not a probability.")
            scores = pd.Series(numbers, name=(_names_of(score) or [spec.score])[0])
        self._answers = Answers(labels, scores, are_labels_final=labels is not None)

    def answers(self, inputs: Iterable[Any]) -> Answers:
        """They were made for the examples' rows, so no input is read."""
        return self._answers


def score_column(score: Any, data: object) -> object:
    """What stands for `score` in a `TableSpec`. Of a matrix that is each row's highest, so an empty row is found."""
    if not _is_a_matrix(score):
        return score
    if data is not None:
        raise UserError("With data, score must be one column. Without data, it may be a matrix.")
    try:
        matrix = as_array(score).astype(np.float64)
    except (TypeError, ValueError):
        raise UserError("The scores must be numbers.") from None
    if matrix.ndim != 2 or not are_distributions(matrix[~np.isnan(matrix).any(axis=1)]):
        raise UserError("A matrix of scores must have a row of probabilities for each label, as predict_proba gives.")
    return pd.Series(matrix.max(axis=1), score.index) if isinstance(score, pd.DataFrame) else matrix.max(axis=1)


def with_class_names(spec: TableSpec, table: Table) -> Table:
    """Beside labels that are a ClassLabel, predictions that are plain numbers are its codes."""
    classes = table.class_names.get(spec.label or "")
    if classes and spec.pred and spec.pred not in table.class_names:
        names, codes = list(map(value_key, classes)), list(map(str, range(len(classes))))
        given = set(map(value_key, table.only(~table.is_missing(spec.pred)).distinct(spec.pred)[1]))
        if names != codes and given <= set(names) & set(codes):  # classes may be named by numbers, as stars are
            raise UserError(
                f"{spec.pred!r} is ambiguous: its numbers may be the names of the classes ({listing(classes, 5)}), or "
                "their codes from 0. Save it as a ClassLabel, or save the labels as plain values."
            )
        if not given <= set(names):
            table = replace(table, class_names={**table.class_names, spec.pred: classes})
    return table.with_class_names()


def _is_a_matrix(score: object) -> bool:
    return not isinstance(score, str | int | None) and as_array(score).shape[1:] not in ((), (1,))


def _names_of(score: object) -> list[str]:
    """Those of pandas, or the classes that come with a run's `predict_proba`."""
    if isinstance(score, pd.DataFrame):
        return [] if isinstance(score.columns, pd.RangeIndex) else list(map(cell_text, score.columns))
    if isinstance(score, pd.Series):
        return [score.name] if isinstance(score.name, str) else []
    return list(getattr(score, "class_names", None) or ())


def _by_class(score: object, examples: Examples) -> pd.DataFrame:
    """With the labels' columns first, in their order."""
    spec, labels = examples.spec, examples.labels
    assert labels is not None and isinstance(spec.path, pd.DataFrame)
    if spec.label_map is not None:
        raise UserError("label_map merges labels, so give the score of one class, or pred.")
    matrix = as_array(score).astype(np.float64)[examples.table.positions]
    if names := _names_of(score):
        classes = _named_classes(names, labels.values)
    elif matrix.shape[1] == len(labels.values):
        are_texts = any(isinstance(label, str) for label in spec.path[spec.label].unique())
        classes = _presumed_classes(matrix, labels, sorted(labels.values) if are_texts else list(labels.values))
    elif not (classes := _numbered(matrix.shape[1], labels.values)):
        raise UserError(
            f"There are {matrix.shape[1]} columns of scores for {len(labels.values)} labels. {_NAME_THE_COLUMNS}"
        )
    return pd.DataFrame(matrix, columns=classes)[list(dict.fromkeys([*labels.values, *classes]))]


def _named_classes(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    spelt = spelt_as_labels(names, labels, _MATRIX)
    classes = [spelt[name] if spelt[name] in labels else class_named(name, labels) or name for name in names]
    if set(labels) <= set(classes) and len(set(classes)) == len(classes):
        return classes
    if set(labels).isdisjoint(classes) and (numbered := _numbered(len(names), labels)):  # the labels are their codes
        return numbered
    raise UserError(
        f"The scores are those of {listing(names, 5)}, but the labels are {listing(labels, 5)}. Spell them alike."
    )


def _presumed_classes(matrix: np.ndarray, labels: Column, theirs: list[str]) -> list[str]:
    """`theirs` is scikit-learn's order. Where a run has another, the scores themselves must rule that out."""
    columns = list(map(theirs.index, labels.values))
    if theirs != list(labels.values):
        rows = np.arange(len(matrix))
        votes = np.sign(matrix[:, columns][rows, labels.codes] - matrix[rows, labels.codes])
        if votes.sum() <= 3 * np.abs(votes).sum() ** 0.5:  # a sign test
            raise UserError(
                f"The order of the scores' columns is ambiguous: a run has {listing(labels.values, 5)}, and "
                f"scikit-learn has {listing(theirs, 5)}. {_NAME_THE_COLUMNS}"
            )
        log.warning("The scores' columns fit scikit-learn's order, and are read so: %s.", listing(theirs, 5))
    if not all(value_key(name).isdecimal() for name in theirs):
        for code in range(len(theirs)) if len(theirs) > 2 else [1]:
            check_direction(matrix[:, columns[code]], labels, code, may_refuse=True)
    return theirs


def _numbered(n_columns: int, labels: Sequence[str]) -> list[str]:
    """The columns' numbers as their classes, if every label is one."""
    classes = list(spelt_as_labels(list(map(str, range(n_columns))), labels, _MATRIX).values())
    return classes if set(labels) <= set(classes) else []
