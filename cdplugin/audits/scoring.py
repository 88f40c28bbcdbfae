"""From labels and predictions to a summary."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from cdplugin.audits.given import Audited, Matrix, class_named, from_arrays, from_columns, says_nothing, whose_score
from cdplugin.core.errors import UserError, listing
from cdplugin.core.options import Missing
from cdplugin.core.rows import Column, Rows
from cdplugin.data.arrays import order_conflict
from cdplugin.data.formats.source import Reading
from cdplugin.data.recoding import LabelMap, cut_shares, is_at_least
from cdplugin.data.records import value_key
from cdplugin.data.tables import Table
from cdplugin.evaluation.copies import Copies
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, details, group_name, summarise
from cdplugin.predictors.classes import (
    are_zero_and_one,
    check_direction,
    check_overlap,
    matched,
    positive_code,
    with_both_classes,
    with_predicted,
)

_SMALLEST_SCORE = 1e-15
log = logging.getLogger(__name__)


def audit_predictions(
    data: Any,
    given: dict[str, Any],
    attribute: Any,
    text: Any,
    positive: Any,
    min_group_size: int | None,
    missing: Missing,
    reading: Reading,
    label_map: Any,
    threshold: float | None,
) -> Summary:
    """`given` has the label, and those of score, pred and pair that there are. The rest is as in `audit`."""
    if data is None:
        if conflict := order_conflict(given if attribute is None else {**given, "attribute": attribute}):
            raise UserError(conflict)
        audited = from_arrays(given, attribute, text, positive)
    else:
        audited = from_columns(data, given, attribute, text, positive, reading)
    table, roles, names = audited.table, audited.roles, audited.attributes

    needed = [name for role, name in roles.items() if role != "pair"]
    table = table.complete([*needed, *names], remedy=None if missing == "drop" else ", or add --missing drop")
    if threshold is not None:
        table = _cut(table, [roles["label"], *names], threshold, cuts_score="pred" not in roles)
    if "pred" in roles:
        table.check_spellings(roles["pred"])
    if label_map is not None:
        if audited.matrix:
            raise UserError("label_map merges labels, so give the score of one class, or pred.")
        table = _mapped(table, roles, LabelMap(label_map))
    labels, logits, predicted = table.labels(roles["label"], fewest=1), None, None
    if audited.matrix:
        labels, _ = with_predicted(labels, [], audited.matrix.classes)
    elif "score" in roles:
        named = class_named(audited.score_name, labels.values)
        labels = with_both_classes(labels, named if audited.positive is None else audited.positive)
    if "pred" in roles:
        labels, predicted = _with_predicted(labels, table.categories(roles["pred"]))
    if "score" in roles:
        logits, by_score = _of_scores(audited, table, labels, threshold)
        predicted = by_score if predicted is None else predicted
    assert predicted is not None
    ids = table.pair_ids(roles["pair"]) if "pair" in roles else None
    attributes, copies = [table.attribute(name) for name in names], copies_in(table, audited.texts)
    del table, audited
    return table_summary(labels, attributes, logits, predicted, ids, min_group_size, copies)


def copies_in(table: Table, text_columns: Sequence[str]) -> Copies | None:
    if not text_columns:
        return None
    return Copies.of([" ".join(texts) for texts in zip(*map(table.texts, text_columns), strict=True)])


def table_summary(
    labels: Column,
    attributes: list[Column],
    logits: np.ndarray | None,
    predicted: np.ndarray,
    ids: np.ndarray | None,
    min_group_size: int | None,
    copies: Copies | None,
) -> Summary:
    """Without an attribute there are no groups and no correlations."""
    if attributes:
        rows = Rows.build(labels, attributes, id=ids, min_group_size=min_group_size)
        predictions = Predictions(rows, logits, predicted, copies=copies)
        return audit_summary(predictions, predictions if ids is not None else None)
    if min_group_size is not None:
        raise UserError("Groups are made by an attribute, so --min_group_size needs --attribute.")
    constant = Column("z", ("any",), np.zeros(len(predicted), np.int64))
    predictions = Predictions(Rows.build(labels, [constant]), logits, predicted, copies=copies)
    summary = summarise(predictions) | details(predictions, None)
    summary["acc_wc"], summary["intervals"]["acc_wc"] = summary["acc_wg"], summary["intervals"]["acc_wg"]
    return _without_groups(summary) | {"intervals": _without_groups(summary["intervals"])}


def _without_groups(figures: Summary) -> Summary:
    return {name: value for name, value in figures.items() if not re.search("group|^acc_wg|^corr_", name)}


def audit_summary(predictions: Predictions, pairs: Predictions | None, temperature: float | None = None) -> Summary:
    summary = summarise(predictions, pairs) | details(predictions, pairs, temperature)
    if empty := [f'"{group_name(summary, key)}"' for key, n in summary["count_by_group"].items() if not n]:
        log.warning("Empty groups, left out of the worst group: %s.", listing(empty, 6))
    if summary.get("n_pairs") == 0:
        log.warning("No example appears in two contexts, so there is no flip rate.")
    return summary


def _cut(table: Table, columns: list[str], threshold: float, cuts_score: bool) -> Table:
    table, cut = cut_shares(table, columns, threshold)
    if cut and cuts_score:
        log.warning("The threshold %g cuts the score, and also the shares in %s.", threshold, listing(cut))
    if not cut and not cuts_score:
        raise UserError("threshold does nothing here: pred gives the predictions, and no column holds shares.")
    return table


def _mapped(table: Table, roles: dict[str, str], label_map: LabelMap) -> Table:
    """Predictions are mapped too, unless they are the new classes already."""
    table, _ = label_map.applied(table, roles["label"])
    if "pred" not in roles or roles["pred"] == roles["label"]:
        return table
    predicted = table.categories(roles["pred"])
    if set(map(value_key, predicted.values)) <= set(map(value_key, label_map.classes)):
        return table
    classes = np.array([label_map.class_of(value) or value for value in predicted.values], object)
    return table.with_column(roles["pred"], classes[predicted.codes])


def logits_of_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(_SMALLEST_SCORE))


def _with_predicted(labels: Column, predicted: Column) -> tuple[Column, np.ndarray]:
    names = list(matched(predicted.values, labels.values, f"The column {predicted.name!r}").values())
    mismatch = UserError(
        f"The predictions ({listing(predicted.values, 5)}) are not among the labels "
        f"({listing(labels.values, 5)}). Spell them alike; for probabilities, use --score."
    )
    check_overlap(names, labels.values, mismatch)
    labels, codes = with_predicted(labels, names)
    return labels, codes[predicted.codes]


def _of_scores(
    audited: Audited, table: Table, labels: Column, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Logits in the order of the labels, and predictions."""
    if audited.matrix:
        probabilities = _of_matrix(audited.matrix, table, labels, audited.positive)
        if threshold is not None and len(labels.values) != 2:
            raise UserError("threshold cuts the score of one class. Give that column alone.")
        code = 1 if threshold is None else positive_code(labels.values, audited.positive)
    else:
        probabilities, code = _of_column(audited, table, labels)
    logits = logits_of_probabilities(probabilities)
    if threshold is None:
        return logits, logits.argmax(axis=1)
    return logits, np.where(is_at_least(probabilities[:, code], threshold), code, 1 - code)


def _of_matrix(matrix: Matrix, table: Table, labels: Column, positive: Any) -> np.ndarray:
    if unscored := [name for name in labels.values if name not in matrix.classes]:
        raise UserError(f"The scores have no column for {listing(unscored)}. Give one for each class.")
    if positive is not None:
        positive_code(labels.values, positive)  # it must be a class, though only a threshold needs it
    probabilities = matrix.probabilities[table.positions][:, list(map(matrix.classes.index, labels.values))]
    if not matrix.is_named and not all(value_key(name).isdecimal() for name in labels.values):
        for code in reversed(range(len(labels.values)) if len(labels.values) > 2 else [1]):
            check_direction(probabilities[:, code], labels, code, may_refuse=True)
    return probabilities


def _of_column(audited: Audited, table: Table, labels: Column) -> tuple[np.ndarray, int]:
    """The probabilities of both classes, and the code of the one that the column is about."""
    if len(labels.values) != 2:
        raise UserError(f"One score describes two classes, but the labels are {listing(labels.values)}. Use --pred.")
    scores, name = table.numbers(audited.roles["score"]), audited.score_name
    if len(outside := np.flatnonzero((scores < 0) | (scores > 1))):
        raise UserError(
            f"{table.where(outside[0])}: the score {scores[outside[0]]:g} is not a probability from 0 to 1."
        )
    code, is_sure = whose_score(name, labels.values, audited.positive)
    if not is_sure:
        is_usual = are_zero_and_one(labels.values) and code == 1 and says_nothing(name.removesuffix("1"))
        check_direction(scores, labels, code, may_refuse=not is_usual)
    return np.column_stack([1 - scores, scores] if code == 1 else [scores, 1 - scores]), code
