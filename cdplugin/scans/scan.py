"""Finds the cues that a model leans on and fails without."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import restored_import_path
from cdplugin.core.options import Missing, Share, checked_options
from cdplugin.data.arguments import table_options
from cdplugin.data.kinds import FEATURES, IMAGE, unit_scaled
from cdplugin.data.recoding import label_map_text
from cdplugin.data.spec import Request
from cdplugin.data.stored import FEATURE_CACHE, FORMAT
from cdplugin.data.tables import Table
from cdplugin.models.base import ModelSpec
from cdplugin.models.building import pinned
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.predictors.user_models import UserModel
from cdplugin.runs.next_command import training_command
from cdplugin.scans.candidates import attribute_options, tested
from cdplugin.scans.cues import Cues, cluster_cues, column_cues, suggestions, text_cues, widen_to_whole_phrase
from cdplugin.scans.evidence import Counts
from cdplugin.scans.report import claim_page, write_page
from cdplugin.scans.rows import ScannedRows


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
) -> dict[str, Any]:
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
    checked_options(scan, {"label": "", "threshold": threshold, "missing": missing, "header": header}, "scan")
    columns = {"label": label, "text": text, "image": image, "features": features, "split": split}
    options = table_options(data, {name: given for name, given in columns.items() if given is not None})
    label_map = label_map_text(label_map)
    data, folder = options.pop("path"), None if out is None else Path(out)
    request = Request(
        **options, label_map=label_map, threshold=threshold, missing=missing, encoding=encoding, header=header
    )
    if encoder is not None and not request.image:
        raise UserError("An encoder is for images, and this scan has none. Drop it.")
    if folder is not None:
        claim_page(folder, _files_among(data, model, encoder))
    with restored_import_path():
        found = _scanned(data, request, model, encoder or IMAGE.defaults["model"], folder, root_dir)
    if folder is not None:
        found["page"] = str(write_page(found, folder))
    return found


def _scanned(data: Any, request: Request, given: Any, encoder: str, out: Path | None, root_dir: str) -> dict[str, Any]:
    rows = ScannedRows(data, request, root_dir)
    model, is_text = None if given is None else UserModel(given, rows.kind), request.text is not None
    features: Any = None if is_text and model is not None else features_of(rows, encoder, root_dir)
    pred = quick_predictions(rows, features) if model is None else users_predictions(rows, model, data)
    of_inputs = list(text_cues(rows)) if is_text else [cluster_cues(rows, features)]
    cues = Cues.joined([*of_inputs, column_cues(rows)])

    first, is_wrong = rows.suggesting, pred != rows.y
    counts = Counts.of(cues.matrix.tocsr()[first], rows.y[first], is_wrong[first], len(rows.classes))
    suggested = suggestions(cues, counts)
    for one in suggested:
        widen_to_whole_phrase(one, rows)
    entries = tested(suggested, rows, pred)
    confirmed = [(one, entry) for one, entry in entries if entry["confirmed"]]
    flags = {"algorithm": "PriorCorrectedERM", **_model_flags(rows, model, encoder, root_dir)}
    folder = out or Path(root_dir, "cues").absolute()  # a run goes on reading the file, so it must last
    of_cues = attribute_options([one for one, _ in confirmed], rows, folder, _files_among(data, given))
    for (one, entry), options in zip(confirmed, of_cues, strict=True):
        entry["options"], entry["command"] = options, None
        if isinstance(data, str):
            entry["command"] = training_command(data, request, one.cue.name, options, flags)
    return {
        "format": FORMAT,
        "candidates": [entry for _, entry in confirmed],
        "unconfirmed": [entry for _, entry in entries if not entry["confirmed"]],
        "data": Path(data).name if isinstance(data, str) else "the data",
        "fields": rows.inputs.columns if is_text else [],
        "model": None if model is None else model.name,
        "accuracy": float(1 - is_wrong[rows.confirming].mean()),
        "rows": {"suggesting": len(first), "confirming": len(rows.confirming)},
        "n_cues": len(cues.cues),
        "notes": rows.notes,
    }


def _files_among(*given: Any) -> list[Path]:
    return [Path(one) for one in given if isinstance(one, str | os.PathLike)]


def _model_flags(rows: ScannedRows, model: UserModel | None, encoder: str, root_dir: str) -> dict[str, Any]:
    """A model like the one that was scanned."""
    place = {} if root_dir == "data" else {"root_dir": root_dir}
    if model is not None and model.flags:
        return model.flags | place
    if rows.kind is IMAGE:
        return {"model": encoder, "freeze_featurizer": True, **place}
    return {} if rows.kind is FEATURES else {"model": "bag_of_words"}


_N_FOLDS = 3
_INVERSE_PENALTY = 3.0


def features_of(rows: ScannedRows, encoder: str, root_dir: str) -> Any:
    """Images go through the frozen encoder, whose cache a later run shares."""
    everyone = np.arange(len(rows))
    if rows.kind is not IMAGE:
        return rows.kind.scaled_features(rows.inputs_at(everyone), rows.suggesting)
    spec = pinned(ModelSpec(encoder, len(rows.classes), IMAGE.name, transform=IMAGE.defaults["transform"]), {})
    frozen = FrozenFeatures(spec, {}, best_device(), Path(root_dir) / FEATURE_CACHE)
    matrix = frozen.of_rows(everyone, lambda row: IMAGE.load(rows.cells[row]), rows.inputs.stored(everyone)[1])
    return unit_scaled(matrix.numpy(), rows.suggesting)


def quick_predictions(rows: ScannedRows, features: Any) -> np.ndarray:
    """Logistic regression, cross-fitted within the suggesting rows. No confirming row's label shapes any prediction."""
    from sklearn.linear_model import LogisticRegression

    def predicted(fitted_on: np.ndarray, asked: np.ndarray) -> np.ndarray:
        # With the classes balanced, a rare class is not simply always wrong, whatever its cues.
        model = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced")
        with warnings.catch_warnings(action="ignore"):
            return model.fit(features[fitted_on], rows.y[fitted_on]).predict(features[asked])

    pred, first = np.zeros(len(rows), np.int64), rows.suggesting
    shuffled = np.random.default_rng(0).permutation(first)
    by_class = shuffled[np.argsort(rows.y[shuffled], kind="stable")]
    for fold in (by_class[k::_N_FOLDS] for k in range(_N_FOLDS)):
        pred[fold] = predicted(np.setdiff1d(first, fold), fold)
    pred[rows.confirming] = predicted(first, rows.confirming)
    return pred


def users_predictions(rows: ScannedRows, model: UserModel, data: Any) -> np.ndarray:
    used, pred = np.r_[rows.suggesting, rows.confirming], np.zeros(len(rows), np.int64)
    inputs: Any = rows.inputs_at(used)
    model.warn_if_trained_on(data)
    if model.run is not None and rows.kind is FEATURES:  # in the run's own columns and scale
        columns = model.run.inputs.columns
        table = Table.of_parts(rows.parts, [*columns, rows.label], (), rows.reading, columns)
        inputs = model.run.inputs.features_in(table)[rows.table.positions[used]]
    pred[used] = model.predict(inputs, rows.classes)
    return pred
