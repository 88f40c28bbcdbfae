"""WILDS's batches do not say which rows they hold, so the training loader adds that to the metadata."""

from argparse import Namespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdplugin.causal.protocols import Example
from cdplugin.datasets.base import WILDSSubset  # by way of our package, which patches wilds first
from cdplugin.datasets.edited_rows import EditedMetadata
from cdplugin.training.training_set import visit

ROW, CONTEXT = -2, -1  # the added metadata columns


class TaggedSubset(WILDSSubset):
    def __init__(self, subset: WILDSSubset, config: Namespace) -> None:
        super().__init__(subset.dataset, subset.indices, subset.transform, subset.do_transform_y)
        self.augment: Any = None
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers must see it change
        self._seed, self._edited_metadata = config.seed, EditedMetadata(subset.dataset)

    def __getitem__(self, idx: int) -> tuple[Any, Tensor, Tensor]:
        row = int(self.indices[idx])
        z = int(self.dataset.rows.z.codes[row])
        if self.augment is None:
            x, y, metadata = super().__getitem__(idx)
        else:
            x, y, metadata = self.dataset[row]
            when, transform = (self._seed, int(self.epoch), row), self.transform or (lambda same: same)
            visited = visit(Example(row, x, int(y), z), self.augment, transform, not isinstance(x, str), when)
            x, y, z = visited.x, y.new_tensor(visited.y), visited.z or 0
            metadata = self._edited_metadata(np.array([row]), np.array([visited.y]), np.array([z]))[0]
        return x, y, torch.cat([metadata, metadata.new_tensor([row, z])])
