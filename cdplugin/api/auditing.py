"""Our metrics for any model's predictions, without training and without torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import numpy as np

from cdplugin.causal.temperature import fit_temperature
from cdplugin.core.choices import Missing, PriorKind
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.rows import Column, Rows
from cdplugin.evaluation.post_hoc import post_hoc_offsets
from cdplugin.evaluation.prediction_files import read_predictions
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, details, summarise
from cdplugin.files.records import Records, value_key
from cdplugin.files.stored import SCHEMA
from cdplugin.files.tables import Table, code_of, split_names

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
) -> Summary:
    """Scores any model's predictions, and returns the entry that a split has in results.json.

    Args:
        data: A DataFrame or a file's path, whose columns the next five arguments name. Without it they are arrays.
        label: The true labels.
        attribute: What predictions should ignore. Several are "a,b" as columns, and a dict as arrays.
        score: The probability of the label `positive`.
        pred: The predicted labels. One of `score` and `pred` is needed.
        pair: Rows that share a value are counterfactuals, and give a flip rate.
        positive: By default, the label that sorts last.
        min_group_size: Smaller groups are left out of the worst group.
        missing: Whether a row with an empty cell is an "error", or one to "drop".
        encoding: That of the file, if it is not UTF-8, UTF-16 or Windows-1252.

    Example:
        audit("scores.csv", label="rating", attribute="topic", score="p_good")["acc_wg"]
    """
    if score is None and pred is None:
        raise UserError("An audit needs a score or a predicted label: give --score or --pred.")
    if missing not in get_args(Missing):
        raise unknown("value of missing", missing, get_args(Missing))
    is_file = isinstance(data, str | Path)
    if encoding is not None and not is_file:
        raise UserError("encoding applies only to a file. Drop it.")
    roles = {"label": label, "score": score, "pred": pred, "pair": pair}
    roles = {role: value for role, value in roles.items() if value is not None}
    if data is None:
        attributes = dict(attribute) if isinstance(attribute, Mapping) else {"z": attribute}
        table = Table.of_arrays(attributes | {f"<{role}>": values for role, values in roles.items()})
        names = list(attributes)
        roles = {role: f"<{role}>" for role in roles}
    else:
        wanted = [*roles.values(), *split_names(attribute)]
        table = Table.read(data, wanted, encoding=encoding) if is_file else Table.of_frame(data, wanted)
        names = table.expand(split_names(attribute))
    needed = [name for role, name in roles.items() if role != "pair"]
    table = table.complete([*needed, *names], remedy=None if missing == "drop" else ", or add --missing drop")
    labels, predicted = table.labels(roles["label"]), None
    if "pred" in roles:
        labels, predicted = _with_predicted(labels, table.categories(roles["pred"]))
    logits = _logits(table, roles["score"], labels, positive) if "score" in roles else None
    ids = table.pair_ids(roles["pair"]) if "pair" in roles else None
    rows = Rows.build(labels, [table.attribute(name) for name in names], id=ids, min_group_size=min_group_size)
    del table
    if predicted is None:
        assert logits is not None
        predicted = logits.argmax(axis=1)
    predictions = Predictions(rows, logits, predicted)
    return _summary(predictions, predictions if ids is not None else None)


def audit_run_files(
    paths: Sequence[Path], correct: PriorKind | None = None, calibrate: bool = False
) -> dict[str, Summary]:
    """A summary for each of our predictions files. The last one carries the flip rate over them all."""
    if len({path.resolve().parent for path in paths}) > 1:
        raise UserError("Files are paired by id, so they must lie in one run's predictions folder.")
    for path in paths:
        if not Records(path, [], ["logit_0"]).names and not path.with_name(SCHEMA).exists():
            raise UserError(
                f"{path} is not from a run. Name its columns with --label, --attribute, and --score or --pred."
            )
    paths, folder = sorted(paths, key=lambda path: "flipped" in path.name), paths[0].parent
    offsets = post_hoc_offsets(folder, correct) if correct else None

    def read(path: Path) -> Predictions:
        predictions = read_predictions(path)
        if offsets is None:
            return predictions
        return Predictions.of(predictions.rows, predictions.logits - offsets[predictions.z])

    if correct:
        log.warning("These figures use each row's z, so they hold only where z is known at prediction time.")
    splits, temperature = {path.stem: read(path) for path in paths}, None
    if calibrate:
        validation = read(folder / "val.csv")
        temperature = fit_temperature(validation.logits, validation.y)  # type: ignore[arg-type]
    joined = reduce(Predictions.joined, splits.values())
    pairs = joined if len(paths) > 1 or len(joined.flips()) else None
    last = paths[-1].stem
    return {name: _summary(split, pairs if name == last else None, temperature) for name, split in splits.items()}


def _summary(predictions: Predictions, pairs: Predictions | None, temperature: float | None = None) -> Summary:
    summary = summarise(predictions, pairs) | details(predictions, pairs, temperature)
    if empty := [group for group, n in summary["count_by_group"].items() if not n]:
        log.warning("Empty groups, left out of the worst group: %s.", listing(empty, 6))
    if summary.get("n_pairs") == 0:
        log.warning("No example appears in two contexts, so there is no flip rate.")
    return summary


def _with_predicted(labels: Column, predicted: Column) -> tuple[Column, np.ndarray]:
    known = {value_key(value) for value in labels.values}
    new = [value for value in predicted.values if value_key(value) not in known]
    if new and (len(new) >= len(predicted.values) - len(new) or len(new) > len(known)):
        raise UserError(
            f"The predictions ({listing(predicted.values, 5)}) are not among the labels "
            f"({listing(labels.values, 5)}). Spell them alike; for probabilities, use --score."
        )
    if new:
        log.warning("Predicted but never a label, so always wrong: %s.", listing(new))
    labels = replace(labels, values=(*labels.values, *new))
    code = {value_key(value): i for i, value in enumerate(labels.values)}
    return labels, np.array([code[value_key(value)] for value in predicted.values])[predicted.codes]


def _logits(table: Table, column: str, labels: Column, positive: Any) -> np.ndarray:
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
    return np.log(np.column_stack(by_class).clip(_SMALLEST_SCORE))
