"""A model's predictions for a file of any size, which is read and written some rows at a time."""

import base64
import csv
import gzip
import io
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from cdplugin.core.errors import UserError, listing
from cdplugin.core.global_state import restored_import_path
from cdplugin.data.examples import Chunk, chunks
from cdplugin.data.formats import Cells, as_python
from cdplugin.data.kinds import IMAGE
from cdplugin.data.spec import TableSpec
from cdplugin.data.spellings import cell_text, folded
from cdplugin.data.writing import atomic, claim_outputs, is_formula
from cdplugin.predictors.base import Predictor
from cdplugin.predictors.classes import matched_answers
from cdplugin.predictors.kinds import load_run, predictor_for
from cdplugin.predictors.mixes import Sample
from cdplugin.predictors.run import Run

Write = Callable[[Sequence[Cells]], None]  # takes some rows, as columns
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".csv.gz", ".tsv.gz", ".jsonl.gz", ".parquet")
_MOST_NAMED = 3
_FOOTER = re.compile(r" *((grand |sub)?totals?|sum):? *|```", re.IGNORECASE)
_NULLABLE = {"int64": "Int64", "bool": "boolean"}  # or one empty cell would make pandas read floats or objects

log = logging.getLogger(__name__)


@restored_import_path()
def predict_file(
    model: object, data: Path, out: Path, overwrite: bool, adapt: bool = False, base: object = None, **options: object
) -> int:
    """Writes every row and column of `data` to `out`, with the predictions, and returns the number of rows.

    `options` are text, image, encoding and header.
    """
    if not out.name.lower().endswith(_SUFFIXES):
        raise UserError(f"The name {out.name} must end in one of {', '.join(_SUFFIXES)}.")
    claim_outputs([out], inputs=[data], overwrite=overwrite)
    if (adapt or base) and not Run.takes(model):
        raise UserError(f"--adapt and --base are for a finished run, and {model} is none. A repair makes one of it.")
    predictor = load_run(str(model), base=base) if base else predictor_for(model)
    if adapt and isinstance(predictor, Run):
        predictor = predictor.adapted_to(sample_of(predictor, data, **options))
    spec, first, stream = _opened(predictor, data, options)

    out_format = out.name.lower().removesuffix(".gz").rpartition(".")[2]
    # From Arrow to Parquet no cell passes through Python, which would lose the order of categories and more.
    header, schema = first.source.header, first.source.schema if out_format == "parquet" else None
    classes = predictor.class_names if out_format in ("csv", "tsv") else list(predictor.classes or ())
    label_type = pa.array(classes or [""]).type
    types = [*(schema.types if schema else [pa.string()] * len(header)), label_type, *[pa.float64()] * len(classes)]
    names = [*header, *_new_names(header, predictor.class_names)]
    n_rows, n_failed, failures = 0, 0, list[str]()
    with _writer(out, out_format, names, types, schema) as write, tqdm(unit=" rows", disable=None, leave=False) as bar:
        for chunk in chain([first], stream):
            faults = _faults(chunk, [] if schema else chunk.batch.rows(), spec.header)
            write([*_columns_of(chunk, header, schema), *_predicted(predictor, classes, chunk, faults)])
            failures = _with_first_failures(failures, chunk, faults)
            n_rows, n_failed = n_rows + len(faults), n_failed + int((faults != "").sum())
            bar.update(len(faults))
        if n_failed == n_rows:
            raise UserError(f"{data} has no row to predict. {' '.join(failures)}")
    if n_failed:
        log.warning("%d of %d rows are kept without a prediction. %s", n_failed, n_rows, " ".join(failures))
    return n_rows


def sample_of(run: Run, data: Path, **options: object) -> Sample:
    """Of the rows that `predict_file` would predict."""
    sample, (spec, first, stream) = Sample(run.groups), _opened(run, data, options)
    n_rows, failures = 0, list[str]()

    def readings(chunk: Chunk, faults: np.ndarray, is_drawn: np.ndarray) -> np.ndarray:
        own = np.where(is_drawn, "", "it is not drawn.").astype(object)
        found = run.for_rows(lambda: chunk.table.only(own == "")).readings_of(_inputs(chunk, own))
        faults[is_drawn] = own[is_drawn]
        return found

    for chunk in chain([first], stream):
        faults = _faults(chunk, [] if chunk.source.schema else chunk.batch.rows(), spec.header)
        sample.add(faults == "", partial(readings, chunk, faults))
        n_rows, failures = n_rows + len(faults), _with_first_failures(failures, chunk, faults)
    if failures:
        log.warning("%d of %d rows do not count for the mix. %s", n_rows - sample.n_rows, n_rows, " ".join(failures))
    return sample


def _with_first_failures(failures: list[str], chunk: Chunk, faults: np.ndarray) -> list[str]:
    failed = np.flatnonzero(faults != "")[: _MOST_NAMED - len(failures)]
    return [*failures, *(f"{chunk.table.where(row)}: {faults[row]}" for row in failed)]


def _opened(predictor: Predictor, data: Path, options: dict[str, object]) -> tuple[TableSpec, Chunk, Iterator[Chunk]]:
    """With the first chunk, and the others."""
    spec = TableSpec.of(data, **{"header": predictor.has_header or "text" in options or "image" in options} | options)
    stream = chunks(spec, predictor.inputs)
    if (first := next(stream, None)) is None:
        raise UserError(f"{data} has no row to predict.")
    predictor.expect(first.inputs.kind)
    return spec, first, stream


def _faults(chunk: Chunk, rows: Sequence[Sequence[object]], has_header: bool) -> np.ndarray:
    """For each row, why it gets no prediction, or ""."""
    faults = chunk.inputs.faults(chunk.table)
    for row, (first, *others) in enumerate(rows):
        if isinstance(first, str) and _FOOTER.fullmatch(first) and not all(map(cell_text, others)):
            faults[row] = "it is a total or a footer."
        elif has_header and chunk.source.repeats_header(rows[row]):
            faults[row] = "it repeats the header."
    return faults


def _inputs(chunk: Chunk, faults: np.ndarray) -> Iterator[Any]:
    """Of the rows without a fault. An image that cannot be read is added to `faults`."""
    usable, kind = chunk.table.only(faults == ""), chunk.inputs.kind
    if not len(usable):
        return
    cells = usable.values(chunk.inputs.columns[0]) if kind is IMAGE else chunk.inputs.cells(usable)
    for row, cell in zip(usable.positions, cells, strict=True):
        try:
            yield kind.load(IMAGE.cell_of(cell, usable.origins[0].folder) if kind is IMAGE else cell)
        except UserError as error:
            faults[row] = str(error)


def _predicted(predictor: Predictor, classes: Sequence[object], chunk: Chunk, faults: np.ndarray) -> list[pa.Array]:
    """The label and the probability of each class."""
    found = matched_answers(predictor.for_rows(lambda: chunk.table.only(faults == "")), _inputs(chunk, faults))
    label_of = dict(zip(predictor.class_names, classes, strict=True))
    labels = pa.array([label_of.get(name, name) for name in found.labels.values])
    scores = pd.DataFrame(found.probabilities, range(len(found.pred)), found.labels.values, float)
    columns = [labels.take(found.pred), *map(pa.array, scores.reindex(columns=predictor.class_names).to_numpy().T)]
    places = pa.array(np.cumsum(faults == "") - 1, mask=faults != "")
    return [column.take(places) for column in columns]


def _new_names(header: Sequence[str], classes: Sequence[str]) -> list[str]:
    """pred and p_CLASS, or pred_2 and so on where the file has those already."""
    plain = names = ["pred", *(f"p_{name}" for name in classes)]
    taken, number = set(map(folded, header)), 1
    while not taken.isdisjoint(map(folded, names)):
        number += 1
        names = [f"{name}_{number}" for name in plain]
    if number > 1:
        log.warning("The file has a column pred or p_CLASS already, so the new ones are %s.", listing(names, 3))
    return names


def _columns_of(chunk: Chunk, header: list[str], schema: pa.Schema | None) -> list[Cells]:
    """In the order and with the types of the first file, of which the chunk's may be a further shard."""
    own = chunk.source.header
    if own != header and (sorted(own) != sorted(header) or len(set(own)) < len(own)):
        raise UserError(f"{chunk.source.name} has other columns than the first file. Predict it by itself.")
    order = range(len(own)) if own == header else map(own.index, header)
    columns: list[Any] = [chunk.batch.columns[position] for position in order]
    try:
        return [cells.cast(kind) for cells, kind in zip(columns, schema.types, strict=True)] if schema else columns
    except pa.ArrowException:
        raise UserError(f"{chunk.source.name} has other types than the first file. Predict it by itself.") from None


@contextmanager
def _writer(
    path: Path, out_format: str, header: list[str], types: list[pa.DataType], given: pa.Schema | None
) -> Iterator[Write]:
    """The file appears when the block ends well. `given` is the schema of a source whose index Parquet keeps."""
    # Where a name is a key, its second use gets a suffix, as in pandas.
    keys = [f"{name}.{n}" if (n := header[:i].count(name)) else name for i, name in enumerate(header)]
    with ExitStack() as stack:
        file: Any = stack.enter_context(atomic(path))
        if path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.GzipFile(path.name, "wb", 6, file))
        if out_format == "parquet":
            parquet = stack.enter_context(pq.ParquetWriter(file, _schema(keys, types, given)))
            yield lambda columns: parquet.write(pa.record_batch(list(map(_as_arrow, columns)), schema=parquet.schema))
        elif out_format == "jsonl":
            yield lambda columns: file.write(_json_lines(keys, columns))
        else:
            yield stack.enter_context(_delimited_writer(file, "\t" if out_format == "tsv" else ",", header))


@contextmanager
def _delimited_writer(file: IO[bytes], separator: str, header: Sequence[str]) -> Iterator[Write]:
    n_guarded = 0

    def guarded(text: str) -> str:
        nonlocal n_guarded
        if not is_formula(text):
            return text
        n_guarded += 1
        return f"'{text}"

    def write(columns: Sequence[Cells]) -> None:
        buffer, rows = io.StringIO(), zip(*map(as_python, columns), strict=True)
        csv.writer(buffer, delimiter=separator).writerows([guarded(_text(cell)) for cell in row] for row in rows)
        file.write(buffer.getvalue().encode(errors="replace"))

    write([[name] for name in header])
    yield write
    if n_guarded:
        log.warning(
            "%d cell(s) got a leading apostrophe, since a spreadsheet would run them as formulas. "
            "A .jsonl or .parquet file keeps them as they are.",
            n_guarded,
        )


def _json_lines(keys: Sequence[str], columns: Sequence[Cells]) -> bytes:
    rows = (dict(zip(keys, row, strict=True)) for row in zip(*map(as_python, columns), strict=True))
    return "".join(f"{_json(row)}\n" for row in rows).encode(errors="backslashreplace")  # for half an emoji


def _schema(keys: Sequence[str], types: Sequence[pa.DataType], given: pa.Schema | None) -> pa.Schema:
    if given is None:
        return pa.schema(zip(keys, types, strict=True))
    added, metadata = list(map(pa.field, keys, types))[len(given) :], dict(given.metadata or {})
    if frame := given.pandas_metadata:  # pandas keeps a frame's index and nullable types there
        if nullable := _NULLABLE.get(str(added[0].type)):
            described = {"pandas_type": str(added[0].type), "numpy_type": nullable, "metadata": None}
            frame["columns"].append({"name": added[0].name, "field_name": added[0].name, **described})
        if [level["pandas_type"] for level in frame.get("column_indexes", ())] != ["unicode"]:
            frame["column_indexes"] = []  # the new columns' names are not numbers or tuples
        metadata[b"pandas"] = json.dumps(frame).encode()
    return pa.schema([*(field.with_name(key) for field, key in zip(given, keys, strict=False)), *added], metadata)


def _as_arrow(cells: Cells) -> pa.Array:
    """Parquet holds the cells of other formats as text."""
    if isinstance(cells, pa.Array):
        return cells
    return pa.array([None if cell is None else _text(cell).encode(errors="replace") for cell in cells], pa.string())


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return _json(value) if isinstance(value, dict | list) else cell_text(value)


def _json(value: object) -> str:
    def plain(one: object) -> object:
        return one.tolist() if isinstance(one, np.ndarray | np.generic) else _text(one)

    text = json.dumps(value, ensure_ascii=False, default=plain)
    if "NaN" in text or "Infinity" in text:  # which JSON lacks
        return json.dumps(json.loads(text, parse_constant=lambda _: None), ensure_ascii=False)
    return text
