"""Our metrics for any model. Predictions that exist already are scored without torch."""

import logging
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_args

from cdplugin.audits.scoring import audit_predictions, audit_summary
from cdplugin.causal.temperature import calibrating_temperature
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import Missing, PriorKind, Share, convert
from cdplugin.data.formats.source import Reading
from cdplugin.data.recoding import label_map_text
from cdplugin.data.records import Records
from cdplugin.data.spec import Request
from cdplugin.data.stored import RESULTS, SCHEMA, read_versioned_json
from cdplugin.evaluation.prediction_files import has_pairs_within_flipped, post_hoc_offsets, read_predictions
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary


def audit(
    data: Any = None,
    *,
    label: Any = None,
    attribute: Any = None,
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
    model: Any = None,
    text: Any = None,
    image: Any = None,
    editor: Any = None,
    masks: Any = None,
) -> Summary:
    """Scores a model or its predictions, and returns the entry that a split has in results.json.

    Args:
        data: A DataFrame or a path, whose columns the other arguments name. Without it they are arrays.
        label: The true labels. A flip test with `model` and `editor` does without.
        attribute: What predictions should ignore. Several are "a,b" as columns, and a dict or a matrix as arrays.
        score: The probability of the label `positive`, or all that `predict_proba` returns.
        pred: The predicted labels. One of `score`, `pred` and `model` is needed.
        pair: Rows that share a value are counterfactuals, and give a flip rate.
        positive: By default, the label in the score's name, or else the one that sorts last.
        min_group_size: Smaller groups are left out of the worst group.
        missing: Whether a row with an empty cell is an "error", or one to "drop".
        encoding: That of the file, if it is not UTF-8, UTF-16 or Windows-1252.
        header: Whether the file has one. If not, its columns are numbered from 1.
        label_map: The class of each label, as a dict or as "1-2:bad,4-5:good". Other rows are dropped and counted.
        threshold: A score, or a share of raters as label or attribute, counts as positive from this value up.
        model: A run or its folder, a Hugging Face classifier, or a function or scikit-learn model, which is then run.
        text, image: What `model` reads. A run knows its own columns. Intervals allow for texts that are alike.
        editor: An editor or its name, or a list of them. The key `editors` then holds a flip test for each.
        masks: For the editor "background", a column or a folder of masks.

    Example:
        audit("scores.csv", label="rating", attribute="topic", score="p_good")["acc_wg"]
        audit("reviews.csv", model="logs", editor="names")["editors"]["names"]["flip_rate"]
    """
    if missing not in get_args(Missing):
        raise unknown("value of missing", missing, get_args(Missing))
    try:
        threshold = convert(threshold, Share | None)
    except ValueError as error:
        raise UserError(f"threshold {error}.") from None
    if (encoding is not None or not header) and not isinstance(data, str | Path):
        raise UserError("encoding and header apply only to a file. Drop them.")
    if pair is not None and attribute is None:
        raise UserError("The rows of a pair differ in their attribute, so --pair needs --attribute.")
    if model is None:
        unread = text if score is None and pred is None else None
        if idle := list(_given(text=unread, image=image, editor=editor, masks=masks)):
            raise UserError(f"{listing([f'--{name}' for name in idle])} can only serve a model. Name one with --model.")
        if label is None:
            raise UserError("Name the true labels with --label, or run a flip test with --model and --editor.")
        if score is None and pred is None:
            raise UserError("An audit needs a score, a predicted label or a model: give --score, --pred or --model.")
        roles = _given(label=label, score=score, pred=pred, pair=pair)
        reading = Reading(encoding, header)
        return audit_predictions(
            data, roles, attribute, text, positive, min_group_size, missing, reading, label_map, threshold
        )

    from cdplugin.audits.model import audit_model
    from cdplugin.data.arguments import table_options

    if score is not None or pred is not None:
        raise UserError("--model makes the predictions, so drop --score and --pred.")
    editors = list(editor) if isinstance(editor, list | tuple) else [] if editor is None else [editor]
    if masks is not None and "background" not in editors:
        raise UserError("--masks is for --editor background. Add that, or drop it.")
    label_map = label_map_text(label_map)
    columns = table_options(data, _given(text=text, image=image, label=label, attribute=attribute, pair=pair))
    data = columns.pop("path")
    columns.pop("features", None)  # only a run reads those, and it knows their columns
    how = _given(label_map=label_map, threshold=threshold, missing=missing, encoding=encoding, header=header)
    request = Request(**columns, masks=None if masks is None else str(masks), **how)
    with restored_import_path():
        return audit_model(data, request, model, editors, positive, min_group_size)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


log = logging.getLogger(__name__)


def audit_run_files(
    paths: Sequence[Path], correct: PriorKind | None = None, calibrate: bool = False
) -> dict[str, Summary]:
    """A summary for each of our predictions files. The last one carries the flip rate over them all."""
    if len({path.resolve().parent for path in paths}) > 1:
        raise UserError("Files are paired by id, so they must lie in one run's predictions folder.")
    for path in paths:
        if path.is_dir() or (not Records(path, [], ["logit_0"]).names and not path.with_name(SCHEMA).exists()):
            raise UserError(
                f"{path} is not from a run. Name its columns with --label, --attribute, and --score or --pred. "
                "To run a model on it, add --model."
            )
    paths, folder = sorted(paths, key=lambda path: "flipped" in path.name), paths[0].parent
    results = folder.resolve().parent / RESULTS
    offsets = post_hoc_offsets(folder, correct) if correct else None

    def read(path: Path) -> Predictions:
        predictions = read_predictions(path)
        if offsets is None:
            return predictions
        corrected = predictions.logits - offsets[predictions.z]
        return Predictions.of(predictions.rows, corrected, example=predictions.example)

    if correct:
        log.warning("These figures use each row's z, so they hold only where z is known at prediction time.")
    splits, temperature = {path.stem: read(path) for path in paths}, None
    if calibrate:
        validation = read(folder / "val.csv")
        temperature = calibrating_temperature(validation.logits, validation.y)  # type: ignore[arg-type]
    last = paths[-1].stem
    joined = splits[last] if has_pairs_within_flipped(folder) else reduce(Predictions.joined, splits.values())
    pairs = joined if len(paths) > 1 or len(joined.flips().first_row) else None
    found = {name: audit_summary(split, pairs if name == last else None, temperature) for name, split in splits.items()}
    if pairs and pairs.example is None and results.is_file():  # only that says what was edited
        from cdplugin.runs.upgrade.scores import with_flip_rate_of_editable_rows  # which brings torch along

        found[last] = with_flip_rate_of_editable_rows(found[last], last, read_versioned_json(results))
    return found
