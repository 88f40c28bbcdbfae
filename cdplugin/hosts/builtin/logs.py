"""What the loop tells of its progress: in the log, in the CSV tables that WILDS writes, and in Weights & Biases."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import ceil
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.special import log_softmax
from tqdm import tqdm

from cdplugin.core.errors import import_extra
from cdplugin.data.writing import csv_text, write_text
from cdplugin.evaluation.readable import shown
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, Summary, flat, single_value
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.runs.scoring import Logits

Row = dict[str, float]
_SECONDS_BETWEEN_LINES = 30
_SHOWN = ("acc_avg", *OFFICIAL_FIGURES, "acc_wg", "acc_wc", "corr_within_y", "flip_rate")
log = logging.getLogger(__name__)


class Logs:
    """`tables` holds the rows of each CSV file. They are part of the checkpoint, so that they can be written again."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._run, self._config = learner, learner.run, learner.config
        self.tables: dict[str, list[Row]] = {}
        uses_wandb = self._config.use_wandb and learner.processes.is_main
        self._wandb = import_extra("wandb", "wandb", "--use_wandb") if uses_wandb else None

    @contextmanager
    def opened(self, n_done: int) -> Iterator[None]:
        """`n_done` counts the batches before a resume."""
        config, total = self._config, self._learner.n_batches * self._config.n_epochs
        self._n_left = self._n_left_at_start = total - n_done
        self._started = self._last_line = time.monotonic()
        wanted = config.progress_bar if self._run.processes.is_main else False
        hidden = None if wanted is None else not wanted  # None: shown on a terminal
        with ExitStack() as stack:
            if self._wandb:
                if path := config.wandb_api_key_path:
                    stack.enter_context(patch.dict(os.environ, WANDB_API_KEY=Path(path).read_text().strip()))
                options = {"dir": config.log_dir, "config": config.as_stored(), **self._run.folder.wandb_options()}
                self._wandb_run = self._wandb.init(**options)
                stack.callback(self._wandb_run.finish)
            bar = tqdm(total=total, initial=n_done, unit="batch", smoothing=0.02, leave=False, disable=hidden)
            self._bar = stack.enter_context(bar)
            yield

    def count_batch(self) -> None:
        self._n_left -= 1
        self._bar.update()

    def log_step(self, epoch: int, step: int, loss: float) -> None:
        now, level = time.monotonic(), logging.DEBUG
        if now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, level = now, logging.INFO
        left = tqdm.format_interval((now - self._started) / (self._n_left_at_start - self._n_left) * self._n_left)
        log.log(level, "Epoch %d, step %d of %d: loss %.4f, %s left", epoch, step, self._learner.n_steps, loss, left)

    def add_training(self, epoch: int, seen: Seen, summary: Summary) -> None:
        """As in WILDS, the algo table gets a row every --log_every steps."""
        config = self._config
        window = config.log_every * config.gradient_accumulation_steps * config.batch_size
        for i, start in enumerate(range(0, len(seen.id), window), 1):
            id, logits, objective, y, z = (tensor[start : start + window].numpy() for tensor in seen)
            row = self._algo_row(id, y, z, logits) | {"objective": _finite_mean(objective)}
            self._add("train_algo", epoch, {"batch": min(i * config.log_every, self._learner.n_steps), **row})
        self._add("train_eval", epoch, flat(summary))

    def add_held_out(self, epoch: int, seen: Seen, logits: Logits, summaries: Mapping[str, Summary]) -> None:
        rows, lines, names = self._run.dataset.rows, {}, dict.fromkeys([*_SHOWN, self._config.val_metric])
        for split, summary in summaries.items():
            index = self._run.splits[split]
            row = self._algo_row(index, rows.y[index], rows.z.codes[index], logits[split])
            self._add(f"{split}_algo", epoch, {"batch": ceil(len(index) / self._config.batch_size), **row})
            self._add(f"{split}_eval", epoch, flat(summary))
            figures = [f"{name} {shown(single_value(summary, name))}" for name in names if name in summary]
            lines[split] = "  ".join(figures) + ("  (inferred groups)" if summary.get("n_inferred") else "")
        loss, mark = _finite_mean(seen.objective.numpy()), "  (best so far)" * (self._run.history.best_epoch == epoch)
        log.info("Epoch %d  loss %.4f  val: %s%s", epoch, loss, lines.pop("val"), mark)
        for split, line in lines.items():
            log.debug("  %s: %s", split, line)

    def write_tables(self) -> None:
        for name, rows in self.tables.items():
            columns = list(dict.fromkeys(column for row in rows for column in row))
            cells = ([row.get(column, "") for column in columns] for row in rows)
            write_text(self._run.folder.path / f"{name}.csv", csv_text(columns, cells))

    def _add(self, table: str, epoch: int, row: Row) -> None:
        self.tables.setdefault(table, []).append(row := {"epoch": epoch, **row})
        if self._wandb:
            self._wandb_run.log({f"{table}/{key}": value for key, value in row.items()})

    def _algo_row(self, id: np.ndarray, y: np.ndarray, z: np.ndarray, logits: np.ndarray) -> Row:
        """Its objective is the plain loss."""
        groups = self._learner.groups
        group, n_groups = groups(id, y, z), 0 if self._config.no_group_logging else groups.n_groups
        losses = -log_softmax(logits.astype(float), axis=1)[np.arange(len(y)), y]
        sizes, row = np.bincount(group, minlength=n_groups), Row()
        for name, values in (("loss", losses), ("acc", logits.argmax(axis=1) == y)):
            with np.errstate(invalid="ignore"):
                means = np.bincount(group, values, n_groups) / sizes
            row |= {f"{name}_group:{g}": float(means[g]) for g in range(n_groups)}
            row[f"{name}_avg"] = float(values.mean())
        row["objective"] = row["loss_avg"]
        if (known := self._run.dataset.rows.is_known) is not None:
            row["n_inferred"] = int((~known[id]).sum())
        return row | {f"count_group:{g}": int(sizes[g]) for g in range(n_groups)} | {"count": len(y)}


def _finite_mean(objective: np.ndarray) -> float:
    finite = objective[np.isfinite(objective)]
    return float(finite.mean()) if len(finite) else np.nan
