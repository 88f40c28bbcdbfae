"""Each table format as a header and a stream of numbered rows."""

import csv
import io
import json
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError, import_extra, listing
from cdplugin.files.text import MAX_LINE_CHARACTERS, TextFile, check_unpacked_size, open_bytes

MAX_NESTING = 100
MAX_JSON_CHARACTERS = 2**30  # one JSON document is held in memory; JSON lines stream
MAX_TITLE_ROWS = 50
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
log = logging.getLogger(__name__)

Numbered = Iterator[tuple[int, Sequence[Any]]]
# How many required columns a candidate header lacks.
Lacking = Callable[[Sequence[str]], int]


@dataclass
class Source:
    """An open table, in any format."""

    header: list[str]
    rows: Callable[[Sequence[int]], Numbered]  # given the positions of the cells that will be used
    unit: str = "row"
    separator: str = ","  # with any other, a comma may be a decimal mark


def open_source(path: Path, lacking: Lacking, encoding: str | None) -> Source:
    with open_bytes(path) as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _parquet(path)
    if magic == b"PK\x03\x04":
        return _xlsx(path, lacking)
    text = TextFile(path, encoding)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    start = text.start().lstrip()
    if "\0" in start:
        raise UserError(f"{path} is not a text table. Save it as CSV, JSON, Parquet or xlsx.")
    if not start:
        raise UserError(f"{path} is empty.")
    if re.match(r"<(!doctype|html)", start, re.IGNORECASE):
        raise UserError(f"{path} is a web page, not data. The download probably failed; fetch it again.")
    looks_like_json = bool(re.match(r"(\[\s*)?\{", start)) and not suffixes & {".csv", ".tsv"}
    if looks_like_json or suffixes & {".json", ".jsonl", ".ndjson"}:
        return _json(text, start, lacking)
    return _delimited(text, lacking)


def _delimited(text: TextFile, lacking: Lacking) -> Source:
    # The separator comes from the header: sniffing the body picks the space in prose.
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    top = list(islice(text.lines(), MAX_TITLE_ROWS))
    candidates = [
        (lacking(cells), skip, -len(cells), separator)
        for skip, line in enumerate(top)
        for separator in ",;\t|"
        if any(cells := next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
    ]
    if not candidates:
        raise UserError(f"{text.path} has no header in its first {MAX_TITLE_ROWS} lines.")
    _, skip, _, separator = min(candidates)
    # Many programs write TSV without quoting, and a text may well begin with a quotation mark.
    unquoted = separator == "\t" and not _quotes_are_sound(text, skip)
    reader = csv.reader(
        islice(text.lines(), skip, None),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
    )

    def numbered() -> Numbered:
        line = skip + 1
        try:
            for cells in reader:
                yield line, cells
                line = skip + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f'{text.path}, line {line}: broken quoting ({error}). Inside quotes, write " as "".'
            ) from None

    rows = numbered()
    header = list(next(rows)[1])
    return Source(header, lambda _: _of_width(text.path, header, rows), "line", separator)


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


def _json(text: TextFile, start: str, lacking: Lacking) -> Source:
    path = text.path
    leading = list(islice((line for line in text.lines(MAX_JSON_CHARACTERS) if line.strip()), 2))
    # In JSON lines, the second line opens a record too; in one indented document it does not.
    is_lines = start[0] == "{" and len(leading) == 2 and leading[1].lstrip().startswith("{")
    is_lines = is_lines or (start[0] == "{" and len(leading) == 2 and leading[0].rstrip().endswith("}"))
    records: Iterator[tuple[int, Any]]
    if is_lines:
        records = ((n, _parse(line, path, n)) for n, line in enumerate(text.lines(), 1) if line.strip())
    else:
        records = enumerate(_records_in(_parse(_whole(text), path, 1), lacking), 1)
    unit = "line" if is_lines else "record"

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, record in records:
            if not isinstance(record, dict):
                raise UserError(f'{path}, {unit} {number}: expected an object such as {{"text": "..."}}.')
            yield number, {key.strip().casefold(): value for key, value in record.items()}

    # Records may omit keys, so look ahead until the required ones have all been seen.
    stream, seen = objects(), []
    keys: dict[str, None] = {}
    for item in stream:
        seen.append(item)
        keys.update(dict.fromkeys(item[1]))
        if len(seen) % 1000 == 0 and (not lacking(list(keys)) or len(seen) >= 100_000):
            break
    return Source(list(keys), lambda _: ((n, [r.get(key) for key in keys]) for n, r in chain(seen, stream)), unit)


def _whole(text: TextFile) -> str:
    whole = io.StringIO()
    for line in text.lines(MAX_JSON_CHARACTERS):
        if whole.write(line) and whole.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{text.path} is over the limit for one JSON document. Save it as JSON lines.")
    return whole.getvalue()


def _parse(text: str, path: Path, line: int) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        marks = np.frombuffer(re.sub(r"[^\[\]{}]+", "", _JSON_STRING.sub("", text)).encode(), np.uint8)
        if np.where(np.isin(marks, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING:
            raise UserError(f"{path}, line {line}: nested past the limit of {MAX_NESTING} levels.")
    try:
        return json.loads(text.rstrip(), strict=False)
    except ValueError as error:
        where, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"{path}, line {where}: malformed JSON ({cause}). Correct or remove that line.") from None


def _records_in(document: Any, lacking: Lacking) -> Iterable[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and document:
        columns = list(document.values())
        if not lacking(list(document)):
            if all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
                return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
            if all(isinstance(c, dict) for c in columns):  # what pandas writes by default
                index = dict.fromkeys(chain.from_iterable(columns))
                return [{name: column.get(i) for name, column in document.items()} for i in index]
        lists = [value for value in columns if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1 and lacking(list(document)):
            return lists[0]
    return [document]


def _parquet(path: Path) -> Source:
    from cdplugin.files.parquet import ParquetRows

    rows = ParquetRows(path)
    return Source(rows.header, rows)


def _xlsx(path: Path, lacking: Lacking) -> Source:
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading {path.name}")
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
            sheets[sheet.title] = list(sheet.iter_rows(values_only=True))
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError):
        raise UserError(f"{path} is a zip archive but not a readable xlsx file. Unpack or resave it.") from None
    candidates = [
        (lacking(header), skip, title, header)
        for title, cells in sheets.items()
        for skip, row in enumerate(cells[:MAX_TITLE_ROWS])
        if any(header := ["" if cell is None else str(cell) for cell in row])
    ]
    if not candidates:
        raise UserError(f"{path} is empty.")
    fitting = sorted({title for lacks, _, title, _ in candidates if not lacks})
    if len(fitting) > 1:
        raise UserError(f"{path}: the sheets {listing(fitting)} all have these columns. Save one by itself.")
    _, skip, title, header = min(candidates)
    padded = ([*row, *[None] * (len(header) - len(row))] for row in sheets[title][skip + 1 :])
    return Source(header, lambda _: enumerate(padded, skip + 2))
