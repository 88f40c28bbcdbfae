"""From labels and predictions to a summary."""

import logging
import re
from dataclasses import replace
from typing import Any

import numpy as np

from cdplugin.api.auditing.table import from_arrays, from_columns
from cdplugin.core.choices import Missing
from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column, Rows
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, details, group_name, summarise
from cdplugin.files.arrays import order_conflict
from cdplugin.files.recoding import LabelMap, cut_shares, is_at_least
from cdplugin.files.records import value_key
from cdplugin.files.source import Reading
from cdplugin.files.tables import Table, code_of

_SMALLEST_SCORE = 1e-15
log = logging.getLogger(__name__)


def audit_predictions(
    data: Any,
    given: dict[str, Any],
    attribute: Any,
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
            log.warning("%s", conflict)
        audited = from_arrays(given, attribute, positive)
    else:
        audited = from_columns(data, given, attribute, positive, reading)
    table, roles, names, positive = audited.table, audited.roles, audited.attributes, audited.positive

    needed = [name for role, name in roles.items() if role != "pair"]
    table = table.complete([*needed, *names], remedy=None if missing == "drop" else ", or add --missing drop")
    if threshold is not None:
        table = _cut(table, [roles["label"], *names], threshold, cuts_score="pred" not in roles)
    if label_map is not None:
        if audited.classes:
            raise UserError("label_map merges labels, so give the score of one class, or pred.")
        table = _mapped(table, roles, LabelMap(label_map))
    labels, logits, predicted = table.labels(roles["label"], fewest=1), None, None
    if audited.classes:
        labels = among(labels, audited.classes)
    if "pred" in roles:
        labels, predicted = _with_predicted(labels, table.categories(roles["pred"]))
    if audited.probabilities is not None:
        logits = _of_probabilities(audited.probabilities[table.positions], audited.classes, labels, threshold)
        predicted = logits.argmax(axis=1) if predicted is None else predicted
    elif "score" in roles:
        labels = with_both_classes(labels, positive)
        logits, by_score = _of_score(table, roles["score"], labels, positive, threshold)
        predicted = by_score if predicted is None else predicted
    assert predicted is not None
    ids = table.pair_ids(roles["pair"]) if "pair" in roles else None
    attributes = [table.attribute(name) for name in names]
    del table, audited
    return table_summary(labels, attributes, logits, predicted, ids, min_group_size)


def table_summary(
    labels: Column,
    attributes: list[Column],
    logits: np.ndarray | None,
    predicted: np.ndarray,
    ids: np.ndarray | None,
    min_group_size: int | None,
) -> Summary:
    """Without an attribute there are no groups and no correlations."""
    if attributes:
        rows = Rows.build(labels, attributes, id=ids, min_group_size=min_group_size)
        predictions = Predictions(rows, logits, predicted)
        return audit_summary(predictions, predictions if ids is not None else None)
    if min_group_size is not None:
        raise UserError("Groups are made by an attribute, so --min_group_size needs --attribute.")
    constant = Column("z", ("any",), np.zeros(len(predicted), np.int64))
    predictions = Predictions(Rows.build(labels, [constant]), logits, predicted)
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


def among(labels: Column, classes: list[str]) -> Column:
    """With the classes that no row has, and in the same order as before."""
    known = set(map(value_key, labels.values))
    return replace(labels, values=(*labels.values, *(name for name in classes if value_key(name) not in known)))


def are_spelt_otherwise(n_labels: int, n_alike: int, n_new: int) -> bool:
    """From how many predicted values are labels too, and how many are not."""
    if n_labels == 1:  # in a test suite with one label, every mistake is a value that is never a label
        return not n_alike
    return n_new >= n_alike or n_new > n_labels


def logits_of_probabilities(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(_SMALLEST_SCORE))


def _with_predicted(labels: Column, predicted: Column) -> tuple[Column, np.ndarray]:
    known = {value_key(value) for value in labels.values}
    new = [value for value in predicted.values if value_key(value) not in known]
    if new and are_spelt_otherwise(len(known), len(predicted.values) - len(new), len(new)):
        raise UserError(
            f"The predictions ({listing(predicted.values, 5)}) are not among the labels "
            f"({listing(labels.values, 5)}). Spell them alike; for probabilities, use --score."
        )
    if new and len(known) > 1:
        log.warning("Predicted but never a label, so always wrong: %s.", listing(new))
    labels = among(labels, new)
    code = {value_key(value): i for i, value in enumerate(labels.values)}
    return labels, np.array([code[value_key(value)] for value in predicted.values])[predicted.codes]


def with_both_classes(labels: Column, positive: Any) -> Column:
    """A score is about two classes, even where every row has the same label."""
    if len(labels.values) > 1:
        return labels
    (only,) = labels.values
    if value_key(only) in ("0", "1"):
        values = (only, "1") if value_key(only) == "0" else ("0", only)
    elif positive is None:
        raise UserError(f"Every label is {only!r}. Say which label the score is the probability of, with --positive.")
    else:
        values = (f"not {only}", only) if value_key(str(positive)) == value_key(only) else (only, str(positive))
    return replace(labels, values=values, codes=np.full_like(labels.codes, values.index(only)))


def _of_probabilities(matrix: np.ndarray, classes: list[str], labels: Column, threshold: float | None) -> np.ndarray:
    """Logits in the order of the labels."""
    if threshold is not None:
        raise UserError("threshold cuts the score of one class. Give that column alone.")
    columns = [code_of(value, classes, "class of the scores,") for value in labels.values]
    return logits_of_probabilities(matrix[:, columns])


def _of_score(
    table: Table, column: str, labels: Column, positive: Any, threshold: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Logits and predictions."""
    if len(labels.values) != 2:
        raise UserError(f"One score describes two classes, but the labels are {listing(labels.values)}. Use --pred.")
    scores = table.numbers(column)
    if len(outside := np.flatnonzero((scores < 0) | (scores > 1))):
        raise UserError(
            f"{table.where(outside[0])}: the score {scores[outside[0]]:g} is not a probability from 0 to 1."
        )
    code = 1 if positive is None else code_of(str(positive), labels.values, "positive label")
    is_positive = labels.codes == code
    if 0 < is_positive.sum() < len(scores) and scores[is_positive].mean() < scores[~is_positive].mean():
        log.warning(
            "The score is read as the probability of %r, yet is lower on those rows. If it is that of %r, say so "
            "with --positive.",
            *(labels.values[code], labels.values[1 - code]),
        )
    by_class = [1 - scores, scores] if code == 1 else [scores, 1 - scores]
    logits = logits_of_probabilities(np.column_stack(by_class))
    if threshold is None:
        return logits, logits.argmax(axis=1)
    return logits, np.where(is_at_least(scores, threshold), code, 1 - code)
