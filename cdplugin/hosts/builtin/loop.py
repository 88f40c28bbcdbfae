"""The training loop: epochs, evaluations, and when to save."""

import logging
import signal
import time
from contextlib import nullcontext
from itertools import chain
from math import ceil
from typing import Any, NoReturn

import numpy as np

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.base import FLIPPED
from cdplugin.evaluation.summary import flat
from cdplugin.hosts.builtin.checkpoint import Progress, restored_progress, save_checkpoint
from cdplugin.hosts.builtin.exact_epoch import ExactEpoch
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.progress import ProgressLines, Wandb, log_epoch
from cdplugin.hosts.builtin.signals import SAVE_AND_CONTINUE, Signals
from cdplugin.hosts.builtin.wilds_files import TrainedOn, held_out_rows, training_rows, write_epoch, write_tables
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.history import History
from cdplugin.runs.scoring import Scorer
from cdplugin.runs.upgrade import history_of
from cdplugin.training.hooks import requires_of
from cdplugin.training.refitting import refitted_head, with_head

_STEPS_BETWEEN_SIGNAL_VOTES = 10  # with several processes, agreeing on a signal makes a GPU wait
log = logging.getLogger(__name__)


class Loop:
    """Trains a learner to its last epoch. `refit_rows` are for an algorithm that refits the last layer."""

    def __init__(self, learner: Learner, scorer: Scorer, folder: RunFolder, refit_rows: np.ndarray | None) -> None:
        self.learner, self.scorer, self.folder, self._refit_rows = learner, scorer, folder, refit_rows
        self.config, self.processes = learner.config, learner.processes
        self.history, self.progress, self.signals = History(), Progress(), Signals()
        self._wandb = Wandb(folder) if self.config.use_wandb and self.processes.is_main else None
        self._evaluation = learner.evaluation_batches(np.concatenate([scorer.splits[s] for s in scorer.evaluated]))
        self._clock = time.monotonic()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.learner.load_state_dict(checkpoint)
        self.history = History(**history_of(checkpoint, self.config.as_stored(), self.scorer.dataset.notes))
        self.progress = restored_progress(checkpoint, self.scorer.dataset.rows, self.processes.device)
        log.info("Resuming at epoch %d, batch %d.", len(self.history.epochs), self.progress.batch)

    def train(self) -> None:
        if self.history.epochs and self.progress.batch == 0:
            self.processes.on_main(self._publish)  # a kill may have come between the checkpoint and its files
        with self._wandb.running() if self._wandb else nullcontext():
            lines = ProgressLines(self.learner, self.learner.n_batches * len(self.history.epochs) + self.progress.batch)
            with self.signals.watching(), lines.bar:
                for epoch in range(len(self.history.epochs), self.config.n_epochs):
                    lines.bar.set_description(f"Epoch {epoch}")
                    if self.config.solver == "exact":
                        self._fit_exactly()
                    else:
                        self._train_epoch(epoch, lines)
                    self._finish_epoch(epoch)

    def evaluate(self) -> dict[str, np.ndarray]:
        """The logits of each evaluated split."""

        def stop_if_asked() -> None:
            # A checkpoint must hold the trained head, not a refitted one.
            if self.signals.must_stop and self.processes.count == 1 and self._refit_rows is None:
                self._clock = time.monotonic()
                self._obey_signals()

        with with_head(self.learner.model, self.progress.refitted_head):
            logits = self.learner.predict(self._evaluation, after_batch=stop_if_asked)
        edges = np.cumsum([len(self.scorer.splits[split]) for split in self.scorer.evaluated])
        return {
            split: part.copy() for split, part in zip(self.scorer.evaluated, np.split(logits, edges[:-1]), strict=True)
        }

    def logits_of(self, rows: np.ndarray) -> np.ndarray:
        """Of any rows of the dataset, from the latest epoch's model."""
        with with_head(self.learner.model, self.progress.refitted_head):
            return self.learner.predict(self.learner.evaluation_batches(rows))

    def _train_epoch(self, epoch: int, lines: ProgressLines) -> None:
        config, progress, n_batches = self.config, self.progress, self.learner.n_batches
        self._clock = time.monotonic()
        for batch in self.learner.batches(epoch, progress.batch):
            progress.batch += 1
            ends_step = progress.batch % config.gradient_accumulation_steps == 0 or progress.batch == n_batches
            progress.seen.append(self.learner.learn(batch, ends_step))
            lines.count_batch()
            if not ends_step:
                continue
            step = ceil(progress.batch / config.gradient_accumulation_steps)
            if step % config.log_every == 0:
                loss = float(progress.seen[-1].objective[-1])
                if not np.isfinite(loss):
                    self._require_finite()  # under fp16 one overflow is no harm: that step was skipped
                lines.log_step(epoch, step, loss)
            if self.processes.count == 1 or step % _STEPS_BETWEEN_SIGNAL_VOTES == 0:
                self._obey_signals()
            if config.checkpoint_every and (epoch * self.learner.n_steps + step) % config.checkpoint_every == 0:
                self._checkpoint()
        self._count_time()

    def _fit_exactly(self) -> None:
        splits = {
            split: self.scorer.splits[split] for split in ("val", "val" + FLIPPED) if split in self.scorer.evaluated
        }

        def validation_logits() -> dict[str, np.ndarray]:
            self._obey_signals()  # a resumed run fits the path again from its start
            if self._refit_rows is not None:
                self._refit(self._refit_rows)
            return {split: self.logits_of(rows) for split, rows in splits.items()}

        self._clock = time.monotonic()
        seen, self.history.l2 = ExactEpoch(self.learner, self.scorer, validation_logits).run()
        self.progress.seen = [seen]

    def _finish_epoch(self, epoch: int) -> None:
        learner, scorer, trained = self.learner, self.scorer, TrainedOn.of(self.progress.all_seen())
        self._count_time()  # a GPU has only now caught up
        self._require_finite()
        if not np.isfinite(trained.mean_objective) and self.config.precision != "fp16":
            log.warning("The loss was not finite in some batches, though the weights are. Is it a mean over no rows?")
        if self._refit_rows is not None:
            self._refit(self._refit_rows)
        logits = self.evaluate()
        if not all(np.isfinite(values).all() for values in logits.values()):
            self._diverged()
        summaries = {split: scorer.summary(split, logits) for split in logits}
        on_train = scorer.train_summary(trained.id, trained.y, trained.z, trained.logits)
        rows = chain(training_rows(learner, trained, on_train), held_out_rows(learner, scorer, logits, summaries))
        for table, row in rows:
            self.progress.tables.setdefault(table, []).append({"epoch": epoch, **row})
            if self._wandb:
                self._wandb.log(table, {"epoch": epoch, **row})
        is_best = self.history.add(summaries, logits, self.config)
        is_train_metric = self.config.scheduler_metric_split == "train"
        learner.optimization.end_epoch(flat(on_train if is_train_metric else summaries["val"]))
        log_epoch(epoch, trained.mean_objective, summaries, is_best)
        self.progress.batch, self.progress.seen = 0, []
        self._clock = time.monotonic()
        self._checkpoint()
        self.processes.on_main(self._publish)
        if epoch + 1 < self.config.n_epochs:
            self._obey_signals(is_saved=True)

    def _refit(self, rows: np.ndarray) -> None:
        learner = self.learner
        features = learner.predict(learner.evaluation_batches(rows), features=True)
        head = refitted_head(learner.algorithm, learner.model, self.scorer.dataset, rows, features)
        self.progress.refitted_head = self.processes.gathered(head)[0]  # a random fit may differ between processes

    def _count_time(self) -> None:
        now = time.monotonic()
        self.history.train_seconds += now - self._clock
        self._clock = now

    def _checkpoint(self) -> None:
        self._count_time()
        self._require_finite()
        self.history.note_requires(requires_of(self.learner.algorithm))
        save_checkpoint(self.folder, self.learner, self.history, self.progress)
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
        remedy = "Start again with a lower --lr, or with --max_grad_norm 1."
        if not registry.algorithms.is_ours(self.config.algorithm):
            remedy += " Or the method's own loss is NaN, as the mean over a group that a batch lacks would be."
        raise RunStopped(
            f"Training diverged in epoch {len(self.history.epochs)}, by batch {self.progress.batch}: the loss or the "
            f"weights are no longer finite. {kept} {remedy}"
        )
