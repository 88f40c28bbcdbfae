"""The files that WILDS writes, derived wholly from a checkpoint so that they can be written again."""

from collections.abc import Iterator, Mapping
from math import ceil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax

from cdplugin.data.writing import csv_text, write_text
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.history import History
from cdplugin.runs.scoring import Logits, Scorer
from cdplugin.runs.weights import model_file_content, save_tensors

Row = dict[str, float]


class TrainedOn(NamedTuple):
    """An epoch's training rows, on the CPU and in the order in which they were met."""

    id: np.ndarray
    logits: np.ndarray
    objective: np.ndarray
    y: np.ndarray
    z: np.ndarray

    @classmethod
    def of(cls, seen: Seen) -> "TrainedOn":
        id, logits, objective, y, z = (tensor.cpu().numpy() for tensor in seen)
        # Under fp16 a batch may overflow. Its step was skipped, and its rows count as undecided.
        return cls(id, np.where(np.isfinite(logits).all(axis=1, keepdims=True), logits, 0), objective, y, z)

    @property
    def mean_objective(self) -> float:
        finite = self.objective[np.isfinite(self.objective)]
        return float(finite.mean()) if len(finite) else np.nan


def training_rows(learner: Learner, trained: TrainedOn, summary: Summary) -> Iterator[tuple[str, Row]]:
    """Each row with its table's name. As in WILDS, the algo table gets one every --log_every steps."""
    config = learner.config
    window = config.log_every * config.gradient_accumulation_steps * config.batch_size
    for i, start in enumerate(range(0, len(trained.id), window), 1):
        part = TrainedOn(*(values[start : start + window] for values in trained))
        row = _algo_row(learner, part.id, part.y, part.z, part.logits) | {"objective": part.mean_objective}
        yield "train_algo", {"batch": min(i * config.log_every, learner.n_steps), **row}
    yield "train_eval", flat(summary)


def held_out_rows(
    learner: Learner, scorer: Scorer, logits: Logits, summaries: Mapping[str, Summary]
) -> Iterator[tuple[str, Row]]:
    rows = scorer.dataset.rows
    for split, values in logits.items():
        index, n_batches = scorer.splits[split], ceil(len(values) / learner.config.batch_size)
        yield (
            f"{split}_algo",
            {"batch": n_batches, **_algo_row(learner, index, rows.y[index], rows.z.codes[index], values)},
        )
        yield f"{split}_eval", flat(summaries[split])


def _algo_row(learner: Learner, id: np.ndarray, y: np.ndarray, z: np.ndarray, logits: np.ndarray) -> Row:
    """Its objective is the plain loss."""
    group, n_groups = learner.groups(id, y, z), 0 if learner.config.no_group_logging else learner.groups.n_groups
    losses = -log_softmax(logits.astype(float), axis=1)[np.arange(len(y)), y]
    row: Row = {}
    sizes = np.bincount(group, minlength=n_groups)
    for name, values in (("loss", losses), ("acc", logits.argmax(axis=1) == y)):
        with np.errstate(invalid="ignore"):
            means = np.bincount(group, values, n_groups) / sizes
        row |= {f"{name}_group:{g}": float(means[g]) for g in range(n_groups)} | {f"{name}_avg": float(values.mean())}
    row["objective"] = row["loss_avg"]
    if (known := learner.inputs.dataset.rows.is_known) is not None:
        row["n_inferred"] = int((~known[id]).sum())
    return row | {f"count_group:{g}": int(sizes[g]) for g in range(n_groups)} | {"count": len(y)}


def write_tables(folder: Path, tables: Mapping[str, list[Row]]) -> None:
    for name, rows in tables.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        write_text(folder / f"{name}.csv", csv_text(columns, ([row.get(c, "") for c in columns] for row in rows)))


def write_epoch(folder: RunFolder, history: History, weights: dict[str, torch.Tensor]) -> None:
    config, epoch = folder.config, len(history.epochs) - 1
    kept: dict[int | str, bool] = {
        "best": config.save_best and history.best_epoch == epoch,
        "last": config.save_last,
        epoch: config.save_step is not None and (epoch + 1) % config.save_step == 0,
    }
    for name in (name for name, is_kept in kept.items() if is_kept):
        for split in history.last_logits:  # a kill may leave predictions missing, but never another epoch's
            folder.pred_file(split, name).unlink(missing_ok=True)
        save_tensors(folder.model_file(name), model_file_content(weights, epoch, history.best_score))
        folder.write_pred(history.last_logits, name)
