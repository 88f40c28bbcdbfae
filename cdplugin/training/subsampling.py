"""The training rows that an algorithm keeps. An epoch goes round them, so it has as many steps as ERM's."""

import logging

import numpy as np

from cdplugin.algorithms.arguments import TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.core.errors import UserError
from cdplugin.runs.config import RunConfig
from cdplugin.training.hooks import own_hook

log = logging.getLogger(__name__)


class Subsample:
    """`kept` holds positions in the training split: all of them, unless the algorithm has `rows_to_train_on`."""

    def __init__(self, algorithm: Algorithm, train: TrainingSummary, config: RunConfig) -> None:
        self._n_rows, self.kept = len(train.id), np.arange(len(train.id))
        choose = own_hook(algorithm, "rows_to_train_on")
        if choose is not None:
            if config.uniform_over_groups or config.train_loader == "group":
                raise UserError(
                    f"{config.algorithm} chooses its own training rows, so they cannot also be drawn by group. "
                    "Use --train_loader standard --uniform_over_groups false."
                )
            rng = np.random.default_rng([config.seed, 2**32])  # no epoch has this stream
            ids = np.asarray(choose(rng))
            if ids.dtype.kind not in "iu" or not ids.size or not np.isin(ids, train.id).all():
                raise UserError(
                    "rows_to_train_on must return the ids of some training rows, such as train.id[is_kept]."
                )
            self.kept = rng.permutation(np.flatnonzero(np.isin(train.id, ids)))
            log.info("%s trains on %d of the %d training rows.", config.algorithm, len(self.kept), self._n_rows)
        self.left_out = np.delete(train.id, self.kept)

    def in_place_of(self, drawn: np.ndarray, epoch: int) -> np.ndarray:
        """The kept rows for the positions that a sampler drew. Each epoch goes on where the last ended."""
        return self.kept[(drawn + epoch * self._n_rows) % len(self.kept)]
