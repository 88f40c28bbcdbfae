"""Adds counterfactual test rows to any dataset."""

import hashlib
import logging
from typing import Any

import numpy as np
from wilds.datasets.wilds_dataset import WILDSDataset

from cdplugin.causal.protocols import Editor, checked_edit, edits_own_context
from cdplugin.core.errors import UserError
from cdplugin.core.rows import Rows
from cdplugin.datasets.base import FLIPPED, AttributeDataset
from cdplugin.datasets.benchmarks import metadata_column, with_attribute
from cdplugin.datasets.interface import Dataset, input_kind, split_rows

log = logging.getLogger(__name__)


class FlippedTest(AttributeDataset):
    """`dataset` with a split `test_flipped`, which holds each test row in every other context.

    A flipped row has its original's id. A row that the editor cannot rewrite is left out. With an editor that has
    `edits_own_context`, the split holds the row's own context too, and flip rate is counted within it.

    Args:
        dataset: An `AttributeDataset`, or any WILDS dataset of texts or images.
        editor: Called as `editor(x, assumed=, target=, rng=)`. It returns the input in the target context, or None.
        val_flipped: Whether to add such a split for validation too.
        attribute: For a plain WILDS dataset, the metadata field that the editor changes.

    Example:
        FlippedTest(reviews, swap_names).get_subset("test_flipped")
    """

    def __init__(
        self, dataset: WILDSDataset, editor: Editor, val_flipped: bool = False, attribute: str | None = None
    ) -> None:
        if attribute is not None:
            with_attribute(dataset, attribute)
        if not hasattr(dataset, "rows"):
            raise UserError("Say which metadata field the editor changes, with attribute=NAME.")
        if not dataset.rows.has_few_contexts:
            raise UserError("An editor needs an attribute with a few named values, and this one has too many.")
        self.original: Dataset = dataset
        self._stand_in_for(dataset)
        self.editor, self._kind = editor, input_kind(dataset)
        self._input_of = getattr(editor, "input_of", dataset.get_input)
        self._edits: list[tuple[int, int, str | None]] = []  # row, target, and the rewrite unless it is large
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
        WILDSDataset.__init__(self, ".", False, self._split_scheme)

    def get_input(self, idx: int) -> Any:
        if idx < len(self.original):
            return self._input_of(idx)
        row, target, text = self._edits[idx - len(self.original)]
        return text if text is not None else self._edit(row, self._input_of(row), target)

    def source_of(self, idx: int) -> int:
        """The row of which a flipped row is the edit. Any other row is its own source."""
        return idx if idx < len(self.original) else self._edits[idx - len(self.original)][0]

    def _edit(self, row: int, x: Any, target: int) -> Any:
        assert self.editor is not None
        assumed, rng = int(self.original.rows.z.codes[row]), np.random.default_rng([row, target])
        return checked_edit(self.editor, x, assumed, target, rng, self._kind, f"row {row}")

    def _edits_of(self, row: int, x: Any) -> dict[int, Any]:
        """The row in each context of its flipped split."""
        z, holds_own = self.original.rows.z, edits_own_context(self.editor)
        targets = [target for target in range(len(z.values)) if holds_own or target != z.codes[row]]
        edits = {target: edited for target in targets if (edited := self._edit(row, x, target)) is not None}
        return {} if holds_own and len(edits) < 2 else edits

    def _add_split(self, split: str, content: Any) -> np.ndarray:
        rows, n_before = split_rows(self.original, split), len(self._edits)
        if (known := self.original.rows.is_known) is not None:  # an edit starts from the row's true context
            rows = rows[known[rows]]
            if not len(rows):
                log.warning("No %s row has an attribute label, so there is no flip rate.", split)
                return np.zeros(0, np.int64)
        changed = set()
        for row in rows.tolist():
            x = self._input_of(row)
            for target, edited in self._edits_of(row, x).items():
                self._edits.append((row, target, None if self._kind.is_in_files else edited))
                content.update(key := self._kind.key(edited))
                if key != self._kind.key(x):
                    changed.add(row)
        self.notes[f"{split}_editable_share"] = len(changed) / len(rows)
        log.info(
            "The editor changes %.1f%% of the %s rows; the rest cannot flip.", 100 * len(changed) / len(rows), split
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
