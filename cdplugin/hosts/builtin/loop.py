"""The training loop. resume.pt is the one commit point; every other file is derived from it."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NoReturn

import numpy as np
import torch
from tqdm import tqdm

from cdplugin.core.errors import RunStopped, UserError
from cdplugin.evaluation.readable import shown
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, Summary, flat, single_value
from cdplugin.files.stored import CHECKPOINT, FORMAT, check_format
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.hosts.builtin.signals import SAVE_AND_CONTINUE, Signals
from cdplugin.hosts.builtin.wilds_files import Row, Wandb, algo_row, write_epoch, write_tables
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.scoring import History, Scorer
from cdplugin.runs.weights import check_whole, load_tensors, save_tensors

_STEPS_BETWEEN_SIGNAL_VOTES = 10  # with several processes, agreeing on a signal makes a GPU wait
_SECONDS_BETWEEN_LINES = 30
log = logging.getLogger(__name__)


@dataclass
class Progress:
    batch: int = 0  # batches done in the epoch under way
    seen: list[Any] = field(default_factory=list)
    tables: dict[str, list[Row]] = field(default_factory=dict)
    refitted_head: dict[str, torch.Tensor] = field(default_factory=dict)


class Loop:
    def __init__(self, learner: Learner, scorer: Scorer, folder: RunFolder) -> None:
        self.learner, self.scorer, self.folder = learner, scorer, folder
        self.config, self.processes = learner.config, learner.processes
        self.history, self.progress, self.signals = History(), Progress(), Signals()
        self.wandb = Wandb(folder) if self.config.use_wandb and self.processes.is_main else None
        self._n_logged_groups = 0 if self.config.no_group_logging else learner.groups.n_groups
        self._evaluation = learner.evaluation_batches(np.concatenate([scorer.splits[s] for s in scorer.evaluated]))
        self._clock = self._last_line = time.monotonic()

    def restore(self) -> None:
        state = load_tensors(self.folder.path / CHECKPOINT)
        check_format(self.folder.path / CHECKPOINT, state.get("format"))
        if "progress" not in state:
            raise UserError(f"{self.folder.path / CHECKPOINT} was written under --wilds_dir. Resume it there.")
        self.learner.load_state_dict(state)
        self.history, self.progress = History(**state["history"]), Progress(**state["progress"])
        self.progress.seen = [self._restored(part) for part in self.progress.seen]
        is_best_written_again = self.progress.batch == 0 and self.history.best_epoch == len(self.history.epochs) - 1
        if not is_best_written_again and os.path.exists(best := self.folder.model_file("best")):
            check_whole(best)  # it may well be the run's result
        log.info("Resuming at epoch %d, batch %d.", len(self.history.epochs), self.progress.batch)

    def _restored(self, seen: list[torch.Tensor]) -> Seen:
        if len(seen) < len(Seen._fields):  # the checkpoint is older than the record of edits
            rows = self.scorer.dataset.rows.take(seen[0].numpy())
            seen = [*seen, torch.from_numpy(rows.y), torch.from_numpy(rows.z.codes)]
        return Seen(*(tensor.to(self.processes.device) for tensor in seen))

    def train(self) -> None:
        if self.history.epochs and self.progress.batch == 0:
            self.processes.on_main(self._publish)  # a kill may have come between the checkpoint and its files
        wanted = self.config.progress_bar if self.processes.is_main else False
        bar = tqdm(
            total=self.learner.n_batches * self.config.n_epochs,
            initial=self._batches_done(),
            unit="batch",
            smoothing=0.02,
            leave=False,
            disable=None if wanted is None else not wanted,  # None: shown on a terminal
        )
        self._started = time.monotonic(), self._batches_done()
        with self.signals.watching(), bar:
            for epoch in range(len(self.history.epochs), self.config.n_epochs):
                bar.set_description(f"Epoch {epoch}")
                self._train_epoch(epoch, bar)
                self._finish_epoch(epoch)

    def _train_epoch(self, epoch: int, bar: Any) -> None:
        config, progress, n_batches = self.config, self.progress, self.learner.n_batches
        self._clock = time.monotonic()
        for batch in self.learner.steps(epoch, progress.batch):
            progress.batch += 1
            ends_step = progress.batch % config.gradient_accumulation_steps == 0 or progress.batch == n_batches
            progress.seen.append(self.learner.learn(batch, ends_step))
            bar.update()
            if not ends_step:
                continue
            step = ceil(progress.batch / config.gradient_accumulation_steps)
            if step % config.log_every == 0:
                self._log_step(epoch, step)
            if self.processes.count == 1 or step % _STEPS_BETWEEN_SIGNAL_VOTES == 0:
                self._obey_signals()
            if config.checkpoint_every and (epoch * self.learner.n_steps + step) % config.checkpoint_every == 0:
                self._checkpoint()
        self._count_time()

    def _finish_epoch(self, epoch: int) -> None:
        ids, train_logits, objective, y, z = (tensor.cpu().numpy() for tensor in self._seen())
        # Under fp16 a batch may overflow. Its step was skipped, and its rows count as undecided.
        train_logits = np.where(np.isfinite(train_logits).all(axis=1, keepdims=True), train_logits, 0)
        self._count_time()  # a GPU has only now caught up
        self._require_finite()
        if len(self.scorer.refit_rows):
            self._refit_head()
        with self._head_refitted():
            logits = self.evaluate()
        if not all(np.isfinite(values).all() for values in logits.values()):
            self._diverged()
        summaries = {split: self.scorer.summary(split, logits) for split in logits}
        train_row = flat(self.scorer.train_summary(ids, y, z, train_logits))
        window = self.config.log_every * self.config.gradient_accumulation_steps * self.config.batch_size
        for i, start in enumerate(range(0, len(ids), window), 1):
            part, step = slice(start, start + window), min(i * self.config.log_every, self.learner.n_steps)
            trained_on = ids[part], y[part], z[part]
            self._add_algo_row("train", epoch, step, trained_on, train_logits[part], _finite_mean(objective[part]))
        self._add_row("train_eval", {"epoch": epoch, **train_row})
        for split, values in logits.items():
            n_batches = ceil(len(values) / self.config.batch_size)
            rows, index = self.scorer.dataset.rows, self.scorer.splits[split]
            self._add_algo_row(split, epoch, n_batches, (index, rows.y[index], rows.z.codes[index]), values)
            self._add_row(f"{split}_eval", {"epoch": epoch, **flat(summaries[split])})
        is_best = self.history.add(summaries, logits, self.config)
        is_train_metric = self.config.scheduler_metric_split == "train"
        self.learner.optimization.end_epoch(train_row if is_train_metric else flat(summaries["val"]))
        self._log_epoch(epoch, _finite_mean(objective), summaries, is_best)
        self.progress.batch, self.progress.seen = 0, []
        self._clock = time.monotonic()
        self._checkpoint()
        self.processes.on_main(self._publish)
        if epoch + 1 < self.config.n_epochs:
            self._obey_signals(is_saved=True)

    def evaluate(self) -> dict[str, np.ndarray]:
        def stop_if_asked() -> None:
            if self.signals.must_stop and self.processes.count == 1 and not len(self.scorer.refit_rows):
                self._clock = time.monotonic()
                self._obey_signals()

        logits = self.learner.predict(self._evaluation, after_batch=stop_if_asked)
        edges = np.cumsum([len(self.scorer.splits[split]) for split in self.scorer.evaluated])
        return {
            split: part.copy() for split, part in zip(self.scorer.evaluated, np.split(logits, edges[:-1]), strict=True)
        }

    def _add_algo_row(
        self,
        split: str,
        epoch: int,
        batch: int,
        labels: tuple[np.ndarray, ...],
        logits: np.ndarray,
        objective: float | None = None,
    ) -> None:
        """`labels` holds the rows' ids, y and z."""
        row = algo_row(logits, labels[1], self.learner.groups(*labels), self._n_logged_groups, objective)
        self._add_row(f"{split}_algo", {"epoch": epoch, "batch": batch, **row})

    def _add_row(self, table: str, row: Row) -> None:
        self.progress.tables.setdefault(table, []).append(row)
        if self.wandb:
            self.wandb.log(table, row)

    def _refit_head(self) -> None:
        rows, name = self.scorer.refit_rows, self.learner.model.last_layer_name()
        features = self.learner.predict(self.learner.evaluation_batches(rows), features=True)
        weight, bias = self.learner.algorithm.refit(features.astype(np.float64), self.scorer.dataset.rows.take(rows))
        self.progress.refitted_head = {
            f"{name}.weight": torch.tensor(weight).float(),
            f"{name}.bias": torch.tensor(bias).float(),
        }

    @contextmanager
    def _head_refitted(self) -> Iterator[None]:
        """Training goes on with the head that it had."""
        model, refitted = self.learner.model, self.progress.refitted_head
        if not refitted:
            yield
            return
        trained = {name: tensor.clone() for name, tensor in model.state_dict().items() if name in refitted}
        model.load_state_dict(refitted, strict=False)
        yield
        model.load_state_dict(trained, strict=False)

    def _seen(self) -> Seen:
        self.progress.seen = [Seen(*map(torch.cat, zip(*self.progress.seen, strict=True)))]
        return self.progress.seen[0]

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.train_seconds += now - self._clock
        self._clock = now

    def _checkpoint(self) -> None:
        self._count_time()
        self._require_finite()
        progress = {**vars(self.progress), "seen": [list(self._seen())] if self.progress.seen else []}
        state = {"format": FORMAT, **self.learner.state_dict(), "history": vars(self.history), "progress": progress}
        self.processes.on_main(lambda: save_tensors(self.folder.path / CHECKPOINT, state))
        self._clock = time.monotonic()

    def _publish(self) -> None:
        write_epoch(self.folder, self.history, {**self.learner.model.state_dict(), **self.progress.refitted_head})
        write_tables(self.folder.path, self.progress.tables)

    def _obey_signals(self, is_saved: bool = False) -> None:
        received = self.processes.gathered(self.signals.received)
        if not any(received):
            return
        if not is_saved:
            self._checkpoint()
        where = f"Saved at epoch {len(self.history.epochs)}, batch {self.progress.batch}"
        if stop := next((number for number in received if number not in (0, SAVE_AND_CONTINUE)), 0):
            raise RunStopped(f"{where} on {signal.Signals(stop).name}. Continue with --resume.", 128 + stop)
        log.info("%s.", where)
        if not self.signals.must_stop:
            self.signals.received = 0

    def _require_finite(self) -> None:
        if not self.learner.is_finite():
            self._diverged()

    def _diverged(self) -> NoReturn:
        kept = "The last good checkpoint is kept." if (self.folder.path / CHECKPOINT).exists() else "Nothing was saved."
        raise RunStopped(
            f"Training diverged in epoch {len(self.history.epochs)}, by batch {self.progress.batch}: the loss or the "
            f"weights are no longer finite. {kept} Start again with a lower --lr, or with --max_grad_norm 1."
        )

    def _log_step(self, epoch: int, step: int) -> None:
        loss = float(self.progress.seen[-1].objective[-1])
        if not np.isfinite(loss):
            self._require_finite()  # under fp16 one overflow is no harm: that step was skipped
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if is_due:
            self._last_line = time.monotonic()
        line = f"Epoch {epoch}, step {step} of {self.learner.n_steps}: loss {loss:.4f}, {self._time_left()} left"
        log.log(logging.INFO if is_due else logging.DEBUG, line)

    def _log_epoch(self, epoch: int, loss: float, summaries: dict[str, Summary], is_best: bool) -> None:
        def figures(summary: Summary) -> str:
            names = ("acc_avg", *OFFICIAL_FIGURES, "acc_wg", "corr_within_y", "flip_rate")
            return "  ".join(f"{name} {shown(single_value(summary, name))}" for name in names if name in summary)

        log.info("Epoch %d  loss %.4f  val: %s%s", epoch, loss, figures(summaries["val"]), "  (best so far)" * is_best)
        for split, summary in summaries.items():
            if split != "val":
                log.debug("  %s: %s", split, figures(summary))

    def _batches_done(self) -> int:
        return self.learner.n_batches * len(self.history.epochs) + self.progress.batch

    def _time_left(self) -> str:
        since, n_before = self._started
        done = self._batches_done()
        remaining = self.learner.n_batches * self.config.n_epochs - done
        return tqdm.format_interval((time.monotonic() - since) / max(done - n_before, 1) * remaining)


def _finite_mean(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else np.nan
