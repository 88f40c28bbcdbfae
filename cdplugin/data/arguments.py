"""From the data and columns that `fit` is given to the options of the dataset `table`."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError
from cdplugin.data.arrays import as_array, named_columns, one_column, order_conflict
from cdplugin.data.layouts import as_frame, class_names_of, is_by_split, is_table

INPUTS = ("text", "image", "features")
COLUMN_OPTIONS = (*INPUTS, "label", "attribute", "split", "keep_together", "pair", "continuous", "contexts")


def table_options(data: Any, columns: Mapping[str, Any]) -> dict[str, Any]:
    """`path`, which may be a DataFrame, and each of `columns` as names. An array among them becomes a new column."""
    if isinstance(data, str | os.PathLike):
        for option, given in columns.items():
            if not _are_names(given, None):
                raise UserError(f"With a path as the data, {option} must name its columns.")
        return {"path": os.fspath(data), **{option: _joined(given) for option, given in columns.items()}}

    if is_by_split(data) or (
        class_names_of(data) and all(_are_names(one, data.column_names) for one in columns.values())
    ):
        return {"path": data, **{option: _joined(given) for option, given in columns.items()}}
    if conflict := order_conflict({"data": data, **columns}):
        raise UserError(conflict)
    has_input = any(option in columns for option in INPUTS)
    if data is not None and not is_table(data) and not _are_records(data):  # scikit-learn's X
        if has_input:
            raise UserError("The data is an array of inputs, so it has no columns for text, image or features to name.")
        columns, data, has_input = {_option_for(data): data, **columns}, None, True
    frame = pd.DataFrame() if data is None else as_frame(data).reset_index(drop=True)
    for name, classes in class_names_of(data).items():  # beside an array, a Dataset becomes a plain frame
        frame[name] = pd.Categorical.from_codes(frame[name], classes)
    own = list(map(str, frame.columns))
    options = {}
    if not has_input and own and not _are_names(columns.get("label", ""), own):  # X as a DataFrame
        options["features"] = _joined(own)
    for option, given in columns.items():
        if data is not None and _are_names(given, own):
            options[option] = _joined(given)
            continue
        new = _columns_of(option, given)
        names = [f"{name}_" if name in map(str, frame.columns) else name for name in new]
        for name, cells in zip(names, new.values(), strict=True):
            if frame.shape[1] and len(cells) != len(frame):
                raise UserError(f"{option} has {len(cells):,} rows, but the inputs have {len(frame):,}.")
            frame[name] = cells.array if isinstance(cells, pd.Series) else pd.Series(np.fromiter(cells, object))
        options[option] = _joined(names)
    return {"path": frame, **options}


def _are_records(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and isinstance(data[0], Mapping) and "bytes" not in data[0]


def _are_names(given: Any, header: list[str] | None) -> bool:
    """A list of texts may be the columns' names, or one column's cells."""
    if isinstance(given, str | int):
        return True
    if not isinstance(given, list | tuple | pd.Index) or not all(isinstance(name, str | int) for name in given):
        return False
    names = list(map(str, given))
    return len(set(names)) == len(names) and (header is None or any(name in header for name in names))


def _joined(names: Any) -> str:
    if isinstance(names, str | int):
        return str(names)
    return ",".join(map(str, names))


def _option_for(inputs: Any) -> str:
    first: Any = inputs if hasattr(inputs, "toarray") else next(iter(inputs), None)
    if hasattr(first, "getpixel") or isinstance(first, os.PathLike) or np.ndim(first) == 3:
        return "image"
    cells = np.ravel(np.asarray(first, object))
    return "text" if len(cells) <= 2 and all(isinstance(cell, str) for cell in cells) else "features"


def _columns_of(option: str, given: Any) -> Mapping[str, Any]:
    """Lists of cells, or Series, which keep their types."""
    if option == "features" and isinstance(given, pd.Series | pd.DataFrame):
        return {option: given} if isinstance(given, pd.Series) else {str(name): cells for name, cells in given.items()}
    if option == "image":
        return {option: list(given)}
    if option == "features":
        matrix = as_array(given)
        if matrix.ndim == 2 and _are_numbers(matrix):
            return {option: list(matrix)}  # one column of vectors, which is the same as many columns but quicker
        return named_columns(option, matrix)
    if option in ("text", "attribute"):
        return named_columns(option, given)
    return {option: one_column(option, given)}


def _are_numbers(matrix: np.ndarray) -> bool:
    """Without a gap, which only a column of its own can mark."""
    if matrix.dtype == object:
        return all(isinstance(cell, int | float) and cell == cell for cell in matrix.flat)
    return matrix.dtype.kind in "fiub" and not np.isnan(matrix).any()
