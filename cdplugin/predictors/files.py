"""A run's predictions for a file of any size, some rows at a time."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from cdplugin.core.errors import UserError, listing
from cdplugin.data.examples import text_cells, text_columns
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.formats.source import Reading
from cdplugin.data.images import load_image
from cdplugin.data.kinds import FEATURES, IMAGE
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.records import Records, Wanted, folded
from cdplugin.data.table_writers import format_of, table_writer
from cdplugin.data.tables import Table
from cdplugin.predictors.run import Run

_IMAGES_AT_ONCE, _OTHERS_AT_ONCE = 128, 2048
_MOST_NAMED = 3
_FORMS = {"number": "plain number, such as 1453.3", "time": "date such as 2024-01-31"}
_FOOTER = re.compile(r" *((grand |sub)?totals?|sum):? *|```", re.IGNORECASE)
_Row = tuple[int, list[Any], Sequence[Any]]  # its number, its inputs, and all its cells

log = logging.getLogger(__name__)


def predict_file(run: Run, data: Path, out: Path, column: str | None, reading: Reading) -> int:
    """Writes every row and column of `data` to `out`, with the predictions. Returns the number of rows.

    `column` replaces the input column that the run was trained on.
    """
    parts = parts_of(data, every_file=True)
    wanted = _wanted_columns(run, parts[0], column, reading)
    opened = (_open(run, part, wanted, reading) for part in parts)
    first = next(opened)
    header, out_format = first.source.header, format_of(out)
    schema = first.source.schema if out_format == "parquet" else None
    labels = run.class_names if out_format in ("csv", "tsv") else run.classes
    types = [*([] if schema else [None] * len(header)), pa.array(labels).type, *[pa.float64()] * len(labels)]
    names = [*first.source.as_written(header), *_new_columns(header, run.class_names)]
    scorer, size = _Scorer(run, labels), _IMAGES_AT_ONCE if run.inputs.kind is IMAGE else _OTHERS_AT_ONCE
    with table_writer(out, names, types, schema) as write, tqdm(unit=" rows", disable=None, leave=False) as bar:
        for part, records in zip(parts, chain([first], opened), strict=True):
            order = _positions_of(header, records)
            for chunk, batch in _batches(records, order, schema) if schema else _chunks(records, size):
                answers = scorer.answers(records, chunk, part.folder)
                if not schema:
                    answers = [[*(row[2][i] for i in order), *new] for row, new in zip(chunk, answers, strict=True)]
                write(answers, batch)
                bar.update(len(chunk))
        scorer.finish(data)
    return scorer.n_rows


def _chunks(records: Records, size: int) -> Iterator[tuple[list[_Row], None]]:
    source = records.source
    rows = ((n, values, source.as_written(cells)) for n, values, cells in records.with_cells(range(len(source.header))))
    while chunk := list(islice(rows, size)):
        yield chunk, None


def _batches(records: Records, order: Sequence[int], schema: Any) -> Iterator[tuple[list[_Row], Any]]:
    """From Arrow to Parquet the cells never pass through Python, which would lose the order of categories and more."""
    source = records.source
    assert source.batches is not None  # a folder holds files of one format
    rows = ((n, values, [None]) for n, values, _ in records.with_cells(records.positions))  # the other cells are unread
    for batch in filter(len, source.batches()):
        try:
            columns = [batch.column(i).cast(kind) for i, kind in zip(order, schema.types, strict=True)]
        except pa.ArrowException:
            raise UserError(f"{source.name} has other types than the first file. Predict it by itself.") from None
        yield list(islice(rows, len(batch))), pa.record_batch(columns, schema=schema)
    next(rows, None)  # at its end it reports a nested field that no row has


class _Scorer:
    """Answers every row. One whose input is empty or unreadable gets empty cells, and is counted."""

    def __init__(self, run: Run, labels: Sequence[Any]) -> None:
        self._run, self._kind, self._labels = run, run.inputs.kind, labels
        self.n_rows = self._n_failed = 0
        self._failures: list[str] = []

    def answers(self, records: Records, rows: Sequence[_Row], folder: Path) -> list[list[Any]]:
        table = Table.of_rows(records, [row[:2] for row in rows])
        causes = self._causes(table)
        causes[[records.repeats_header(row[2]) for row in rows]] = "it repeats the header."
        causes[[_is_footer(row[2]) for row in rows]] = "it is a total or a footer."

        def inputs() -> Iterator[Any]:
            if not (causes == "").any():
                return
            usable = table.only(causes == "")
            if self._kind is FEATURES:
                yield from self._run.inputs.features_in(usable)
            elif self._kind is IMAGE:
                for row, cell in zip(usable.positions, usable.values(records.names[0]), strict=True):
                    try:
                        yield load_image(IMAGE.cell_of(cell, folder))
                    except UserError as error:
                        causes[row] = str(error)
            else:
                yield from text_cells(usable, records.names)

        probabilities = iter(self._run.probabilities_of(inputs()))
        answers: list[list[Any]] = []
        for row, cause in enumerate(causes):
            if cause:
                self._n_failed += 1
                if len(self._failures) < _MOST_NAMED:
                    self._failures.append(f"{table.where(row)}: {cause}")
                answers.append([None] * (1 + len(self._labels)))
            else:
                shares = next(probabilities)
                answers.append([self._labels[shares.argmax()], *shares.tolist()])
        self.n_rows += len(table)
        return answers

    def finish(self, data: Path) -> None:
        causes = " ".join(self._failures)
        if self._n_failed == self.n_rows:
            raise UserError(f"{data} has no row to predict. {causes}".rstrip())
        if self._n_failed:
            log.warning("%d of %d rows are kept without a prediction. %s", self._n_failed, self.n_rows, causes)

    def _causes(self, table: Table) -> np.ndarray:
        """For each row, why it has no input, or nothing."""
        causes = np.full(len(table), "", object)
        if self._kind is not FEATURES:
            causes[(table.cells == "").any(axis=1).to_numpy(bool)] = "the input is empty."
            return causes
        for column in self._run.inputs.encoding.columns:
            name, cells = column["name"], table.cells[column["name"]]
            for row in np.flatnonzero(FeatureEncoding([column]).unreadable(table) & (causes == "")):
                causes[row] = f"{name!r} is {cells.iloc[row][:60]!r}, which is no {_FORMS[column['kind']]}."
        causes[np.all([table.is_missing(name) for name in table.cells], axis=0)] = "every feature is empty."
        return causes


def _is_footer(cells: Sequence[Any]) -> bool:
    """Such a row begins with its mark, and leaves some cell empty."""
    if not isinstance(cells[0], str) or not _FOOTER.fullmatch(cells[0]):
        return False
    return any(cell is None or (isinstance(cell, str) and not cell) for cell in cells[1:])


def _wanted_columns(run: Run, first: Part, column: str | None, reading: Reading) -> list[str]:
    inputs, flag = run.inputs, f"--{run.inputs.kind.option}"
    if column is not None:
        names = [column] if inputs.kind is IMAGE else text_columns(column, first, reading)
        if len(names) != inputs.n_columns:
            raise UserError(f"This run reads {inputs.n_columns} column(s), and {flag} names {len(names)}.")
        return names
    if inputs.columns:
        return inputs.columns
    header = Records(first.content, [], reading=reading).source.header
    if len(header) == inputs.n_columns:
        return header
    if inputs.kind.option not in map(folded, header):
        raise UserError(f"Name the input with {flag}. The columns are {listing(header)}.")
    return [inputs.kind.option]


def _open(run: Run, part: Part, names: list[str], reading: Reading) -> Records:
    kind = run.inputs.kind
    wanted: Sequence[Wanted] = names
    if not isinstance(part.content, Path) and run.inputs.n_columns == 1:  # a folder of files names its own column
        wanted = [(names[0], kind.option)]
    try:
        records = Records(part.content, wanted, (), reading, intact=names if kind in (IMAGE, FEATURES) else ())
    except UserError as error:
        if kind is FEATURES or not str(error).startswith("Unknown column"):
            raise
        raise UserError(f"{error} Name the input with --{kind.option}.") from None
    records.skips_repeated_header = False
    return records


def _new_columns(header: Sequence[str], classes: Sequence[str]) -> list[str]:
    """pred and p_CLASS, or pred_2 and so on where the file has those already."""
    plain = names = ["pred", *(f"p_{name}" for name in classes)]
    taken, number = set(map(folded, header)), 1
    while not taken.isdisjoint(map(folded, names)):
        number += 1
        names = [f"{name}_{number}" for name in plain]
    if number > 1:
        log.warning("The file has a column pred or p_CLASS already, so the new ones are %s.", listing(names, 3))
    return names


def _positions_of(header: list[str], records: Records) -> Sequence[int]:
    """Where a further shard has the first one's columns."""
    own = records.source.header
    if own == header:
        return range(len(header))
    if sorted(own) != sorted(set(header)) or len(own) != len(header):
        raise UserError(f"{records.source.name} has other columns than the first file. Predict it by itself.")
    return [own.index(name) for name in header]
