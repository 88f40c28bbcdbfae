"""WILDS's batches do not say which rows they hold, so the training loader adds that to the metadata."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdplugin.datasets.base import WILDSSubset  # by way of our package, which patches wilds first
from cdplugin.datasets.edited_rows import EditedMetadata
from cdplugin.datasets.interface import find_input_kind
from cdplugin.editors.base import Example
from cdplugin.training.step import Visitor
from cdplugin.training.training_set import Subsample

ROW, CONTEXT = -2, -1  # the added metadata columns


class TaggedSubset(WILDSSubset):
    """The training split. With a `visitor` it gives the algorithm's edit of each row, or a stack of several views."""

    def __init__(self, subset: WILDSSubset) -> None:
        super().__init__(subset.dataset, subset.indices, subset.transform, subset.do_transform_y)
        self.visitor: Visitor | None = None
        self.subsample: Subsample | None = None
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers must see it change
        self._edited_metadata = EditedMetadata(subset.dataset)
        kind = find_input_kind(subset.dataset)
        self._is_random = kind is None or kind.has_random_transforms

    def __getitem__(self, idx: int) -> tuple[Any, Tensor, Tensor]:
        if self.subsample is not None:
            idx = int(self.subsample.in_place_of(np.asarray(idx), int(self.epoch)))
        row = int(self.indices[idx])
        z = int(self.dataset.rows.z.codes[row])
        if self.visitor is None:
            x, y, metadata = super().__getitem__(idx)
        else:
            x, y, metadata = self.dataset[row]
            transform = self.transform or (lambda same: same)
            views = self.visitor.visit(Example(row, x, int(y), z), int(self.epoch), row, transform, self._is_random)
            x = views[0].x if len(views) == 1 else torch.stack([view.x for view in views])
            y, z = y.new_tensor(views[0].y), views[0].z or 0
            metadata = self._edited_metadata(np.array([row]), np.array([views[0].y]), np.array([z]))[0]
        return x, y, torch.cat([metadata, metadata.new_tensor([row, z])])
