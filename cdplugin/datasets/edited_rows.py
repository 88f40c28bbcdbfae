"""A training row whose label or context an algorithm has edited belongs to another group."""

from typing import Any

import numpy as np
import torch

from cdplugin.datasets.base import AttributeDataset, metadata_field
from cdplugin.datasets.interface import Dataset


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
