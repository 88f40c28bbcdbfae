"""Parquet, of which only the wanted columns are unpacked."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cdplugin.core.errors import UserError
from cdplugin.files.text import check_unpacked_size

_BATCH_ROWS = 1024


class ParquetRows:
    """Numbered rows. A cell outside `wanted`, the positions of the columns to read, is None."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            # A value that is repeated is then held once, so its size is known before it is spelt out.
            strings = [
                field.name for field in pq.read_schema(path) if _is_text(field.type) or pa.types.is_binary(field.type)
            ]
            self._file = pq.ParquetFile(path, read_dictionary=strings)
        except (pa.ArrowException, OSError):
            raise self._damaged() from None
        self.header: list[str] = self._file.schema_arrow.names

    def __call__(self, wanted: Sequence[int]) -> Iterator[tuple[int, list[Any]]]:
        names = list(dict.fromkeys(self.header[i] for i in wanted))
        self._check_stored_size(names)
        number = unpacked = 0
        for batch in self._batches(names):
            unpacked += sum(map(_spelt_out_size, batch.columns))
            check_unpacked_size(self._path, unpacked)
            columns = {name: _values(batch[name]) for name in names}
            has_content = _has_content(batch)
            for i in range(batch.num_rows):
                number += 1
                cells = [columns[name][i] if name in columns else None for name in self.header]
                if not has_content[i] and self._rows_with_content[number - 1]:
                    cells.append("other cells")  # or it would be skipped as a blank row
                yield number, cells

    @cached_property
    def _rows_with_content(self) -> np.ndarray:
        self._check_stored_size(self.header)
        return np.concatenate([_has_content(batch) for batch in self._batches(None)])

    def _batches(self, names: list[str] | None) -> Iterator[Any]:
        try:
            yield from self._file.iter_batches(_BATCH_ROWS, columns=names)
        except (pa.ArrowException, OSError):
            raise self._damaged() from None

    def _check_stored_size(self, names: Sequence[str]) -> None:
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        chunks = (group.column(i) for group in groups for i in range(group.num_columns))
        own = (c for c in chunks if c.path_in_schema in names or c.path_in_schema.partition(".")[0] in names)
        check_unpacked_size(self._path, sum(chunk.total_uncompressed_size for chunk in own))

    def _damaged(self) -> UserError:
        return UserError(f"{self._path} is a damaged or gzipped Parquet file. Save it again, without gzip.")


def _is_text(kind: Any) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _spelt_out_size(column: Any) -> int:
    if not pa.types.is_dictionary(column.type):
        return column.nbytes
    return pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0


def _values(column: Any) -> list[Any]:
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
