"""Rows that an editor has changed: counterfactual test rows for any dataset, and the groups of edited training rows."""

import hashlib
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from wilds.datasets.wilds_dataset import WILDSDataset

from cdplugin.core.errors import UserError
from cdplugin.core.rows import Rows
from cdplugin.datasets.base import FLIPPED, AttributeDataset, metadata_field
from cdplugin.datasets.benchmarks import metadata_column, with_attribute
from cdplugin.datasets.interface import Dataset, input_kind, split_rows
from cdplugin.editors.base import Editor, EditorLike, as_editor, checked_edit, edits_of

log = logging.getLogger(__name__)


class _FlippedRow(NamedTuple):
    source: int
    target: int
    x: Any  # None where it is large, and so is made again when it is needed
    key: bytes
    is_compared: bool  # an edit that changed nothing takes no part in the flip rate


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

    editor: Editor

    def __init__(
        self,
        dataset: WILDSDataset,
        editor: EditorLike,
        val_flipped: bool = False,
        attribute: str | None = None,
        *,
        _tries_all: bool = True,
    ) -> None:
        if attribute is not None:
            with_attribute(dataset, attribute)
        if not hasattr(dataset, "rows"):
            raise UserError("Say which metadata field the editor changes, with attribute=NAME.")
        self.original: Dataset = dataset
        self._stand_in_for(dataset)
        self.editor, self._kind, is_own = as_editor(editor), input_kind(dataset), editor is dataset.editor
        if not dataset.rows.has_few_contexts and not self.editor.keeps_attribute:
            raise UserError("An editor needs an attribute with a few named values, and this one has too many.")
        self._split_array = np.asarray(dataset.split_array, np.int64)
        self._flipped: list[_FlippedRow] = []
        for split in ["val", "test"] if val_flipped else ["test"]:
            self._add_split(split, tries_all=_tries_all and not is_own)  # a pair's other members are rows already
        self.edits_digest = hashlib.sha256(b"".join(row.key for row in self._flipped)).digest()

        sources = np.array([*range(len(dataset)), *(row.source for row in self._flipped)])
        targets = np.array([row.target for row in self._flipped], np.int64)
        copied = dataset.rows.take(sources)
        rows = copied
        if not self.editor.keeps_attribute:
            attributes = copied.attributes_at(np.r_[dataset.rows.z.codes, targets])
            rows = Rows.build(copied.label, attributes, copied.strata, copied.id, copied.min_group_size)
        inherited = [field for field in dataset.metadata_fields if field != "from_source_domain"]
        self._adopt(rows, {field: metadata_column(dataset, field).take(sources) for field in inherited})

        has_moved = np.r_[np.ones(len(dataset), bool), self._have_moved(targets, is_own or attribute is not None)]
        self.grouped_as = np.where(has_moved, np.arange(len(sources)), sources)  # the row to take groups from
        self._metadata_array = self._metadata_array[self.grouped_as]
        # A dataset's own editor may turn the rows of a pair into each other, so there the pair is one example.
        examples = copied.id if is_own else sources
        is_compared = np.array([row.is_compared for row in self._flipped], bool)
        has_edits = np.isin(examples[: len(dataset)], examples[len(dataset) :][is_compared])
        self.examples = np.where(np.r_[has_edits, is_compared], examples, -1)
        WILDSDataset.__init__(self, ".", False, self._split_scheme)

    def get_input(self, idx: int) -> Any:
        if idx < len(self.original):
            return self.editor.input_of(idx, self.original.get_input)
        row, target, x, *_ = self._flipped[idx - len(self.original)]
        if x is not None:
            return x
        assumed = int(self.original.rows.z.codes[row])
        return checked_edit(self.editor, self.get_input(row), row, assumed, target, self._kind, f"row {row}")

    def source_of(self, idx: int) -> int:
        """The row of which a flipped row is the edit. Any other row is its own source."""
        return idx if idx < len(self.original) else self._flipped[idx - len(self.original)].source

    def _have_moved(self, targets: np.ndarray, is_for_the_attribute: bool) -> np.ndarray:
        """Which flipped rows are known to have the attribute value of their target."""
        if self.editor.keeps_attribute:
            return np.zeros(len(targets), bool)
        if (contexts_of := getattr(self.original, "contexts_of", None)) and len(targets):  # the text itself tells
            return contexts_of([row.x for row in self._flipped]) == targets
        z = self.original.rows.z
        examples = ((self.get_input(source), z.codes[source]) for source in {row.source for row in self._flipped})
        return np.full(len(targets), is_for_the_attribute or self.editor.changes_attribute(z, examples))

    def _add_split(self, split: str, tries_all: bool) -> None:
        rows, z, get_input = split_rows(self.original, split), self.original.rows.z, self.original.get_input
        known = self.original.rows.is_known
        if known is not None and not self.editor.keeps_attribute:  # an edit starts from the row's true context
            rows = rows[known[rows]]
            if not len(rows):
                log.warning("No %s row has an attribute label, so there is no flip rate.", split)
                return
        added, n_changed, n_declined = [], 0, 0
        for row in rows.tolist():
            _, edits, changed = edits_of(self.editor, get_input, row, z, self._kind, f"row {row}", tries_all)
            for target, x, key in edits:
                is_own_context = target == z.codes[row] and not self.editor.keeps_attribute
                is_compared = bool(changed) and (key in changed or is_own_context)
                added.append(_FlippedRow(row, target, None if self._kind.is_in_files else x, key, is_compared))
            n_changed, n_declined = n_changed + bool(changed), n_declined + (not edits)
        self.notes |= {f"{split}_editable_share": n_changed / len(rows), f"{split}_declined": n_declined}
        log.info(
            "The editor changes %.1f%% of the %s rows, and the flip rate is among those.%s",
            *(100 * n_changed / len(rows), split, f" It has no sure rewrite of {n_declined:,}." if n_declined else ""),
        )
        if not added:
            log.warning("No %s row has a rewrite, so there is no %s split and no flip rate.", split, split + FLIPPED)
            return
        code = self._split_dict[split + FLIPPED] = max(self._split_dict.values()) + 1
        self._split_names[split + FLIPPED] = f"{self._split_names[split]}, flipped"
        self._split_array = np.r_[self._split_array, np.full(len(added), code)]
        self._flipped += added


def unflipped(dataset: Dataset) -> Dataset:
    return dataset.original if isinstance(dataset, FlippedTest) else dataset


class EditedMetadata:
    """WILDS's metadata of rows after an edit. Groupers read their groups from it."""

    def __init__(self, dataset: Dataset) -> None:
        self._rows, self._metadata = dataset.rows, dataset.metadata_array.numpy()
        if isinstance(dataset, AttributeDataset):
            fields = [*map(metadata_field, self._rows.attributes), "y", "z", "group"]
        else:
            fields = [*(column.name for column in self._rows.attributes), "y"]
        self._positions = [dataset.metadata_fields.index(field) for field in fields]
        self._largest = self._metadata[:, self._positions].max(axis=0)
        self._known: dict[tuple[int, ...], np.ndarray] = {}

    def __call__(self, ids: np.ndarray, y: np.ndarray, z: np.ndarray) -> torch.Tensor:
        metadata = self._metadata[ids]
        for i in np.flatnonzero((y != self._rows.y[ids]) | (z != self._rows.z.codes[ids])).tolist():
            values = self._values(int(ids[i]), int(y[i]), int(z[i]))
            # A grouper has no place for a value beyond those in the dataset.
            metadata[i, self._positions] = np.where(values <= self._largest, values, metadata[i, self._positions])
        return torch.from_numpy(metadata)

    def _values(self, row: int, y: int, z: int) -> np.ndarray:
        key = (y, z, *(int(column.codes[row]) for column in self._rows.strata))
        if key not in self._known:
            edited = self._rows.edited(np.array([row]), np.array([y]), np.array([z]))
            columns = (*edited.attributes, edited.label, edited.z, edited.group)
            self._known[key] = np.array([column.codes[0] for column in columns[: len(self._positions)]])
        return self._known[key]


class EditedGroups:
    """The training groups (--groupby_fields) of rows after an edit."""

    def __init__(self, dataset: Dataset, grouper: Any) -> None:
        self._metadata, self._grouper = EditedMetadata(dataset), grouper
        self.n_groups: int = grouper.n_groups

    def __call__(self, ids: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
        return self._grouper.metadata_to_group(self._metadata(ids, y, z)).numpy()
