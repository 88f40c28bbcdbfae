"""Every edit that an editor can make of each row of an audit."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from cdplugin.api.auditing.rows import AuditedRows
from cdplugin.causal.backgrounds import BackgroundEditor
from cdplugin.causal.protocols import checked_edit, edits_own_context
from cdplugin.causal.word_swap import WordToggle
from cdplugin.core.choices import TOGGLE
from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column, Rows
from cdplugin.datasets import editor_names
from cdplugin.inputs.image import IMAGE
from cdplugin.inputs.mask_files import masks_of_table
from cdplugin.inputs.masked_images import MaskedImages
from cdplugin.inputs.text import TEXT


class Edits(NamedTuple):
    """The inputs that are compared with `base`. That is the row's own input, unless the editor leaves traces."""

    base: Any
    variants: list[Any]


RowEditor = Callable[[int], Edits]


def row_editor(given: Any, rows: AuditedRows, masks: str | None) -> RowEditor:
    """`given` is an editor or its name."""
    if rows.kind not in (TEXT, IMAGE):
        raise UserError(f"An editor changes one text or one image, and the model reads {rows.kind.name}.")
    kind, argument = editor_names.parts_of_name(given, rows.kind) if isinstance(given, str) else ("function", "")
    if kind == "background":
        of_row = _with_backgrounds(rows, masks)
    elif kind == "function":
        of_row = _with_function(given, rows)
    else:
        of_row = _with_list(_variants_by(kind, argument), rows)

    def distinct(row: int) -> Edits:
        base, variants = of_row(row)
        by_key = {rows.kind.key(x): x for x in variants if x is not None}
        by_key.pop(rows.kind.key(base), None)
        return Edits(base, list(by_key.values()))

    return distinct if rows.kind.is_in_files else cache(distinct)  # images are too large to keep, and are made again


def _variants_by(kind: str, argument: str) -> Callable[[Any], Iterable[Any]]:
    """These editors bring their own contexts, and find in the input which one it is in."""
    if kind in editor_names.OF_TERMS:
        return editor_names.OF_TERMS[kind]().variants
    editor: Any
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
    return lambda x: (new for assumed, target in changes for new in editor.outcomes(x, assumed=assumed, target=target))


def _with_list(variants: Callable[[Any], Iterable[Any]], rows: AuditedRows) -> RowEditor:
    def edits(row: int) -> Edits:
        x = rows.input_at(row)
        return Edits(x, list(variants(x)))

    return edits


def _with_function(given: Any, rows: AuditedRows) -> RowEditor:
    """Without an attribute there are two contexts, and a row is taken for either."""
    editor = editor_names.own_editor(given) if isinstance(given, str) else given
    z = _contexts(rows).z if rows.attributes else None

    def edited(row: int, assumed: int, target: int) -> Any:
        x, rng = rows.input_at(row), np.random.default_rng([row, assumed, target])
        return checked_edit(editor, x, assumed, target, rng, rows.kind, rows.table.where(row))

    def edits(row: int) -> Edits:
        if z is None:
            return Edits(rows.input_at(row), [edited(row, 0, 1), edited(row, 1, 0)])
        own = int(z.codes[row])
        base = edited(row, own, own) if edits_own_context(editor) else rows.input_at(row)
        if base is None:
            return Edits(rows.input_at(row), [])
        return Edits(base, [edited(row, own, target) for target in range(len(z.values)) if target != own])

    return edits


def _with_backgrounds(rows: AuditedRows, masks: str | None) -> RowEditor:
    if not masks or not rows.attributes:
        raise UserError("The background editor needs --masks, and an --attribute that names each image's background.")
    contexts = _contexts(rows)
    images = MaskedImages(rows.cells, masks_of_table(rows.table, masks, rows.cells))
    editor = BackgroundEditor(images, contexts, np.zeros(len(rows), np.int64))

    def edits(row: int) -> Edits:
        x = editor.input_of(row)
        composites = [editor.edit(x, target) for target in range(len(contexts.z.values))]
        base = composites.pop(contexts.z.codes[row])
        return Edits(x, []) if base is None else Edits(base, composites)

    return edits


def _contexts(rows: AuditedRows) -> Rows:
    contexts = Rows.build(Column("y", ("any",), np.zeros(len(rows), np.int64)), rows.attributes)
    if not contexts.has_few_contexts:
        raise UserError("This editor moves each row to every value of the attribute, so that needs a few named values.")
    return contexts
