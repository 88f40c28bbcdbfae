"""A run's predictions for a file of any size, some rows at a time."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import softmax
from tqdm import tqdm

from cdplugin.api.inference import Run
from cdplugin.core.errors import UserError, listing
from cdplugin.files.images import load_image
from cdplugin.files.layouts import Part, parts_of
from cdplugin.files.records import Records, Wanted, folded
from cdplugin.files.source import Reading
from cdplugin.files.table_writers import table_writer
from cdplugin.files.tables import Table
from cdplugin.inputs.columns import text_cells, text_columns
from cdplugin.inputs.features import FEATURES
from cdplugin.inputs.image import IMAGE

_IMAGES_AT_ONCE, _OTHERS_AT_ONCE = 128, 2048
_MOST_NAMED = 3

log = logging.getLogger(__name__)


def predict_file(run: Run, data: Path, out: Path, column: str | None, reading: Reading) -> int:
    """Writes every row and column of `data` to `out`, with the predictions. Returns the number of rows.

    `column` replaces the input column that the run was trained on.
    """
    parts = parts_of(data)
    if out.resolve() in [part.content.resolve() for part in parts if isinstance(part.content, Path)]:
        raise UserError(f"{out} is the input. Choose another --out.")
    wanted = _wanted_columns(run, parts[0], column, reading)
    opened = (_open(run, part, wanted, reading) for part in parts)
    first = next(opened)
    header, schema = first.source.header, first.source.schema
    types = [*(schema.types if schema else [None] * len(header)), pa.string(), *[pa.float64()] * len(run.classes)]
    scorer, size = _Scorer(run), _IMAGES_AT_ONCE if run.inputs.kind is IMAGE else _OTHERS_AT_ONCE
    with (
        table_writer(out, [*header, *_new_columns(header, run.classes)], types) as write,
        tqdm(unit=" rows", disable=None, leave=False) as bar,
    ):
        for part, records in zip(parts, chain([first], opened), strict=True):
            order = _positions_of(header, records)
            rows = records.with_cells(range(len(header)))
            while chunk := list(islice(rows, size)):
                answers = scorer.answers(Table.of_rows(records, [row[:2] for row in chunk]), part.folder)
                write([[*(row[2][i] for i in order), *answer] for row, answer in zip(chunk, answers, strict=True)])
                bar.update(len(chunk))
        scorer.finish(data)
    return scorer.n_rows


class _Scorer:
    """Answers every row. One whose input is empty or unreadable gets empty cells, and is counted."""

    def __init__(self, run: Run) -> None:
        self._run, self._kind = run, run.inputs.kind
        self.n_rows = self._n_failed = 0
        self._failures: list[str] = []

    def answers(self, table: Table, folder: Path) -> list[list[Any]]:
        answered: list[int] = []

        def inputs() -> Iterator[Any]:
            for row, x in self._inputs(table, folder):
                answered.append(row)
                yield x

        probabilities = softmax(self._run.logits_of(inputs()), axis=1)
        classes = self._run.classes
        answers: list[list[Any]] = [[None] * (1 + len(classes))] * len(table)
        for row, best, shares in zip(answered, probabilities.argmax(axis=1), probabilities.tolist(), strict=True):
            answers[row] = [classes[best], *shares]
        self.n_rows += len(table)
        return answers

    def finish(self, data: Path) -> None:
        causes = " ".join(self._failures)
        if self._n_failed == self.n_rows:
            raise UserError(f"{data} has no row to predict. {causes}".rstrip())
        if self._n_failed:
            log.warning("%d of %d rows are kept without a prediction. %s", self._n_failed, self.n_rows, causes)

    def _inputs(self, table: Table, folder: Path) -> Iterator[tuple[int, Any]]:
        if self._kind is FEATURES:
            yield from enumerate(self._run.inputs.features_in(table))
            return
        names = list(table.cells)
        is_empty = np.logical_or.reduce([(table.cells[name] == "").to_numpy(bool) for name in names])
        for row, cell in enumerate(table.values(names[0]) if self._kind is IMAGE else text_cells(table, names)):
            try:
                if is_empty[row]:
                    raise UserError("the input is empty.")
                x = load_image(IMAGE.cell_of(cell, folder)) if self._kind is IMAGE else cell
            except UserError as error:
                self._n_failed += 1
                if len(self._failures) < _MOST_NAMED:
                    self._failures.append(f"{table.where(row)}: {error}")
            else:
                yield row, x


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
        return Records(part.content, wanted, (), reading, intact=names if kind in (IMAGE, FEATURES) else ())
    except UserError as error:
        if kind is FEATURES or not str(error).startswith("Unknown column"):
            raise
        raise UserError(f"{error} Name the input with --{kind.option}.") from None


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
