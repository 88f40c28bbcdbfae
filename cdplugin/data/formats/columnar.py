"""Parquet and Arrow, of which only the wanted columns are spelt out."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdplugin.core.errors import UserError
from cdplugin.data.formats.source import ColumnType, Source
from cdplugin.data.text_files import check_unpacked_size

_BATCH_ROWS = 1024
_LONG_CHUNK_BYTES = 8 * 2**20


def open_columnar(path: Path, magic: bytes) -> Source:
    with _naming_damage(path):
        rows = _ParquetRows(path) if magic.startswith(b"PAR1") else _ArrowRows(path, magic.startswith(b"ARROW1"))
    schema = rows.schema
    described: dict[str, Any] = {"class_names": _class_names(schema), "schema": schema, "types": _types(schema)}
    return Source(str(path), schema.names, rows, batches=lambda: rows.checked_batches(schema.names), **described)


class _Rows(ABC):
    """Numbered rows. A cell outside `wanted`, the positions of the columns to read, is None."""

    def __init__(self, path: Path, schema: Any) -> None:
        self.path, self.schema = path, schema

    @abstractmethod
    def batches(self, names: list[str]) -> Iterator[Any]:
        """Arrow's record batches of these columns."""

    def checked_batches(self, names: list[str]) -> Iterator[Any]:
        unpacked = 0
        with _naming_damage(self.path):
            for batch in self.batches(names):
                unpacked += sum(map(_spelt_out_size, batch.columns))
                check_unpacked_size(self.path, unpacked)
                yield batch

    def __call__(self, wanted: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        header = self.schema.names
        names = list(dict.fromkeys(header[i] for i in wanted))
        number = 0
        with _naming_damage(self.path):
            for batch in self.checked_batches(names):
                columns = [_values(batch, header, i) if header[i] in names else None for i in range(len(header))]
                has_content = _has_content(batch)
                for i in range(batch.num_rows):
                    number += 1
                    cells = [None if column is None else column[i] for column in columns]
                    if not has_content[i] and None in columns and self._rows_with_content[number - 1]:
                        cells.append("other cells")  # or it would be skipped as a blank row
                    yield number, cells

    @cached_property
    def _rows_with_content(self) -> np.ndarray:
        return np.concatenate([_has_content(batch) for batch in self.batches(self.schema.names)])


class _ParquetRows(_Rows):
    """Only the wanted columns are unpacked."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, pq.read_schema(path))
        metadata = pq.read_metadata(path)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        # As a dictionary, a value that is repeated is held once, so its size is known before it is spelt out.
        # But that dictionary keeps every value that it has met, which does not suit a long column of distinct ones.
        distinct = {chunk.path_in_schema for chunk in self._chunks if _is_long_and_distinct(chunk)}
        strings = {field.name for field in self.schema if _is_text(field.type) or pa.types.is_binary(field.type)}
        self._file = pq.ParquetFile(path, read_dictionary=list(strings - distinct), buffer_size=2**20, pre_buffer=False)

    def batches(self, names: list[str]) -> Iterator[Any]:
        own = (c for c in self._chunks if c.path_in_schema in names or c.path_in_schema.partition(".")[0] in names)
        check_unpacked_size(self.path, sum(chunk.total_uncompressed_size for chunk in own))
        return self._file.iter_batches(_BATCH_ROWS, columns=names)


class _ArrowRows(_Rows):
    """A Feather file, or the stream in which Hugging Face saves a dataset."""

    def __init__(self, path: Path, is_feather: bool) -> None:
        self._open = pa.ipc.open_file if is_feather else pa.ipc.open_stream
        self._is_feather = is_feather
        with pa.OSFile(str(path)) as file:
            super().__init__(path, self._open(file).schema)

    def batches(self, names: list[str]) -> Iterator[Any]:
        fields = [i for i, name in enumerate(self.schema.names) if name in names]
        with pa.OSFile(str(self.path)) as file:
            reader = self._open(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if self._is_feather else reader:
                batch.validate(full=True)
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    yield batch.slice(start, _BATCH_ROWS)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError):
        raise UserError(f"{path} is a damaged or gzipped Parquet or Arrow file. Save it again, without gzip.") from None


def _is_long_and_distinct(chunk: Any) -> bool:
    in_dictionary = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    return chunk.total_uncompressed_size > _LONG_CHUNK_BYTES and 2 * in_dictionary < chunk.total_compressed_size


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face stores a class as a number, and the names in the schema."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        classes = {name: one for name, one in features.items() if isinstance(one, dict) and "names" in one}
        return {name: list(map(str, one["names"])) for name, one in classes.items() if one["_type"] == "ClassLabel"}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def _types(schema: Any) -> dict[str, ColumnType]:
    tests: dict[ColumnType, Any] = {
        "category": pa.types.is_dictionary,
        "text": _is_text,
        "integer": pa.types.is_integer,
        "number": pa.types.is_floating,
        "boolean": pa.types.is_boolean,
        "time": lambda kind: pa.types.is_timestamp(kind) or pa.types.is_date(kind),
    }
    found = {field.name: name for field in schema for name, test in tests.items() if test(field.type)}
    for column in (schema.pandas_metadata or {}).get("columns", ()):  # Parquet forgets a category of numbers
        if column["pandas_type"] == "categorical":
            found[column["field_name"]] = "category"
    return found


def _is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _spelt_out_size(column: Any) -> int:
    if not pa.types.is_dictionary(column.type) or pa.types.is_primitive(column.type.value_type):
        return column.nbytes
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _values(batch: Any, header: list[str], position: int) -> list[Any]:
    name = header[position]
    column = batch.column(batch.schema.get_all_field_indices(name)[header[:position].count(name)])  # names may repeat
    return (column.dictionary_decode() if pa.types.is_dictionary(column.type) else column).to_pylist()


def _has_content(batch: Any) -> np.ndarray:
    def filled(column: Any) -> Any:
        if pa.types.is_dictionary(column.type):
            return filled(column.dictionary).take(column.indices).fill_null(False)
        if _is_text(column.type):
            return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)
        return pc.invert(column.is_null(nan_is_null=True))

    found = np.zeros(batch.num_rows, bool)
    for column in batch.columns:
        found |= filled(column).to_numpy(zero_copy_only=False)
    return found
