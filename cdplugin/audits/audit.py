"""Our metrics and flip tests for any model. Predictions that exist already are scored without torch."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from tqdm import tqdm

from cdplugin.audits.flips import Findings, FlipTest
from cdplugin.causal.temperature import calibrating_temperature
from cdplugin.core import registry
from cdplugin.core.errors import UserError, listing
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import Missing, PriorKind
from cdplugin.core.rows import Column, Rows
from cdplugin.data.examples import Examples
from cdplugin.data.prompts import Prompting, check_prompts
from cdplugin.data.records import Records
from cdplugin.data.spec import TableSpec, named_columns
from cdplugin.data.stored import RESULTS, SCHEMA
from cdplugin.data.words import words_column
from cdplugin.editors.names import is_perturbation
from cdplugin.evaluation.copies import Copies
from cdplugin.evaluation.parity import parity_gaps
from cdplugin.evaluation.predictions import Predictions, has_pairs_within_flipped, post_hoc_offsets, read_predictions
from cdplugin.evaluation.summary import Summary, details, group_name, summarise
from cdplugin.predictors.base import Predictor
from cdplugin.predictors.classes import NO_LABELS, matched_answers
from cdplugin.predictors.given import GivenPredictions, score_column, with_class_names
from cdplugin.runs.flags import training_command
from cdplugin.runs.record import RunRecord
from cdplugin.runs.upgrade.scores import with_flip_rate_of_editable_rows

log = logging.getLogger(__name__)


class Audit(Summary, total=False):
    """What `cdplugin audit --json` prints: a split's entry, with what an audit adds to it. It states no format.

    Without an attribute it has `acc_wc` and no groups, and without labels only `n` and `is_constant`. `command` trains
    against the editor with the highest flip rate.
    """

    demographic_parity: float
    equalized_odds: float
    prompts: Prompting
    model: str
    editors: dict[str, Findings]
    command: str | None


@restored_import_path()
def audit(
    data: Any = None,
    *,
    label: Any = None,
    attribute: Any = None,
    attribute_words: Any = None,
    attribute_prompts: Any = None,
    prompt_model: str | None = None,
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
) -> Audit:
    """Scores a model or its predictions, and returns the entry that a split has in results.json.

    Args:
        data: A DataFrame or a path, whose columns the other arguments name. Without it they are arrays.
        label: The true labels. A flip test with `model` and `editor` does without.
        attribute: What predictions should ignore. Several are "a,b" as columns, and a dict or a matrix as arrays.
        attribute_words: Words or phrases. Whether the text has any of them is an attribute.
        attribute_prompts: Phrases, as a list or as "a forest|an ocean". The one that fits a row best is an attribute.
        prompt_model: The model that scores those phrases, as for the dataset `table`.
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
    editors = list(editor) if isinstance(editor, list | tuple) else [] if editor is None else [editor]
    is_given = score is not None or pred is not None
    if is_given == (model is not None):
        raise UserError("An audit needs predictions or a model, and not both. Give --score or --pred, or else --model.")
    if is_given and (editors or (image is not None and attribute_prompts is None)):
        raise UserError("--editor and --image can only serve a model. Name one with --model.")
    if label is None and not editors:
        raise UserError("There is nothing to score by. Give --label (with --attribute for groups), or --editor.")
    has_derived = attribute_words is not None or attribute_prompts is not None
    if has_derived and label is None:
        raise UserError("Groups are made of the attribute and the label, so this audit needs --label.")
    if (pair is not None or min_group_size is not None) and (label is None or (attribute is None and not has_derived)):
        raise UserError("Groups and pairs are made by an attribute, so --pair and --min_group_size need --attribute.")
    if masks is not None and "background" not in editors:
        raise UserError("--masks is for --editor background. Add that, or drop it.")

    if is_given and data is None and not isinstance(attribute, pd.DataFrame | None):  # z, as in results.json
        attribute = attribute.to_frame("z") if isinstance(attribute, pd.Series) else named_columns("z", attribute)
    spec = TableSpec.of(
        data,
        label=label,
        attribute=attribute,
        attribute_words=attribute_words,
        attribute_prompts=attribute_prompts,
        prompt_model=prompt_model,
        score=score_column(score, data),
        pred=pred,
        pair=pair,
        min_group_size=min_group_size,
        missing=missing,
        encoding=encoding,
        header=header,
        label_map=label_map,
        threshold=threshold,
        text=text,
        image=image,
        masks=None if masks is None else str(masks),
    )
    if is_given:
        examples, prompts = _with_derived(Examples.read(spec, prepare=partial(with_class_names, spec)))
        return _audit(examples, GivenPredictions(examples, score), positive, {}) | prompts

    from cdplugin.predictors.kinds import predictor_for  # which brings torch along

    predictor = predictor_for(model)
    examples = predictor.unseen(Examples.read(spec, predictor.inputs))
    if examples.inputs is None or not examples.inputs.columns:
        raise UserError("Name the column that the model reads, with --text or --image. Only a run knows its own.")
    predictor.expect(examples.inputs.kind)
    examples, prompts = _with_derived(examples)
    tests = {test.name: test for test in (FlipTest(one, examples) for one in editors)}
    if len(tests) < len(editors):
        raise UserError("Two editors have one name. Name each once.")
    found = _audit(examples, predictor, positive, tests) | prompts
    flips, named = found.pop("editors", {}), [tests[name] for name in editors if isinstance(name, str)]
    return {**found, "model": predictor.name, "editors": flips, "command": _next_run(examples, predictor, named, flips)}


def _with_derived(examples: Examples) -> tuple[Examples, Audit]:
    """With the attributes that words and phrases give, and with what the phrases caught."""
    spec, derived, found = examples.spec, [], Audit()
    kind, classes = examples.inputs.kind if examples.inputs else None, (examples.labels or NO_LABELS).values
    check_prompts(spec.attribute_prompts, spec.prompt_model, kind, classes)
    if spec.attribute_words is not None:
        derived.append(words_column(spec.attribute_words, examples.text_columns, examples.table.texts))
    if spec.attribute_prompts is not None:
        from cdplugin.training.prompted import prompted_column  # which brings torch along

        column, found["prompts"] = prompted_column(examples)
        derived.append(column)
    return replace(examples, derived=derived) if derived else examples, found


def _audit(examples: Examples, predictor: Predictor, positive: object, tests: Mapping[str, FlipTest]) -> Audit:
    spec, labels = examples.spec, examples.labels or NO_LABELS
    if len(splits := {str(origin.split) for origin in examples.table.origins}) > 1:
        log.warning("These files hold the splits %s, which are scored together.", listing(sorted(splits)))
    # Without labels, a row that no editor can change need not be predicted.
    inputs = chain(map(examples.input_at, range(len(labels.codes))), *(test.inputs() for test in tests.values()))
    progress = tqdm(inputs, "Predicting", unit=" inputs", disable=None, delay=1)
    predictor = predictor.for_rows(lambda: examples.uncut)
    matched = matched_answers(predictor, progress, labels, spec.label_map, _named(positive, examples), spec.threshold)
    if spec.threshold is not None and len(matched.pred) and not matched.is_cut and not examples.cut:
        raise UserError("threshold does nothing here: it cuts shares, or else the score that makes the predictions.")
    if matched.is_cut and examples.cut:
        log.warning(
            "The threshold %g cuts the score, and also the shares in %s.", spec.threshold, listing(examples.cut)
        )

    copies, rows = _copies(examples), None
    found: Audit = {"n": len(examples), "is_constant": len(matched.pred) > 1 and not np.ptp(matched.pred)}
    if examples.labels is not None:
        attributes = examples.attributes or [Column("z", ("any",), np.zeros(len(examples), np.int64))]
        rows = Rows.build(matched.labels, attributes, id=examples.pairs, min_group_size=spec.min_group_size)
        own = matched.between(0, len(rows))
        predictions = Predictions(rows, own.logits, own.pred, copies=copies)
        found = _summary(predictions, predictions if spec.pair else None, has_groups=bool(examples.attributes))
    start = len(labels.codes)
    for name, test in tests.items():
        found.setdefault("editors", {})[name] = test.findings(matched.between(start, start + len(test)), rows, copies)
        start += len(test)
    return found


def _named(positive: object, examples: Examples) -> str | None:
    """One of Hugging Face's classes may be given by its number."""
    classes, name = examples.as_read.class_names.get(examples.spec.label or "", ()), str(positive)
    if name.isdecimal() and name not in classes and int(name) < len(classes):
        return classes[int(name)]
    return None if positive is None else name


def _copies(examples: Examples) -> Copies | None:
    if not examples.text_columns:
        return None
    return Copies.of(list(map(" ".join, zip(*map(examples.table.texts, examples.text_columns), strict=True))))


def _summary(
    predictions: Predictions, pairs: Predictions | None, temperature: float | None = None, has_groups: bool = True
) -> Audit:
    summary = summarise(predictions, pairs) | details(predictions, pairs, temperature)
    if not has_groups:  # they are the classes, and there is nothing to correlate with
        intervals = _without_groups(summary["intervals"]) | {"acc_wc": summary["intervals"]["acc_wg"]}
        return cast(Audit, _without_groups(summary) | {"intervals": intervals, "acc_wc": summary["acc_wg"]})
    if empty := [f'"{group_name(summary, key)}"' for key, n in summary["count_by_group"].items() if not n]:
        log.warning("Empty groups, left out of the worst group: %s.", listing(empty, 6))
    if summary.get("n_pairs") == 0:
        log.warning("No example appears in two contexts, so there is no flip rate.")
    gaps = {name: gap for name, gap in parity_gaps(predictions).items() if name not in summary}  # a user's metric stays
    bounds = {**summary["intervals"], **{name: gap.interval for name, gap in gaps.items()}}
    return cast(Audit, {**summary, **{name: gap.value for name, gap in gaps.items()}, "intervals": bounds})


def _without_groups(figures: Mapping[str, object]) -> dict[str, object]:
    """A user's metric stays, whatever its name."""
    theirs = [name for name in registry.metrics.targets if not registry.metrics.is_ours(name)]
    return {name: one for name, one in figures.items() if name in theirs or not re.search("group|^acc_wg|^corr_", name)}


def _next_run(
    examples: Examples, predictor: Predictor, tests: Sequence[FlipTest], found: Mapping[str, Findings]
) -> str | None:
    """The run that trains against the editor with the most flips, where the table has all that it needs."""
    spec, inputs = examples.spec, examples.inputs
    flipping = [test for test in tests if found[test.name]["n_flipped"]]
    if not (flipping and inputs and isinstance(spec.path, str)):
        return None
    worst = max(flipping, key=lambda test: found[test.name]["flip_rate"])
    if not worst.suits_training():
        return None
    spec = replace(spec, pair=None, min_group_size=None, threshold=spec.threshold if examples.cut else None)
    spec = replace(spec, attribute_prompts=None, prompt_model=None)  # in a run they would hide any other attribute
    options = spec.options() | {inputs.kind.option: ",".join(inputs.columns)}
    if worst.name != "background":  # which masks= alone sets up
        options.pop("masks", None)
        options["editor"] = worst.name
    # Drawing the row itself among its perturbations would keep a shortcut, and pairing aims at the flips themselves.
    algorithm = "LogitPairing" if is_perturbation(worst.name) else "FullCDA"
    return training_command(worst.name, options, {"algorithm": algorithm, **predictor.flags})


def audit_run_files(
    paths: Sequence[Path], correct: PriorKind | None = None, calibrate: bool = False
) -> dict[str, Audit]:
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
    offsets = post_hoc_offsets(folder, RunRecord.read(results.parent).config.predicts_as, correct) if correct else None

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
    found = {name: _summary(split, pairs if name == last else None, temperature) for name, split in splits.items()}
    if pairs and pairs.example is None and results.is_file():  # only that says what was edited
        found[last] = cast(Audit, with_flip_rate_of_editable_rows(found[last], last, results))
    return found
