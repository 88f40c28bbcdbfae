"""Python's arguments, in whichever shape scikit-learn takes or returns them."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError


def as_array(given: Any) -> np.ndarray:
    """From a list, an array, a Series, a DataFrame, a sparse matrix or a tensor. Mixed values keep their types."""
    if hasattr(given, "toarray"):
        return given.toarray()
    if hasattr(given, "detach"):
        return given.detach().cpu().numpy()
    if hasattr(given, "__array__"):
        return np.asarray(given)
    if isinstance(given, str | Mapping) or not hasattr(given, "__iter__"):
        raise UserError(f"Expected one value for each row, but got {given!r:.60}. A column's name needs `data`.")
    rows = [row.tolist() if hasattr(row, "tolist") else row for row in given]
    is_a_matrix = bool(rows) and all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows)
    return np.array(rows, object) if is_a_matrix else np.fromiter(rows, object)


def one_column(name: str, given: Any) -> list[Any]:
    """One value a row. A matrix may have one column, or be one-hot, which gives the number or name of the column."""
    array = as_array(given)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and ((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all():
        hot = array.argmax(axis=1)
        array = np.asarray(given.columns)[hot] if isinstance(given, pd.DataFrame) else hot
    if array.ndim != 1:
        raise UserError(f"{name} must hold one value a row, not an array of shape {array.shape}.")
    if array.dtype == np.float32:  # 0.1 must not become 0.10000000149
        array = array.astype(str).astype(np.float64)
    return array.tolist()


def order_conflict(given: Mapping[str, Any]) -> str | None:
    """Says which two of pandas' objects hold the same index in different orders. We match rows by position."""
    indexes = [(name, x.index) for name, x in given.items() if isinstance(x, pd.Series | pd.DataFrame)]
    for (name, index), (other_name, other) in combinations(indexes, 2):
        if len(index) == len(other) and not index.equals(other) and set(index) == set(other):
            return (
                f"{name} and {other_name} have the same index in different orders, but rows are matched by position. "
                "Put them in one order, or pass .to_numpy() if the positions are right."
            )
    return None


def named_columns(name: str, given: Any) -> dict[str, list[Any]]:
    """One attribute or several: from a mapping, a DataFrame or an array."""
    if isinstance(given, Mapping | pd.DataFrame):
        return {str(key): one_column(str(key), given[key]) for key in given}
    array = as_array(given)
    if array.ndim == 2 and array.shape[1] > 1:
        return {f"{name}{i}": one_column(name, column) for i, column in enumerate(array.T)}
    return {name: one_column(name, array)}
