"""Our metrics for any model's predictions, without training and without torch."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cdplugin.api.audited_table import from_arrays, from_columns
from cdplugin.core.choices import Missing
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.options import Share, convert
from cdplugin.core.rows import Column, Rows
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, details, summarise
from cdplugin.files.arrays import order_conflict
from cdplugin.files.recoding import LabelMap, cut_shares, is_at_least
from cdplugin.files.records import value_key
from cdplugin.files.source import Reading
from cdplugin.files.tables import Table, code_of

_SMALLEST_SCORE = 1e-15
log = logging.getLogger(__name__)


def audit(
    data: Any = None,
    *,
    label: Any,
    attribute: Any,
    score: Any = None,
    pred: Any = None,
    pair: Any = None,
    positive: Any = None,
    min_group_size: int | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
    header: bool = True,
    label_map: Any = None,
    threshold: float | None = None,
) -> Summary:
    """Scores any model's predictions, and returns the entry that a split has in results.json.

    Args:
        data: A DataFrame or a path, whose columns the next five arguments name. Without it they are arrays.
        label: The true labels.
        attribute: What predictions should ignore. Several are "a,b" as columns, and a dict or a matrix as arrays.
        score: The probability of the label `positive`, or all that scikit-learn's `predict_proba` returns.
        pred: The predicted labels. One of `score` and `pred` is needed.
        pair: Rows that share a value are counterfactuals, and give a flip rate.
        positive: By default, the label that sorts last.
        min_group_size: Smaller groups are left out of the worst group.
        missing: Whether a row with an empty cell is an "error", or one to "drop".
        encoding: That of the file, if it is not UTF-8, UTF-16 or Windows-1252.
        header: Whether the file has one. If not, its columns are numbered from 1.
        label_map: The class of each label, as a dict or as "1-2:bad,4-5:good". Other rows are dropped and counted.
        threshold: A score, or a share of raters as label or attribute, counts as positive from this value up.

    Example:
        audit("scores.csv", label="rating", attribute="topic", score="p_good")["acc_wg"]
    """
    if score is None and pred is None:
        raise UserError("An audit needs a score or a predicted label: give --score or --pred.")
    if missing not in get_args(Missing):
        raise unknown("value of missing", missing, get_args(Missing))
    try:
        threshold = convert(threshold, Share | None)
    except ValueError as error:
        raise UserError(f"threshold {error}.") from None
    if (encoding is not None or not header) and not isinstance(data, str | Path):
        raise UserError("encoding and header apply only to a file. Drop them.")
    given = {"label": label, "score": score, "pred": pred, "pair": pair}
    given = {role: value for role, value in given.items() if value is not None}
    if data is None:
        if conflict := order_conflict({**given, "attribute": attribute}):
            log.warning("%s", conflict)
        audited = from_arrays(given, attribute, positive)
    else:
        audited = from_columns(data, given, attribute, positive, Reading(encoding, header))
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
        labels = _among(labels, audited.classes)
    if "pred" in roles:
        labels, predicted = _with_predicted(labels, table.categories(roles["pred"]))
    if audited.probabilities is not None:
        logits = _of_probabilities(audited.probabilities[table.positions], audited.classes, labels, threshold)
        predicted = logits.argmax(axis=1) if predicted is None else predicted
    elif "score" in roles:
        labels = _with_both_classes(labels, positive)
        logits, by_score = _of_score(table, roles["score"], labels, positive, threshold)
        predicted = by_score if predicted is None else predicted
    assert predicted is not None
    ids = table.pair_ids(roles["pair"]) if "pair" in roles else None
    rows = Rows.build(labels, [table.attribute(name) for name in names], id=ids, min_group_size=min_group_size)
    del table, audited
    predictions = Predictions(rows, logits, predicted)
    return audit_summary(predictions, predictions if ids is not None else None)


def audit_summary(predictions: Predictions, pairs: Predictions | None, temperature: float | None = None) -> Summary:
    summary = summarise(predictions, pairs) | details(predictions, pairs, temperature)
    if empty := [group for group, n in summary["count_by_group"].items() if not n]:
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


def _among(labels: Column, classes: list[str]) -> Column:
    """With the classes that no row has, and in the same order as before."""
    known = set(map(value_key, labels.values))
    return replace(labels, values=(*labels.values, *(name for name in classes if value_key(name) not in known)))


def _with_predicted(labels: Column, predicted: Column) -> tuple[Column, np.ndarray]:
    known = {value_key(value) for value in labels.values}
    new = [value for value in predicted.values if value_key(value) not in known]
    n_alike = len(predicted.values) - len(new)
    # In a test suite with one label, every mistake is a value that is never a label.
    is_spelt_otherwise = not n_alike if len(known) == 1 else len(new) >= n_alike or len(new) > len(known)
    if new and is_spelt_otherwise:
        raise UserError(
            f"The predictions ({listing(predicted.values, 5)}) are not among the labels "
            f"({listing(labels.values, 5)}). Spell them alike; for probabilities, use --score."
        )
    if new and len(known) > 1:
        log.warning("Predicted but never a label, so always wrong: %s.", listing(new))
    labels = _among(labels, new)
    code = {value_key(value): i for i, value in enumerate(labels.values)}
    return labels, np.array([code[value_key(value)] for value in predicted.values])[predicted.codes]


def _with_both_classes(labels: Column, positive: Any) -> Column:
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
    return np.log(matrix[:, columns].clip(_SMALLEST_SCORE))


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
    logits = np.log(np.column_stack(by_class).clip(_SMALLEST_SCORE))
    if threshold is None:
        return logits, logits.argmax(axis=1)
    return logits, np.where(is_at_least(scores, threshold), code, 1 - code)
