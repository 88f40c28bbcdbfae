"""From a table's numbers, categories and vectors to one scaled matrix. Only training rows set the scales."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.files.suspicions import MISSING_AMONG_NUMBERS, are_vectors
from cdplugin.files.tables import Table

MOST_CATEGORIES = 256
_MOST_NUMBERS_AMONG_CATEGORIES = 10  # sizes may well be 1, 2, 3 and "4 or more"
_DRESSED_NUMBER = "[-+$€£¥ ]{0,3}[0-9]+([.,'’ \xa0\u202f][0-9]+)*[^0-9]{0,4}"  # such as $1,200 or 3.5 kg
_NUMPY_SCALAR = re.compile(r"np\.\w+")  # how a list of NumPy's numbers is printed
_CUT_SHORT = re.compile(r"\[[\s\d.,eE+-]+\s\.\.\.[\s,]")

log = logging.getLogger(__name__)


def scales_of(deviations: np.ndarray) -> np.ndarray:
    """For the parts of one vector. One that hardly varies is not blown up to the size of the others."""
    return np.maximum(deviations, 0.1 * deviations.mean()) if deviations.any() else np.ones_like(deviations)


class FeatureEncoding:
    """`columns` is what a run stores: for each, its `name`, its `kind`, and the figures that docs/formats.md lists."""

    def __init__(self, columns: Sequence[Mapping[str, Any]]) -> None:
        self.columns = columns
        self._warned: set[str] = set()

    @classmethod
    def fit(cls, table: Table, names: Sequence[str], is_train: np.ndarray) -> "FeatureEncoding":
        columns: list[dict[str, Any]] = []
        for name in names:
            kind = _kind_of_column(table, name)
            if kind == "category":
                columns.append({"name": name, "kind": kind, "categories": _commonest(table, name, is_train)})
                continue
            values = (vectors_in(table, name) if kind == "vector" else _numbers_in(table, name))[is_train]
            known = np.ma.masked_invalid(values.astype(np.float64))
            # Single precision hides how a machine happens to round its sums.
            mean, scale = known.mean(axis=0).filled(0), scales_of(known.std(axis=0).filled(0))
            figures = {"mean": mean.astype(np.float32).tolist(), "scale": scale.astype(np.float32).tolist()}
            columns.append({"name": name, "kind": kind, **figures, "marks_empty": bool(_is_empty(values).any())})
        for kind in ("number", "category", "vector"):
            if own := [column["name"] for column in columns if column["kind"] == kind]:
                log.info("Features of the kind %s: %s.", kind, listing(own))
        return cls(columns)

    @property
    def names(self) -> list[str]:
        return [column["name"] for column in self.columns]

    def encode(self, table: Table) -> np.ndarray:
        blocks = [self._one_hot(table, c) if c["kind"] == "category" else _scaled(table, c) for c in self.columns]
        return np.hstack(blocks, dtype=np.float32)

    def _one_hot(self, table: Table, column: Mapping[str, Any]) -> np.ndarray:
        name, keys = column["name"], _category_keys(table, column["name"])
        codes = pd.Index(column["categories"], dtype=object).get_indexer(keys)
        unseen = list(dict.fromkeys(keys[(codes < 0) & (keys != "")]))
        if unseen and name not in self._warned and len(column["categories"]) < MOST_CATEGORIES:
            self._warned.add(name)
            log.warning("No training row has the %s %s, so that counts as no category.", name, listing(unseen, 5))
        return codes[:, None] == np.arange(len(column["categories"]))


def holds_vectors(table: Table, name: str) -> bool:
    spellings = table.cells[name][~table.is_missing(name)].unique()
    return name in table.objects or (len(spellings) > 0 and all(map(_looks_like_a_vector, spellings[:100])))


def _kind_of_column(table: Table, name: str) -> str:
    if holds_vectors(table, name):
        return "vector"
    spellings = pd.Series(table.cells[name][~table.is_missing(name)].unique())
    is_number = ~np.isnan(table.as_numbers(_truth_as_numbers(spellings)))
    if is_number.all():
        return "number"
    is_numeric = spellings.str.fullmatch(_DRESSED_NUMBER).to_numpy(bool) | is_number
    if is_numeric.mean() <= 0.5 or is_numeric.sum() <= _MOST_NUMBERS_AMONG_CATEGORIES:
        return "category"
    cell = spellings[int(is_number.argmin())]
    doubt = (
        f"{table.where(int((table.cells[name] == cell).argmax()))}: the feature {name!r} looks numeric, but "
        f"{cell!r} is no plain number."
    )
    remedy = "Save it without units or marks for thousands, and leave unknown cells empty."
    if is_number.sum() > _MOST_NUMBERS_AMONG_CATEGORIES or len(spellings) > MOST_JOINT_VALUES:
        raise UserError(f"{doubt} {remedy} If it holds codes, put a letter before each.")
    log.warning("%s It is read as categories. If it holds numbers: %s", doubt, remedy.lower())
    return "category"


def vectors_in(table: Table, name: str, width: int | None = None) -> np.ndarray:
    """Rows × width, with NaN for what is missing. Without `width`, the first vector sets it."""
    vectors = {}
    for row, (cell, is_missing) in enumerate(zip(table.values(name), table.is_missing(name), strict=True)):
        if is_missing:
            continue
        try:
            vector = _parsed(cell) if isinstance(cell, str) else np.asarray(cell, np.float32)
        except (TypeError, ValueError):
            cause = "is no vector of numbers"
            if isinstance(cell, str) and _CUT_SHORT.match(cell):
                cause = "was cut short with ... when it was saved. Save the table as Parquet"
            raise UserError(f"{table.where(row)}: {name!r} {cause}.") from None
        if vector.size:
            width = width or vector.size
            if vector.size != width:
                raise UserError(f"{table.where(row)}: {name!r} has {vector.size} numbers, where {width} are expected.")
            if np.isinf(vector).any():
                raise UserError(f"{table.where(row)}: {name!r} holds an infinite number.")
            vectors[row] = vector.ravel()
    matrix = np.full((len(table), width or 1), np.nan, np.float32)
    for row, vector in vectors.items():
        matrix[row] = vector
    return matrix


def _looks_like_a_vector(cell: str) -> bool:
    plain = _NUMPY_SCALAR.sub("", cell).replace("(", "[").replace(")", "]")
    return cell == "[]" or (cell.startswith("[") and cell.endswith("]") and are_vectors(pd.Series([plain])))


def _parsed(cell: str) -> np.ndarray:
    """As JSON, Python or NumPy prints a vector."""
    words = re.split(r"[\s,\[\]()]+", _NUMPY_SCALAR.sub("", cell))
    return np.array(["nan" if word in ("null", "None") else word for word in words if word], np.float32)


def _truth_as_numbers(cells: pd.Series) -> pd.Series:
    return cells.str.lower().replace({"true": "1", "false": "0"})


def _numbers_in(table: Table, name: str) -> np.ndarray:
    """Rows × 1, with NaN for an empty cell."""
    cells = _truth_as_numbers(table.cells[name])
    is_filled = ~(table.is_missing(name) | cells.isin(MISSING_AMONG_NUMBERS).to_numpy(bool))
    numbers = np.full((len(table), 1), np.nan)
    if is_filled.any():
        alone = replace(table, cells=cells.to_frame(), objects={})
        numbers[is_filled, 0] = alone.only(is_filled).numbers(name)
    return numbers


def _is_empty(values: np.ndarray) -> np.ndarray:
    return np.isnan(values).all(axis=1)


def _scaled(table: Table, column: Mapping[str, Any]) -> np.ndarray:
    name, mean, scale = column["name"], np.array(column["mean"]), np.array(column["scale"])
    values = vectors_in(table, name, len(mean)) if column["kind"] == "vector" else _numbers_in(table, name)
    scaled = np.nan_to_num((values - mean.astype(values.dtype)) / scale.astype(values.dtype))
    return np.column_stack([scaled, _is_empty(values)]) if column["marks_empty"] else scaled


def _category_keys(table: Table, name: str) -> np.ndarray:
    codes, spellings = pd.factorize(table.cells[name])
    keys = np.array([table.key_of(spelling) for spelling in spellings.tolist()], object)[codes]
    return np.where(table.is_missing(name), "", keys)


def _commonest(table: Table, name: str, is_train: np.ndarray) -> list[str]:
    keys, sizes = np.unique(_category_keys(table, name)[is_train], return_counts=True)
    if len(keys) > MOST_CATEGORIES:
        log.warning(
            "The feature %r has %d values in training, and all but the commonest %d count as no category. "
            "If it holds ids, dates or texts, leave it out.",
            *(name, len(keys), MOST_CATEGORIES),
        )
    return sorted(keys[np.argsort(-sizes, kind="stable")[:MOST_CATEGORIES]].tolist())
