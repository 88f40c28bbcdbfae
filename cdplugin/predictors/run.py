"""A finished run, which predicts from new inputs as its training table's were prepared."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.special import softmax

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, listing, printable
from cdplugin.core.labels import typed_classes
from cdplugin.core.options import DEFAULT_PRIOR, ExportFormat, PriorKind, checked_options
from cdplugin.data.examples import Examples, Inputs
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.images import load_image, upright_rgb
from cdplugin.data.kinds import FEATURES, IMAGE, KINDS, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.layouts import as_frame, is_table, parts_of
from cdplugin.data.records import Records
from cdplugin.data.spec import as_array, one_column, order_conflict, vector_column
from cdplugin.data.spellings import cell_text, code_of
from cdplugin.data.stored import MANIFEST, PREDICTIONS, RESULTS, SCHEMA, SETTINGS, read_versioned_json
from cdplugin.data.tables import Table
from cdplugin.evaluation.predictions import post_hoc_offsets
from cdplugin.evaluation.readable import figure_rows, notes_on, readable
from cdplugin.models.frozen import restored_model
from cdplugin.predictors.base import Answers, Predictor
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.record import RunRecord
from cdplugin.runs.weights import load_tensors, model_weights, restore_model

_MODEL_FLAGS = ("model", "model_kwargs", "freeze_featurizer", "max_token_length", "target_resolution")
log = logging.getLogger(__name__)


class Probabilities(np.ndarray):
    """Rows × classes. `class_names` follows a choice of rows or columns, and is None after any other change."""

    class_names: tuple[str, ...] | None = None

    @classmethod
    def of(cls, values: np.ndarray, class_names: Sequence[str]) -> "Probabilities":
        named = values.view(cls)
        named.class_names = tuple(class_names)
        return named

    def __getitem__(self, key: Any) -> Any:
        chosen, names = self.view(np.ndarray)[key], self.class_names
        if names is None or not isinstance(chosen, np.ndarray):
            return chosen
        if self.ndim == 1:  # one class's column
            return self.of(chosen, names)
        # The same choice among the columns' numbers tells which column each value came from.
        origin = np.broadcast_to(np.arange(len(names)), self.shape)[key]
        if origin.ndim > 2 or not origin.size or (origin != origin[0]).any():
            return chosen
        return self.of(chosen, [names[k] for k in np.ravel(origin[0])])

    def __array_wrap__(self, result: Any, *_: Any) -> Any:
        return result.view(np.ndarray)[()]

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))


class Run(Predictor):
    """A finished run's selected model. `classes` names its outputs, and `results` is the results.json in `log_dir`."""

    classes: list[Any]
    inputs: Inputs

    def __init__(self, log_dir: str | os.PathLike[str], device: str | None = None) -> None:
        self.log_dir = folder = Path(log_dir)
        if (folder / MANIFEST).is_file():
            raise UserError(f"{folder} is a sweep. Choose one of its runs: the `run` column of leaderboard.csv.")
        if not (folder / RESULTS).is_file():
            cause = f"it has no {RESULTS}" if folder.is_dir() else "there is no such folder"
            raise UserError(f"{folder} holds no finished run: {cause}.")
        self.record = record = RunRecord.read(folder)
        if record.model is None:
            raise UserError("This run's model reads neither text nor images, so only WILDS can load it.")
        self.name, self.results, self.temperature = str(folder), record.as_stored(), record.temperature
        self.class_names, self.classes = list(record.classes), typed_classes(record.classes, record.class_type)
        self.config = config = replace(record.config, log_dir=str(folder))
        stored = config.as_stored() | {"model_kwargs": config.given_options("model_kwargs")}
        self.flags = {name: stored[name] for name in _MODEL_FLAGS if stored.get(name)}
        self.has_header = bool(config.dataset_kwargs.get("header", True))

        kind = KINDS[record.model.modality]
        if kind is FEATURES:
            columns = record.data.get("features")
            encoding = FeatureEncoding(columns) if columns else FeatureEncoding.unscaled(record.model.n_features or 0)
            self.inputs = Inputs(kind, encoding.names, encoding)
        else:
            column = config.dataset_kwargs.get(kind.option)
            self.inputs = Inputs(kind, record.data.get("input_columns") or ([str(column)] if column else []))
        place = torch.device(device or best_device())
        weights = model_weights(load_tensors(RunFolder(config).model_file("best")))
        self.model = restored_model(record.model, config.model_kwargs, weights, place, folder)
        restore_model(self.model, weights)
        self.model.to(place).eval()

    @staticmethod
    def takes(given: object) -> bool:
        files = (RESULTS, SETTINGS, MANIFEST)
        return isinstance(given, str | Path) and any(Path(given, file).is_file() for file in files)

    def __repr__(self) -> str:
        return f"{self._title()}\n{readable(self.record.splits)}"

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        header, *rows = figure_rows(self.record.splits)
        lines = ["".join(f"<th>{escape(cell)}</th>" for cell in header)]
        lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        notes = "".join(f"<p>{escape(note)}</p>" for note in notes_on(self.record.splits))
        # Without that class, Jupyter takes a class named $5 for mathematics.
        table = f"<table><caption>{escape(self._title())}</caption>{body}</table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}{notes}</div>'

    def _title(self) -> str:
        method, model = self.config.method_name, self.config.model_name
        return printable(f"{method} with {model}, in {self.log_dir}. Brackets are 95% intervals.")

    def predict(self, inputs: Any, *, z: Any = None, prior: PriorKind = DEFAULT_PRIOR) -> list[Any]:
        """One of `classes` for each text, pair of texts, image or image path, or each row of a DataFrame or matrix."""
        best = np.asarray(self.predict_proba(inputs, z=z, prior=prior)).argmax(axis=1)
        return np.array(self.classes, object)[best].tolist()

    def predict_proba(
        self, inputs: Any, *, calibrated: bool = True, z: Any = None, prior: PriorKind = DEFAULT_PRIOR
    ) -> np.ndarray:
        """Rows × classes. `calibrated` applies the temperature fitted on validation.

        For an ERM run, giving each input's attribute value as `z` applies prior correction after training.
        """
        if conflict := order_conflict({"inputs": inputs, "z": z}):
            raise UserError(conflict)
        logits = self.logits_of(prepared(inputs, self.inputs))
        if z is not None:
            logits = logits - self._offsets(one_column("z", z), prior, len(logits))
        scaled = np.asfortranarray(logits) / (self.temperature if calibrated else 1)  # short rows are slow to add up
        return Probabilities.of(np.ascontiguousarray(softmax(scaled, axis=1)), self.class_names)

    def _offsets(self, z: np.ndarray, prior: PriorKind, n_rows: int) -> np.ndarray:
        checked_options(self.predict_proba, {"prior": prior}, "predict")
        if len(z) != n_rows:
            raise UserError(f"z needs one value for each input, but has {len(z):,} for {n_rows:,}.")
        names = read_versioned_json(self.log_dir / PREDICTIONS / SCHEMA)["z"]
        offsets = post_hoc_offsets(self.log_dir / PREDICTIONS, self.config.algorithm, prior)
        return offsets[[code_of(str(value), names, "attribute value") for value in z.tolist()]]

    def ask(self, inputs: Iterator[Any]) -> Answers:
        """Unlike those of `predict_proba`, these inputs are prepared already, so features are not scaled again."""
        probabilities = softmax(self.logits_of(inputs) / self.temperature, axis=1)
        return Answers(scores=pd.DataFrame(probabilities, columns=self.class_names))

    def logits_of(self, inputs: Iterable[Any]) -> np.ndarray:
        return self.model.logits_of(inputs).reshape(-1, len(self.classes))

    def export(self, out: str | os.PathLike[str], *, to: ExportFormat) -> None:
        """Writes a folder that needs no cdplugin, for "huggingface" or "onnx"."""
        from cdplugin.exports.export import export_model

        copy = Run(self.log_dir, "cpu")  # since exporting changes its layers
        export_model(copy.model, copy.record, self.log_dir, Path(out), to)

    def unseen(self, examples: Examples) -> Examples:
        options, stored = self.config.dataset_kwargs, self.log_dir / PREDICTIONS / "test.csv"
        if "test_path" in options:  # its own file then has no test rows to keep to
            self.warn_if_trained_on(examples.spec.path)
        if "test_path" in options or not examples.spec.label or not self._was_trained_on(examples.spec.path):
            return examples
        if not stored.exists():
            raise UserError(f"{self.name} was trained on this file, and has no test rows. Audit it on other rows.")
        log.info("%s was trained on this file, so the audit keeps to its test rows.", self.name)
        ids = examples.table.positions
        if pair := str(options.get("pair") or ""):  # a pair has the id of its first row
            ids = Table.of_parts(parts_of(options["path"]), [pair], (), examples.spec.reading).pair_ids(pair)[ids]
        return examples.only(np.isin(ids, Table.read(stored, ["id"]).numbers("id")))

    def warn_if_trained_on(self, data: object) -> None:
        if self._was_trained_on(data):
            log.warning("%s was trained on this file, so it errs too rarely here. Use other rows.", self.name)

    def _was_trained_on(self, data: object) -> bool:
        if self.config.dataset != "table" or not isinstance(data, str):
            return False
        return Path(str(self.config.dataset_kwargs["path"])).resolve() == Path(data).resolve()


def load_run(log_dir: str | os.PathLike[str], device: str | None = None) -> Run:
    """The selected model of a finished run, with `classes`, `results`, `predict`, `predict_proba` and `export`.

    Args:
        log_dir: The run's folder.
        device: Such as "cpu" or "cuda:1". By default it is a GPU, if there is one.

    Example:
        load_run("logs").predict(["The lid broke in a week."])
    """
    return Run(log_dir, device)


def prepared(given: Any, inputs: Inputs) -> Iterable[Any]:
    """What the model reads, from what a user passes in Python."""
    cells = given.values() if isinstance(given, Mapping) else [given]
    if any(isinstance(cell, str | os.PathLike | Image.Image) for cell in cells):
        raise UserError("Pass a list of inputs, even for one.")
    if inputs.encoding is None:
        rows = _cells_in(as_frame(given), inputs) if is_table(given) else given
        return (_one_input(row, inputs.kind) for row in rows)
    table = given if is_table(given) else _feature_table(as_array(given), inputs.encoding)
    return inputs.encoding.encode(Table.read(table, inputs.columns).with_class_names()) if len(as_frame(table)) else ()


def _feature_table(matrix: np.ndarray, encoding: FeatureEncoding) -> pd.DataFrame:
    """From a list of dicts, or from a matrix with the run's columns in their order."""
    if not len(matrix) or isinstance(matrix[0], Mapping):
        frame = pd.DataFrame(matrix.tolist())
        for name in [name for name in frame if str(name) in encoding.names]:
            if n_lacking := sum(name not in row for row in matrix):
                log.warning("%d of %d inputs lack the key %r, which counts as empty.", n_lacking, len(frame), name)
        return frame
    widths = [len(column["mean"]) if column["kind"] == "vector" else 1 for column in encoding.columns]
    if matrix.shape[1:] != (sum(widths),):
        raise UserError(
            f"This run reads rows of {sum(widths)} value(s), from {listing(encoding.names, 5)}. "
            f"The inputs have the shape {matrix.shape}."
        )
    blocks = zip(encoding.columns, np.split(matrix, np.cumsum(widths)[:-1], axis=1), strict=True)
    return pd.DataFrame({column["name"]: _as_column(block, column["kind"] == "vector") for column, block in blocks})


def _as_column(block: np.ndarray, is_vector: bool) -> Any:
    if block.dtype.kind not in "fiub":  # pandas finds the type of such cells
        return list(block if is_vector else block[:, 0])
    return vector_column(block) if is_vector else block[:, 0]


def _cells_in(frame: pd.DataFrame, inputs: Inputs) -> Iterable[Any]:
    """From the columns that the run was trained on, or else from the only ones."""
    records, n_columns = Records(parts_of(frame)[0].content, [], inputs.columns), 2 if inputs.kind is TEXT_PAIR else 1
    if len(records.names) < n_columns or not len(frame):
        if frame.shape[1] != n_columns and len(frame):
            wanted = listing(inputs.columns) if n_columns == 2 else f"the one with the {inputs.kind.name}s"
            raise UserError(f"The inputs have the columns {listing(list(frame))}. Pass {wanted}.")
        return frame.to_numpy(object)
    if len(gaps := np.flatnonzero(frame.iloc[:, list(records.columns.values())].isna().any(axis=1))):
        raise UserError(f"{records.where(gaps[0])}: the input is missing. Fill it in, or drop the row.")
    return zip(*map(Table.read(frame, inputs.columns).values, inputs.columns), strict=True)


def _one_input(given: Any, kind: InputKind) -> Any:
    is_a_row = isinstance(given, list | tuple) or (isinstance(given, np.ndarray) and given.ndim == 1)
    if kind is TEXT_PAIR:
        if not is_a_row or len(given) != 2:
            raise UserError("This run reads pairs of texts. Pass a list of tuples, or a DataFrame.")
        return tuple(_one_input(text, TEXT) for text in given)
    cell = given[0] if is_a_row and len(given) == 1 else given
    if kind is IMAGE and isinstance(cell, Image.Image):
        return upright_rgb(cell)
    if kind is IMAGE:
        return load_image(Path(cell) if isinstance(cell, str | os.PathLike) else IMAGE.cell_of(cell, Path()))
    if isinstance(cell, str):
        return cell_text(cell)
    if cell_text(cell):
        raise UserError(f"This run reads text, not {type(cell).__name__}.")
    raise UserError(f"An input is missing ({cell}). Fill it in, or drop the row.")
