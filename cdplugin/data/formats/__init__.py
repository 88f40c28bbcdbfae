"""Tells a table's format from its content, and opens it."""

import io
import re
import zipfile
from pathlib import Path
from typing import Any

from cdplugin.core.errors import UserError, import_extra, listing
from cdplugin.data.formats.delimited import open_delimited
from cdplugin.data.formats.json_records import open_json
from cdplugin.data.formats.source import MAX_TITLE_ROWS, Lacking, Reading, Source, numbered_columns
from cdplugin.data.text_files import TextFile, check_unpacked_size, open_bytes

_COLUMNAR = (b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff")  # Parquet, Feather, and the Arrow stream of Hugging Face
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95")


def open_source(path: Path, lacking: Lacking, reading: Reading) -> Source:
    with open_bytes(path) as file:
        magic = file.read(8)
    if magic.startswith(_PICKLES):
        raise UserError(f"{path} is a pickle, which could run code and is never loaded. Save it as Parquet or CSV.")
    if magic.startswith(_COLUMNAR):
        from cdplugin.data.formats.columnar import open_columnar

        _require_header(path, reading)
        return open_columnar(path, magic)
    if magic.startswith(b"PK\x03\x04"):
        return _xlsx(path, lacking, reading.has_header)

    text = TextFile(path, reading.encoding)
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    start = text.start().lstrip()
    if "\0" in start:
        raise UserError(f"{path} is not a text table: it holds NUL bytes. Save it as CSV, JSON, Parquet or xlsx.")
    if not start:
        raise UserError(f"{path} is empty.")
    if re.match(r"<(!doctype|html)", start, re.IGNORECASE):
        raise UserError(f"{path} is a web page, not data. The download probably failed; fetch it again.")
    if ".arff" in suffixes or re.match(r"(%.*\s+)*+@relation\s", start, re.IGNORECASE):
        raise UserError(f"{path} is in Weka's ARFF format, which cannot be read. Save it as CSV or Parquet.")
    looks_like_json = bool(re.match(r"(\[\s*)?\{", start)) and not suffixes & {".csv", ".tsv"}
    if looks_like_json or suffixes & {".json", ".jsonl", ".ndjson"}:
        _require_header(path, reading)
        return open_json(text, start, lacking, reading.finds_every_key)
    return open_delimited(text, lacking, reading.has_header)


def _require_header(path: Path, reading: Reading) -> None:
    if not reading.has_header:
        raise UserError(f"{path} names its columns, as its format always does. Drop the option header.")


def _xlsx(path: Path, lacking: Lacking, has_header: bool) -> Source:
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading {path.name}")
    try:
        with zipfile.ZipFile(path) as archive:
            check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some writers record a wrong size, which would cut rows off
            sheets[sheet.title] = [tuple(map(_unescaped, row)) for row in sheet.iter_rows(values_only=True)]
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError):
        raise UserError(f"{path} is a zip archive but not a readable xlsx file. Unpack or resave it.") from None

    def header_at(row: tuple[Any, ...]) -> list[str]:
        return ["" if cell is None else str(cell) for cell in row] if has_header else numbered_columns(len(row))

    candidates = [
        (lacking(header_at(row)), skip, title, header_at(row))
        for title, cells in sheets.items()
        for skip, row in enumerate(cells[:MAX_TITLE_ROWS])
        if any(cell not in (None, "") for cell in row)
    ]
    if not candidates:
        raise UserError(f"{path} is empty.")
    fitting = sorted({title for lacks, _, title, _ in candidates if not lacks})
    if len(fitting) > 1:
        raise UserError(f"{path}: the sheets {listing(fitting)} all have these columns. Save one by itself.")
    _, skip, title, header = min(candidates)
    start = skip + 1 if has_header else 0
    body = sheets[title][start:]
    while body and all(cell is None for cell in body[-1]):  # formatting alone makes rows, far below the table
        body.pop()
    rows = ((number, [*row, *[None] * (len(header) - len(row))]) for number, row in enumerate(body, start + 1))
    return Source(str(path), header, lambda _: rows, may_lack_header=has_header)


def _unescaped(cell: Any) -> Any:
    """xlsx spells a control character as _x000D_ and so on, which openpyxl leaves as it is."""
    return _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), cell) if isinstance(cell, str) else cell
