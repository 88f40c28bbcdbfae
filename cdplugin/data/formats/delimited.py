"""CSV and its kin: cells set apart by commas, semicolons, tabs, bars or spaces.

Python's csv module parses them. The readers of pyarrow and DuckDB lose rows in silence, after an unclosed quotation
mark or above a row with a surplus cell.
"""

import csv
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, zip_longest

from cdplugin.core.errors import UserError, listing
from cdplugin.data.text_files import MAX_LINE_CHARACTERS, TextFile

MAX_TITLE_ROWS = 50
ROW_NAME = "row_name"  # the first column of a file whose header leaves it out, as R's and CelebA's do
_SEPARATORS = "\t;|,"  # the least likely to stand in a cell comes first

Lacking = Callable[[Sequence[str]], int]  # how many of the required columns a possible header lacks
log = logging.getLogger(__name__)


def numbered_columns(width: int) -> list[str]:
    """The names of the columns of a file without a header."""
    return [str(number) for number in range(1, width + 1)]


class DelimitedFile:
    """With `as_written`, cells keep their leading spaces and their line ends."""

    def __init__(self, text: TextFile, lacking: Lacking, has_header: bool, as_written: bool) -> None:
        csv.field_size_limit(MAX_LINE_CHARACTERS)
        self._text, self._has_header, self._as_written = text, has_header, as_written
        top = list(islice(text.lines(), 2 * MAX_TITLE_ROWS))
        if not any(line.strip(f"{_SEPARATORS} \n") for line in top[:MAX_TITLE_ROWS]):
            raise UserError(f"{text.path} has no header in its first {MAX_TITLE_ROWS} lines.")
        self._skip, self.separator = _find_header(top, lacking) if has_header else (0, _evenest(top, lacking))
        has_row_names = has_header and _has_row_names(top[self._skip :], self.separator)
        self._is_from_r = top[self._skip].startswith('"') and (has_row_names or self.separator == " ")
        # Many programs write TSV without quoting, and a text may well begin with a quotation mark.
        is_unquoted = self.separator == "\t" and not self._is_from_r and not self._are_quotes_sound()
        self._quote = None if is_unquoted else '"'
        first = next(cells for _, cells in self._parsed() if cells)
        self.header = ([ROW_NAME, *first] if has_row_names else first) if has_header else numbered_columns(len(first))

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its first line."""
        width = max(i + 1 for i, name in enumerate(self.header) if name.strip() or i == 0)
        short, blank = [], []
        for line, cells in islice(self._parsed(), self._has_header, None):
            if not cells:
                blank.append(line)
                continue
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{self._text.path}, line {line}: {len(cells)} cells under a header of {width}. "
                    "Put quotes around text that holds the separator."
                )
            if len(cells) < width and any(cell.strip() for cell in cells):
                short.append(line)
            if len(self.header) == 1:  # there a blank line between rows is an empty cell
                yield from ((number, [""]) for number in blank)
            blank.clear()
            yield line, cells + [""] * (len(self.header) - len(cells))
        if short:
            path, lines = self._text.path, listing(short, 5)
            log.warning("%s: line %s has too few cells; the last ones are read as empty.", path, lines)

    def _parsed(self) -> Iterator[tuple[int, list[str]]]:
        line, taken = self._skip + 1, []  # the lines of the row that is being read

        def lines() -> Iterator[str]:
            for one in islice(self._text.lines(as_written=self._as_written), self._skip, None):
                taken.append(_with_doubled_quotes(one) if self._is_from_r else one)
                yield taken[-1]

        try:
            for cells in _cells(lines(), self.separator, self._quote):
                yield line, self._with_spaces(cells, taken) if self._as_written and self.separator != " " else cells
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise UserError(
                f'{self._text.path}, line {line}: broken quoting ({error}). Inside quotes, write " as "".'
            ) from None

    def _with_spaces(self, cells: list[str], lines: list[str]) -> list[str]:
        """After a space, a quotation mark opens a cell only for the reader that skips it. Such a cell stays as read."""
        spaced = next(csv.reader(lines, delimiter=self.separator, quotechar=self._quote), [])[: len(cells)]
        return [raw if raw.split() == cell.split() else cell for cell, raw in zip_longest(cells, spaced, fillvalue="")]

    def _are_quotes_sound(self) -> bool:
        """Sound quoting parses, and never swallows a line that is a whole row by itself."""
        rows = csv.reader(islice(self._text.lines(), self._skip, None), delimiter="\t", strict=True)
        try:
            n_tabs = len(next(rows)) - 1
            return not any("\n" in cell and cell.count("\t") >= n_tabs for cells in rows for cell in cells)
        except csv.Error:
            return False


def _cells(lines: Iterable[str], separator: str, quote: str | None = '"', strict: bool = True) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict)


def _cells_of(line: str, separator: str) -> list[str]:
    return next(_cells([line], separator, strict=False), [])


def _with_doubled_quotes(line: str) -> str:
    """R's write.table puts a backslash before a quotation mark, and before nothing else."""
    return line.replace('\\"', '""')


def _sample(lines: Iterable[str], separator: str) -> list[list[str]]:
    """The rows that are whole within these lines, without blank ones."""
    rows = []
    with suppress(csv.Error):
        for cells in filter(any, _cells(lines, separator)):
            rows.append(cells[:-1] if separator == " " and not cells[-1] else cells)
    return rows


def _find_header(top: list[str], lacking: Lacking) -> tuple[int, str]:
    """How many lines come before it, and the separator. That comes from the header, since texts hold every mark."""

    def best(separators: str) -> tuple[int, int, int, str]:
        found: list[tuple[int, int, int, str]] = []
        for skip, line in enumerate(top[:MAX_TITLE_ROWS]):
            readings = {separator: _cells_of(line, separator) for separator in separators}
            found += [(lacking(cells), skip, -len(cells), mark) for mark, cells in readings.items() if any(cells)]
            if found and min(found)[0] == 0:
                break
        return min(found, default=(0, 0, 0, ","))

    n_lacking, skip, _, separator = best(_SEPARATORS)
    if n_lacking and (spaced := best(" "))[0] < n_lacking:
        rows = _sample(map(_with_doubled_quotes, top[spaced[1] :]), " ")[1:]
        if len(set(map(len, rows))) == 1:
            skip, separator = spaced[1], " "
    # Among rows of numbers, one that happens to spell the wanted names is no header.
    above, own = _sample(top[:skip], separator), _cells_of(top[skip], separator)
    are_names_numbers = not lacking([cell for cell in own if cell.isdigit()]) and lacking([]) > 0
    if are_names_numbers and above and all(len(cells) == len(own) and all(cells) for cells in above):
        skip = next(number for number, line in enumerate(top) if any(_cells_of(line, separator)))
    return skip, separator


def _evenest(top: list[str], lacking: Lacking) -> str:
    """The separator of a file without a header: the first that gives every row the same width, or else the widest."""
    widths = {separator: [len(cells) for cells in _sample(top, separator)] for separator in f"{_SEPARATORS} "}
    if even := [separator for separator in _SEPARATORS if len(set(widths[separator])) == 1 < widths[separator][0]]:
        # A wrong one may cut through quoted texts, and then leaves their quotation marks in the cells.
        return min(even, key=lambda separator: "".join(map("".join, _sample(top, separator))).count('"'))
    widest = max(_SEPARATORS, key=lambda separator: widths[separator][:1])
    is_too_narrow = lacking(numbered_columns(max(widths[widest], default=0))) > 0
    return " " if is_too_narrow and len(set(widths[" "])) == 1 else widest


def _has_row_names(lines: list[str], separator: str) -> bool:
    """Whether every row has one cell more than the header, and begins with a name of its own."""
    header, *rows = _sample(map(_with_doubled_quotes, lines), separator) or [[]]
    names = {cells[0] for cells in rows}
    if set(map(len, rows)) != {len(header) + 1} or len(names) < len(rows):
        return False
    if not any(cells[-1].strip() for cells in rows):  # each line merely ends in a separator
        return False
    # A stray separator in each text gives the same picture, so those that texts hold need further signs of R.
    is_quoted = all(line.startswith('"') for line in lines[:2])
    return separator == " " or is_quoted or names == set(numbered_columns(len(rows)))
