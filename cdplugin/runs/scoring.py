"""From logits to metrics, and the choice of an epoch. Both hosts score through this."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from cdplugin.algorithms.base import Algorithm
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.datasets.base import FLIPPED, AttributeDataset
from cdplugin.datasets.edited_rows import EditedMetadata
from cdplugin.datasets.splitting import stratified_splits
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, flat, summarise

Logits = Mapping[str, np.ndarray]  # by split, in dataset order
log = logging.getLogger(__name__)


class Scorer:
    def __init__(
        self, dataset: Any, splits: Mapping[str, np.ndarray], algorithm: Algorithm | None, config: Namespace
    ) -> None:
        self.dataset, self.splits, self.config = dataset, splits, config
        self.edited_metadata = EditedMetadata(dataset)
        self.evaluated = _evaluated_splits(list(splits), config)
        self.refit_rows = np.empty(0, np.int64)
        self._scored = {split: np.arange(len(splits[split])) for split in self.evaluated}
        if algorithm is not None and algorithm.fits_on_validation:
            self._set_aside_for_refit()
        self._rows = {split: dataset.rows.take(splits[split][kept]) for split, kept in self._scored.items()}
        self.train_counts = dataset.rows.take(splits["train"]).counts()
        self._corrections = {split: self._correction(algorithm, split) for split in self.evaluated}
        self._check_val_metric()

    def predictions(self, split: str, logits: Logits) -> Predictions:
        return Predictions.of(self._rows[split], logits[split][self._scored[split]], **self._corrections[split])

    def pairs(self, split: str, logits: Logits) -> Predictions | None:
        """Flip rate belongs to the flipped split. `val` has it too, so that it can select the epoch."""
        base = split.removesuffix(FLIPPED)
        if split not in ("val", base + FLIPPED) or base not in logits or base + FLIPPED not in logits:
            return None
        return self.predictions(base, logits).joined(self.predictions(base + FLIPPED, logits))

    def summary(self, split: str, logits: Logits) -> Summary:
        predictions = self.predictions(split, logits)
        own = summarise(predictions, self.pairs(split, logits))
        return own | self._wilds_metrics(self.splits[split][self._scored[split]], predictions, own)

    def train_summary(self, ids: np.ndarray, y: np.ndarray, z: np.ndarray, logits: np.ndarray) -> Summary:
        """`y` and `z` are those that the model was trained on, after any edit."""
        predictions = Predictions.of(self.dataset.rows.edited(ids, y, z), logits)
        own = summarise(predictions)
        return own | self._wilds_metrics(ids, predictions, own)

    def _wilds_metrics(self, ids: np.ndarray, predictions: Predictions, own: Summary) -> Summary:
        """A WILDS benchmark's official figures. Where its worst group is not ours, both are kept."""
        source = getattr(self.dataset, "original", self.dataset)
        if isinstance(source, AttributeDataset):
            return {}
        # A flipped dataset keeps the original's metadata columns in front.
        metadata = self.edited_metadata(ids, predictions.y, predictions.z)[:, : source.metadata_array.shape[1]]
        results, _ = source.eval(torch.from_numpy(predictions.pred), torch.from_numpy(predictions.y), metadata)
        official = {key: float(value) for key, value in results.items() if ":" not in key and key != "acc_avg"}
        return {f"wilds_{key}" if key in own else key: value for key, value in official.items()}

    def _set_aside_for_refit(self) -> None:
        """Half of validation refits the last layer. Only the other half is scored, so it alone selects."""
        rows = self.dataset.rows.take(self.splits["val"])
        rng, halves = np.random.default_rng(0), ["val", "refit"]
        is_refit = stratified_splits(rows.group.codes, rng, rows.id, halves, self.config.input_rules) == "refit"
        if absent := sorted(set(rows.classes) - set(rows.label.names()[is_refit])):
            raise UserError(
                f"{self.config.algorithm} fits on half of validation, where no row has the label {listing(absent)}. "
                "Correct that label if it is a typo, or add rows."
            )
        self.refit_rows = self.splits["val"][is_refit]
        for split in {"val", "val" + FLIPPED} & set(self.evaluated):
            self._scored[split] = np.flatnonzero(~np.isin(self.dataset.rows.id[self.splits[split]], rows.id[is_refit]))
        log.info(
            "%d validation rows refit the last layer; the other %d select the epoch.", is_refit.sum(), (~is_refit).sum()
        )

    def _correction(self, algorithm: Algorithm | None, split: str) -> dict[str, np.ndarray | None]:
        rows = self._rows[split]
        offsets = None if algorithm is None else algorithm.offsets(rows)
        if offsets is None or not rows.has_few_contexts:
            return {"offsets": offsets}
        # G describes the training distribution, so on a balanced split it would look miscalibrated.
        weight = (self.train_counts / np.maximum(rows.counts(), 1))[rows.y, rows.z.codes]
        return {"offsets": offsets, "train_weight": weight / weight.mean() if weight.any() else None}

    def _check_val_metric(self) -> None:
        rng = np.random.default_rng(0)
        trial = {s: rng.normal(size=(len(self.splits[s]), self.dataset.n_classes)) for s in self.evaluated}
        row, name = flat(self.summary("val", trial)), self.config.val_metric
        # WILDS's own scheduler may also read its algo log.
        scheduled = None if self.config.wilds_dir else self.config.scheduler_metric_name
        for flag, wanted in (("--val_metric", name), ("--scheduler_metric_name", scheduled)):
            if wanted is not None and wanted not in row:
                raise unknown(flag, wanted, sorted(row, key=lambda key: ":" in key))
        if np.isnan(row[name]):
            raise UserError(
                f"--val_metric {name} is undefined on this validation split: its groups are empty or under "
                "min_group_size. Use --val_metric acc_avg, or more data."
            )
        if name.startswith(("flip_rate", "corr_within_y")):
            log.warning("Selecting on %s alone rewards a constant model. Check the accuracy beside it.", name)


def _evaluated_splits(splits: list[str], config: Namespace) -> list[str]:
    for split in config.eval_splits or []:
        if split not in splits:
            raise unknown("--eval_splits entry", split, splits)
    wanted = splits if config.evaluate_all_splits else ["val", "val" + FLIPPED, *(config.eval_splits or [])]
    wanted = [*wanted, *(split.removesuffix(FLIPPED) for split in wanted)]  # flip rate needs both halves
    return [split for split in splits if split in wanted and split != "train"]


@dataclass
class History:
    """Every finished epoch's scores, and the logits of the best and the latest."""

    epochs: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = -1
    best_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    last_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    train_seconds: float = 0.0

    @property
    def best_score(self) -> float:
        return self.epochs[self.best_epoch]["val_score"]

    def would_be_best(self, validation: Summary, config: Namespace) -> bool:
        """NaN is worse than any number. Average accuracy breaks a tie, and then the earlier epoch wins."""
        if not self.epochs:
            return True
        best = ranked(self.best_score, config), self.epochs[self.best_epoch]["splits"]["val"]["acc_avg"]
        return (ranked(flat(validation)[config.val_metric], config), validation["acc_avg"]) > best

    def add(self, summaries: dict[str, Summary], logits: Logits, config: Namespace) -> bool:
        """Whether this epoch is the best so far."""
        is_best, score = self.would_be_best(summaries["val"], config), flat(summaries["val"])[config.val_metric]
        self.epochs.append({"epoch": len(self.epochs), "val_score": score, "splits": summaries})
        self.last_logits = {split: torch.from_numpy(values) for split, values in logits.items()}
        if is_best:
            self.best_epoch, self.best_logits = len(self.epochs) - 1, self.last_logits
        return is_best

    def log_tie(self, metric: str) -> None:
        n_tied = sum(entry["val_score"] == self.best_score for entry in self.epochs)
        if n_tied == len(self.epochs) > 1:
            log.warning(
                "Validation %s is the same in every epoch, as happens when a group is tiny. The tie goes to the "
                "highest average accuracy, and then to the earliest epoch.",
                metric,
            )
        elif n_tied > 1:
            log.info(
                "%d epochs tie on validation %s. The earliest with their highest average accuracy is kept.",
                n_tied,
                metric,
            )


def ranked(score: float, config: Namespace) -> float:
    """Higher is better."""
    if np.isnan(score):
        return -np.inf
    return -score if config.val_metric_decreasing else score
