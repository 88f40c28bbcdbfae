"""Outputs of a checkout's model for any rows, outside the script's own passes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cdplugin.datasets.base import WILDSSubset  # by way of our package, which patches wilds first
from cdplugin.models.base import Classifier


class Predictor:
    """Runs WILDS's algorithm, `theirs`, with the transform and the batches of its validation loader."""

    def __init__(self, theirs: Any, validation: DataLoader[Any]) -> None:
        self._theirs, self._validation = theirs, validation

    def logits(self, rows: np.ndarray) -> np.ndarray:
        return self._outputs(rows, lambda forward: forward())

    def features(self, rows: np.ndarray, model: Classifier) -> np.ndarray:
        return self._outputs(rows, lambda forward: model.with_features(forward)[1])

    @torch.no_grad()
    def _outputs(self, rows: np.ndarray, compute: Callable[[Callable[[], Tensor]], Tensor]) -> np.ndarray:
        like: Any = self._validation
        loader = DataLoader(
            WILDSSubset(like.dataset.dataset, rows, like.dataset.transform, like.dataset.do_transform_y),
            like.batch_size,
            collate_fn=like.collate_fn,
            num_workers=like.num_workers if len(rows) > like.batch_size else 0,
            generator=torch.Generator(),  # or starting it would shift the run's random stream
        )
        if self._theirs.training:
            self._theirs.eval()
        return torch.cat([compute(partial(self._logits, batch)).float().cpu() for batch in loader]).numpy()

    def _logits(self, batch: Any) -> Tensor:
        return self._theirs.process_batch(batch)["y_pred"]
