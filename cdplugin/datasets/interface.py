"""What a run needs of a dataset, whether it is one of ours or one of WILDS's with an attribute named."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from cdplugin.core.rows import Rows
from cdplugin.data.images import StoredImages
from cdplugin.data.kinds import IMAGE, InputKind, find_kind, kind_of
from cdplugin.editors.base import ContextModel, Editor

Splits = Mapping[str, np.ndarray]  # the row numbers that a run uses of each split


class Dataset(Protocol):
    """A WILDSDataset with five more attributes. `AttributeDataset` has them, and `with_attribute` adds them."""

    rows: Rows
    editor: Editor | None
    context_model: ContextModel | None
    notes: dict[str, object]  # facts for the `data` of results.json, whose `DataFacts` types those that are read again
    stored_images: StoredImages | None  # the files of its first rows; any further rows are edits of those

    # The rest is WILDS's own interface.
    n_classes: int
    original_resolution: Sequence[int] | None
    split_dict: dict[str, int]
    split_array: np.ndarray
    metadata_fields: list[str]
    metadata_array: torch.Tensor

    def __len__(self) -> int: ...

    def get_input(self, idx: int) -> Any: ...

    def get_subset(self, split: str, frac: float = 1.0, transform: Any = None) -> Any: ...

    def eval(
        self, y_pred: torch.Tensor, y_true: torch.Tensor, metadata: torch.Tensor
    ) -> tuple[dict[str, float], str]: ...


def split_rows(dataset: Dataset, split: str) -> np.ndarray:
    return np.flatnonzero(np.asarray(dataset.split_array) == dataset.split_dict[split])


def splits_of(dataset: Dataset, frac: float = 1.0) -> Splits:
    return {split: dataset.get_subset(split, frac).indices for split in dataset.split_dict}


def input_kind(dataset: Dataset) -> InputKind:
    return find_input_kind(dataset) or kind_of(dataset.get_input(0))


def find_input_kind(dataset: Dataset) -> InputKind | None:
    """For a dataset that may come from a checkout, and hold neither texts nor images."""
    return IMAGE if getattr(dataset, "stored_images", None) else find_kind(dataset.get_input(0))
