"""A whole table in memory, and its columns as labels, attributes, pairs or numbers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.choices import INPUT_RULES
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.rows import MOST_JOINT_VALUES, Column
from cdplugin.files.records import Records, Wanted, cell_text, folded, match_columns, tidy, value_key
from cdplugin.files.suspicions import (
    MISSING_AMONG_NUMBERS,
    are_mostly_decimals,
    first_ambiguous_number,
    warn_of_odd_values,
)

MAX_CLASSES = 10_000
_ALWAYS_MISSING = {"", "nan", "#n/a", "<na>", "#value!", "#ref!", "#div/0!", "#name?"}
_TEXT = "string[pyarrow]"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """Cells as text, indexed by their row number in the file."""

    cells: pd.DataFrame
    origin: str
    matches: dict[str, list[str]]
    separator: str = ","
    input_rules: int = INPUT_RULES

    @classmethod
    def read(
        cls, path: str | Path, required: Sequence[Wanted], optional: Sequence[str] = (), encoding: str | None = None
    ) -> "Table":
        return cls.of_records(Records(path, required, optional, encoding))

    @classmethod
    def of_records(cls, records: Records) -> "Table":
        stream, parts = iter(records), []
        while chunk := list(islice(stream, 20_000)):  # Arrow holds text in a fraction of Python's memory
            numbers, texts = zip(*chunk, strict=True)
            parts.append(pd.DataFrame(list(texts), list(numbers), records.names, dtype=object).astype(_TEXT))
        if not parts:
            raise UserError(f"{records.path} has a header but no rows.")
        return cls(pd.concat(parts), records.where("").rstrip(), records.matches, records.source.separator)

    @classmethod
    def of_arrays(cls, arrays: dict[str, Any]) -> "Table":
        for name, array in arrays.items():
            if isinstance(array, pd.DataFrame):  # iterating would give the names of its columns
                raise UserError(f"{name} is a DataFrame. Pass one of its columns, or pass it as `data` and name them.")
        columns = {name: array.tolist() if hasattr(array, "tolist") else array for name, array in arrays.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or 0 in lengths.values():
            raise UserError(f"The columns must be of one length and not empty, but their lengths are {lengths}.")
        cells = {name: pd.array(list(map(cell_text, column)), dtype=_TEXT) for name, column in columns.items()}
        return cls(pd.DataFrame(cells), "Index", {name: [name] for name in arrays})

    @classmethod
    def of_frame(cls, frame: Any, wanted: Sequence[str]) -> "Table":
        header, matches = [str(name) for name in frame.columns], {}
        arrays: dict[str, Any] = {}
        for key in wanted:
            matches[key] = match_columns(key, header, "the DataFrame", True)
            arrays |= {name: frame.iloc[:, i] for name, i in matches[key].items()}
        return replace(cls.of_arrays(arrays), matches={key: list(found) for key, found in matches.items()})

    def __len__(self) -> int:
        return len(self.cells)

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def where(self, position: int) -> str:
        return f"{self.origin} {self.cells.index[position]}"

    def expand(self, names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(match for name in names for match in self.matches[name]))

    def texts(self, name: str) -> list[str]:
        return self.cells[name].tolist()

    def complete(self, categories: Sequence[str], texts: Sequence[str] = (), remedy: str | None = "") -> "Table":
        """Refuses rows with an empty cell, advising `remedy`; with `remedy=None`, drops and counts them."""
        empty = {name: (self.cells[name] == "").to_numpy(bool) for name in texts}
        empty |= {name: self._missing(name) for name in categories}
        for name, mask in empty.items():
            if mask.any() and remedy is not None:
                raise UserError(
                    f"{self.origin} {listing(self.cells.index[mask].tolist(), 5)}: {name!r} is empty or "
                    f"missing. Fill it in{remedy}."
                )
        dropped = np.logical_or.reduce(list(empty.values()))
        if dropped.all():
            raise UserError(f"{self.origin} {self.cells.index[0]} and every other one has an empty cell.")
        if dropped.any():
            causes = ", ".join(f"{name}: {mask.sum():,}" for name, mask in empty.items() if mask.any())
            log.warning("Dropped %s of %s rows for empty cells (%s).", dropped.sum(), len(self), causes)
        return replace(self, cells=self.cells[~dropped])

    def numbers(self, name: str) -> np.ndarray:
        numbers = self._as_numbers(self.cells[name])
        if not np.isfinite(numbers).all():
            first = int(np.isfinite(numbers).argmin())
            raise UserError(f"{self.where(first)}: {name!r} is {self.cells[name].iloc[first]!r}, not a number.")
        doubtful = first_ambiguous_number(self.cells[name], self.separator) if self.input_rules > 1 else None
        if doubtful is not None:
            cell = self.cells[name].iloc[doubtful]
            raise UserError(
                f"{self.where(doubtful)}: {name!r} is {cell!r}, which is ambiguous: it may be {numbers[doubtful]:g} or "
                f"{numbers[doubtful] * 1000:.0f}. Save the column without marks for thousands, or with four decimals."
            )
        return numbers

    def categories(self, name: str) -> Column:
        """Spellings that differ only by accident are one value, named by its commonest spelling."""
        codes, spellings = pd.factorize(self.cells[name])
        spellings = [tidy(spelling) for spelling in spellings.tolist()]
        key_of = value_key if self.input_rules > 1 else folded
        shown: dict[str, str] = {}
        for i in np.argsort(-np.bincount(codes), kind="stable"):
            shown.setdefault(key_of(spellings[i]), spellings[i])
        keys = sorted(shown, key=lambda key: shown[key].casefold())
        numbers = self._as_numbers(pd.Series(keys, dtype=_TEXT))
        if np.isfinite(numbers).all():
            keys = [keys[i] for i in np.argsort(numbers, kind="stable")]
        rank = {key: i for i, key in enumerate(keys)}
        recode = np.array([rank[key_of(spelling)] for spelling in spellings], np.int64)
        return Column(name, tuple(shown[key] for key in keys), recode[codes])

    def pair_ids(self, name: str) -> np.ndarray:
        """For each row, the position of the first row of its pair. A row with an empty cell stands alone."""
        keys = self.cells[name].str.replace(r"^(\d+)\.0+$", r"\1", regex=True)
        if self.input_rules == 1:
            keys = keys.str.lower()
        _, first, codes = np.unique(pd.factorize(keys)[0], return_index=True, return_inverse=True)
        return np.where(self._missing(name), np.arange(len(self)), first[codes])

    def labels(self, name: str) -> Column:
        column = self.categories(name)
        if not 2 <= len(column.values) <= MAX_CLASSES:
            raise UserError(
                f"The label column {name!r} has {len(column.values):,} distinct values "
                f"({listing(column.values, 3)}); it needs from 2 to {MAX_CLASSES:,}. Is it the right column?"
            )
        return self._questioned(column)

    def attribute(self, name: str, continuous: bool = False) -> Column:
        """Continuous if so declared, or if it holds many numbers that are not all whole."""
        spellings = pd.Series(self.cells[name].unique())
        distinct = self._as_numbers(spellings)
        is_real = np.isfinite(distinct).all() and (distinct != distinct.round()).any()
        if continuous or (is_real and len(distinct) > MOST_JOINT_VALUES):
            return Column.continuous(name, self.numbers(name))
        if len(distinct) > MOST_JOINT_VALUES and not np.isfinite(distinct).all() and are_mostly_decimals(spellings):
            cell = spellings[int(np.isfinite(distinct).argmin())]
            log.warning(
                "%s: %r looks continuous, but %r is no plain number, so each of its %d values counts on its own. "
                "Save it without units or marks for thousands.",
                *(self.where(int((self.cells[name] == cell).argmax())), name, cell, len(distinct)),
            )
        return self._questioned(self.categories(name))

    def _questioned(self, column: Column) -> Column:
        warn_of_odd_values(column, self._as_numbers(pd.Series(column.values, dtype=_TEXT)), self.where)
        return column

    def _as_numbers(self, texts: pd.Series) -> np.ndarray:
        if self.separator != ",":
            texts = texts.str.replace(",", ".", regex=False)
        try:
            return texts.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        except ValueError:
            return pd.to_numeric(texts, errors="coerce").to_numpy(float, na_value=np.nan)

    def _missing(self, name: str) -> np.ndarray:
        codes, spellings = pd.factorize(self.cells[name])
        keys = pd.Series(spellings).str.lower()
        missing, doubtful = keys.isin(_ALWAYS_MISSING), keys.isin(MISSING_AMONG_NUMBERS)
        if doubtful.any():
            others = keys[~missing & ~doubtful]
            if len(others) and (np.isfinite(self._as_numbers(others)) | others.isin(["true", "false"])).all():
                missing |= doubtful
        return missing.to_numpy(bool)[codes]


def code_of(value: str, values: Sequence[str], what: str) -> int:
    for key_of in (folded, value_key):  # an earlier run may hold both +1 and 1
        keys = [key_of(name) for name in values]
        if key_of(value) in keys:
            return keys.index(key_of(value))
    raise unknown(what, value, values)


def split_names(names: str | Sequence[str] | None) -> list[str]:
    """The columns in an option such as `attribute=a,b`."""
    parts = names.split(",") if isinstance(names, str) else names or []
    return [part.strip() for part in parts if part.strip()]
