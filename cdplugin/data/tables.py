"""A whole table in memory, and its columns as labels, attributes, pairs or numbers."""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.rows import MOST_JOINT_VALUES, Column
from cdplugin.data.arrays import one_column
from cdplugin.data.formats.source import ColumnType, Reading
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.records import Records, Wanted, cell_text, folded, tidy, value_key
from cdplugin.data.spellings import (
    MISSING_AMONG_NUMBERS,
    are_mostly_decimals,
    check_spellings,
    check_twins,
    first_ambiguous_number,
    warn_of_odd_values,
)

MAX_CLASSES = 10_000
ALWAYS_MISSING = {"", "nan", "#n/a", "<na>", "#value!", "#ref!", "#div/0!", "#name?"}
DATA_HAS_CHANGED = (
    "The data has changed since this run began. Restore the file, any images and --dataset_kwargs, or start again in "
    "another --log_dir."
)
_TEXT = "string[pyarrow]"
_NOT_TEXT = "<not text>"  # stands among the cells for a vector or an image

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    """The file, folder or DataFrame that some of a table's rows come from."""

    name: str  # such as "reviews.csv, line"
    folder: Path = Path()
    split: str | None = None


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by their row number in their file."""

    cells: pd.DataFrame
    origins: Sequence[Origin]
    origin_of_row: np.ndarray
    positions: np.ndarray  # among all rows that were read, from 0
    matches: Mapping[str, list[str]]
    objects: Mapping[str, np.ndarray] = field(default_factory=dict)  # the cells of columns that were kept intact
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, the names behind its codes
    separator: str = ","
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # of the columns that declare one
    stored_values: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, those that a run began with
    is_questioned: bool = True  # whether cells that may be misread are refused

    @classmethod
    def read(
        cls,
        data: Any,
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
        intact: Collection[str] = (),
    ) -> "Table":
        tables = []
        for part in parts:
            table = cls.of_records(Records(part.content, required, optional, reading, intact))
            tables.append(replace(table, origins=[Origin(table.origins[0].name, part.folder, part.split)]))
        return _joined(tables)

    @classmethod
    def of_records(cls, records: Records) -> "Table":
        stream, tables = iter(records), []
        while chunk := list(islice(stream, 20_000)):  # Arrow holds text in a fraction of Python's memory
            tables.append(cls.of_rows(records, chunk))
        if not tables:
            raise UserError(f"{records.source.name} has a header but no rows.")
        whole = _joined(tables)
        return replace(whole, origins=whole.origins[:1], origin_of_row=np.zeros(len(whole), np.int32))

    @classmethod
    def of_rows(cls, records: Records, rows: Sequence[tuple[int, list[Any]]]) -> "Table":
        """Some of the rows that `records` gave."""
        numbers, values = zip(*rows, strict=True)
        cells, objects = {}, {}
        for name, column in zip(records.names, zip(*values, strict=True), strict=True):
            if name in records.intact and not all(isinstance(cell, str) for cell in column):
                objects[name] = np.fromiter(column, object)
                column = tuple(cell if isinstance(cell, str) else _NOT_TEXT for cell in column)
            cells[name] = pd.array(column, dtype=_TEXT)
        source = records.source
        named = {name: source.class_names.get(source.header[i]) for name, i in records.columns.items()}
        types = {name: source.types.get(source.header[i]) for name, i in records.columns.items()}
        return cls(
            pd.DataFrame(cells, list(numbers)),
            [Origin(records.where("").rstrip())],
            np.zeros(len(rows), np.int32),
            np.arange(len(rows)),
            records.matches,
            objects,
            {name: names for name, names in named.items() if names},
            source.separator,
            {name: kind for name, kind in types.items() if kind},
        )

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Any]) -> "Table":
        columns = {name: one_column(name, array) for name, array in arrays.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise UserError(f"The columns must be of one length and not empty, but their lengths are {lengths}.")
        cells = pd.DataFrame({name: pd.array(list(map(cell_text, c)), dtype=_TEXT) for name, c in columns.items()})
        matches = {name: [name] for name in arrays}
        return cls(cells, [Origin("Index")], np.zeros(len(cells), np.int32), np.arange(len(cells)), matches)

    def __len__(self) -> int:
        return len(self.cells)

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def origin(self, position: int) -> Origin:
        return self.origins[self.origin_of_row[position]]

    def where(self, position: int) -> str:
        return f"{self.origin(position).name} {self.cells.index[position]}"

    def only(self, is_kept: np.ndarray) -> "Table":
        return replace(
            self,
            cells=self.cells[is_kept],
            origin_of_row=self.origin_of_row[is_kept],
            positions=self.positions[is_kept],
            objects={name: cells[is_kept] for name, cells in self.objects.items()},
        )

    def with_column(self, name: str, texts: Any, order: Sequence[str] | None = None) -> "Table":
        """`order` lists the column's values, where they are not to be sorted."""
        cells = self.cells.copy(deep=False)
        cells[name] = pd.array(texts, dtype=_TEXT)
        others = {column: names for column, names in self.class_names.items() if column != name}
        types = {column: kind for column, kind in self.types.items() if column != name}
        return replace(self, cells=cells, types=types, class_names=others if order is None else {**others, name: order})

    def values(self, name: str) -> list[Any]:
        """Texts, or in a column that was kept intact, whatever its cells hold."""
        return self.objects[name].tolist() if name in self.objects else self.texts(name)

    def expand(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(match for name in names for match in self.matches[name]))

    def texts(self, name: str) -> list[str]:
        return self.cells[name].tolist()

    def complete(
        self,
        categories: Sequence[str],
        texts: Sequence[str] = (),
        remedy: str | None = "",
        remedies: Mapping[str, str] | None = None,
    ) -> "Table":
        """Refuses rows with an empty cell, advising `remedy`; with `remedy=None`, drops and counts them.

        `remedies` has other advice for some columns.
        """
        empty = {name: (self.cells[name] == "").to_numpy(bool) for name in texts}
        empty |= {name: self.is_missing(name) for name in categories}
        for name, mask in empty.items():
            if mask.any() and remedy is not None:
                first = int(mask.argmax())
                numbers = self.cells.index[mask & (self.origin_of_row == self.origin_of_row[first])].tolist()
                place = f"{self.origin(first).name} {listing(numbers, 5)}"
                raise UserError(
                    f"{place}: {name!r} is empty or missing. Fill it in{(remedies or {}).get(name, remedy)}."
                )
        dropped = np.logical_or.reduce(list(empty.values()))
        if dropped.all():
            raise UserError(f"{self.where(0)} and every other one has an empty cell.")
        if dropped.any():
            causes = ", ".join(f"{name}: {mask.sum():,}" for name, mask in empty.items() if mask.any())
            log.warning("Dropped %s of %s rows for empty cells (%s).", dropped.sum(), len(self), causes)
        return self.only(~dropped)

    def numbers(self, name: str) -> np.ndarray:
        numbers = self.as_numbers(self.cells[name])
        if not np.isfinite(numbers).all():
            first = int(np.isfinite(numbers).argmin())
            raise UserError(f"{self.where(first)}: {name!r} is {self.cells[name].iloc[first]!r}, not a number.")
        doubtful = first_ambiguous_number(self.cells[name], self.separator) if self.is_questioned else None
        if doubtful is not None:
            cell = self.cells[name].iloc[doubtful]
            raise UserError(
                f"{self.where(doubtful)}: {name!r} is {cell!r}, which is ambiguous: it may be {numbers[doubtful]:g} or "
                f"{numbers[doubtful] * 1000:.0f}. Save the column without marks for thousands, or with four decimals."
            )
        return numbers

    def categories(self, name: str, key_of: Callable[[str], str] | None = None) -> Column:
        """Spellings that differ only by accident are one value, named by its commonest spelling."""
        codes, spellings = pd.factorize(self.cells[name])
        spellings = [tidy(spelling) for spelling in spellings.tolist()]
        if name in self.stored_values:
            return Column(name, tuple(self.stored_values[name]), self._stored_codes(name, spellings)[codes])
        key_of = key_of or self.key_of
        shown: dict[str, str] = {}
        for i in np.argsort(-np.bincount(codes), kind="stable"):
            shown.setdefault(key_of(spellings[i]), spellings[i])
        keys = sorted(shown, key=lambda key: shown[key].casefold())
        numbers = self.as_numbers(pd.Series(keys, dtype=_TEXT))
        if np.isfinite(numbers).all():
            keys = [keys[i] for i in np.argsort(numbers, kind="stable")]
        if name in self.class_names:
            stated = {key_of(value): i for i, value in enumerate(self.class_names[name])}
            keys.sort(key=lambda key: stated.get(key, len(stated)))
        rank = {key: i for i, key in enumerate(keys)}
        recode = np.array([rank[key_of(spelling)] for spelling in spellings], np.int64)
        return Column(name, tuple(shown[key] for key in keys), recode[codes])

    def _stored_codes(self, name: str, spellings: Sequence[str]) -> np.ndarray:
        values = list(enumerate(self.stored_values[name]))
        as_spelt, as_meant = ({key_of(value): code for code, value in values} for key_of in (folded, self.key_of))
        codes = np.array([as_spelt.get(folded(one), as_meant.get(self.key_of(one), -1)) for one in spellings], np.int64)
        if (codes < 0).any():
            raise UserError(DATA_HAS_CHANGED)
        return codes

    def check_spellings(self, name: str) -> None:
        """Refuses two spellings that would count as one value, and may be two codes."""
        if self.is_questioned:
            _, first = np.unique(pd.factorize(self.cells[name])[0], return_index=True)
            rows = dict(zip(map(tidy, self.cells[name].iloc[first].tolist()), first.tolist(), strict=True))
            check_spellings(name, list(rows), lambda i: self.where(list(rows.values())[i]))

    def key_of(self, value: str) -> str:
        """`value_key`, where a comma may mark decimals. Before three digits it may set off thousands instead."""
        has_decimal_comma = self.separator != "," and re.fullmatch(r"[+-]?\d+,(\d\d?|\d{4,})", value)
        return value_key(value.replace(",", ".") if has_decimal_comma else value)

    def pair_ids(self, name: str) -> np.ndarray:
        """For each row, the position of the first row of its pair. A row with an empty cell stands alone."""
        keys = self.cells[name].str.replace(r"^(\d+)\.0+$", r"\1", regex=True)
        _, first, codes = np.unique(pd.factorize(keys)[0], return_index=True, return_inverse=True)
        return np.where(self.is_missing(name), np.arange(len(self)), first[codes])

    def labels(self, name: str, fewest: int = 2) -> Column:
        self.check_spellings(name)
        column = self.categories(name)
        if not fewest <= len(column.values) <= MAX_CLASSES:
            raise UserError(
                f"The label column {name!r} has {len(column.values):,} distinct values "
                f"({listing(column.values, 3)}); it needs from {fewest} to {MAX_CLASSES:,}. Is it the right column?"
            )
        return self._questioned(column)

    def attribute(self, name: str, continuous: bool = False) -> Column:
        """Continuous if so declared, or if it holds many numbers that are not all whole."""
        spellings = pd.Series(self.cells[name].unique())
        distinct = self.as_numbers(spellings)
        is_real = np.isfinite(distinct).all() and (distinct != distinct.round()).any()
        if continuous or (is_real and len(distinct) > MOST_JOINT_VALUES and name not in self.stored_values):
            return Column.continuous(name, self.numbers(name))
        if len(distinct) > MOST_JOINT_VALUES and not np.isfinite(distinct).all() and are_mostly_decimals(spellings):
            cell = spellings[int(np.isfinite(distinct).argmin())]
            log.warning(
                "%s: %r looks continuous, but %r is no plain number, so each of its %d values counts on its own. "
                "Save it without units or marks for thousands.",
                *(self.where(int((self.cells[name] == cell).argmax())), name, cell, len(distinct)),
            )
        self.check_spellings(name)
        return self._questioned(self.categories(name))

    def _questioned(self, column: Column) -> Column:
        if self.is_questioned:
            check_twins(column, self.where)
        warn_of_odd_values(column, self.as_numbers(pd.Series(column.values, dtype=_TEXT)), self.where)
        return column

    def as_numbers(self, texts: pd.Series) -> np.ndarray:
        """NaN for a text that is no number."""
        if self.separator != ",":
            texts = texts.str.replace(",", ".", regex=False)
        try:
            return texts.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        except ValueError:
            return pd.to_numeric(texts, errors="coerce").to_numpy(float, na_value=np.nan)

    def is_missing(self, name: str) -> np.ndarray:
        codes, spellings = pd.factorize(self.cells[name])
        keys = pd.Series(spellings).str.lower()
        missing, doubtful = keys.isin(ALWAYS_MISSING), keys.isin(MISSING_AMONG_NUMBERS)
        if doubtful.any():
            others = keys[~missing & ~doubtful]
            if len(others) and (np.isfinite(self.as_numbers(others)) | others.isin(["true", "false"])).all():
                missing |= doubtful
        return missing.to_numpy(bool)[codes]


def _joined(tables: list[Table]) -> Table:
    first = tables[0]
    for other in tables[1:]:
        if differing := sorted(set(first.cells) ^ set(other.cells)):
            raise UserError(f"Only one of {first.where(0)} and {other.where(0)} has the column {listing(differing)}.")
        if other.class_names != first.class_names:
            raise UserError(f"{first.where(0)} and {other.where(0)} name their classes differently. Save them alike.")
    if len(tables) == 1:
        return first

    def objects(name: str) -> np.ndarray:
        return np.fromiter((cell for table in tables for cell in table.values(name)), object)

    sizes = list(map(len, tables))
    return replace(
        first,
        cells=pd.concat([table.cells for table in tables]),
        origins=[table.origins[0] for table in tables],
        origin_of_row=np.repeat(np.arange(len(tables), dtype=np.int32), sizes),
        positions=np.arange(sum(sizes)),
        objects={name: objects(name) for name in {name for table in tables for name in table.objects}},
        separator=next((table.separator for table in tables if table.separator != ","), ","),
    )


def code_of(value: str, values: Sequence[str], what: str) -> int:
    for key_of in (folded, value_key):  # as it is spelt, or else as it is meant
        keys = [key_of(name) for name in values]
        if key_of(value) in keys:
            return keys.index(key_of(value))
    raise unknown(what, value, values)


def split_names(names: str | Sequence[str] | None) -> list[str]:
    """The columns in an option such as `attribute=a,b`."""
    parts = names.split(",") if isinstance(names, str) else names or []
    return [part.strip() for part in parts if part.strip()]
