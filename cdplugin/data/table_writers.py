"""Writing a table of any length, some rows at a time, in the format that its file's name asks for."""

import base64
import csv
import gzip
import io
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.records import cell_text
from cdplugin.data.writing import atomic, is_formula, with_nulls

Rows = Sequence[Sequence[Any]]
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".tsv.gz", ".jsonl.gz", ".parquet")
_NULLABLE = {"int64": "Int64", "bool": "boolean"}  # or one empty cell would make pandas read floats or objects

log = logging.getLogger(__name__)


class WriteRows(Protocol):
    """For Parquet, `batch` may hold the first columns as Arrow has them, and `rows` then hold the others."""

    def __call__(self, rows: Rows, batch: Any = None) -> None: ...


def check_format_of(path: Path) -> None:
    if not path.name.lower().endswith(_SUFFIXES):
        raise UserError(f"The name {path.name} must end in one of {', '.join(_SUFFIXES)}.")


def format_of(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").rpartition(".")[2]


@contextmanager
def table_writer(path: Path, header: Sequence[str], types: Sequence[Any], schema: Any = None) -> Iterator[WriteRows]:
    """The file appears when the block ends well.

    For Parquet, `schema` may describe the first columns. `types` are Arrow's for the others, where None means text.
    """
    kind = format_of(path)
    with ExitStack() as stack:
        file: Any = stack.enter_context(atomic(path))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile(path.name, "wb", 6, file))
        if kind == "parquet":
            yield stack.enter_context(_parquet_writer(file, _distinct(header), types, schema))
        elif kind == "jsonl":
            yield _json_writer(file, _distinct(header))
        else:
            separator = "\t" if kind == "tsv" else ","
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
        if not is_formula(text):
            return text
        n_changed += 1
        return f"'{text}"

    def write(rows: Rows, batch: Any = None) -> None:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=separator).writerows([harmless(_text(cell)) for cell in row] for row in rows)
        file.write(buffer.getvalue().encode(errors="replace"))

    yield write
    if n_changed:
        log.warning(
            "%d cell(s) got a leading apostrophe, since a spreadsheet would run them as formulas. "
            "A .jsonl or .parquet file keeps them as they are.",
            n_changed,
        )


def _json_writer(file: IO[bytes], header: Sequence[str]) -> WriteRows:
    def write(rows: Rows, batch: Any = None) -> None:
        lines = "".join(_json(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        file.write(lines.encode(errors="backslashreplace"))  # half an emoji stays as JSON spells it

    return write


@contextmanager
def _parquet_writer(file: IO[bytes], header: Sequence[str], types: Sequence[Any], given: Any) -> Iterator[WriteRows]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def array(cells: Sequence[Any], kind: Any) -> Any:
        if kind is not None:
            return pa.array(cells, kind)
        return pa.array([None if cell is None else _text(cell).encode(errors="replace") for cell in cells], pa.string())

    def write(rows: Rows, batch: Any = None) -> None:
        columns = [*(batch.columns if batch is not None else ()), *map(array, zip(*rows, strict=True), types)]
        writer.write_batch(pa.record_batch(columns, schema=schema))

    fields = [*(given or ()), *(pa.field("", pa.string() if kind is None else kind) for kind in types)]
    fields = [field.with_name(name) for field, name in zip(fields, header, strict=True)]
    schema = pa.schema(fields, _metadata(given, fields[len(given) :]) if given else None)
    with pq.ParquetWriter(file, schema) as writer:
        yield write


def _metadata(given: Any, added: Sequence[Any]) -> dict[bytes, bytes]:
    """pandas keeps a frame's index and nullable types there."""
    metadata = dict(given.metadata or {})
    if frame := given.pandas_metadata:
        for field in added:
            if nullable := _NULLABLE.get(str(field.type)):
                described = {"pandas_type": str(field.type), "numpy_type": nullable, "metadata": None}
                frame["columns"].append({"name": field.name, "field_name": field.name, **described})
        if [level["pandas_type"] for level in frame.get("column_indexes", ())] != ["unicode"]:
            frame["column_indexes"] = []  # the new columns' names are not numbers or tuples
        metadata[b"pandas"] = json.dumps(frame).encode()
    return metadata
