"""From what a user passes to a finished run in Python, to what its model reads."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from cdplugin.core.errors import UserError, listing
from cdplugin.data.examples import Inputs
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.images import load_image, upright_rgb
from cdplugin.data.kinds import IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.layouts import as_frame, is_table, parts_of
from cdplugin.data.records import Records
from cdplugin.data.spec import as_array, order_conflict, score_columns, vector_column
from cdplugin.data.spellings import cell_text
from cdplugin.data.tables import Table
from cdplugin.predictors.classes import classes_of_scores

log = logging.getLogger(__name__)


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


def table_for(given: Any, base_score: Any, inputs: Inputs, scored: Sequence[str], classes: Sequence[str]) -> Table:
    """The columns that the base of a repair reads. `scored` are the classes of those that hold its scores."""
    if base_score is not None:
        if conflict := order_conflict({"inputs": given, "base_score": base_score}):
            raise UserError(conflict)
        columns = score_columns(base_score)
        by_class = dict(zip(classes_of_scores(list(columns), classes), columns.values(), strict=True))
        if by_class.keys() >= set(scored):
            columns = {name: by_class[one] for name, one in zip(inputs.scores, scored, strict=True)}
        elif list(by_class) == [None] and len(columns) == 1 and list(scored) == [classes[-1]]:  # as `fit` reads it
            columns = {inputs.scores[0]: by_class[None]}
        else:
            names = listing([f"p_{name}" for name in scored], 3)
            raise UserError(f"It is ambiguous which class base_score is about. Pass a DataFrame with {names}.")
        return Table.read(pd.DataFrame(columns), inputs.scores)
    if not is_table(given):
        rows = as_array(given)
        if isinstance(rows[0], Mapping) or (inputs.encoding and not inputs.beside):
            given = _feature_table(rows, inputs.encoding) if inputs.encoding else pd.DataFrame(rows.tolist())
        else:
            remedy = "Pass a DataFrame that has them" + (", or pass base_score." if inputs.scores else ".")
            raise UserError(f"This repair needs the column(s) {listing(inputs.beside)} too. {remedy}")
    wanted = [*(inputs.columns if inputs.encoding else ()), *inputs.beside]
    return Table.read(given, wanted, keeps_cells=True).with_class_names()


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
