"""Just Train Twice (Liu et al., 2021)."""

import logging

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cdplugin.algorithms.arguments import Batch, RunStage, TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.core.options import Count, Positive

log = logging.getLogger(__name__)


class JTT(Algorithm):
    """A short run of ERM, and then a fresh one that gives its errors more weight."""

    search_space = {"first_epochs": {"loguniform": [1, 4]}, "upweight": {"loguniform": [2, 100]}}
    has_convex_loss = True
    weight: Tensor

    def __init__(self, train: TrainingSummary, *, first_epochs: Count = 1, upweight: Positive = 20.0) -> None:
        super().__init__(train)
        self._train, self.first_epochs, self.upweight = train, first_epochs, upweight

    def prepare(self, run_stage: RunStage) -> None:
        first = run_stage(n_epochs=self.first_epochs)
        is_wrong = first.pred != first.y
        weight = np.where(is_wrong, self.upweight, 1.0)
        if is_wrong.any():
            share = 100 * weight[is_wrong].sum() / weight.sum()
            log.info("The first stage errs on %d training rows, which get %.0f%% of the weight.", is_wrong.sum(), share)
        else:
            log.warning("The first stage gets no training row wrong, so JTT trains as ERM. Lower first_epochs or --lr.")
        weight /= np.average(weight, weights=self._train.weight)  # so that the rate keeps its scale
        self.register_buffer("weight", torch.from_numpy(self._train.by_id(weight)), persistent=False)

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return (self.weight[batch.id] * F.cross_entropy(logits, batch.y, reduction="none")).mean()
