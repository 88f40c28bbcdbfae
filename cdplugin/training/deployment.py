"""What a run adds to its selected model once training has ended: the group model, and with it any dial or repair."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cdplugin.datasets.interface import Dataset, Splits
from cdplugin.runs.record import Repair
from cdplugin.runs.results import Deployment
from cdplugin.runs.scoring import Scorer
from cdplugin.training.dial import dialled
from cdplugin.training.group_fit import Cells, Read


class BaseScores(NamedTuple):
    """What the model to be repaired says."""

    logits: np.ndarray  # for each row of the dataset, and NaN for one that is not held out
    facts: Repair


ScoreBase = Callable[[Dataset, Splits], BaseScores]  # is given the held-out splits


def deployment_of(scorer: Scorer, cells: Cells, read: Read, base: BaseScores | None) -> Deployment:
    groups = cells.fitted(read, base.logits if base else None)
    if not scorer.config.is_dialled:
        return Deployment(groups)
    readings = {split: groups.read(read(scorer.splits[split])) for split in scorer.evaluated}
    if base:
        for split, own in readings.items():
            own[:, : cells.shape[0]] = base.logits[scorer.splits[split]]
    dial, logits = dialled(groups, cells, scorer, readings, scorer.config.max_cost)
    return Deployment(groups, dial, logits, base.facts if base else None)
