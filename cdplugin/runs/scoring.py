"""From logits to metrics, and from each epoch's metrics to the best. Both hosts score through this."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import torch

from cdplugin.algorithms.base import Algorithm
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.rows import Rows
from cdplugin.core.selection import Selection
from cdplugin.datasets.base import FLIPPED, AttributeDataset
from cdplugin.datasets.flipped import EditedMetadata, FlippedTest, unflipped
from cdplugin.datasets.inferred import as_given, is_test, tested_dataset
from cdplugin.datasets.interface import Dataset, Splits
from cdplugin.evaluation.metrics import acc_wc, marks_of
from cdplugin.evaluation.predictions import Predictions
from cdplugin.evaluation.summary import Summary, flat, summarise, with_figures
from cdplugin.runs.config import RunConfig
from cdplugin.runs.record import Epoch, L2Search

Logits = Mapping[str, np.ndarray]  # by split, in dataset order
log = logging.getLogger(__name__)


class Scorer:
    """Scores the held-out splits. It leaves out the half of validation that refits a last layer, and its pairs."""

    def __init__(
        self,
        dataset: Dataset,
        splits: Splits,
        config: RunConfig,
        algorithm: Algorithm | None = None,
        refit_rows: np.ndarray | None = None,
    ) -> None:
        self.dataset, self.splits, self.config = dataset, splits, config
        self.edited_metadata = EditedMetadata(dataset)
        self.evaluated = _evaluated_splits(list(splits), config)
        self.requires = [] if algorithm is None else sorted(algorithm.requires)
        self.has_test_logits = algorithm is not None and type(algorithm).test_logits is not Algorithm.test_logits
        self.fits_on_validation = refit_rows is not None and bool(np.isin(refit_rows, splits["val"]).any())
        self.is_validation_held_out = refit_rows is None or not np.isin(splits["val"], refit_rows).all()
        self.scored = {split: np.arange(len(splits[split])) for split in self.evaluated}  # positions in each split
        if refit_rows is not None and self.is_validation_held_out:
            ids = dataset.rows.id
            for split in {"val", "val" + FLIPPED} & set(self.evaluated):
                self.scored[split] = np.flatnonzero(~np.isin(ids[splits[split]], ids[refit_rows]))
        self.tested = tested_dataset(dataset, splits)
        given, own = as_given(dataset), {split: splits[split][scored] for split, scored in self.scored.items()}
        self._grouped_as, self._examples = own, {}
        if isinstance(given, FlippedTest):
            self._grouped_as = {split: given.grouped_as[rows] for split, rows in own.items()}
            self._examples = {split: given.examples[rows] for split, rows in own.items()}
        self._rows = {split: self._rows_of(split) for split in self.scored}
        self.train_counts = dataset.rows.take(splits["train"]).counts()
        self._corrections = {split: self._correction(algorithm, split) for split in self.evaluated}
        self._check_val_metric()

    def predictions(self, split: str, logits: Logits) -> Predictions:
        scored, example = logits[split][self.scored[split]], self._examples.get(split)
        return Predictions.of(self._rows[split], scored, example=example, **self._corrections[split])

    def pairs(self, split: str, logits: Logits) -> Predictions | None:
        """Flip rate belongs to the flipped split. `val` has it too, so that it can select the epoch."""
        base = split.removesuffix(FLIPPED)
        if split not in ("val", base + FLIPPED) or base not in logits or base + FLIPPED not in logits:
            return None
        return reduce(Predictions.joined, [self.predictions(one, logits) for one in self.paired_splits(base)])

    def paired_splits(self, base: str) -> list[str]:
        """Those that hold the members of a split's pairs."""
        editor = self.dataset.editor
        return [base + FLIPPED] if editor and editor.edits_own_context else [base, base + FLIPPED]

    def summary(self, split: str, logits: Logits, is_for_selection: bool = False) -> Summary:
        """A selection needs no registered metric but the accuracies and --val_metric."""
        predictions, source = self.predictions(split, logits), self._source_of(split)
        only = ("acc_avg", "acc_wg", self.config.val_metric.partition(":")[0]) if is_for_selection else ()
        summary = summarise(predictions, self.pairs(split, logits), only)
        if self.config.val_metric == "acc_wc":
            summary["acc_wc"] = acc_wc(predictions)
        return _with_wilds_figures(summary, source, source.metadata_array[self._grouped_as[split]], predictions)

    def train_summary(self, ids: np.ndarray, y: np.ndarray, z: np.ndarray, logits: np.ndarray) -> Summary:
        """`y` and `z` are those that the model was trained on, after any edit."""
        predictions = Predictions.of(self.dataset.rows.edited(ids, y, z), logits)
        return _with_wilds_figures(summarise(predictions), self.dataset, self.edited_metadata(ids, y, z), predictions)

    def _source_of(self, split: str) -> Dataset:
        """The dataset whose attribute the split is scored by."""
        return self.tested if is_test(split) else self.dataset

    def _rows_of(self, split: str) -> Rows:
        source = self._source_of(split)
        rows = source.rows.take(self._grouped_as[split])
        return rows if source is self.dataset else rows.as_labelled()

    def _correction(self, algorithm: Algorithm | None, split: str) -> dict[str, np.ndarray | None]:
        rows = self.dataset.rows.take(self._grouped_as[split])  # as the algorithm knows them
        offsets = None if algorithm is None or self.config.is_dialled else algorithm.offsets(rows)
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
                raise unknown(flag, wanted, sorted([*row, "acc_wc"], key=lambda key: ":" in key))
        if np.isnan(row[name]):
            raise UserError(
                f"--val_metric {name} is undefined on this validation split: its groups are empty or under "
                "min_group_size. Use --val_metric acc_avg, or more data."
            )
        if marks_of(name.partition(":")[0]).rewards_constant_model:
            log.warning("Selecting on %s alone rewards a constant model. Check the accuracy beside it.", name)


def _with_wilds_figures(own: Summary, dataset: Dataset, metadata: torch.Tensor, predictions: Predictions) -> Summary:
    """A WILDS benchmark's official figures. Where its worst group is not ours, both are kept."""
    if isinstance(source := unflipped(dataset), AttributeDataset):
        return own
    metadata = metadata[:, : source.metadata_array.shape[1]]  # a flipped dataset keeps the original's columns in front
    results, _ = source.eval(torch.from_numpy(predictions.pred), torch.from_numpy(predictions.y), metadata)
    official = {key: float(value) for key, value in results.items() if ":" not in key and key != "acc_avg"}
    return with_figures(own, {f"wilds_{key}" if key in own else key: value for key, value in official.items()})


def _evaluated_splits(splits: list[str], config: RunConfig) -> list[str]:
    for split in config.eval_splits or []:
        if split not in splits:
            raise unknown("--eval_splits entry", split, splits)
    wanted = splits if config.evaluate_all_splits else ["val", "val" + FLIPPED, *(config.eval_splits or [])]
    wanted = [*wanted, *(split.removesuffix(FLIPPED) for split in wanted)]  # flip rate needs both halves
    return [split for split in splits if split in wanted and split != "train"]


@dataclass
class History:
    """Every finished epoch's scores, and the logits of the best and the latest."""

    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = -1
    best_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    last_logits: dict[str, torch.Tensor] = field(default_factory=dict)
    train_seconds: float = 0.0
    l2: L2Search | None = None
    requires: list[str] = field(default_factory=list)  # the algorithm's, with what it was seen to read
    errors: torch.Tensor | None = None  # those that tau=auto follows

    @property
    def best_score(self) -> float:
        score = self.epochs[self.best_epoch]["val_score"]
        return np.nan if score is None else score

    def would_be_best(self, validation: Summary, config: RunConfig) -> bool:
        if not self.epochs:
            return True
        rank, best = Selection(config.val_metric_decreasing).rank, self.epochs[self.best_epoch]["splits"]["val"]
        return rank(flat(validation)[config.val_metric], validation["acc_avg"]) > rank(self.best_score, best["acc_avg"])

    def add(self, summaries: dict[str, Summary], logits: Logits, config: RunConfig) -> bool:
        """Whether this epoch is the best so far."""
        is_best, score = self.would_be_best(summaries["val"], config), flat(summaries["val"])[config.val_metric]
        self.epochs.append({"epoch": len(self.epochs), "val_score": score, "splits": summaries})
        self.last_logits = {split: torch.from_numpy(values) for split, values in logits.items()}
        if is_best:
            self.best_epoch, self.best_logits = len(self.epochs) - 1, self.last_logits
        return is_best

    def note_requires(self, requires: Collection[str]) -> None:
        self.requires = sorted({*self.requires, *requires})

    def log_tie(self, metric: str) -> None:
        if len(self.epochs) > 1 and all(entry["val_score"] == self.best_score for entry in self.epochs):
            log.warning(
                f"Validation {metric} is the same in every epoch, as happens when a group is tiny or is never learned. "
                "The tie goes to the highest average accuracy, and then to the earliest epoch."
            )
