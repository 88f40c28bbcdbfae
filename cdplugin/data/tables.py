"""A whole table in memory, and its columns as labels, attributes, pairs or numbers."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import MOST_JOINT_VALUES, Column
from cdplugin.data.formats import Batch, Cells, ColumnType, Reading, as_python
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.records import Records, Wanted
from cdplugin.data.spellings import (
    ALWAYS_MISSING,
    MISSING_AMONG_NUMBERS,
    ambiguous_number,
    cell_text,
    check_spellings,
    check_twins,
    codes_of,
    tidy,
    value_key,
    warn_of_odd_values,
)

from cdplugin.data.spellings import code_of, split_names  # noqa  # isort: skip

MAX_CLASSES = 10_000
DATA_HAS_CHANGED = (
    "The data has changed since this run began. Restore the file, any images and --dataset_kwargs, or start again in "
    "another --log_dir."
)
_TEXT = pd.StringDtype("pyarrow")
_DECIMAL_WITH_UNIT = r"\D{0,3}\d+([., ]\d+)+\D{0,4}"  # such as $1,200.50 or 3.5 kg

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The file, folder or DataFrame that some of a table's rows come from."""

    name: str  # such as "reviews.csv, line"
    folder: Path
    split: str | None


@dataclass(frozen=True, eq=False)
class Table:
    """A column holds numbers, truth values or times if its source has that type, and otherwise tidied texts.

    One with vectors or images among its cells holds Python's objects.
    """

    frame: pd.DataFrame  # indexed by each row's number in its file
    origins: Sequence[Origin]
    origin_of_row: np.ndarray
    positions: np.ndarray  # among all rows that were read, from 0
    matches: Mapping[str, list[str]]  # the columns that each wanted name selects
    class_names: Mapping[str, Sequence[str]]  # by column, the names behind its codes, in their order
    types: Mapping[str, ColumnType]  # of the columns that declare one
    separator: str
    # By column, the values that a stored run began with, or None for a continuous one.
    stored_values: Mapping[str, Sequence[str] | None] = field(default_factory=dict)
    is_questioned: bool = True  # whether cells that may be misread are refused

    @classmethod
    def read(
        cls,
        data: object,
        required: Sequence[Wanted],
        optional: Sequence[str] = (),
        encoding: str | None = None,
        has_header: bool = True,
    ) -> "Table":
        """`data` is whatever `parts_of` takes."""
        return cls.of_parts(parts_of(data), required, optional, Reading(encoding, has_header))

    @classmethod
    def of_parts(
        cls,
        parts: Sequence[Part],
        required: Sequence[Wanted],
        optional: Sequence[str] = (),
        reading: Reading | None = None,
        intact: object = (),
    ) -> "Table":
        opened = ((Records(part.content, required, optional, reading), part) for part in parts)
        return _joined([cls.of_batches(records, records.batches(), part) for records, part in opened])

    @classmethod
    def of_batches(cls, records: Records, batches: Iterable[tuple[Batch, Mapping[str, Cells]]], part: Part) -> "Table":
        """All or some of those that `records` gives."""
        frames = [
            pd.DataFrame({name: _array(cells) for name, cells in columns.items()}, pd.Index(batch.numbers))
            for batch, columns in batches
        ]
        if not frames:
            raise UserError(f"{records.source.name} has a header but no rows.")
        frame, source = _concatenated(frames), records.source
        own = {name: source.header[position] for name, position in records.columns.items()}
        return cls(
            frame,
            [Origin(records.where("").rstrip(), part.folder, part.split)],
            np.zeros(len(frame), np.int32),
            np.arange(len(frame)),
            records.matches,
            {name: source.class_names[column] for name, column in own.items() if source.class_names.get(column)},
            {name: source.types[column] for name, column in own.items() if column in source.types},
            source.separator,
        )

    # Former names, kept until their callers have moved.
    @cached_property
    def cells(self) -> pd.DataFrame:
        def texts(name: str) -> list[str]:
            return [cell if isinstance(cell, str) else "<not text>" for cell in self.values(name)]

        return pd.DataFrame({name: pd.array(texts(name), dtype=_TEXT) for name in self.names}, self.frame.index)

    @property
    def objects(self) -> dict[str, np.ndarray]:
        return {name: self.frame[name].to_numpy() for name in self.names if self.holds_objects(name)}

    @classmethod
    def of_records(cls, records: Records) -> "Table":
        return cls.of_batches(records, records.batches(), Part(Path(), Path()))

    @classmethod
    def of_rows(cls, records: Records, rows: Sequence[tuple[int, list[object]]]) -> "Table":
        numbers, values = zip(*rows, strict=True)
        columns = dict(zip(records.names, zip(*values, strict=True), strict=True))
        return cls.of_batches(records, [(Batch(numbers, {}), columns)], Part(Path(), Path()))

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, object]) -> "Table":
        columns = {name: import_module("cdplugin.data.spec").one_column(name, array) for name, array in arrays.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise UserError(f"The columns must be of one length and not empty, but their lengths are {lengths}.")
        return replace(cls.read(columns, list(columns)), origins=[Origin("Index", Path(), None)])

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: object) -> bool:
        return name in self.frame

    @property
    def names(self) -> list[str]:
        return list(self.frame)

    @property
    def row_numbers(self) -> list[int]:
        return self.frame.index.tolist()

    def expand(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(match for name in names for match in self.matches[name]))

    def origin(self, position: int) -> Origin:
        return self.origins[self.origin_of_row[position]]

    def where(self, position: int) -> str:
        return f"{self.origin(position).name} {self.frame.index[position]}"

    @contextmanager
    def naming(self, position: int) -> Iterator[None]:
        """An error within names this row."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.where(position)}: {error}") from None

    def where_is(self, name: str, text: str) -> str:
        """The first row with that cell."""
        return self.where(self.texts(name).index(text))

    def only(self, is_kept: np.ndarray) -> "Table":
        if is_kept.all():
            return self
        origins, positions = self.origin_of_row[is_kept], self.positions[is_kept]
        return replace(self, frame=self.frame[is_kept], origin_of_row=origins, positions=positions)

    def with_column(self, name: str, texts: Sequence[str] | np.ndarray) -> "Table":
        frame = self.frame.copy(deep=False)
        frame[name] = pd.array(texts, dtype=_TEXT)
        class_names = {column: names for column, names in self.class_names.items() if column != name}
        types = {column: kind for column, kind in self.types.items() if column != name}
        return replace(self, frame=frame, types=types, class_names=class_names)

    def with_class_names(self, class_names: Mapping[str, Sequence[str]] | None = None) -> "Table":
        """In these columns, or else in its own, a code becomes its name. Hugging Face writes -1 for no label."""
        table, class_names = self, self.class_names if class_names is None else class_names
        for column, names in class_names.items():
            meanings = {"-1": "", **{str(code): name for code, name in enumerate(names)}}
            codes, spellings = self.distinct(column)
            named = np.array([meanings.get(value_key(cell), cell) for cell in spellings], object)
            table = table.with_column(column, named[codes])
        return replace(table, class_names={**self.class_names, **class_names})

    def complete(self, categories: Sequence[str], texts: Sequence[str] = (), remedy: str | None = "") -> "Table":
        """Refuses rows with an empty cell, advising `remedy`; with `remedy=None`, drops and counts them."""
        empty = {name: self.is_missing(name, is_text=True) for name in texts}
        empty |= {name: self.is_missing(name) for name in categories}
        if not (empty := {name: mask for name, mask in empty.items() if mask.any()}):
            return self
        if remedy is not None:
            name, mask = next(iter(empty.items()))
            first = int(mask.argmax())
            numbers = listing(self.only(mask & (self.origin_of_row == self.origin_of_row[first])).row_numbers, 5)
            raise UserError(f"{self.origin(first).name} {numbers}: {name!r} is empty or missing. Fill it in{remedy}.")
        dropped = np.logical_or.reduce(list(empty.values()))
        if dropped.all():
            raise UserError(f"{self.where(0)} and every other one has an empty cell.")
        causes = ", ".join(f"{name}: {mask.sum():,}" for name, mask in empty.items())
        log.warning("Dropped %s of %s rows for empty cells (%s).", dropped.sum(), len(self), causes)
        return self.only(~dropped)

    def holds_texts(self, name: str) -> bool:
        return self.frame[name].dtype == _TEXT

    def holds_numbers(self, name: str) -> bool:
        return self.frame[name].dtype.kind in "iuf"

    def holds_objects(self, name: str) -> bool:
        return self.frame[name].dtype == object

    def values(self, name: str) -> list[object]:
        """Texts, or in a column of objects, whatever its cells hold."""
        return self.frame[name].tolist() if self.holds_objects(name) else list(self.texts(name))

    def texts(self, name: str) -> list[str]:
        cells = self.frame[name].tolist()
        return cells if self.holds_texts(name) else list(map(cell_text, cells))

    def distinct(self, name: str) -> tuple[np.ndarray, pd.Series]:
        """A code for each row, and the text of each code, in the order in which they first occur."""
        cells = pd.array(self.texts(name), dtype=_TEXT) if self.holds_objects(name) else self.frame[name]
        codes, values = pd.factorize(cells, use_na_sentinel=False)
        return codes, pd.Series(values if values.dtype == _TEXT else map(cell_text, values.tolist()), dtype=_TEXT)

    def is_missing(self, name: str, is_text: bool = False) -> np.ndarray:
        """A text may well say NaN, so with `is_text` only an empty cell is missing."""
        words = {""} if is_text else ALWAYS_MISSING
        if self.holds_objects(name):
            return np.array([isinstance(cell, str) and cell.lower() in words for cell in self.values(name)], bool)
        if not self.holds_texts(name):
            return self.frame[name].isna().to_numpy(bool)
        if is_text:
            return (self.frame[name] == "").to_numpy(bool)
        codes, spellings = self.distinct(name)
        keys = spellings.str.lower()
        missing, doubtful = keys.isin(words), keys.isin(MISSING_AMONG_NUMBERS)
        if doubtful.any():
            others = keys[~missing & ~doubtful]
            if len(others) and (np.isfinite(self.as_numbers(others)) | others.isin(["true", "false"])).all():
                missing |= doubtful
        return missing.to_numpy(bool)[codes]

    def as_numbers(self, texts: pd.Series | Sequence[str]) -> np.ndarray:
        """NaN for a text that is no number."""
        cells = pd.Series(texts, dtype=_TEXT)
        cells = cells if self.separator == "," else cells.str.replace(",", ".", regex=False)
        try:
            return cells.replace("", None).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        except ValueError:  # Arrow is quicker and exact to the last digit, but takes nothing but numbers
            return pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)

    def numbers_or_nan(self, name: str) -> np.ndarray:
        if self.holds_numbers(name):
            return self.frame[name].to_numpy(float, na_value=np.nan)
        return self.as_numbers(self.frame[name]) if self.holds_texts(name) else np.full(len(self), np.nan)

    def numbers(self, name: str) -> np.ndarray:
        numbers = self.numbers_or_nan(name)
        if len(odd := np.flatnonzero(~np.isfinite(numbers))):
            raise UserError(f"{self.where(odd[0])}: {name!r} is {self.texts(name)[odd[0]][:60]!r}, not a number.")
        self.check_marks(name, np.ones(len(self), bool))
        return numbers

    def check_marks(self, name: str, is_filled: np.ndarray) -> None:
        """Refuses a number whose mark may set off thousands as well as decimals."""
        is_written = self.is_questioned and self.holds_texts(name)
        if is_written and (cell := ambiguous_number(self.frame[name][is_filled], self.separator)):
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
        spellings, key_of = list(map(tidy, written.tolist())), key_of or self.key_of
        if not (values := self.stored_values.get(name)):
            shown: dict[str, str] = {}
            for i in np.argsort(-np.bincount(codes), kind="stable"):
                shown.setdefault(key_of(spellings[i]), spellings[i])
            keys = sorted(shown, key=lambda key: shown[key].casefold())
            if np.isfinite(numbers := self.as_numbers(keys)).all():
                keys = [keys[i] for i in np.argsort(numbers, kind="stable")]
            stated = {key_of(value): i for i, value in enumerate(self.class_names.get(name, ()))}
            values = [shown[key] for key in sorted(keys, key=lambda key: stated.get(key, len(stated)))]
        recode = np.array(codes_of(spellings, values, key_of), np.int64)
        if (recode < 0).any():
            raise UserError(DATA_HAS_CHANGED)
        return Column(name, tuple(values), recode[codes])

    def check_spellings(self, name: str) -> None:
        """Refuses two spellings that would count as one value, and may be two codes."""
        if self.is_questioned:
            written = {tidy(cell): cell for cell in self.distinct(name)[1].tolist()}
            check_spellings(name, list(written), lambda i: self.where_is(name, list(written.values())[i]))

    def pair_ids(self, name: str) -> np.ndarray:
        """For each row, the position of the first row of its pair. A row with an empty cell stands alone."""
        codes, spellings = self.distinct(name)
        keys = pd.factorize(spellings.str.replace(r"^(\d+)\.0+$", r"\1", regex=True))[0][codes]
        return np.where(self.is_missing(name), np.arange(len(self)), np.unique(keys, return_index=True)[1][keys])

    def labels(self, name: str, fewest: int = 1) -> Column:
        self.check_spellings(name)
        column = self.categories(name)
        if len(column.values) > MAX_CLASSES:
            raise UserError(
                f"The label column {name!r} has {len(column.values):,} distinct values "
                f"({listing(column.values, 3)}); the limit is {MAX_CLASSES:,}. Is it the right column?"
            )
        return self._questioned(column)

    def attribute(self, name: str, continuous: bool = False) -> Column:
        """Continuous if so declared, or if it holds many numbers that are not all whole."""
        numbers = self.numbers_or_nan(name)
        are_numbers, has_many = np.isfinite(numbers).all(), not self.holds_objects(name)
        has_many = has_many and self.frame[name].nunique() > MOST_JOINT_VALUES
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
        self.check_spellings(name)
        return self._questioned(self.categories(name))

    def _questioned(self, column: Column) -> Column:
        if self.is_questioned:
            check_twins(column, self.where)
        warn_of_odd_values(column, self.as_numbers(column.values), self.where)
        return column


def _array(cells: Cells) -> np.ndarray | pd.api.extensions.ExtensionArray:
    """A column as a table holds it. Only texts and objects are looked at one by one."""
    if isinstance(cells, pa.Array):
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode().dictionary_encode(null_encoding="encode")  # without unused values
            return _array(cells.dictionary).take(cells.indices.to_numpy())
        if pa.types.is_primitive(cells.type):
            cells = pd.Series(pd.arrays.ArrowExtensionArray(cells))
        elif pa.types.is_floating(getattr(cells.type, "value_type", pa.null())):  # vectors
            cells = cells.to_numpy(zero_copy_only=False)
    if isinstance(cells, pd.Series):
        if isinstance(cells.dtype, pd.CategoricalDtype):
            return _array([*cells.cat.categories, ""]).take(cells.cat.codes.to_numpy())
        if cells.dtype.kind in "fiubMm":
            return cells.to_numpy(float, na_value=np.nan) if cells.dtype.kind == "f" else cells.array
    held = [cell_text(cell) if isinstance(cell, str) else _text_or_object(cell) for cell in as_python(cells)]
    return pd.array(held, dtype=_TEXT) if set(map(type, held)) <= {str} else np.fromiter(held, object)


def _text_or_object(cell: object) -> object:
    if isinstance(cell, list) and set(map(type, cell)) == {float}:  # such a list takes four times the memory
        return np.array(cell)
    is_plain = isinstance(cell, os.PathLike) or (pd.api.types.is_scalar(cell) and not isinstance(cell, bytes))
    return cell_text(cell) if is_plain else cell


def _concatenated(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """A column whose type differs between them is spelt out."""
    if len(frames) == 1:
        return frames[0]
    types = pd.DataFrame([frame.dtypes for frame in frames]).astype(str)
    mixed = types.columns[types.nunique() > 1]
    whole = pd.concat([frame.astype(dict.fromkeys(mixed, object)) if len(mixed) else frame for frame in frames])
    for name in mixed:
        whole[name] = _array(whole[name].tolist())
    return whole


def _joined(tables: Sequence[Table]) -> Table:
    first, sizes = tables[0], list(map(len, tables))
    for other in tables[1:]:
        if differing := sorted(set(first.names) ^ set(other.names)):
            raise UserError(f"Only one of {first.where(0)} and {other.where(0)} has the column {listing(differing)}.")
        if other.class_names != first.class_names:
            raise UserError(f"{first.where(0)} and {other.where(0)} name their classes differently. Save them alike.")
    return replace(
        first,
        frame=_concatenated([table.frame for table in tables]),
        origins=[table.origins[0] for table in tables],
        origin_of_row=np.repeat(np.arange(len(tables), dtype=np.int32), sizes),
        positions=np.arange(sum(sizes)),
        separator=next((table.separator for table in tables if table.separator != ","), ","),
    )
