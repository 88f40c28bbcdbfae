"""The file formats, and `Source`, which is an open table of any of them."""

import io
import json
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from cdplugin.core.errors import UserError, import_extra, listing
from cdplugin.data.formats.columnar import ARROW_STREAM, BATCH_ROWS, FEATHER, PARQUET, ColumnarFile
from cdplugin.data.formats.delimited import MAX_TITLE_ROWS, DelimitedFile, Lacking, numbered_columns
from cdplugin.data.text_files import TextFile, check_unpacked_size, open_bytes

MAX_NESTING = 100
MAX_JSON_CHARACTERS = 2**30  # one JSON document is held in memory; JSON lines stream
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95")

ColumnType = Literal["category", "text", "integer", "number", "boolean"]
Cells: TypeAlias = pa.Array | pd.Series | Sequence[object]
NumberedRows = Iterable[tuple[int, Sequence[object]]]
_TYPES_BY_KIND: dict[str, ColumnType] = {"U": "text", "i": "integer", "u": "integer", "f": "number", "b": "boolean"}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    """How to read a file."""

    encoding: str | None = None
    has_header: bool = True
    as_written: bool = False  # every row and column, blank ones too, with the cells' spaces and line ends
    keeps_cells: bool = False  # a table then has them untouched too, beside its tidied columns
    skips_header_repeats: bool = True
    finds_every_key: bool = False  # even one that only the last of a file's JSON records has


def as_python(cells: Cells) -> Sequence[object]:
    if isinstance(cells, pa.Array):
        return cells.to_pylist()
    return cells.tolist() if isinstance(cells, pd.Series) else cells


class Batch(NamedTuple):
    """Some rows of a source: their numbers there, and their columns by position."""

    numbers: Sequence[int]
    columns: Mapping[int, Cells]

    def rows(self) -> list[tuple[object, ...]]:
        return list(zip(*map(as_python, self.columns.values()), strict=True))


@dataclass
class Source:
    """A header, and the rows in batches."""

    name: str  # for messages
    header: list[str]
    batches: Callable[[Sequence[int]], Iterable[Batch]]  # given the positions of the columns that are needed
    unit: str = "row"
    separator: str = ","  # with any other, a comma may be a decimal mark
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, the names behind its codes
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # of the columns that declare one
    schema: pa.Schema | None = None  # with one, the columns of a batch are Arrow's arrays

    @classmethod
    def of_rows(
        cls, path: Path, header: list[str], rows: Callable[[], NumberedRows], reading: Reading, unit: str = "row"
    ) -> "Source":
        """For a format that is read row by row. Each row has at least the header's width."""

        def is_kept(number: int, cells: Sequence[object]) -> bool:
            if reading.has_header and reading.skips_header_repeats and source.repeats_header(cells):
                log.warning("%s, %s %d repeats the header and is skipped.", path, unit, number)
                return False
            return any(cell.strip() if isinstance(cell, str) else pd.isna(cell) is not True for cell in cells)

        def batches(_: Sequence[int]) -> Iterator[Batch]:
            kept = (row for row in rows() if reading.as_written or is_kept(*row))
            while some := list(islice(kept, BATCH_ROWS)):
                numbers, cells = zip(*some, strict=True)
                yield Batch(numbers, dict(zip(range(len(header)), zip(*cells, strict=False), strict=False)))

        source = cls(str(path), header, batches, unit)
        return source

    def repeats_header(self, cells: Sequence[object]) -> bool:
        """As is left by joining two exports, of which each may begin with a byte-order mark."""
        pairs = zip(cells, self.header, strict=False)
        return all(isinstance(cell, str) and cell.lstrip(" \ufeff") == name.lstrip(" ") for cell, name in pairs)


def _open_delimited(path: Path, reading: Reading, lacking: Lacking) -> Source:
    text = _text_of(path, reading)
    if suffix_of(path) not in FORMATS["csv"].suffixes and re.match(r"\s*(\[\s*)?\{", text.start()):
        return _open_json(path, reading, lacking)
    file = DelimitedFile(text, lacking, reading.has_header, reading.as_written or reading.keeps_cells)
    source = Source.of_rows(path, file.header, file.rows, reading, "line")
    source.separator = file.separator
    return source


def _text_of(path: Path, reading: Reading) -> TextFile:
    text = TextFile(path, reading.encoding)
    start = text.start().lstrip()
    if "\0" in start:
        raise UserError(f"{path} is not a text table: it holds NUL bytes. Save it as CSV, JSON, Parquet or xlsx.")
    if not start:
        raise UserError(f"{path} is empty.")
    if re.match(r"<(!doctype|html)", start, re.IGNORECASE):
        raise UserError(f"{path} is a web page, not data. The download probably failed; fetch it again.")
    if suffix_of(path) == ".arff" or re.match(r"(%.*\s+)*+@relation\s", start, re.IGNORECASE):
        raise UserError(f"{path} is in Weka's ARFF format, which cannot be read. Save it as CSV or Parquet.")
    return text


def _require_header(path: Path, reading: Reading) -> None:
    if not reading.has_header:
        raise UserError(f"{path} names its columns, as its format always does. Drop the option header.")


def _open_columnar(path: Path, reading: Reading, _: Lacking) -> Source:
    _require_header(path, reading)
    file = ColumnarFile(path)
    kinds = {column.name: pd.ArrowDtype(column.type).kind for column in file.schema}
    types = {name: _TYPES_BY_KIND[kind] for name, kind in kinds.items() if kind in _TYPES_BY_KIND}
    return Source(
        str(path),
        file.schema.names,
        lambda positions: map(Batch._make, file.batches(positions, reading.as_written)),
        class_names=file.class_names(),
        types=types | dict.fromkeys(file.categories(), "category"),
        schema=file.schema,
    )


def _open_xlsx(path: Path, reading: Reading, lacking: Lacking) -> Source:
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading {path.name}")
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        sheets = {}
        for sheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
            sheets[sheet.title] = [tuple(map(_unescaped, row)) for row in sheet.iter_rows(values_only=True)]
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError):
        raise UserError(f"{path} is a zip archive but not a readable xlsx file. Unpack or resave it.") from None

    def header_at(row: Sequence[object]) -> list[str]:
        return ["" if cell is None else str(cell) for cell in row] if reading.has_header else numbered_columns(len(row))

    candidates = [
        (lacking(header_at(row)), skip, title)
        for title, cells in sheets.items()
        for skip, row in enumerate(cells[:MAX_TITLE_ROWS])
        if any(cell not in (None, "") for cell in row)
    ]
    if not candidates:
        raise UserError(f"{path} is empty.")
    if len(fitting := sorted({title for lacks, _, title in candidates if not lacks})) > 1:
        raise UserError(f"{path}: the sheets {listing(fitting)} all have these columns. Save one by itself.")
    _, skip, title = min(candidates)
    header, start = header_at(sheets[title][skip]), skip + reading.has_header
    body = [[*row, *[None] * (len(header) - len(row))] for row in sheets[title][start:]]
    while body and all(cell is None for cell in body[-1]):  # formatting alone makes rows, far below the table
        body.pop()
    return Source.of_rows(path, header, lambda: enumerate(body, start + 1), reading)


def _unescaped(cell: object) -> object:
    """xlsx spells a control character as _x000D_ and so on, which openpyxl leaves as it is."""
    if not isinstance(cell, str):
        return cell
    return re.sub(r"_x(00[01][0-9A-Fa-f])_", lambda found: chr(int(found[1], 16)), cell)


def _open_json(path: Path, reading: Reading, lacking: Lacking) -> Source:
    """A document or JSON lines, with a column for each key. pyarrow refuses a key whose values differ in type."""
    text = _text_of(path, reading)
    _require_header(path, reading)
    first, *second = islice(filter(None, map(str.strip, text.lines(MAX_JSON_CHARACTERS))), 2)
    # In JSON lines, the first line closes a record or the second opens one; in an indented document neither does.
    is_lines = first.startswith("{") and any(first.endswith("}") or line.startswith("{") for line in second)
    in_document = [] if is_lines else _records_in(_parsed(text.whole(MAX_JSON_CHARACTERS), path, 1), lacking)
    unit = "line" if is_lines else "record"

    def records() -> Iterator[tuple[int, dict[str, object]]]:
        lines = ((number, _parsed(line, path, number)) for number, line in enumerate(text.lines(), 1) if line.strip())
        for number, record in lines if is_lines else enumerate(in_document, 1):
            if not isinstance(record, dict):
                raise UserError(f'{path}, {unit} {number}: expected an object such as {{"text": "..."}}.')
            yield number, record

    spellings: dict[str, None] = {}
    apart: set[str] = set()  # such as Id and id within one record, which are then two columns
    for count, (_, record) in enumerate(records(), 1):  # records may omit keys, so look ahead for the required ones
        spellings.update(dict.fromkeys(record))
        if len(uses := Counter(map(_key, record))) < len(record):
            apart.update(name for name in record if uses[_key(name)] > 1)
        may_stop = count % 1000 == 0 and not (reading.finds_every_key or reading.as_written)
        if may_stop and (count >= 100_000 or not lacking(list(spellings))):
            break
    first_spellings = {_key(spelling): spelling for spelling in reversed(spellings)}
    keys = {name: _key(name) for name in spellings if name in apart or first_spellings[_key(name)] == name}

    def rows() -> NumberedRows:
        for number, record in records():
            by_key = {_key(name): value for name, value in record.items()}
            yield number, [record.get(name) if name in apart else by_key.get(key) for name, key in keys.items()]

    return Source.of_rows(path, list(keys), rows, reading, unit)


def _key(name: str) -> str:
    return name.strip().casefold()


def _parsed(text: str, path: Path, line: int) -> object:
    if text.count("[") + text.count("{") > MAX_NESTING:
        brackets = re.sub(r'"(?:[^"\\]++|\\.)*+"|[^\[\]{}"]+|"', "", text)
        marks = np.frombuffer(brackets.encode(), np.uint8)
        if np.where(np.isin(marks, list(b"[{")), 1, -1).cumsum().max(initial=0) > MAX_NESTING:
            raise UserError(f"{path}, line {line}: nested past the limit of {MAX_NESTING} levels.")
    try:
        return json.loads(text.rstrip(), strict=False)
    except ValueError as error:
        where, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise UserError(f"{path}, line {where}: malformed JSON ({cause}). Correct or remove that line.") from None


def _records_in(document: Any, lacking: Lacking) -> list[object]:
    if not isinstance(document, dict) or not document:
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if lacking(list(document)):  # the records lie under some key
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        return lists[0] if len(lists) == 1 else [document]
    if all(isinstance(column, list) and len(column) == len(values[0]) for column in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(column, dict) for column in values):  # what pandas writes by default
        index = dict.fromkeys(chain.from_iterable(values))
        return [{name: column.get(i) for name, column in document.items()} for i in index]
    return [document]


class Format(NamedTuple):
    """A format with `signatures` is told by its first bytes, and any other by its suffix."""

    suffixes: tuple[str, ...]
    open: Callable[[Path, Reading, Lacking], Source]
    signatures: tuple[bytes, ...] = ()


FORMATS = {
    "csv": Format((".csv", ".tsv"), _open_delimited),
    "json": Format((".json", ".jsonl", ".ndjson"), _open_json),
    "parquet": Format((".parquet",), _open_columnar, (PARQUET,)),
    "arrow": Format((".arrow", ".feather"), _open_columnar, (FEATHER, ARROW_STREAM)),
    "xlsx": Format((".xlsx",), _open_xlsx, (b"PK\x03\x04",)),
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_source(path: Path, reading: Reading, lacking: Lacking) -> Source:
    """A file of no known format is read as text."""
    with open_bytes(path) as file:
        start = file.read(16)
    if start.startswith(_PICKLES):
        raise UserError(f"{path} is a pickle, which could run code and is never loaded. Save it as Parquet or CSV.")
    by_content = [one for one in FORMATS.values() if start.startswith(one.signatures)]
    by_name = [one for one in FORMATS.values() if not one.signatures and suffix_of(path) in one.suffixes]
    return [*by_content, *by_name, FORMATS["csv"]][0].open(path, reading, lacking)
