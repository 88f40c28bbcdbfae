"""The rows of a table on which an audit runs a model."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from cdplugin.audits.given import audited_parts
from cdplugin.audits.scoring import copies_in
from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column
from cdplugin.data.examples import column_names, image_cells, text_cells, text_columns
from cdplugin.data.formats.source import Reading
from cdplugin.data.kinds import FEATURES, IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.recoding import LabelMap, cut_shares, with_class_names
from cdplugin.data.records import folded
from cdplugin.data.spec import Request
from cdplugin.data.spellings import are_vectors
from cdplugin.data.stored import PREDICTIONS
from cdplugin.data.tables import Table
from cdplugin.evaluation.copies import Copies
from cdplugin.predictors.run import Run

log = logging.getLogger(__name__)


class AuditedRows:
    """The complete rows of a table. A run knows the columns of its inputs, so those need not be named."""

    def __init__(self, data: Any, request: Request, run: Run | None) -> None:
        parts, reading = audited_parts(data), request.reading
        self.kind, self.columns = _inputs_named(request, run, parts[0], reading)
        label, patterns = [request.label] if request.label else [], column_names(request.attribute, parts[0], reading)
        pair, masks = [request.pair] if request.pair else [], [request.masks] if request.masks else []
        intact = [*masks, *self.columns] if self.kind in (IMAGE, FEATURES) else []
        table = Table.of_parts(parts, [*self.columns, *label, *patterns, *pair], masks, reading, intact)
        table, names = with_class_names(table, table.class_names), table.expand(patterns)
        if set(map(folded, self.columns)) & set(map(folded, label if self.kind is FEATURES else [*label, *names])):
            raise UserError("The input, the label and each attribute must be different columns.")

        remedy = None if request.missing == "drop" else ", or add --missing drop"
        if self.kind is not FEATURES or label or names:  # a feature may be empty
            table = table.complete([*label, *names], [] if self.kind is FEATURES else self.columns, remedy)
        self.cut: list[str] = []  # the columns whose shares the threshold made 0 or 1
        if request.threshold is not None:
            table, self.cut = cut_shares(table, [*label, *names], request.threshold)
        self.label_map = None if request.label_map is None else LabelMap(request.label_map)
        if self.label_map is not None and request.label:
            table, _ = self.label_map.applied(table, request.label)
        if run and request.label and run.was_trained_on(data) and "test_path" not in run.config.dataset_kwargs:
            table = _test_rows(table, run)
        self.table = table
        self.labels: Column | None = table.labels(request.label, fewest=1) if request.label else None
        self.attributes = [table.attribute(name) for name in names]
        self.ids = table.pair_ids(request.pair) if request.pair else None
        self.cells = self._cells(run)

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def copies(self) -> Copies | None:
        return copies_in(self.table, self.columns if self.kind in (TEXT, TEXT_PAIR) else ())

    def input_at(self, row: int) -> Any:
        if self.kind is FEATURES:
            return self.cells[row]
        try:
            return self.kind.load(self.cells[row])
        except UserError as error:
            raise UserError(f"{self.table.where(row)}: {error}") from None

    def _cells(self, run: Run | None) -> Sequence[Any]:
        if self.kind is IMAGE:
            return image_cells(self.table, self.columns[0])
        if self.kind is FEATURES:
            assert run is not None
            return list(run.inputs.features_in(self.table))
        for column in self.columns:
            if are_vectors(self.table.cells[column]):
                raise UserError(f"--text {column} names a column of vectors, not of texts.")
        return text_cells(self.table, self.columns)


def _test_rows(table: Table, run: Run) -> Table:
    """A run errs too rarely on the rows that trained and selected it."""
    stored = run.log_dir / PREDICTIONS / "test.csv"
    if not stored.exists():
        raise UserError(f"{run.log_dir} was trained on this file, and has no test rows. Audit it on other rows.")
    ids = Table.read(stored, ["id"]).numbers("id")
    log.info("%s was trained on this file, so the audit keeps to its test rows.", run.log_dir)
    pair = run.config.dataset_kwargs.get("pair")
    if not pair:
        return table.only(np.isin(table.positions, ids))
    whole = Table.read(run.config.dataset_kwargs["path"], [pair])  # a pair has the id of its first row
    return table.only(np.isin(whole.pair_ids(pair), ids)[table.positions])


def _inputs_named(request: Request, run: Run | None, first: Any, reading: Reading) -> tuple[InputKind, list[str]]:
    if request.text and request.image:
        raise UserError("A model reads texts or images. Give one of --text and --image.")
    if request.image:
        return IMAGE, [request.image]
    if request.text:
        columns = text_columns(request.text, first, reading)
        return TEXT if len(columns) == 1 else TEXT_PAIR, columns
    if run is None or not run.inputs.columns:
        raise UserError("Name the column that the model reads, with --text or --image. Only a run knows its own.")
    return run.inputs.kind, run.inputs.columns
