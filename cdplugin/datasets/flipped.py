"""Adds counterfactual test rows to any dataset."""

import hashlib
import logging
import re
from typing import Any, NamedTuple

import numpy as np
from wilds.datasets.wilds_dataset import WILDSDataset

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column, Rows
from cdplugin.data.kinds import InputKind
from cdplugin.datasets.base import FLIPPED, AttributeDataset
from cdplugin.datasets.benchmarks import metadata_column, with_attribute
from cdplugin.datasets.interface import Dataset, input_kind, split_rows
from cdplugin.editors.base import Editor, checked_edit, edits_own_context
from cdplugin.editors.simple import RewriteTable
from cdplugin.editors.term_swap import TermSwap
from cdplugin.editors.word_swap import WordSwap

_OF_GENDER = re.compile(r"(?<![a-z])(gender|sex|(fe)?males?|(wo)?m[ae]n|she|masculine|feminine)(?![a-z])")
log = logging.getLogger(__name__)


class Edits(NamedTuple):
    """`base` is what the edits are compared with: the row's own input, unless the editor leaves traces."""

    base: Any
    edited: list[tuple[int, Any]]  # each with its context; empty where the editor has no rewrite


def edits_of(editor: Editor, x: Any, row: int, z: Column, kind: InputKind, where: str, tries_all: bool) -> Edits:
    """A row in every other context. With an editor that leaves traces, it is put in its own too.

    Where a listed editor has several rewrites for a context, `tries_all` takes each of them and not a draw.
    """
    own, holds_own = int(z.codes[row]), edits_own_context(editor)
    targets = [target for target in range(len(z.values)) if holds_own or target != own]
    if tries_all and isinstance(editor, TermSwap | RewriteTable) and not kind.is_in_files:
        listed = [(t, new) for t in targets for new in dict.fromkeys(editor.outcomes(x, assumed=own, target=t))]
        if isinstance(editor, TermSwap) and not editor.knows_groups:  # its rewrites are the same for every target
            listed = [(t, new) for t, new in listed if t == targets[0]]
        return Edits(x, listed)
    edits = {t: edited for t in targets if (edited := _edit(editor, x, row, z, t, kind, where)) is not None}
    return (
        Edits(edits.get(own), [*edits.items()] if len(edits) > 1 else []) if holds_own else Edits(x, [*edits.items()])
    )


def _edit(editor: Editor, x: Any, row: int, z: Column, target: int, kind: InputKind, where: str) -> Any:
    return checked_edit(editor, x, int(z.codes[row]), target, np.random.default_rng([row, target]), kind, where)


class FlippedTest(AttributeDataset):
    """`dataset` with a split `test_flipped`, which holds each test row in every other context.

    A flipped row has its original's id. A row that the editor cannot rewrite is left out. With an editor that has
    `edits_own_context`, the split holds the row's own context too, and flip rate is counted within it.
    If a built-in editor is not known to change the attribute, an edited row is scored in its original's group.

    Args:
        dataset: An `AttributeDataset`, or any WILDS dataset of texts or images.
        editor: Called as `editor(x, assumed=, target=, rng=)`. It returns the input in the target context, or None.
        val_flipped: Whether to add such a split for validation too.
        attribute: For a plain WILDS dataset, the metadata field that the editor changes.

    Example:
        FlippedTest(reviews, swap_names).get_subset("test_flipped")
    """

    def __init__(
        self,
        dataset: WILDSDataset,
        editor: Editor,
        val_flipped: bool = False,
        attribute: str | None = None,
        *,
        _tries_all: bool = True,
    ) -> None:
        if attribute is not None:
            with_attribute(dataset, attribute)
        if not hasattr(dataset, "rows"):
            raise UserError("Say which metadata field the editor changes, with attribute=NAME.")
        if not dataset.rows.has_few_contexts:
            raise UserError("An editor needs an attribute with a few named values, and this one has too many.")
        self.original: Dataset = dataset
        self._stand_in_for(dataset)
        self.editor = self._editor = editor
        self._kind = input_kind(dataset)
        self._tries_all = _tries_all and editor is not dataset.editor  # a pair's other members are rows already
        self._input_of = getattr(editor, "input_of", dataset.get_input)
        self._edits: list[tuple[int, int, str | None]] = []  # row, target, and the rewrite unless it is large
        self._is_compared: list[bool] = []  # an edit that changed nothing takes no part in the flip rate
        splits = [np.asarray(dataset.split_array, np.int64)]
        content = hashlib.sha256()
        if val_flipped:
            splits.append(self._add_split("val", content))
        splits.append(self._add_split("test", content))
        self.edits_digest = content.digest()
        self._split_array = np.concatenate(splits)
        sources, targets = (np.array([edit[i] for edit in self._edits], np.int64) for i in (0, 1))
        index = np.r_[np.arange(len(dataset)), sources]
        copied = dataset.rows.take(index)
        attributes = copied.attributes_at(np.r_[dataset.rows.z.codes, targets])
        rows = Rows.build(copied.label, attributes, copied.strata, copied.id, copied.min_group_size)
        inherited = [field for field in dataset.metadata_fields if field != "from_source_domain"]
        self._adopt(rows, {field: metadata_column(dataset, field).take(index) for field in inherited})
        moves: bool | np.ndarray = attribute is not None or self._changes_attribute()
        if (contexts_of := getattr(dataset, "contexts_of", None)) and len(targets):  # the text itself tells
            found = contexts_of([edited for *_, edited in self._edits])
            moves = np.r_[np.ones(len(dataset), bool), found == targets]
        self.grouped_as = np.where(moves, np.arange(len(index)), index)  # the row to take groups from
        self._metadata_array = self._metadata_array[self.grouped_as]
        # A dataset's own editor may turn the rows of a pair into each other, so there the pair is one example.
        examples = copied.id if editor is dataset.editor else index
        is_compared = np.array(self._is_compared, bool)
        has_edits = np.isin(examples[: len(dataset)], examples[len(dataset) :][is_compared])
        self.examples = np.where(np.r_[has_edits, is_compared], examples, -1)
        WILDSDataset.__init__(self, ".", False, self._split_scheme)

    def get_input(self, idx: int) -> Any:
        if idx < len(self.original):
            return self._input_of(idx)
        row, target, text = self._edits[idx - len(self.original)]
        if text is not None:
            return text
        return _edit(self._editor, self._input_of(row), row, self.original.rows.z, target, self._kind, f"row {row}")

    def source_of(self, idx: int) -> int:
        """The row of which a flipped row is the edit. Any other row is its own source."""
        return idx if idx < len(self.original) else self._edits[idx - len(self.original)][0]

    def _changes_attribute(self) -> bool:
        """A user's editor is written for the attribute. A built-in one can be given with any, as gender with topic."""
        editor, z = self._editor, self.original.rows.z
        if editor is self.original.editor:
            return True
        if isinstance(editor, TermSwap):
            return editor.knows_groups
        if isinstance(editor, WordSwap) and ("he", "she") in map(tuple, editor.entries):
            values = sorted(value.casefold() for value in z.values)
            return values == ["f", "m"] or bool(_OF_GENDER.search(" ".join([z.name.casefold(), *values])))
        if not hasattr(editor, "context_of"):
            return True
        rows = {row for row, *_ in self._edits}
        told = ((editor.context_of(self._input_of(row)), z.codes[row]) for row in rows)
        return {context == own for context, own in told if context is not None} == {True}

    def _add_split(self, split: str, content: Any) -> np.ndarray:
        rows, n_before = split_rows(self.original, split), len(self._edits)
        if (known := self.original.rows.is_known) is not None:  # an edit starts from the row's true context
            rows = rows[known[rows]]
            if not len(rows):
                log.warning("No %s row has an attribute label, so there is no flip rate.", split)
                return np.zeros(0, np.int64)
        z, n_changed, n_declined = self.original.rows.z, 0, 0
        for row in rows.tolist():
            base, edits = edits_of(self._editor, self._input_of(row), row, z, self._kind, f"row {row}", self._tries_all)
            keys = [self._kind.key(edited) for _, edited in edits]
            changed = set() if base is None else set(keys) - {self._kind.key(base)}
            for (target, edited), key in zip(edits, keys, strict=True):
                self._edits.append((row, target, None if self._kind.is_in_files else edited))
                self._is_compared.append(bool(changed) and (key in changed or target == z.codes[row]))
                content.update(key)
            n_changed, n_declined = n_changed + bool(changed), n_declined + (not edits)
        self.notes |= {f"{split}_editable_share": n_changed / len(rows), f"{split}_declined": n_declined}
        log.info(
            "The editor changes %.1f%% of the %s rows, and the flip rate is among those.%s",
            *(100 * n_changed / len(rows), split, f" It has no sure rewrite of {n_declined:,}." if n_declined else ""),
        )
        code = max(self._split_dict.values()) + 1
        if len(self._edits) > n_before:
            self._split_dict[split + FLIPPED] = code
            self._split_names[split + FLIPPED] = f"{self._split_names[split]}, flipped"
        else:
            log.warning("No %s row has a rewrite, so there is no %s split and no flip rate.", split, split + FLIPPED)
        return np.full(len(self._edits) - n_before, code)


def unflipped(dataset: Dataset) -> Dataset:
    return dataset.original if isinstance(dataset, FlippedTest) else dataset
