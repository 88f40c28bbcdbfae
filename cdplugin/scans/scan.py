"""Finds the cues that a model leans on and fails without."""

import hashlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from cdplugin.causal.crossfit import dealt, out_of_sample
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import Missing, Share
from cdplugin.core.rows import Column
from cdplugin.data.examples import CHECK, Examples
from cdplugin.data.kinds import FEATURES, IMAGE, unit_scaled
from cdplugin.data.spec import TableSpec
from cdplugin.data.stored import FEATURE_CACHE, FORMAT
from cdplugin.data.writing import claim_outputs, csv_text, write_text
from cdplugin.models.building import pinned
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.spec import ModelSpec
from cdplugin.predictors.base import Predictor
from cdplugin.predictors.classes import matched_answers
from cdplugin.predictors.kinds import predictor_for
from cdplugin.runs.flags import training_command
from cdplugin.scans.candidates import Suggestion, candidates
from cdplugin.scans.cues import Cues, Matrix, ScannedRows, cluster_cues, column_cues, text_cues
from cdplugin.scans.report import PAGE, Scan, write_page

_N_FOLDS = 3
_INVERSE_PENALTY = 3.0


@restored_import_path()
def scan(
    data: Any = None,
    *,
    label: Any,
    text: Any = None,
    image: Any = None,
    features: Any = None,
    model: Any = None,
    encoder: str | None = None,
    split: Any = None,
    label_map: Any = None,
    threshold: Share | None = None,
    missing: Missing = "error",
    encoding: str | None = None,
    header: bool = True,
    out: str | os.PathLike[str] | None = None,
    root_dir: str = "data",
) -> Scan:
    """Returns what `cdplugin scan --json` prints. Its `candidates` are the confirmed cues, the strongest first.

    Args:
        data: A DataFrame, the path of a file or folder, or an array of inputs.
        label, text, image, features: Columns or arrays, as in `fit`.
        model: A run or its folder, a Hugging Face classifier, or a function from a list of inputs to their labels.
            An object with such a `predict`, as in scikit-learn, works too. By default a quick model is fitted.
        encoder: For images, the pretrained model whose features are clustered, and on which the quick model is fitted.
        split: A column that marks test rows, which are then left out.
        label_map, threshold, missing, encoding, header: As for the dataset `table`.
        out: A folder for the page, and for the file that makes a length or a cluster an attribute.
            Without one there is no page, and that file goes into the folder cues of `root_dir`.
        root_dir: Where the features of images are cached.

    Example:
        first = scan(reviews, text="body", label="rating")["candidates"][0]
        fit(reviews, text="body", label="rating", **first["options"])
    """
    columns = {"label": label, "text": text, "image": image, "features": features, "split": split}
    reading = {"missing": missing, "encoding": encoding, "header": header}
    spec = TableSpec.of(data, **columns, **reading, label_map=label_map, threshold=threshold)
    if encoder is not None and not spec.image:
        raise UserError("An encoder is for images, and this scan has none. Drop it.")
    inputs = [Path(one) for one in (data, model, encoder) if isinstance(one, str | os.PathLike)]
    claim_outputs([None if out is None else Path(out, PAGE)], inputs=inputs)

    rows = ScannedRows(Examples.read(spec, every_column=True, root_dir=root_dir))
    predictor, encoder = None if model is None else predictor_for(model), encoder or str(IMAGE.defaults["model"])
    if predictor:
        predictor.expect(rows.inputs.kind)
    matrix: Any = None if spec.text and predictor else _features_of(rows, encoder, root_dir)
    pred = _predictions_of(predictor, rows) if predictor else _quick_predictions(rows, matrix)
    cues = Cues.joined([*(text_cues(rows) if spec.text else [cluster_cues(rows, matrix)]), column_cues(rows)])
    tested = candidates(cues, rows, pred)

    confirmed = [(one, entry) for one, entry in tested if entry["confirmed"]]
    folder = Path(root_dir, "cues").absolute() if out is None else Path(out)  # a run goes on reading the file
    of_cues = _attribute_options([one for one, _ in confirmed], rows, folder, inputs)
    flags = {"algorithm": "PriorCorrectedERM", **_model_flags(rows, predictor, encoder, root_dir)}
    for (one, entry), options in zip(confirmed, of_cues, strict=True):
        entry["options"], entry["command"] = options, None
        if isinstance(spec.path, str):
            entry["command"] = training_command(one.cue.name, spec.options() | options, flags)
    found: Scan = {
        "format": FORMAT,
        "candidates": [entry for _, entry in confirmed],
        "unconfirmed": [entry for _, entry in tested if not entry["confirmed"]],
        "data": Path(spec.path).name if isinstance(spec.path, str) else "the data",
        "fields": list(rows.inputs.columns) if spec.text else [],
        "model": None if predictor is None else predictor.name,
        "accuracy": float(1 - (pred.codes != rows.y)[rows.confirming].mean()),
        "rows": {"suggesting": len(rows.suggesting), "confirming": len(rows.confirming)},
        "n_cues": len(cues.cues),
        "notes": rows.notes,
    }
    if out is not None:
        write_page(found, folder / PAGE)
        found["page"] = str((folder / PAGE).resolve())
    return found


def _predictions_of(predictor: Predictor, rows: ScannedRows) -> Column:
    examples, used = rows.examples, np.union1d(rows.suggesting, rows.confirming)
    predictor.warn_if_trained_on(examples.spec.path)
    if predictor.inputs and (rows.inputs.kind is FEATURES or predictor.inputs.beside):  # in its own columns and scale
        examples = Examples.read(examples.spec, predictor.inputs)
    predictor = predictor.for_rows(lambda: examples.uncut.only(np.isin(np.arange(len(examples)), used)))
    inputs, labels = map(examples.input_at, used), rows.labels.take(used)
    matched = matched_answers(predictor, inputs, labels, examples.spec.label_map, may_lack_a_label=True)
    codes = np.zeros(len(rows), np.int64)
    codes[used] = matched.pred
    return replace(matched.labels, codes=codes)


def _features_of(rows: ScannedRows, encoder: str, root_dir: str) -> Matrix:
    """Images go through the frozen encoder, whose cache a later run shares."""
    kind = rows.inputs.kind
    if kind is not IMAGE:
        return kind.scaled_features(map(kind.load, rows.cells), rows.suggesting)
    spec = pinned(ModelSpec(encoder, len(rows.classes), IMAGE.name, transform=str(IMAGE.defaults["transform"])), {})
    frozen = FrozenFeatures(spec, {}, best_device(), Path(root_dir) / FEATURE_CACHE)
    matrix = frozen.of_rows(np.arange(len(rows)), rows.examples.input_at, rows.examples.images[1])
    return unit_scaled(matrix.numpy(), rows.suggesting)


def _quick_predictions(rows: ScannedRows, features: Matrix) -> Column:
    """Logistic regression, cross-fitted within the suggesting rows. No confirming row's label shapes any prediction."""

    def predicted(fitted_on: np.ndarray, asked: np.ndarray) -> np.ndarray:
        # With the classes balanced, a rare class is not simply always wrong, whatever its cues.
        model = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced")
        with warnings.catch_warnings(action="ignore"):
            return model.fit(features[fitted_on], rows.y[fitted_on]).predict(features[asked])

    codes, first = np.zeros(len(rows), np.int64), rows.suggesting
    shuffled = np.random.default_rng(0).permutation(len(first))
    folds = dealt(shuffled[np.argsort(rows.y[first][shuffled], kind="stable")], _N_FOLDS)
    codes[first] = out_of_sample(lambda fitted_on, asked: predicted(first[fitted_on], first[asked]), folds)
    codes[rows.confirming] = predicted(first, rows.confirming)
    return replace(rows.labels, codes=codes)


def _model_flags(rows: ScannedRows, predictor: Predictor | None, encoder: str, root_dir: str) -> dict[str, object]:
    """A model like the one that was scanned."""
    place = {} if root_dir == "data" else {"root_dir": root_dir}
    if predictor is not None and predictor.flags:
        return {**predictor.flags, **place}
    if rows.inputs.kind is IMAGE:
        return {"model": encoder, "freeze_featurizer": True, **place}
    return {} if rows.inputs.kind is FEATURES else {"model": "bag_of_words"}


def _attribute_options(
    confirmed: Sequence[Suggestion], rows: ScannedRows, folder: Path, inputs: Sequence[Path]
) -> list[dict[str, str]]:
    """For each cue, the options of `table` that make it the attribute.

    Those that are no word and no plain column go into a file in `folder`, which is none of the `inputs`.
    """
    in_file = {f"cue_{rank}": one for rank, one in enumerate(confirmed, 1) if one.cue.options is None}
    if not in_file:
        return [one.cue.options or {} for one in confirmed]
    labels = rows.examples.as_read.texts(rows.labels.name)  # of every row, as it stands in the file
    cells = np.full((len(labels), len(in_file)), "", object)  # a row that was dropped has no cue
    cells[rows.table.positions] = np.where(np.column_stack([one.rows for one in in_file.values()]), "yes", "no")
    lines = ([row, label, *own] for row, (label, own) in enumerate(zip(labels, cells, strict=True)))
    text = csv_text(["row", CHECK, *in_file], lines)
    # Named by its content, so that a later scan never changes the data of a run.
    path = folder / f"cues_{hashlib.sha256(text.encode()).hexdigest()[:8]}.csv"
    if not path.is_file() or path.read_bytes() != text.encode(errors="replace"):
        claim_outputs([path], inputs=inputs)
        write_text(path, text)
    return [
        one.cue.options or {"attribute_path": str(path), "attribute": f"cue_{rank}"}
        for rank, one in enumerate(confirmed, 1)
    ]
