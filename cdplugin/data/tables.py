"""A whole table in memory, and its columns as labels, attributes, pairs or numbers."""

import logging
import os
import re
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import MOST_JOINT_VALUES, Column
from cdplugin.data import spellings
from cdplugin.data.formats import Batch, Cells, ColumnType, Reading, as_python
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.records import Records, Wanted
from cdplugin.data.spellings import ALWAYS_MISSING, MISSING_AMONG_NUMBERS, cell_text, codes_of, tidy, value_key

MAX_CLASSES = 10_000
UNTYPED = "untyped"
DATA_HAS_CHANGED = (
    "The data has changed since this run began. Restore the file, any images and --dataset_kwargs, or start again in "
    "another --log_dir."
)
_TEXT = pd.StringDtype("pyarrow")
_ASCII_SPACES = "".join(filter(str.isspace, map(chr, range(128))))
_CELLS_A_GLANCE = 100
_DECIMAL_WITH_UNIT = r"\D{0,3}\d+([., ]\d+)+\D{0,4}"  # such as $1,200.50 or 3.5 kg

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The file, folder or DataFrame that a row comes from."""

    name: str  # such as "reviews.csv, line"
    folder: Path
    split: str | None


@dataclass(frozen=True, eq=False)
class Table:
    """A column holds numbers, truth values, times or vectors if its source has that type, and otherwise tidied texts.

    One with other cells, such as images, holds Python's objects.
    """

    columns: Mapping[str, pd.Series]
    origins: np.ndarray
    row_numbers: np.ndarray  # within its origin
    positions: np.ndarray  # among all rows that were read, from 0
    matches: Mapping[str, list[str]]  # the columns that each wanted name selects
    class_names: Mapping[str, Sequence[str]]  # by column, the names behind its codes, in their order
    types: Mapping[str, ColumnType]  # of the columns that declare one
    separator: str
    # By column, the values that a stored run began with, or None for a continuous one.
    stored_values: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    is_questioned: bool = True  # whether cells that may be misread are refused
    untouched: Mapping[str, pd.Series] = field(default_factory=dict)  # the same columns, if the reading keeps them

    @classmethod
    def read(cls, data: object, required: Sequence[Wanted], optional: Sequence[str] = (), **how: Any) -> "Table":
        """`data` is whatever `parts_of` takes, and `how` holds fields of `Reading`."""
        return cls.of_parts(parts_of(data), required, optional, Reading(**how))

    @classmethod
    def of_parts(
        cls, parts: list[Part], required: Sequence[Wanted], optional: Sequence[str] = (), reading: Reading | None = None
    ) -> "Table":
        tables = []
        for part in parts:
            records = Records(part.content, required, optional, reading)
            if not (own := [table for _, table in cls.in_batches(records, part)]):
                raise UserError(f"{records.source.name} has a header but no rows.")
            tables += own
        return _joined(tables)

    @classmethod
    def in_batches(cls, records: Records, part: Part) -> Iterator[tuple[Batch, "Table"]]:
        source, origin = records.source, Origin(records.where("").rstrip(), part.folder, part.split)
        own = {name: source.header[position] for name, position in records.columns.items()}
        classes = {name: source.class_names[column] for name, column in own.items() if source.class_names.get(column)}
        types = {name: source.types[column] for name, column in own.items() if column in source.types}
        for batch, cells in records.batches():
            columns, n = {name: _column(one) for name, one in cells.items()}, len(batch.numbers)
            places = np.full(n, origin), pd.Index(batch.numbers).to_numpy(), np.arange(n)
            kept = {name: _untouched(one) for name, one in cells.items()} if records.reading.keeps_cells else {}
            yield batch, cls(columns, *places, records.matches, classes, types, source.separator, untouched=kept)

    def __len__(self) -> int:
        return len(self.positions)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def expand(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(match for name in names for match in self.matches[name]))

    def where(self, position: int) -> str:
        return f"{self.origins[position].name} {self.row_numbers[position]}"

    def where_is(self, name: str, text: str) -> str:
        """The first row with that cell."""
        return self.where(self.texts(name).index(text))

    @contextmanager
    def naming(self, position: int) -> Iterator[None]:
        """An error within names this row."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.where(position)}: {error}") from None

    def only(self, is_kept: np.ndarray) -> Self:
        if is_kept.all():
            return self
        return replace(
            self,
            columns={name: cells[is_kept] for name, cells in self.columns.items()},
            untouched={name: cells[is_kept] for name, cells in self.untouched.items()},
            origins=self.origins[is_kept],
            row_numbers=self.row_numbers[is_kept],
            positions=self.positions[is_kept],
        )

    def with_column(self, name: str, texts: Sequence[str] | np.ndarray) -> Self:
        class_names = {column: names for column, names in self.class_names.items() if column != name}
        types = {column: kind for column, kind in self.types.items() if column != name}
        columns = {**self.columns, name: pd.Series(texts, dtype=_TEXT)}
        return replace(self, columns=columns, types=types, class_names=class_names)

    def with_class_names(self, class_names: Mapping[str, Sequence[str]] | None = None) -> Self:
        """In these columns, or else in its own, a code becomes its name. Hugging Face writes -1 for no label."""
        table, class_names = self, self.class_names if class_names is None else class_names
        for column, names in class_names.items():
            meanings = {"-1": "", **{str(code): name for code, name in enumerate(names)}}
            codes, cells = self.distinct(column)
            named = np.array([meanings.get(value_key(cell), cell) for cell in cells], object)
            table = table.with_column(column, named[codes])
        return replace(table, class_names={**self.class_names, **class_names})

    def complete(self, categories: Sequence[str], texts: Sequence[str] = (), remedy: str | None = "") -> Self:
        """Refuses rows with an empty cell, advising `remedy`; with `remedy=None`, drops and counts them."""
        empty = {name: self.is_missing(name, is_text=name not in categories) for name in (*texts, *categories)}
        if not (empty := {name: mask for name, mask in empty.items() if mask.any()}):
            return self
        if remedy is not None:
            name, mask = next(iter(empty.items()))
            origin = self.origins[mask][0]
            numbers = listing(self.row_numbers[mask & (self.origins == origin)].tolist(), 5)
            raise UserError(f"{origin.name} {numbers}: {name!r} is empty or missing. Fill it in{remedy}.")
        dropped = np.logical_or.reduce(list(empty.values()))
        if dropped.all():
            raise UserError(f"{self.where(0)} and every other one has an empty cell.")
        causes = ", ".join(f"{name}: {mask.sum():,}" for name, mask in empty.items())
        log.warning("Dropped %s of %s rows for empty cells (%s).", dropped.sum(), len(self), causes)
        return self.only(~dropped)

    def holds_texts(self, name: str) -> bool:
        return self.columns[name].dtype == _TEXT

    def holds_numbers(self, name: str) -> bool:
        return self.columns[name].dtype.kind in "iuf"

    def holds_plain_numbers(self, name: str) -> bool:
        """Numbers that stand for no categories."""
        return self.holds_numbers(name) and self.types.get(name) != "category"

    def holds_objects(self, name: str) -> bool:
        """Such as vectors or images."""
        return self.columns[name].dtype.type in (np.object_, list)

    def values(self, name: str) -> list[Any]:
        """Texts, or in a column of objects, whatever its cells hold."""
        return self.columns[name].tolist() if self.holds_objects(name) else self.texts(name)

    def texts(self, name: str) -> list[str]:
        cells = _listed(self.columns[name])
        return cells if self.holds_texts(name) else list(map(cell_text, cells))

    def distinct(self, name: str) -> tuple[np.ndarray, pd.Series]:
        """A code for each row, and the text of each code, in the order in which they first occur."""
        cells = pd.array(self.texts(name), dtype=_TEXT) if self.holds_objects(name) else self.columns[name]
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        return codes, pd.Series(values if values.dtype == _TEXT else map(cell_text, _listed(values)), dtype=_TEXT)

    def is_missing(self, name: str, is_text: bool = False) -> np.ndarray:
        """A text may well say NaN, so with `is_text` only an empty cell is missing."""
        cells, words = self.columns[name], {""} if is_text else ALWAYS_MISSING
        if cells.dtype == object:
            return np.array([isinstance(cell, str) and cell.lower() in words for cell in cells.tolist()], bool)
        if not self.holds_texts(name):
            return pd.isna(cells.array)
        if is_text or self.spells_numbers(name):
            return (cells == "").to_numpy(bool)
        codes, written = self.distinct(name)
        keys = written.str.lower()
        missing, doubtful = keys.isin(words), keys.isin(MISSING_AMONG_NUMBERS)
        others = keys[~missing & ~doubtful]
        if doubtful.any() and len(others) and np.isfinite(self.as_numbers(spellings.truth_as_numbers(others))).all():
            missing |= doubtful
        return missing.to_numpy(bool)[codes]

    def as_numbers(self, texts: pd.Series | Sequence[str]) -> np.ndarray:
        """NaN for a text that is no number."""
        cells = self._with_points(pd.Series(texts, dtype=_TEXT))
        if (numbers := _parsed(cells)) is None:
            return pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
        return numbers

    def _with_points(self, cells: pd.Series) -> pd.Series:
        return cells if self.separator == "," else cells.str.replace(",", ".", regex=False)

    def spells_numbers(self, name: str) -> bool:
        """Whether it holds texts, of which each is a finite number or empty. Such a column is parsed only once."""
        if name not in self._spelt and self.holds_texts(name):
            cells, numbers = self.columns[name], None
            if _parsed(self._with_points(cells.iloc[:_CELLS_A_GLANCE])) is not None:
                numbers = _parsed(self._with_points(cells))
            are_finite = numbers is not None and (np.isfinite(numbers) | (cells == "").to_numpy(bool)).all()
            self._spelt[name] = numbers if are_finite else None
        return self._spelt.get(name) is not None

    @cached_property
    def _spelt(self) -> dict[str, Any]:
        return {}

    def numbers_or_nan(self, name: str) -> np.ndarray:
        """It may be the source's own array, so it is only to be read."""
        if isinstance(values := self.columns[name].values, np.ndarray) and values.dtype.kind in "iuf":
            return values.astype(float, copy=False)
        if self.holds_numbers(name):
            return self.columns[name].to_numpy(float, na_value=np.nan)
        if self.spells_numbers(name):
            return self._spelt[name]
        if not self.holds_texts(name):
            return np.full(len(self), np.nan)
        codes, written = self.distinct(name)
        return self.as_numbers(written)[codes]

    def numbers(self, name: str) -> np.ndarray:
        numbers = self.numbers_or_nan(name)
        if len(odd := np.flatnonzero(~np.isfinite(numbers))):
            raise UserError(f"{self.where(odd[0])}: {name!r} is {self.texts(name)[odd[0]][:60]!r}, not a number.")
        self.check_marks(name, np.isfinite(numbers))
        return numbers

    def check_marks(self, name: str, is_number: np.ndarray) -> None:
        """Refuses a number whose mark may set off thousands as well as decimals."""
        is_written = self.is_questioned and self.holds_texts(name)
        if is_written and (cell := spellings.ambiguous_number(self.columns[name][is_number], self.separator)):
            raise UserError(
                f"{self.where_is(name, cell)}: {name!r} is {cell!r}, which is ambiguous: its mark may set off "
                "thousands or decimals. Save the column without marks for thousands, or with four decimals."
            )

    def key_of(self, value: str) -> str:
        """`value_key`, where a comma may mark decimals. Before three digits it may set off thousands instead."""
        has_decimal_comma = self.separator != "," and re.fullmatch(r"[+-]?\d+,(\d\d?|\d{4,})", value)
        return value_key(value.replace(",", ".") if has_decimal_comma else value)

    def categories(self, name: str, key_of: Callable[[str], str] | None = None) -> Column:
        """Spellings that differ only by accident are one value, named by its commonest spelling."""
        codes, written = self.distinct(name)
        cells, key_of = list(map(tidy, written.tolist())), key_of or self.key_of
        if not (values := self.stored_values.get(name)):
            shown: dict[str, str] = {}
            for i in np.argsort(-np.bincount(codes), kind="stable"):
                shown.setdefault(key_of(cells[i]), cells[i])
            keys = sorted(shown, key=lambda key: shown[key].casefold())
            if np.isfinite(numbers := self.as_numbers(keys)).all():
                keys = [keys[i] for i in np.argsort(numbers, kind="stable")]
            stated = {key_of(value): i for i, value in enumerate(self.class_names.get(name, ()))}
            values = [shown[key] for key in sorted(keys, key=lambda key: stated.get(key, len(stated)))]
        recode = np.array(codes_of(cells, values, key_of), np.int64)
        if (recode < 0).any():
            raise UserError(DATA_HAS_CHANGED)
        return Column(name, tuple(values), recode[codes])

    def check_spellings(self, name: str) -> None:
        """Refuses two spellings that would count as one value, and may be two codes."""
        if self.is_questioned:
            written = {tidy(cell): cell for cell in self.distinct(name)[1].tolist()}
            spellings.check_spellings(name, list(written), lambda i: self.where_is(name, list(written.values())[i]))

    def pair_ids(self, name: str) -> np.ndarray:
        """For each row, the position of the first row of its pair. A row with an empty cell stands alone."""
        codes, written = self.distinct(name)
        keys = pd.factorize(written.str.replace(r"^(\d+)\.0+$", r"\1", regex=True))[0][codes]
        return np.where(self.is_missing(name), np.arange(len(self)), np.unique(keys, return_index=True)[1][keys])

    def labels(self, name: str) -> Column:
        if len((column := self._questioned(name)).values) > MAX_CLASSES:
            raise UserError(
                f"The label column {name!r} has {len(column.values):,} distinct values "
                f"({listing(column.values, 3)}); the limit is {MAX_CLASSES:,}. Is it the right column?"
            )
        return column

    def attribute(self, name: str, continuous: bool = False) -> Column:
        """Continuous if so declared, or if it holds many numbers that are not all whole."""
        numbers = self.numbers_or_nan(name)
        are_numbers = np.isfinite(numbers).all()
        has_many = not self.holds_objects(name) and self.columns[name].nunique() > MOST_JOINT_VALUES
        seems_real = has_many and are_numbers and (numbers != numbers.round()).any()
        if continuous or (self.stored_values[name] is None if name in self.stored_values else seems_real):
            return Column.continuous(name, self.numbers(name))
        if has_many and not are_numbers and self.distinct(name)[1].str.fullmatch(_DECIMAL_WITH_UNIT).mean() > 0.5:
            row = int(np.isfinite(numbers).argmin())
            log.warning(
                "%s: %r looks continuous, but %r is no plain number, so each of its values counts on its own. "
                "Save it without units or marks for thousands.",
                *(self.where(row), name, self.texts(name)[row]),
            )
        return self._questioned(name)

    def _questioned(self, name: str) -> Column:
        self.check_spellings(name)
        column = self.categories(name)
        spellings.question_values(column, self.as_numbers(column.values), self.where, may_refuse=self.is_questioned)
        return column


def _parsed(cells: pd.Series) -> np.ndarray | None:
    """Arrow is quicker than pandas and exact to the last digit, but takes nothing but numbers and empty cells."""
    try:
        return cells.replace("", None).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        return None


def _column(cells: Cells) -> pd.Series:
    """As a table holds it. Only objects and texts beyond ASCII are looked at one by one."""
    if isinstance(cells, pd.Series) and cells.dtype == np.float64:
        return cells
    if isinstance(cells, pa.Array):
        if pa.types.is_dictionary(cells.type):
            used = cells.indices.dictionary_encode(null_encoding="encode")  # the dictionary may be a whole file's
            return _column(cells.dictionary.take(used.dictionary)).take(used.indices.to_numpy())
        if pa.types.is_floating(cells.type):
            return pd.Series(cells.to_numpy(zero_copy_only=False).astype(float, copy=False), copy=False)
        if pa.types.is_primitive(cells.type) or _are_vectors(cells.type):
            cells = pd.Series(pd.arrays.ArrowExtensionArray(cells))
    if isinstance(cells, pd.Series):
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return _column([*cells.cat.categories, ""]).take(cells.cat.codes.to_numpy())
        if cells.dtype.kind in "fiubMm" or _are_vectors(getattr(cells.dtype, "pyarrow_dtype", pa.null())):
            return pd.Series(cells.to_numpy(float, na_value=np.nan), copy=False) if cells.dtype.kind == "f" else cells
    if not isinstance(cells, pa.Array) and pd.api.types.infer_dtype(cells, skipna=False) == "string":
        with suppress(UnicodeError):  # half an emoji
            texts = pa.array(cells, pa.large_string(), from_pandas=True).fill_null("")
            if pc.all(pc.and_not(pc.string_is_ascii(texts), pc.match_substring(texts, "\r"))).as_py():
                return pd.Series(pc.ascii_trim(texts, _ASCII_SPACES), dtype=_TEXT)
    held = [cell_text(cell) if isinstance(cell, str) else _text_or_object(cell) for cell in as_python(cells)]
    return pd.Series(held, dtype=_TEXT) if set(map(type, held)) <= {str} else pd.Series(np.fromiter(held, object))


def _untouched(cells: Cells) -> pd.Series:
    """The cells of a format without types are named so."""
    if isinstance(cells, pd.Series | pa.Array):
        return (cells if isinstance(cells, pd.Series) else cells.to_pandas()).rename(None)
    return pd.Series(np.fromiter(cells, object), dtype=object, name=UNTYPED)


def _listed(cells: pd.Series | pd.Index) -> list[Any]:
    """Arrow's durations stay Python's, by whose spelling stored runs know them."""
    is_arrows = isinstance(cells.dtype, pd.ArrowDtype) and cells.dtype.kind == "m"
    return pa.array(cells.array).to_pylist() if is_arrows else cells.tolist()


def _are_vectors(kind: pa.DataType) -> bool:
    is_a_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return is_a_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def _text_or_object(cell: object) -> object:
    if isinstance(cell, list) and set(map(type, cell)) == {float}:  # such a list takes four times the memory
        return array("d", cell)
    is_plain = isinstance(cell, os.PathLike) or (pd.api.types.is_scalar(cell) and not isinstance(cell, bytes))
    return cell_text(cell) if is_plain else cell


def _joined(tables: Sequence[Table]) -> Table:
    first = tables[0]
    if len(tables) == 1:
        return first
    for other in tables:
        if differing := sorted(set(first.names) ^ set(other.names)):
            raise UserError(f"Only one of {first.where(0)} and {other.where(0)} has the column {listing(differing)}.")
        if other.class_names != first.class_names:
            raise UserError(f"{first.where(0)} and {other.where(0)} name their classes differently. Save them alike.")

    def column(name: str) -> pd.Series:
        pieces = [table.columns[name] for table in tables]
        if all(piece.dtype == pieces[0].dtype for piece in pieces):
            return pd.concat(pieces, ignore_index=True)
        return _column([cell for piece in pieces for cell in piece.tolist()])

    return replace(
        first,
        columns={name: column(name) for name in first.names},
        untouched={name: pd.concat([table.untouched[name] for table in tables]) for name in first.untouched},
        origins=np.concatenate([table.origins for table in tables]),
        row_numbers=np.concatenate([table.row_numbers for table in tables]),
        positions=np.arange(sum(map(len, tables))),
        separator=next((table.separator for table in tables if table.separator != ","), ","),
    )
