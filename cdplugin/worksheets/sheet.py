"""A worksheet: its columns and rows, and how a filled one becomes a table of rewrites."""

import hashlib
import logging
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple

from cdplugin.core.errors import UserError, listing
from cdplugin.data.formats.source import Reading
from cdplugin.data.kinds import text_key
from cdplugin.data.records import Records, cell_text, folded
from cdplugin.data.stored import check_format
from cdplugin.data.writing import csv_text, protect, unprotect, write_text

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


_CAUSES = {"blank": "have no rewrite", "unchanged": "repeat the text", "unknown": "do not match their id"}
_MOST_TEXTS_WITH_ONE_REWRITE = 3
log = logging.getLogger(__name__)


def import_lines(lines: list[Line], sheet: Path, path: Path) -> dict[str, list[int]]:
    """Writes a table for editor=rewrites:FILE. Returns the sheet's row numbers by what became of them."""
    outcome: dict[str, list[int]] = defaultdict(list)
    rewritten = []
    for line in lines:
        state: str = line.state
        outcome[state].append(line.number)
        if state == "rewritten":
            rewritten.append(line)
    for state, cause in _CAUSES.items():
        if outcome[state]:
            log.warning("%d %s row(s) %s: %s.", len(outcome[state]), state, cause, listing(outcome[state]))
    if not rewritten:
        raise UserError(f"{sheet} has no usable rewrite. Fill in the rewrite column, and leave the others as they are.")
    _warn_of_a_stock_answer(rewritten)
    entries = [entry for line in rewritten for entry in _entries_of(line)]
    header = ["text", "assumed", "target", "rewrite"]
    if any(writer for *_, writer in entries):
        header.append(WRITTEN_BY)
    write_text(path, csv_text(header, dict.fromkeys(entry[: len(header)] for entry in entries)), "utf-8-sig")
    return dict(outcome)


def _warn_of_a_stock_answer(rewritten: list[Line]) -> None:
    texts_by_rewrite = defaultdict(set)
    for line in rewritten:
        texts_by_rewrite[line.rewrite].add(line.text)
    rewrite, texts = max(texts_by_rewrite.items(), key=lambda item: len(item[1]))
    if len(texts) > _MOST_TEXTS_WITH_ONE_REWRITE:
        log.warning(
            '%d different texts have the same rewrite, "%s". If that is a refusal or a comment, clear those cells.',
            *(len(texts), listing([rewrite])),
        )


def _entries_of(line: Line) -> list[tuple[str, ...]]:
    if line.id[0] == "s":  # a sampled context was drawn once for all, so its rewrites serve whatever training assumes
        return [
            (line.text, "", line.target, line.rewrite, line.written_by),
            (line.text, "", line.assumed, line.text, ""),
        ]
    return [(line.text, line.assumed, line.target, line.rewrite, line.written_by)]
