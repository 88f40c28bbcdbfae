"""One editor's flip test: the edits that the model is asked about, and what its answers show."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.audits.rows import AuditedRows
from cdplugin.data.kinds import FEATURES, IMAGE, InputKind
from cdplugin.data.masks import MaskedImages, masks_of_table
from cdplugin.editors.base import edits_of
from cdplugin.editors.names import audited_editor
from cdplugin.evaluation.intervals import flip_interval
from cdplugin.evaluation.predictions import Flips
from cdplugin.predictors.answers import Answers


class Variants(NamedTuple):
    """The inputs that are compared with `base`. That is the row's own input, unless the editor leaves traces."""

    base: Any
    variants: list[Any] | None  # None where the editor has no rewrite that it is sure of


RowEditor = Callable[[int], Variants]


def row_editor(given: Any, rows: AuditedRows, masks: str | None) -> RowEditor:
    """`given` is an editor or its name."""
    is_masked = masks and given == "background" and rows.kind is IMAGE
    masked = MaskedImages(rows.cells, masks_of_table(rows.table, str(masks), rows.cells)) if is_masked else None
    editor, z = audited_editor(given, rows.kind, rows.attributes, masked)

    def distinct(row: int) -> Variants:
        found = edits_of(editor, rows.input_at, row, z, rows.kind, rows.table.where(row))
        return Variants(found.base, found.variants if found.edits else None)

    return distinct if rows.kind.is_in_files else cache(distinct)  # images are too large to keep, and are made again


_WORST_KEPT = 10


class Questions:
    """Numbers the inputs, so that the model is asked once about each, however often it comes."""

    def __init__(self, kind: InputKind) -> None:
        self._kind = kind
        self._numbers: dict[bytes, int] = {}

    def new_among(self, inputs: Iterator[Any], numbers: list[int]) -> Iterator[Any]:
        """Appends the number of every input to `numbers`."""
        for x in inputs:
            key = x.tobytes() if self._kind is FEATURES else self._kind.key(x)
            is_new = key not in self._numbers
            numbers.append(self._numbers.setdefault(key, len(self._numbers)))
            if is_new:
                yield x


class FlipTest:
    """A row flips if any of its edits gets another prediction than the row itself."""

    def __init__(self, editor: RowEditor, rows: AuditedRows) -> None:
        self._editor, self._rows = editor, rows
        self._places: list[tuple[int, int]] = []  # of each input: its row, and 0 for the base or its edit from 1
        self.numbers: list[int] = []  # of each input, among the questions
        self._n_declined = 0

    def inputs(self) -> Iterator[Any]:
        for row in range(len(self._rows)):
            base, variants = self._editor(row)
            self._n_declined += variants is None
            for place, x in enumerate([base, *variants] if variants else []):
                self._places.append((row, place))
                yield x

    def findings(self, answers: Answers) -> dict[str, Any]:
        row, place = np.array(self._places, np.int64).reshape(-1, 2).T
        numbers, is_edit = np.array(self.numbers, np.int64), place > 0
        bases = numbers[~is_edit]
        unit = (np.cumsum(~is_edit) - 1)[is_edit]  # for each edit, its row's place among the editable ones
        before, after = bases[unit], numbers[is_edit]
        labels = np.array(answers.labels, object)
        is_flip = labels[before] != labels[after]
        found, n_editable = Flips.among(row, numbers, pd.factorize(labels)[0][numbers]), len(bases)
        copies = self._rows.copies and replace(self._rows.copies, text=self._rows.copies.text[row])

        drop, mean_change = np.zeros(len(after)), np.nan
        if answers.probabilities is not None and n_editable:
            matrix, predicted = (
                answers.probabilities.to_numpy(),
                answers.probabilities.columns.get_indexer(labels[before]),
            )
            drop = matrix[before, predicted] - matrix[after, predicted]
            mean_change = float((np.bincount(unit, np.abs(drop)) / np.bincount(unit)).mean())
        flips = np.flatnonzero(is_flip)
        flips = flips[np.argsort(-drop[flips], kind="stable")]
        worst = flips[np.sort(np.unique(before[flips], return_index=True)[1])][:_WORST_KEPT]  # one for each input
        return {
            "editable": n_editable / len(self._rows),
            "n_editable": n_editable,
            "n_declined": self._n_declined,
            "n_edits": len(after),
            "n_flipped": int(found.is_flipped.sum()),
            "flip_rate": found.rate,
            "flip_rate_interval": flip_interval(found, numbers, copies),  # copies of one input flip together
            "mean_change": mean_change,
            "worst": [
                self._example(int(row[is_edit][i]), int(place[is_edit][i]), before[i], after[i], answers) for i in worst
            ],
        }

    def _example(self, row: int, place: int, before: int, after: int, answers: Answers) -> dict[str, Any]:
        rows, (base, variants) = self._rows, self._editor(row)
        assert variants is not None

        def member(x: Any, number: int) -> dict[str, Any]:
            label, scores = answers.labels[number], answers.probabilities
            shown = {"text": x} if isinstance(x, str) else rows.kind.preview(x)  # whole, since the edit may come last
            return {
                **shown,
                "pred": label,
                "probability": None if scores is None else float(scores[label].iloc[number]),
            }

        return {
            "where": rows.table.where(row),
            "label": None if rows.labels is None else rows.labels.values[rows.labels.codes[row]],
            "original": member(base, before),
            "edited": member(variants[place - 1], after),
        }
