"""Writing a table of any length, some rows at a time, in the format that its file's name asks for."""

import base64
import csv
import gzip
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.files.records import cell_text
from cdplugin.files.writing import atomic, protect, with_nulls

WriteRows = Callable[[Sequence[Sequence[Any]]], None]
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".tsv.gz", ".jsonl.gz", ".parquet")
_SIGNED_NUMBER = re.compile(r"[+-](\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

log = logging.getLogger(__name__)


def check_format_of(path: Path) -> None:
    if not path.name.lower().endswith(_SUFFIXES):
        raise UserError(f"The name {path.name} must end in one of {', '.join(_SUFFIXES)}.")


@contextmanager
def table_writer(path: Path, header: Sequence[str], types: Sequence[Any]) -> Iterator[WriteRows]:
    """The file appears when the block ends well. `types` are Arrow's for Parquet, where None means text."""
    name = path.name.lower()
    with ExitStack() as stack:
        file: Any = stack.enter_context(atomic(path))
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile(path.name, "wb", 6, file))
        if name.endswith(".parquet"):
            yield stack.enter_context(_parquet_writer(file, _distinct(header), types))
        elif name.removesuffix(".gz").endswith(".jsonl"):
            yield _json_writer(file, _distinct(header))
        else:
            separator = "\t" if name.removesuffix(".gz").endswith(".tsv") else ","
            write = stack.enter_context(_delimited_writer(file, separator))
            write([header])
            yield write


def _distinct(header: Sequence[str]) -> list[str]:
    """Where a name is a key, its second use gets a suffix, as in pandas."""
    return [f"{name}.{n}" if (n := header[:i].count(name)) else name for i, name in enumerate(header)]


def _plain(value: Any) -> Any:
    """For what JSON cannot hold."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _json(value: Any) -> str:
    return json.dumps(with_nulls(value), ensure_ascii=False, default=_plain)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return _plain(value)
    return _json(value) if isinstance(value, dict | list) else cell_text(value)


@contextmanager
def _delimited_writer(file: IO[bytes], separator: str) -> Iterator[WriteRows]:
    n_changed = 0

    def harmless(text: str) -> str:
        nonlocal n_changed
        written = text if _SIGNED_NUMBER.fullmatch(text) else protect(text)
        n_changed += written != text
        return written

    def write(rows: Sequence[Sequence[Any]]) -> None:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=separator).writerows([harmless(_text(cell)) for cell in row] for row in rows)
        file.write(buffer.getvalue().encode(errors="replace"))

    yield write
    if n_changed:
        log.warning(
            "%d cell(s) got a leading apostrophe, so that no spreadsheet runs them. "
            "A .jsonl or .parquet file keeps them as they are.",
            n_changed,
        )


def _json_writer(file: IO[bytes], header: Sequence[str]) -> WriteRows:
    def write(rows: Sequence[Sequence[Any]]) -> None:
        lines = "".join(_json(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        file.write(lines.encode(errors="backslashreplace"))  # half an emoji stays as JSON spells it

    return write


@contextmanager
def _parquet_writer(file: IO[bytes], header: Sequence[str], types: Sequence[Any]) -> Iterator[WriteRows]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def array(cells: Sequence[Any], kind: Any) -> Any:
        if kind is not None:
            return pa.array(cells, kind)
        return pa.array([None if cell is None else _text(cell).encode(errors="replace") for cell in cells], pa.string())

    def write(rows: Sequence[Sequence[Any]]) -> None:
        writer.write_batch(pa.record_batch(list(map(array, zip(*rows, strict=True), types)), schema=schema))

    schema = pa.schema(
        [(name, pa.string() if kind is None else kind) for name, kind in zip(header, types, strict=True)]
    )
    with pq.ParquetWriter(file, schema) as writer:
        yield write
