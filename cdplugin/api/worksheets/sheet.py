"""A worksheet's columns and rows."""

import hashlib
import re
from pathlib import Path
from typing import Literal, NamedTuple

from cdplugin.core.errors import UserError
from cdplugin.files.records import Records, cell_text, folded
from cdplugin.files.source import Reading
from cdplugin.files.stored import check_format
from cdplugin.files.writing import protect, unprotect
from cdplugin.inputs.text import text_key

COLUMNS = ("id", "text", "assumed", "target", "task", "rewrite")
WRITTEN_BY, LEFT_BLANK = "written_by", "left_blank"  # the columns that a language model's work adds
_FORMAT = 1  # part of every row's id
# A spreadsheet would turn these into numbers, dates or truth values.
_CONVERTIBLE = re.compile(r"'*([\d.($€£]|(true|false)$|[a-z]{3,9}\.?[ /-]\d)", re.IGNORECASE)


class Line(NamedTuple):
    """One row of a sheet, as it was typed. `number` is its place in the file."""

    number: int
    id: str
    text: str
    assumed: str
    target: str
    rewrite: str
    task: str
    written_by: str
    left_blank: str

    @property
    def state(self) -> Literal["rewritten", "blank", "unchanged", "unknown"]:
        if self.id[:1] not in ("l", "s") or self.id != row_id(self.id[0], self.text, self.assumed, self.target):
            return "unknown"
        if not self.rewrite:
            return "blank"
        return "unchanged" if text_key(self.rewrite) == text_key(self.text) else "rewritten"


def open_sheet(path: Path, encoding: str | None) -> Records:
    required = [column for column in COLUMNS if column != "task"]
    return Records(path, required, ["task", WRITTEN_BY, LEFT_BLANK], Reading(encoding))


def line_of(records: Records, number: int, cells: list[str]) -> Line:
    by_name = dict(zip(records.names, map(_typed_text, cells), strict=True))
    line = Line(number, *(by_name.get(name, "") for name in Line._fields[1:]))._replace(id=by_name["id"].lower())
    if version := re.match(r"[ls]([1-9]\d*)-", line.id):
        check_format(Path(records.source.name), int(version[1]), _FORMAT)
    return line


def read_lines(path: Path, encoding: str | None) -> list[Line]:
    records = open_sheet(path, encoding)
    if not (lines := [line_of(records, number, cells) for number, cells in records]):
        raise UserError(f"{path} has a header but no rows.")
    return lines


def row_id(kind: str, text: str, assumed: str, target: str) -> str:
    content = "\n".join([text_key(cell_text(text)), folded(assumed), folded(target)])
    return f"{kind}{_FORMAT}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def task_of(assumed: str, target: str) -> str:
    return f"Suppose the author meant {assumed}; rewrite it as if {target}."


def as_text(text: str) -> str:
    """Formulas are protected when the file is written; this covers what a spreadsheet would convert."""
    return f"'{text}" if _CONVERTIBLE.match(text) and protect(text) == text else text


def _typed_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _CONVERTIBLE.match(cell) else unprotect(cell)
