"""The one reader behind every table: finds the wanted columns, and streams their cells."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, unknown
from cdplugin.data.formats import Batch, Cells, Reading, Source, as_python, open_source
from cdplugin.data.spellings import NUMBER, cell_text, folded, tidy, value_key
from cdplugin.data.text_files import existing_file

Wanted = str | tuple[str, ...]
_NO_HEADER = (
    "If it has no header, add header=false (in audit and predict, --header false) and number the columns from 1."
)
_ABSENT = object()


class Records:
    """The wanted columns of a file or of an open `Source`. Iterating gives each row's number and texts.

    A wanted name may hold `*`, which selects every match, lead into a nested cell, as meta.topic does, or be a tuple of
    alternatives. An optional column that the file lacks is left out of `names`.
    `hint` is the advice for a required one.
    """

    def __init__(
        self,
        path: str | Path | Source,
        required: Sequence[Wanted],
        optional: Sequence[Wanted] = (),
        reading: Reading | None = None,
        hint: str = "",
    ) -> None:
        def lacking(header: Sequence[str]) -> int:
            index = _index(header)
            return sum(not _find(wanted, index)[0] for wanted in required)

        self.reading = reading = reading or Reading()
        if any("*" in wanted for wanted in (*required, *optional)):
            reading = replace(reading, finds_every_key=True)
        self.source = path if isinstance(path, Source) else open_source(existing_file(path), reading, lacking)
        self.columns: dict[str, int] = {}  # their positions in the header
        self.matches: dict[str, list[str]] = {}  # the columns that each wanted name selects
        self._steps: dict[str, list[str]] = {}  # the keys and positions that lead into a nested cell
        self._twins: list[tuple[str, int]] = []  # further columns of the same name, which must hold the same
        index = _index(self.source.header)
        for number, wanted in enumerate((*required, *optional)):
            if not self._match(wanted, index) and number < len(required):
                raise self._unknown(wanted, hint, may_lack_header=reading.has_header and self.source is not path)

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def where(self, number: object) -> str:
        return f"{self.source.name}, {self.source.unit} {number}"

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        return ((number, texts) for number, texts, _ in self.with_cells())

    def with_cells(self) -> Iterator[tuple[int, list[str], Sequence[object]]]:
        """Each row is followed by its cells as the source gives them, which with `as_written` are all."""
        for batch, columns in self.batches():
            texts = zip(*(map(cell_text, as_python(cells)) for cells in columns.values()), strict=True)
            yield from zip(batch.numbers, map(list, texts), batch.rows(), strict=True)

    def batches(self) -> Iterator[tuple[Batch, dict[str, Cells]]]:
        """Each batch of the source, with the cells of its wanted columns."""
        needed = [*self.columns.values(), *(position for _, position in self._twins)]
        never_found, first = dict.fromkeys(self._steps), None
        for batch in self.source.batches(range(len(self.source.header)) if self.reading.as_written else needed):
            if not len(batch.numbers):
                continue
            first = first or batch
            self._check_twins(batch)
            columns = {name: batch.columns[position] for name, position in self.columns.items()}
            for name, steps in self._steps.items():
                inner = [_inside(cell, steps) for cell in as_python(columns[name])]
                columns[name] = [None if cell is _ABSENT else cell for cell in inner]
                if any(cell is not _ABSENT for cell in inner):
                    never_found.pop(name, None)
            yield batch, columns
        if first and never_found:
            name = next(iter(never_found))
            position = self.columns[name]
            known = pd.json_normalize({self.source.header[position]: as_python(first.columns[position])[0]}).columns
            raise unknown("field", name, known, f"These are in the first row of {self.source.name}.")

    def _match(self, wanted: Wanted, index: Mapping[str, list[int]]) -> bool:
        key, header = wanted if isinstance(wanted, str) else wanted[0], self.source.header
        found, steps = _find(wanted, index)
        if steps:
            self._steps[key] = steps
        names: dict[str, str] = {}
        for position in found:
            name = tidy(header[position]) if "*" in key and folded(key) not in index else key
            if folded(name) in names:
                self._twins.append((names[folded(name)], position))
            else:
                names[folded(name)], self.columns[name] = name, position
        self.matches[key] = list(names.values())
        return bool(found)

    def _unknown(self, wanted: Wanted, hint: str, may_lack_header: bool) -> UserError:
        key, header = wanted if isinstance(wanted, str) else wanted[0], self.source.header
        if may_lack_header and (key.isdigit() or any(NUMBER.fullmatch(cell.strip()) for cell in header)):
            hint = f"{_NO_HEADER} {hint}"
        return unknown("column", key, filter(None, map(tidy, header)), f"These are in {self.source.name}. {hint}")

    def _check_twins(self, batch: Batch) -> None:
        for name, twin in self._twins:
            both = (as_python(batch.columns[position]) for position in (self.columns[name], twin))
            for number, one, other in zip(batch.numbers, *both, strict=True):
                if value_key(cell_text(one)) != value_key(cell_text(other)):
                    raise UserError(
                        f"Several columns of {self.source.name} are named {name!r}, and they differ in "
                        f"{self.source.unit} {number}. Rename all but one."
                    )


def _index(header: Sequence[str]) -> dict[str, list[int]]:
    """The positions of each name, as `folded` spells it."""
    index: dict[str, list[int]] = {}
    for position, cell in enumerate(header):
        index.setdefault(folded(cell), []).append(position)
    return index


def _find(wanted: Wanted, index: Mapping[str, list[int]]) -> tuple[list[int], list[str]]:
    """The columns of that name. Or else the one that a dotted name begins with, and the rest of the name."""
    for name in [wanted] if isinstance(wanted, str) else wanted:
        key, steps = folded(name), name.split(".")
        if key in index:
            return index[key], []
        if "*" in name:
            return sorted(i for cell, own in index.items() if cell and fnmatchcase(cell, key) for i in own), []
        for length in range(len(steps) - 1, 0, -1):
            if found := index.get(folded(".".join(steps[:length]))):
                return found[:1], steps[length:]
    return [], []


def _inside(value: object, steps: Sequence[str]) -> object:
    for step in steps:
        if isinstance(value, dict):
            alike = (item for key, item in value.items() if folded(str(key)) == folded(step))
            value = value[step] if step in value else next(alike, _ABSENT)
        elif isinstance(value, list | tuple | np.ndarray) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
