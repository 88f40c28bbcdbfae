"""Parquet and Arrow files, of which only the wanted columns are unpacked."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdplugin.core.errors import UserError
from cdplugin.data.text_files import check_unpacked_size

PARQUET, FEATHER, ARROW_STREAM = b"PAR1", b"ARROW1\0", b"\xff\xff\xff\xff"  # how such files begin
BATCH_ROWS = 1024
_LONG_CHUNK_BYTES = 8 * 2**20


class ColumnarFile:
    """Parquet, Feather, or the stream in which Hugging Face saves a dataset."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._naming_damage(), pa.OSFile(str(path)) as file:
            start = file.read(8)
            file.seek(0)
            self._is_parquet, self._is_feather = start.startswith(PARQUET), start.startswith(FEATHER)
            self._open_arrow = pa.ipc.open_file if self._is_feather else pa.ipc.open_stream
            self.schema = pq.read_schema(path) if self._is_parquet else self._open_arrow(file).schema

    def batches(self, positions: Sequence[int], keeps_blanks: bool) -> Iterator[tuple[list[int], dict[int, pa.Array]]]:
        """The rows' numbers, and their columns at these positions."""
        header, start, unpacked = self.schema.names, 0, 0
        occurrence = {i: header[:i].count(header[i]) for i in sorted(positions)}  # names may repeat
        for batch in self._record_batches(list(dict.fromkeys(header[i] for i in occurrence))):
            unpacked += sum(map(_spelt_out_size, batch.columns))
            check_unpacked_size(self.path, unpacked)
            rows, start = start + np.arange(len(batch)), start + len(batch)
            if not keeps_blanks and not _has_content(batch).all():
                batch, rows = batch.filter(self._rows_with_content[rows]), rows[self._rows_with_content[rows]]
            places = batch.schema.get_all_field_indices
            yield (rows + 1).tolist(), {i: batch.column(places(header[i])[n]) for i, n in occurrence.items()}

    def class_names(self) -> dict[str, list[str]]:
        """Hugging Face stores a class as a number, and the names in the schema."""
        try:
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            classes = {name: one for name, one in features.items() if isinstance(one, dict) and "names" in one}
            return {name: list(map(str, one["names"])) for name, one in classes.items() if one["_type"] == "ClassLabel"}
        except (TypeError, KeyError, ValueError, AttributeError):
            return {}

    def categories(self) -> list[str]:
        """Parquet forgets a category of numbers, but pandas leaves a note of it."""
        notes = (self.schema.pandas_metadata or {}).get("columns", ())
        noted = [column["field_name"] for column in notes if column["pandas_type"] == "categorical"]
        return noted + [field.name for field in self.schema if pa.types.is_dictionary(field.type)]

    @cached_property
    def _rows_with_content(self) -> np.ndarray:
        return np.concatenate(list(map(_has_content, self._record_batches(self.schema.names))))

    def _record_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        with self._naming_damage():
            yield from self._of_parquet(names) if self._is_parquet else self._of_arrow(names)

    def _of_parquet(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        metadata, wanted = pq.read_metadata(self.path), set(names)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        chunks = [group.column(i) for group in groups for i in range(group.num_columns)]
        chunks = [one for one in chunks if {one.path_in_schema, one.path_in_schema.partition(".")[0]} & wanted]
        check_unpacked_size(self.path, sum(chunk.total_uncompressed_size for chunk in chunks))
        # As a dictionary, a value that is repeated is held once, so its size is known before it is spelt out.
        # But that dictionary keeps every value that it has met, which does not suit a long column of distinct ones.
        distinct = {chunk.path_in_schema for chunk in chunks if _is_long_and_distinct(chunk)}
        strings = {field.name for field in self.schema if _are_strings(field.type)}
        file = pq.ParquetFile(self.path, read_dictionary=list(strings - distinct), buffer_size=2**20, pre_buffer=False)
        return file.iter_batches(BATCH_ROWS, columns=names)

    def _of_arrow(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        fields = [i for i, name in enumerate(self.schema.names) if name in names]
        with pa.OSFile(str(self.path)) as file:
            reader = self._open_arrow(file, options=pa.ipc.IpcReadOptions(included_fields=fields))
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if self._is_feather else reader:
                batch.validate(full=True)
                batch = pa.record_batch(list(map(_without_views, batch.columns)), batch.schema.names)
                yield from (batch.slice(start, BATCH_ROWS) for start in range(0, len(batch), BATCH_ROWS))

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, TypeError):  # the last from pandas' own types
            message = f"{self.path} is a damaged or gzipped Parquet or Arrow file. Save it again, without gzip."
            raise UserError(message) from None


def _is_long_and_distinct(chunk: pq.ColumnChunkMetaData) -> bool:
    in_dictionary = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    return chunk.total_uncompressed_size > _LONG_CHUNK_BYTES and 2 * in_dictionary < chunk.total_compressed_size


def _without_views(column: pa.Array) -> pa.Array:
    """Polars saves texts as views, from which Arrow cannot take rows."""
    if pa.types.is_dictionary(column.type):
        values = _without_views(column.dictionary)
        return pa.DictionaryArray.from_arrays(column.indices, values, ordered=column.type.ordered)
    return column.cast(pa.large_string()) if str(column.type) == "string_view" else column


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _are_strings(kind: pa.DataType) -> bool:
    return _is_text(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _spelt_out_size(column: pa.Array) -> int:
    if not pa.types.is_dictionary(column.type) or not _are_strings(column.type.value_type):
        return column.nbytes
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _has_content(batch: pa.RecordBatch) -> np.ndarray:
    def filled(column: pa.Array) -> pa.Array:
        if pa.types.is_dictionary(column.type):
            return filled(column.dictionary).take(column.indices).fill_null(False)
        if _is_text(column.type):
            return pc.not_equal(pc.utf8_trim_whitespace(column), "").fill_null(False)
        return pc.invert(column.is_null(nan_is_null=True))

    found = np.zeros(len(batch), bool)
    for column in batch.columns:
        if not found.all():
            found |= filled(column).to_numpy(zero_copy_only=False)
    return found
