"""The dial: a mix between training's and a flat one, which trades average accuracy for the worst group."""

import logging
from collections.abc import Mapping

import numpy as np

from cdplugin.causal.crossfit import N_FOLDS, dealt
from cdplugin.causal.group_model import Calibration, class_logits, dialled_mix
from cdplugin.core.selection import Selection
from cdplugin.datasets.base import FLIPPED
from cdplugin.evaluation.intervals import accuracy_intervals, weighted_interval
from cdplugin.evaluation.metrics import acc_wg
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import flat
from cdplugin.runs.groups import GroupModel
from cdplugin.runs.record import Dial, DialPoint
from cdplugin.runs.scoring import Logits, Scorer
from cdplugin.training.group_fit import Cells

_SETTINGS = np.linspace(0, 1, 21).round(2).tolist()
_FEWEST_ROWS = 20  # of a group in validation, for its accuracy to tell two settings apart
log = logging.getLogger(__name__)


def dialled(
    groups: GroupModel, cells: Cells, scorer: Scorer, readings: Mapping[str, np.ndarray], max_cost: float | None
) -> tuple[Dial, Logits]:
    """The setting that validation chooses, and each split's logits under it. Without `max_cost` the mix is flat."""
    flat_logits = {split: groups.flat_logits(own) for split, own in readings.items()}
    _take_out_of_fold(flat_logits, groups, cells, scorer, readings)

    def logits_at(t: float, split: str) -> np.ndarray:
        return class_logits(flat_logits[split], dialled_mix(groups.train_mix, t))

    def curve(split: str) -> list[DialPoint]:
        predictions = [scorer.predictions(split, {split: logits_at(t, split)}) for t in _SETTINGS]
        weight = _to_the_training_mix(scorer, cells, split)
        return [_point(t, one, weight) for t, one in zip(_SETTINGS, predictions, strict=True)]

    curves, t = {split: curve(split) for split in ("val", "test") if split in readings}, 1.0
    if max_cost is not None:
        at_erm, sizes = curves["val"][0], np.bincount(cells.group[cells.val])
        allowed = [point for point in curves["val"] if point["acc_avg"] >= at_erm["acc_avg"] - max_cost - 1e-12]
        t = Selection().best(allowed, lambda point: (point["acc_wg"], point["acc_avg"]))["t"]
        if (least := sizes[sizes > 0].min()) < _FEWEST_ROWS:
            log.warning("The smallest validation group has %d row(s), so the dial's setting is a rough one.", least)
    logits = {split: logits_at(t, split) for split in readings}
    score = flat(scorer.summary("val", logits, is_for_selection=True))[scorer.config.val_metric]
    return {"t": t, "val_score": score, "curves": curves}, logits


def _take_out_of_fold(
    flat_logits: Logits, groups: GroupModel, cells: Cells, scorer: Scorer, readings: Mapping[str, np.ndarray]
) -> None:
    """The rows that fit the calibration flatter it, so each gets one that has seen neither it nor its pair."""
    ids, val = scorer.dataset.rows.id, scorer.splits["val"]
    units, first = np.unique(ids[val], return_index=True)
    fold_of_unit = dealt(np.argsort(cells.group[val][first], kind="stable"))
    splits = [split for split in ("val", "val" + FLIPPED) if split in readings]
    folds = {split: fold_of_unit[np.searchsorted(units, ids[scorer.splits[split]]) % len(units)] for split in splits}
    may_calibrate = np.isin(val, cells.calibrating)
    for fold in range(N_FOLDS):
        if (others := (folds["val"] != fold) & may_calibrate).any():
            calibration = Calibration.fit(groups.heads(readings["val"][others]), cells.group[val][others], cells.shape)
            for split in splits:
                asked = folds[split] == fold
                flat_logits[split][asked] = calibration.flat_logits(groups.heads(readings[split][asked]))


def _to_the_training_mix(scorer: Scorer, cells: Cells, split: str) -> np.ndarray:
    """A weight for each row. One whose value training lacks has none, unless all are such."""
    group = cells.group[scorer.splits[split][scorer.scored[split]]]
    weight = np.r_[0, cells.train_counts.ravel()][group + 1] / np.bincount(group + 1)[group + 1]
    return weight if weight.any() else np.ones(len(group))


def _point(t: float, predictions: Predictions, weight: np.ndarray) -> DialPoint:
    average = float(np.average(predictions.is_right, weights=weight))
    bounds = {"acc_avg": weighted_interval(average, weight), "acc_wg": accuracy_intervals(predictions)["acc_wg"]}
    return {"t": t, "acc_avg": average, "acc_wg": acc_wg(predictions), "intervals": bounds}
