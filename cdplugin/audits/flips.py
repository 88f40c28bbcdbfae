"""One editor's flip test: the edits that the model is asked about, and what its answers show."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.audits.rows import AuditedRows
from cdplugin.core.errors import UserError
from cdplugin.core.options import TOGGLE
from cdplugin.core.rows import MOST_JOINT_VALUES, Column, Rows
from cdplugin.data.kinds import FEATURES, IMAGE, TEXT, InputKind
from cdplugin.data.masks import MaskedImages, masks_of_table
from cdplugin.datasets.flipped import edits_of
from cdplugin.editors import names as editor_names
from cdplugin.editors.backgrounds import BackgroundEditor
from cdplugin.editors.base import Editor, checked_edit
from cdplugin.editors.word_swap import WordToggle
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
    if rows.kind not in (TEXT, IMAGE):
        raise UserError(f"An editor changes one text or one image, and the model reads {rows.kind.name}.")
    kind, argument = editor_names.parts_of_name(given, rows.kind) if isinstance(given, str) else ("function", "")
    if kind == "background":
        of_row = _with_backgrounds(rows, masks)
    elif kind == "function":
        editor = editor_names.own_editor(given) if isinstance(given, str) else given
        of_row = _as_in_a_run(editor, rows) if rows.attributes else _with_list(_both_ways(editor, rows), rows)
    elif swap := _between_the_groups(kind, argument, rows):
        of_row = _as_in_a_run(swap, rows)
    else:
        of_row = _with_list(_variants_by(kind, argument), rows)

    def distinct(row: int) -> Variants:
        base, variants = of_row(row)
        if not variants or base is None:
            return Variants(base, None)
        by_key = {rows.kind.key(x): x for x in variants}
        by_key.pop(rows.kind.key(base), None)
        return Variants(base, list(by_key.values()))

    return distinct if rows.kind.is_in_files else cache(distinct)  # images are too large to keep, and are made again


def _variants_by(kind: str, argument: str) -> Callable[[Any, int], Iterable[Any]]:
    """These editors bring their own contexts, and find in the input which one it is in."""
    editor: Any
    if kind in editor_names.OF_TERMS:
        editor = editor_names.OF_TERMS[kind]()
        return lambda x, _: editor.outcomes(x, assumed=0, target=1)
    if kind in editor_names.OF_FIXED_CONTEXTS:
        editor_class, n_contexts = editor_names.OF_FIXED_CONTEXTS[kind]
        editor = editor_class()
    elif kind == TOGGLE:
        editor, n_contexts = WordToggle(argument), 2
    elif kind == "words":
        editor, n_contexts = editor_names.word_list(argument)
    else:
        editor, n_contexts = editor_names.rewrite_table(argument)
    changes = list(permutations(range(n_contexts), 2)) or [(0, 0)]  # a table of rewrites may name a single target
    return lambda x, _: (
        new for assumed, target in changes for new in editor.outcomes(x, assumed=assumed, target=target)
    )


def _both_ways(editor: Editor, rows: AuditedRows) -> Callable[[Any, int], Iterable[Any]]:
    """Without an attribute there are two contexts, and a row is taken for either."""

    def edited(x: Any, row: int, target: int) -> Any:
        rng = np.random.default_rng([row, target])
        return checked_edit(editor, x, 1 - target, target, rng, rows.kind, rows.table.where(row))

    return lambda x, row: (new for target in (1, 0) if (new := edited(x, row, target)) is not None)


def _with_list(variants: Callable[[Any, int], Iterable[Any]], rows: AuditedRows) -> RowEditor:
    def edits(row: int) -> Variants:
        x = rows.input_at(row)
        return Variants(x, list(variants(x, row)))

    return edits


def _between_the_groups(kind: str, argument: str, rows: AuditedRows) -> Editor | None:
    """The editor as a run has it, where the attribute's values are its own contexts."""
    if len(rows.attributes) != 1 or not 1 < len(values := rows.attributes[0].values) <= MOST_JOINT_VALUES:
        return None
    if kind == "rewrites":
        with suppress(UserError):  # the file names other contexts
            return editor_names.rewrite_table(argument, values)[0]
    editor = editor_names.OF_TERMS[kind](values) if kind in editor_names.OF_TERMS else None
    return editor if editor and editor.knows_groups else None


def _as_in_a_run(editor: Editor, rows: AuditedRows) -> RowEditor:
    z, input_of = _contexts(rows).z, getattr(editor, "input_of", rows.input_at)

    def edits(row: int) -> Variants:
        base, edited = edits_of(editor, input_of(row), row, z, rows.kind, rows.table.where(row), tries_all=True)
        return Variants(base, [x for _, x in edited])

    return edits


def _with_backgrounds(rows: AuditedRows, masks: str | None) -> RowEditor:
    if not masks or not rows.attributes:
        raise UserError("The background editor needs --masks, and an --attribute that names each image's background.")
    images = MaskedImages(rows.cells, masks_of_table(rows.table, masks, rows.cells))
    return _as_in_a_run(BackgroundEditor(images, _contexts(rows), np.zeros(len(rows), np.int64)), rows)


def _contexts(rows: AuditedRows) -> Rows:
    contexts = Rows.build(Column("y", ("any",), np.zeros(len(rows), np.int64)), rows.attributes)
    if not contexts.has_few_contexts:
        raise UserError("This editor moves each row to every value of the attribute, so that needs a few named values.")
    return contexts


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
