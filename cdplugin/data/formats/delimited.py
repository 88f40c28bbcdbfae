"""CSV and its kin: cells set apart by commas, semicolons, tabs, bars or spaces."""

import csv
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError, listing
from cdplugin.data.formats.source import MAX_TITLE_ROWS, Lacking, Numbered, Source, numbered_columns
from cdplugin.data.text_files import MAX_LINE_CHARACTERS, TextFile

ROW_NAME = "row_name"  # the first column of a file whose header leaves it out, as R's and CelebA's do
_SEPARATORS = "\t;|,"  # the least likely to stand in a cell comes first

log = logging.getLogger(__name__)


def open_delimited(text: TextFile, lacking: Lacking, has_header: bool) -> Source:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(islice(text.lines(), 2 * MAX_TITLE_ROWS))
    skip, separator = _find_header(text.path, top, lacking) if has_header else (0, _evenest_separator(top, lacking))
    has_row_names = has_header and _has_row_names(top[skip:], separator)
    lines: Iterable[str] = islice(text.lines(as_written=True), skip, None)
    if top[skip].startswith('"') and (has_row_names or separator == " "):
        lines = _with_doubled_quotes(lines)
    # Many programs write TSV without quoting, and a text may well begin with a quotation mark.
    is_from_r = has_row_names and top[skip].startswith('"')
    is_unquoted = separator == "\t" and not is_from_r and not _quotes_are_sound(text, skip)
    quoting: Any = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    pending: list[str] = []  # the lines of the row that is being read
    latest: list[str] = []  # those of the row that was given last

    def with_plain_ends() -> Iterator[str]:
        for line in lines:
            pending.append(line)
            yield line.rstrip("\r\n") + "\n" if "\r" in line else line

    def as_written(cells: Sequence[str]) -> Sequence[str]:
        own = next(csv.reader(latest, delimiter=separator, quoting=quoting), []) if separator != " " else []
        # After a space, a quotation mark opens a cell only for the reader that skips the space.
        return [
            raw if raw is not None and raw.split() == cell.split() else cell
            for cell, raw in zip_longest(cells, own[: len(cells)])
        ]

    reader = _reader(with_plain_ends(), separator, strict=True, quoting=quoting)

    def numbered() -> Numbered:
        line = skip + 1
        blank: list[int] = []
        try:
            for cells in reader:
                if cells:
                    latest.clear()
                    yield from ((number, [""]) for number in blank)
                    latest[:], blank = pending, []
                    yield line, cells
                elif latest and len(header) == 1:  # that is how a table of one column spells an empty cell
                    blank.append(line)
                pending.clear()
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f'{text.path}, line {line}: broken quoting ({error}). Inside quotes, write " as "".'
            ) from None

    rows = numbered()
    first = next(rows)
    if not has_header:
        header, rows = numbered_columns(len(first[1])), chain([first], rows)
    elif has_row_names:
        header = [ROW_NAME, *first[1]]
    else:
        header = list(first[1])
    rows = _of_width(text.path, header, rows)
    return Source(str(text.path), header, lambda _: rows, "line", separator, has_header, as_written=as_written)


def _reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def _cells_of(line: str, separator: str) -> list[str]:
    return next(_reader([line], separator), [])


def _with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """R's write.table puts a backslash before a quotation mark, and before nothing else."""
    return (line.replace('\\"', '""') for line in lines)


def _sample(lines: Sequence[str], separator: str) -> list[list[str]]:
    """The rows that are whole within these lines, without blank ones."""
    rows = []
    with suppress(csv.Error):
        for cells in _reader(lines, separator, strict=True):
            if any(cells):
                rows.append(cells[:-1] if separator == " " and not cells[-1] else cells)
    return rows


def _find_header(path: Path, top: list[str], lacking: Lacking) -> tuple[int, str]:
    """How many lines come before it, and the separator. That comes from the header, since texts hold every mark."""

    def candidates(separators: str) -> list[tuple[int, int, int, str]]:
        return sorted(
            (lacking(cells), skip, -len(cells), separator)
            for skip, line in enumerate(top[:MAX_TITLE_ROWS])
            for separator in separators
            if any(cells := _cells_of(line, separator))
        )

    if not (usual := candidates(_SEPARATORS)):
        raise UserError(f"{path} has no header in its first {MAX_TITLE_ROWS} lines.")
    n_lacking, skip, _, separator = usual[0]
    for n_lacking_with_spaces, start, _, _ in candidates(" ")[:1]:
        widths = {len(cells) for cells in _sample(list(_with_doubled_quotes(top[start:])), " ")[1:]}
        if n_lacking_with_spaces < n_lacking and len(widths) == 1:
            skip, separator = start, " "
    # Among rows of numbers, one that happens to spell the wanted names is no header.
    above, own = _sample(top[:skip], separator), _cells_of(top[skip], separator)
    are_names_numbers = not lacking([cell for cell in own if cell.isdigit()]) and lacking([]) > 0
    if are_names_numbers and above and all(len(cells) == len(own) and all(cells) for cells in above):
        skip = next(number for number, line in enumerate(top) if any(_cells_of(line, separator)))
    return skip, separator


def _evenest_separator(top: list[str], lacking: Lacking) -> str:
    """For a file without a header: the first that gives every row the same cells, or else the most in the first."""
    widths = {separator: [len(cells) for cells in _sample(top, separator)] for separator in f"{_SEPARATORS} "}
    if even := [separator for separator in _SEPARATORS if len(set(widths[separator])) == 1 < widths[separator][0]]:
        # A wrong one may cut through quoted texts, and then leaves their quotation marks in the cells.
        return min(even, key=lambda separator: "".join(map("".join, _sample(top, separator))).count('"'))
    widest = max(_SEPARATORS, key=lambda separator: widths[separator][:1])
    is_too_narrow = lacking(numbered_columns(max(widths[widest], default=0))) > 0
    return " " if is_too_narrow and len(set(widths[" "])) == 1 else widest


def _has_row_names(lines: list[str], separator: str) -> bool:
    """Whether every row has one cell more than the header, and begins with a name of its own."""
    header, *rows = _sample(list(_with_doubled_quotes(lines)), separator) or [[]]
    names = {cells[0] for cells in rows}
    if {len(cells) for cells in rows} != {len(header) + 1} or len(names) < len(rows):
        return False
    if not any(cells[-1].strip() for cells in rows):  # each line merely ends in a separator
        return False
    # A stray separator in each text gives the same picture, so those that texts hold need further signs of R.
    is_quoted = all(line.startswith('"') for line in lines[:2])
    return separator == " " or is_quoted or names == set(numbered_columns(len(rows)))


def _quotes_are_sound(text: TextFile, skip: int) -> bool:
    """Sound quoting parses, and never swallows a line that is a whole row by itself."""
    reader = csv.reader(islice(text.lines(), skip, None), delimiter="\t", strict=True)
    try:
        n_tabs = len(next(reader)) - 1
        return not any("\n" in cell and cell.count("\t") >= n_tabs for cells in reader for cell in cells)
    except csv.Error:
        return False


def _of_width(path: Path, header: list[str], rows: Numbered) -> Numbered:
    width = max((i + 1 for i, name in enumerate(header) if name.strip()), default=0)
    short = []
    for number, cells in rows:
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, line {number}: {len(cells)} cells under a header of {width}. "
                "Put quotes around text that holds the separator."
            )
        if len(cells) < width and any(cell.strip() for cell in cells):
            short.append(number)
        yield number, cells if len(cells) >= len(header) else [*cells, *[""] * (len(header) - len(cells))]
    if short:
        log.warning("%s: line %s has too few cells; the last ones are read as empty.", path, listing(short, 5))
