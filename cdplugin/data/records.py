"""The one reader behind every table: finds the wanted columns, and streams their cells as text."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, unknown
from cdplugin.data.formats import open_source
from cdplugin.data.formats.source import Reading, Source
from cdplugin.data.text_files import existing_file

Wanted = str | tuple[str, ...]
Step = tuple[str, ...]  # the keys and positions that lead into a nested cell
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?")
_TRUTH = {"true": "1", "false": "0"}
_NO_HEADER = (
    "If it has no header, add header=false (in audit and predict, --header false) and number the columns from 1."
)
_ABSENT = object()
log = logging.getLogger(__name__)


def folded(name: str) -> str:
    """A name without what people vary by accident: letter case, spacing, and 1.0 for 1."""
    return tidy(name).casefold()


def value_key(name: str) -> str:
    """What makes two labels or attribute values one: `folded`, any spelling of a number, and True for 1."""
    key = folded(name)
    if not NUMBER.fullmatch(key):
        return _TRUTH.get(key, key)
    digits = f"{Decimal(key):f}"  # a float would merge long ids
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def tidy(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).strip("\ufeff\u200b").split())
    return re.sub(r"^([+-]?\d+)[.,]00?$|^([+-]?\d+)\.0+$", r"\1\2", name)


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        text = value.strip()
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        # JSON can hold half an emoji, which no tokenizer accepts.
        return text if text.isascii() else unicodedata.normalize("NFC", text).encode(errors="replace").decode()
    if (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float | np.floating) and value != value)
    ):
        return ""
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


def class_name(given: Any) -> str:
    """Hugging Face calls a class without a name LABEL_0, and so on."""
    return re.sub(r"^LABEL_(?=\d+$)", "", cell_text(given))


class Records:
    """Streams (row number, texts) for the wanted columns of a file or of an open `Source`.

    A wanted name may hold `*`, which selects every match, lead into a nested cell, as meta.topic does, or be a tuple of
    alternatives. An optional column that the file lacks is left out of `names`.
    In the columns that `intact` selects, a cell that holds a vector or an image is not made text.
    """

    def __init__(
        self,
        path: str | Path | Source,
        required: Sequence[Wanted],
        optional: Sequence[Wanted] = (),
        reading: Reading | None = None,
        intact: Collection[str] = (),
    ) -> None:
        def lacking(header: Sequence[str]) -> int:
            return sum(not _find(wanted, header) and not _find_nested(wanted, header) for wanted in required)

        reading = reading or Reading()
        self.source = path if isinstance(path, Source) else open_source(existing_file(path), lacking, reading)
        self.skips_repeated_header = self._may_repeat_header = reading.has_header and not self.source.is_in_memory
        self.columns: dict[str, int] = {}
        self.matches: dict[str, list[str]] = {}
        self._steps: dict[str, Step] = {}
        self._twins: list[tuple[str, int]] = []  # further columns of the same name, which must hold the same
        for wanted in (*required, *optional):
            self._match(wanted, wanted in required)
        self.intact = {name for wanted in intact for name in self.matches[wanted]}

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    @property
    def positions(self) -> list[int]:
        """Of the cells that the wanted columns need."""
        return [*self.columns.values(), *(i for _, i in self._twins)]

    def repeats_header(self, cells: Sequence[Any]) -> bool:
        """As is left by joining two exports, of which each may begin with a byte-order mark."""
        header = self.source.header
        if not self._may_repeat_header or len(cells) != len(header):
            return False
        pairs = zip(cells, header, strict=True)
        return all(isinstance(cell, str) and cell.lstrip(" \ufeff") == name.lstrip(" ") for cell, name in pairs)

    def where(self, number: object) -> str:
        return f"{self.source.name}, {self.source.unit} {number}"

    def __iter__(self) -> Iterator[tuple[int, list[Any]]]:
        for number, values, cells in self.with_cells(self.positions):
            if self.source.is_in_memory or _has_content(values) or _has_content(cells):
                yield number, values

    def with_cells(self, positions: Sequence[int]) -> Iterator[tuple[int, list[Any], Sequence[Any]]]:
        """Each row, blank ones too, followed by its cells as they stand in the file. Those at `positions` are read."""
        header, own = self.source.header, list(self.columns.values())
        never_found = dict(self._steps)
        example: Sequence[Any] = ()
        converters = [_text_or_object if name in self.intact else cell_text for name in self.columns]
        for number, cells in self.source.rows(positions):
            if self.skips_repeated_header and self.repeats_header(cells):
                log.warning("%s repeats the header and is skipped.", self.where(number))
                continue
            values = [cells[i] for i in own]
            if self._steps:
                values, example = self._nested_values(values, never_found), example or cells
            for name, twin in self._twins:
                if value_key(cell_text(cells[twin])) != value_key(cell_text(cells[self.columns[name]])):
                    raise UserError(
                        f"Several columns of {self.source.name} are named {name!r}, and they differ in "
                        f"{self.source.unit} {number}. Rename all but one."
                    )
            yield number, [convert(value) for convert, value in zip(converters, values, strict=True)], cells
        if example and never_found:
            name = next(iter(never_found))
            known = _leaves(header[self.columns[name]], example[self.columns[name]])
            raise unknown("field", name, known, f"These are in the first row of {self.source.name}.")

    def _match(self, wanted: Wanted, is_required: bool) -> None:
        key, header = wanted if isinstance(wanted, str) else wanted[0], self.source.header
        found = _find(wanted, header)
        if not found and (nested := _find_nested(wanted, header)):
            position, self._steps[key] = nested
            found = [position]
        if not found and is_required:
            hint = f"These are the columns of {self.source.name}."
            if self.source.may_lack_header and (key.isdigit() or any(NUMBER.fullmatch(c.strip()) for c in header)):
                hint += f" {_NO_HEADER}"
            raise unknown("column", key, filter(None, map(tidy, header)), hint)
        is_pattern = "*" in key and folded(key) not in map(folded, header)
        names: dict[str, str] = {}
        for position in found:
            name = tidy(header[position]) if is_pattern else key
            if folded(name) in names:
                self._twins.append((names[folded(name)], position))
            else:
                names[folded(name)], self.columns[name] = name, position
        self.matches[key] = list(names.values())

    def _nested_values(self, values: list[Any], never_found: dict[str, Step]) -> list[Any]:
        inner = []
        for name, value in zip(self.columns, values, strict=True):
            for step in self._steps.get(name, ()):
                value = _inside(value, step)
            if value is not _ABSENT:
                never_found.pop(name, None)
            inner.append(None if value is _ABSENT else value)
        return inner


def _has_content(cells: Sequence[Any]) -> bool:
    return any(cell_text(cell) if _is_plain(cell) else True for cell in cells)


def _text_or_object(value: Any) -> Any:
    if isinstance(value, list | tuple):
        try:
            numbers = np.array(value, float)  # a list of Python's numbers takes four times the memory
        except (TypeError, ValueError):
            return value
        with np.errstate(over="ignore"):
            single = numbers.astype(np.float32)
        return single if np.array_equal(single, numbers, equal_nan=True) else numbers
    return cell_text(value) if isinstance(value, str | os.PathLike) or _is_plain(value) else value


def _is_plain(value: Any) -> bool:
    return pd.api.types.is_scalar(value) and not isinstance(value, bytes)


def _inside(value: Any, step: str) -> Any:
    if isinstance(value, dict):
        alike = (item for key, item in value.items() if folded(str(key)) == folded(step))
        return value[step] if step in value else next(alike, _ABSENT)
    if isinstance(value, list | tuple | np.ndarray) and step.isdecimal() and int(step) < len(value):
        return value[int(step)]
    return _ABSENT


def _leaves(name: str, value: Any) -> Iterator[str]:
    """The dotted names of what a nested cell holds. A list is shown by its first item."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list) and value:
        yield from _leaves(f"{name}.0", value[0])
    else:
        yield name


def _find(wanted: Wanted, header: Sequence[str]) -> list[int]:
    for name in [wanted] if isinstance(wanted, str) else wanted:
        key = folded(name)
        found = [i for i, cell in enumerate(header) if len(cell) < 1000 and folded(cell) == key]
        if not found and "*" in name:
            found = [i for i, cell in enumerate(header) if cell.strip() and fnmatchcase(folded(cell), key)]
        if found:
            return found
    return []


def _find_nested(wanted: Wanted, header: Sequence[str]) -> tuple[int, Step] | None:
    """The column that a dotted name begins with, and the rest of the name."""
    for name in [wanted] if isinstance(wanted, str) else wanted:
        steps = [] if "*" in name else name.split(".")
        for length in range(len(steps) - 1, 0, -1):
            if found := _find(".".join(steps[:length]), header):
                return found[0], tuple(steps[length:])
    return None
