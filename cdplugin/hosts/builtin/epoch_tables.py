"""The rows that an epoch adds to WILDS's eval and algo tables."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.hosts.builtin.wilds_files import Row
from cdplugin.runs.scoring import Logits, Scorer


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
