"""From a table's numbers, dates, categories and vectors to one scaled matrix. Only training rows set the scales."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.data.spellings import MISSING_AMONG_NUMBERS, are_vectors
from cdplugin.data.tables import Table

ISO, DURATION = "ISO8601", "duration"
_DURATION = r"(-?\d+ days?,? \+?)?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?"
# Those that pandas does not guess. In them a year has two digits, or the clock twelve hours.
_FURTHER = [
    day + clock
    for year in ("%y", "%Y")
    for mark in "/-."
    for day in (mark.join(order) for order in (["%m", "%d", year], ["%d", "%m", year], ["%d", "%b", year]))
    for clock in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ].*)?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"(?i)(\d\d\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d\d\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[-. ]+{_MONTH}[-, ]+\d\d(\d\d)?|{_MONTH} \d\d?,? \d\d\d\d)([T, ].*)?"
)
_REMEDY = "Write dates as in 2024-01-31, and leave unknown cells empty."


def date_format(table: Table, name: str, cells: pd.Series) -> str | None:
    """How the column's distinct `cells` are written, or None if they are no dates."""
    if cells.str.fullmatch(_DURATION).all():
        return DURATION
    if cells.str.fullmatch(_DATE).mean() <= 0.5:
        return None
    with warnings.catch_warnings(action="ignore"):  # pandas remarks on a day that comes first
        guesses = [guess_datetime_format(cell, first) for cell in cells[:20] for first in (False, True)]
    guesses += [one for one in _FURTHER if not np.isnan(seconds_in(cells[:20], one)).all()]
    # A year that comes first is never followed by the day.
    formats = dict.fromkeys([ISO, *(one for one in guesses if one and not re.match(r"%Y.%d", one))])
    readings = {one: seconds_in(cells, one) for one in formats}
    whole = {one: seconds for one, seconds in readings.items() if not np.isnan(seconds).any()}

    def refusal(position: int, fault: str) -> UserError:
        where = table.where(int((table.cells[name] == cells.iloc[position]).argmax()))
        return UserError(f"{where}: the feature {name!r} holds dates, and {cells.iloc[position]!r} {fault}. {_REMEDY}")

    if not whole:
        nearest = min(readings.values(), key=lambda seconds: np.isnan(seconds).sum())
        raise refusal(int(np.isnan(nearest).argmax()), "cannot be read as one")
    (first, seconds), *others = whole.items()
    for _, other in others:
        if (other != seconds).any():
            raise refusal(int((other != seconds).argmax()), "is ambiguous: the day or the month may come first")
    return first


def seconds_in(cells: pd.Series, spelling: str) -> np.ndarray:
    """NaN for what is no date. ISO 8601 is always understood, and a time without a zone counts as UTC."""
    if spelling == DURATION:
        whole = cells.where(cells.str.fullmatch(_DURATION), "").str.replace(r"^([^:]*:\d\d)$", r"\1:00", regex=True)
        return pd.to_timedelta(whole, errors="coerce").dt.total_seconds().to_numpy(float, na_value=np.nan)

    def parsed(texts: pd.Series, format: str) -> np.ndarray:
        times = pd.to_datetime(texts, format=format, utc=True, errors="coerce")
        return (times - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy(float, na_value=np.nan)

    is_iso = cells.str.fullmatch(_ISO_DATE).to_numpy(bool)
    seconds = np.full(len(cells), np.nan)
    seconds[is_iso] = parsed(cells[is_iso], ISO)
    if spelling != ISO:
        seconds[~is_iso] = parsed(cells[~is_iso], spelling)
    return seconds


MOST_CATEGORIES = 256
_MOST_NUMBERS_AMONG_CATEGORIES = 10  # sizes may well be 1, 2, 3 and "4 or more"
_DRESSED_NUMBER = "[-+$€£¥ ]{0,3}[0-9]+([.,'’ \xa0\u202f][0-9]+)*[^0-9]{0,4}"  # such as $1,200 or 3.5 kg
_NUMPY_SCALAR = re.compile(r"np\.\w+")  # how a list of NumPy's numbers is printed
_CUT_SHORT = re.compile(r"\[[\s\d.,eE+-]+\s\.\.\.[\s,]")
_DOUBLE_NOISE, _SINGLE_NOISE, _MOST_VALUES_OF_NOISE = 2.0**-46, 2.0**-21, 8
_SHORTEST_CODE = 4
_SILENCING_SCALE = 1e30

log = logging.getLogger(__name__)


def scales_of(deviation: np.ndarray, low: np.ndarray, high: np.ndarray, n_distinct: Callable[[int], int]) -> np.ndarray:
    """What to divide each number by. Rounding noise is no signal, so a number that varies no more is silenced."""
    spread, size = high - low, np.maximum(np.abs(low), np.abs(high))
    is_constant = spread <= _DOUBLE_NOISE * size
    # In single precision, noise leaves a few neighbouring values. Large ids and times leave many, or whole ones.
    for i in np.flatnonzero(~is_constant & (spread <= _SINGLE_NOISE * size) & (spread != spread.round())).tolist():
        is_constant[i] = n_distinct(i) <= _MOST_VALUES_OF_NOISE
    return np.where(is_constant, _SILENCING_SCALE, deviation)


class FeatureEncoding:
    """`columns` is what a run stores: for each, its `name`, its `kind`, and the figures that docs/formats.md lists."""

    def __init__(self, columns: Sequence[Mapping[str, Any]]) -> None:
        self.columns = columns
        self._warned: set[str] = set()

    @classmethod
    def fit(cls, table: Table, names: Sequence[str], is_train: np.ndarray) -> "FeatureEncoding":
        columns = [_fitted(table, name, is_train) for name in names]
        for kind in ("number", "time", "category", "vector"):
            if own := [column["name"] for column in columns if column["kind"] == kind]:
                log.info("Features of the kind %s: %s.", kind, listing(own))
        return cls(columns)

    @property
    def names(self) -> list[str]:
        return [column["name"] for column in self.columns]

    def encode(self, table: Table) -> np.ndarray:
        blocks = [self._one_hot(table, c) if c["kind"] == "category" else _scaled(table, c) for c in self.columns]
        return np.hstack(blocks, dtype=np.float32)

    def unreadable(self, table: Table) -> np.ndarray:
        """Marks the rows with a cell that its column cannot take, such as a unit among numbers."""
        marks = np.zeros(len(table), bool)
        for column in self.columns:
            if column["kind"] in ("number", "time"):
                marks |= _is_filled(table, column["name"]) & ~np.isfinite(_as_read(table, column))
        return marks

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


def _fitted(table: Table, name: str, is_train: np.ndarray) -> dict[str, Any]:
    column: dict[str, Any] = {"name": name, **_kind_of_column(table, name)}
    if column["kind"] == "category":
        table.check_spellings(name)
        return category_column(table, name, is_train)
    values = values_in(table, column)[is_train]
    known = np.ma.masked_invalid(values.astype(np.float64))
    mean, deviation, low, high = (one(axis=0).filled(0) for one in (known.mean, known.std, known.min, known.max))
    scale = scales_of(deviation, low, high, lambda i: len(np.unique(known[:, i].compressed())))
    # Rounding hides how a machine happens to add up. The mean is rounded by the scale, since it may be far larger.
    fraction, exponent = np.frexp(scale)
    scale, step = np.ldexp(fraction.astype(np.float32).astype(float), exponent), np.ldexp(1.0, exponent - 24)
    mean = np.where(scale > _SILENCING_SCALE / 2, low, (mean / step).round() * step)
    return column | {"mean": mean.tolist(), "scale": scale.tolist(), "marks_empty": bool(_is_empty(values).any())}


def _kind_of_column(table: Table, name: str) -> dict[str, str]:
    """A type that the data declares is kept. So are digits that it declares to be text, if they look like codes."""
    if holds_vectors(table, name):
        return {"kind": "vector"}
    declared, cells = table.types.get(name), pd.Series(table.cells[name][_is_filled(table, name)].unique())
    if declared == "category" or (declared == "text" and _are_codes(cells)):
        return {"kind": "category"}
    if declared not in ("integer", "number") and len(cells) and (spelling := date_format(table, name, cells)):
        return {"kind": "time", "date_format": spelling}
    return {"kind": numbers_or_categories(table, name)}


def _are_codes(cells: pd.Series) -> bool:
    """Such as postcodes. Ages that were merely read as text are of several lengths, or short."""
    if not 0 < len(cells) <= MOST_CATEGORIES or not cells.str.fullmatch(r"\d+").all():
        return False
    lengths = cells.str.len()
    return bool(cells.str.fullmatch(r"0\d+").any() or lengths.min() == lengths.max() >= _SHORTEST_CODE)


def numbers_or_categories(table: Table, name: str) -> str:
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


def values_in(table: Table, column: Mapping[str, Any]) -> np.ndarray:
    """Rows × the width of a column that is no category, with NaN for what is missing."""
    name = column["name"]
    if column["kind"] == "vector":
        vectors = _vectors_in(table, name, len(column["mean"]) if "mean" in column else None)
        return vectors.astype(column.get("dtype", vectors.dtype), copy=False)
    is_filled, values = _is_filled(table, name), np.full(len(table), np.nan)
    if column["kind"] == "time":
        values = _as_read(table, column)
        if len(odd := np.flatnonzero(is_filled & np.isnan(values))):
            cell = table.cells[name].iloc[odd[0]]
            raise UserError(f"{table.where(odd[0])}: {name!r} is {cell!r}, not a time as training had them.")
    elif is_filled.any():
        alone = replace(table, cells=_truth_as_numbers(table.cells[name]).to_frame(), objects={})
        values[is_filled] = alone.only(is_filled).numbers(name)
    return values[:, None]


def _vectors_in(table: Table, name: str, width: int | None) -> np.ndarray:
    """Without `width`, the first vector sets it. Single precision stays so, since embeddings are large."""
    vectors = {}
    for row, (cell, is_missing) in enumerate(zip(table.values(name), table.is_missing(name), strict=True)):
        if is_missing:
            continue
        try:
            vector = (
                _parsed(cell) if isinstance(cell, str) else np.asarray(cell, np.float32 if _is_single(cell) else float)
            )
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
    matrix = np.full((len(table), width or 1), np.nan, np.float32 if all(map(_is_single, vectors.values())) else float)
    for row, vector in vectors.items():
        matrix[row] = vector
    return matrix


def _is_single(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.dtype in (np.float32, np.float16)


def _looks_like_a_vector(cell: str) -> bool:
    plain = _NUMPY_SCALAR.sub("", cell).replace("(", "[").replace(")", "]")
    return cell == "[]" or (cell.startswith("[") and cell.endswith("]") and are_vectors(pd.Series([plain])))


def _parsed(cell: str) -> np.ndarray:
    """As JSON, Python or NumPy prints a vector."""
    words = re.split(r"[\s,\[\]()]+", _NUMPY_SCALAR.sub("", cell))
    return np.array(["nan" if word in ("null", "None") else word for word in words if word], float)


def _truth_as_numbers(cells: pd.Series) -> pd.Series:
    return cells.str.lower().replace({"true": "1", "false": "0"})


def _is_filled(table: Table, name: str) -> np.ndarray:
    return ~(table.is_missing(name) | table.cells[name].str.lower().isin(MISSING_AMONG_NUMBERS).to_numpy(bool))


def _as_read(table: Table, column: Mapping[str, Any]) -> np.ndarray:
    """Numbers or times, with NaN for any other cell."""
    cells = table.cells[column["name"]]
    if column["kind"] == "time":
        return seconds_in(cells, column["date_format"])
    return table.as_numbers(_truth_as_numbers(cells))


def _is_empty(values: np.ndarray) -> np.ndarray:
    return np.isnan(values).all(axis=1)


def _scaled(table: Table, column: Mapping[str, Any]) -> np.ndarray:
    values, mean, scale = values_in(table, column), np.array(column["mean"]), np.array(column["scale"])
    precision = column.get("dtype", float)  # the same numbers give the same features, however they were held
    scaled = np.nan_to_num((values - mean.astype(precision)) / scale.astype(precision))
    return np.column_stack([scaled, _is_empty(values)]) if column["marks_empty"] else scaled


def _category_keys(table: Table, name: str) -> np.ndarray:
    codes, spellings = pd.factorize(table.cells[name])
    keys = np.array([table.key_of(spelling) for spelling in spellings.tolist()], object)[codes]
    return np.where(table.is_missing(name), "", keys)


def category_column(table: Table, name: str, is_train: np.ndarray) -> dict[str, Any]:
    keys, sizes = np.unique(_category_keys(table, name)[is_train], return_counts=True)
    if len(keys) > MOST_CATEGORIES:
        log.warning(
            "The feature %r has %d values in training, and all but the commonest %d count as no category. "
            "If it holds ids or texts, leave it out.",
            *(name, len(keys), MOST_CATEGORIES),
        )
    commonest = keys[np.argsort(-sizes, kind="stable")[:MOST_CATEGORIES]]
    return {"name": name, "kind": "category", "categories": sorted(commonest.tolist())}
