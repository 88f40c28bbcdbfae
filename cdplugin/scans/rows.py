"""The rows of a table that a scan reads."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.data.examples import table_inputs
from cdplugin.data.kinds import FEATURES
from cdplugin.data.layouts import parts_of
from cdplugin.data.recoding import recoded, with_class_names
from cdplugin.data.records import folded
from cdplugin.data.spec import Request
from cdplugin.data.splits import stratified_splits
from cdplugin.data.tables import Table
from cdplugin.datasets.table_splits import given_splits

FEWEST_ROWS_A_CLASS = 10
log = logging.getLogger(__name__)


class ScannedRows:
    """The complete rows of a table. Cues are looked for at the positions `suggesting`, and tested at `confirming`."""

    def __init__(self, data: Any, request: Request, root_dir: str) -> None:
        assert request.label is not None
        self.parts, self.reading = parts_of(data), request.reading
        label, split = request.label, [request.split] if request.split else []
        self.inputs = inputs = table_inputs(
            request.text, request.image, request.features, self.parts[0], self.reading, root_dir
        )
        table = Table.of_parts(self.parts, [*inputs.columns, label, *split], ["*"], self.reading, [*inputs.intact, "*"])
        self.label, self.label_cells = label, table.texts(label)  # of every row, as it stands in the file
        table = with_class_names(table, table.class_names)
        filled = inputs.settle_columns(table, label, [], split)
        remedy = None if request.missing == "drop" else ", or add --missing drop to leave such rows out"
        table = table.complete([label, *split], filled, remedy)
        relabelled, _ = recoded(table, label, [], request.threshold, request.label_map)
        self.table = table = table.only(np.isin(table.positions, relabelled.positions))
        labels = relabelled.labels(label)
        self.y, self.classes, self.kind = labels.codes, labels.values, inputs.kind

        # A feature may be a cue by itself. A text or an image is not.
        taken = set(map(folded, [label, *split, *([] if self.kind is FEATURES else inputs.columns)]))
        self.other_columns = [name for name in table.matches["*"] if folded(name) not in taken]
        self.notes: list[str] = []
        if "split" in map(folded, self.other_columns):
            self.notes.append("The column split is scanned like any other. To leave its test rows out, add --split.")
        used = self._used_rows(given_splits(table, request.split), inputs.copies(table))
        halves = stratified_splits(self.y[used], np.random.default_rng(0), pattern=["suggest", "confirm"])
        self.suggesting, self.confirming = used[halves == "suggest"], used[halves == "confirm"]
        self.cells = inputs.cells(table, np.isin(np.arange(len(table)), self.suggesting))

    def __len__(self) -> int:
        return len(self.y)

    def inputs_at(self, positions: np.ndarray) -> Iterator[Any]:
        return (self.kind.load(self.cells[position]) for position in positions.tolist())

    def _used_rows(self, splits: np.ndarray | None, first_copy: np.ndarray) -> np.ndarray:
        used = np.arange(len(self))
        if splits is not None and (splits == "test").any():
            used = used[splits != "test"]
            self.notes.append(f"The {len(self) - len(used):,} test rows are left out, so they can judge what follows.")
        distinct = np.sort(used[np.unique(first_copy[used], return_index=True)[1]])
        if len(distinct) < len(used):
            self.notes.append(f"{len(used) - len(distinct):,} rows repeat an earlier input, and count once.")
        sizes = np.bincount(self.y[distinct], minlength=len(self.classes))
        if rare := [f"{self.classes[y]} ({sizes[y]})" for y in np.flatnonzero(sizes < FEWEST_ROWS_A_CLASS)]:
            if (sizes >= FEWEST_ROWS_A_CLASS).sum() < 2:
                raise UserError(
                    f"A scan needs two classes with {FEWEST_ROWS_A_CLASS} distinct rows each. These have fewer: "
                    f"{listing(rare, 5)}."
                )
            log.warning("These classes have too few rows to show a cue: %s.", listing(rare, 5))
        return distinct
