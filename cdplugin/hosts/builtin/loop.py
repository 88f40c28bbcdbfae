"""The training loop: epochs, evaluations, and resume.pt, from which every other file of an epoch is derived."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import ceil
from typing import Any, NoReturn

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError
from cdplugin.core.options import PER_STEP_SCHEDULES
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.base import FLIPPED
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.hosts.builtin.batches import SIGNALS
from cdplugin.hosts.builtin.learner import Learner, Seen
from cdplugin.hosts.builtin.logs import Logs
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.scoring import History
from cdplugin.runs.upgrade import seen_of
from cdplugin.runs.weights import check_whole, load_tensors, model_file_content, restore_saved, save_tensors
from cdplugin.training.attribute_labels import keep_attributes
from cdplugin.training.deployment import ScoreBase
from cdplugin.training.refitting import Head, refitted_head, with_head
from cdplugin.training.run import TrainStage

SAVE_AND_CONTINUE = [number for number in SIGNALS if number not in (signal.SIGINT, signal.SIGTERM)]
_STEPS_BETWEEN_SIGNAL_VOTES = 10  # with several processes, agreeing on a signal makes a GPU wait
log = logging.getLogger(__name__)


class Loop:
    """Trains a learner to its last epoch. A signal is only noted, and obeyed at the next point where that is safe."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self.run, self.config, self.processes = learner, learner.run, learner.config, learner.processes
        self._logs, self._signals, self._clock = Logs(learner), list[int](), time.monotonic()
        self._batch, self._seen = 0, list[Seen]()  # of the epoch under way
        self._head: Head = {}  # the refitted one, if there is one
        self._held_out = {split: self.run.splits[split] for split in self.run.scorer.evaluated}
        self._evaluation = learner.evaluation_batches(np.concatenate(list(self._held_out.values())))

    @property
    def _epoch(self) -> int:
        return len(self.run.history.epochs)

    def train(self, train_stage: TrainStage, is_resumed: bool) -> None:
        checkpoint = self._read_checkpoint() if is_resumed else None
        self.run.begin(is_resumed)
        self.run.prepare(train_stage)
        if checkpoint:
            self._restore(checkpoint)
            del checkpoint  # a second copy of the weights and of the optimiser
        self.run.complete(self._train_epochs)

    def evaluate_saved_model(self) -> None:
        run, asked = self.run, self.config.eval_epoch
        saved = load_tensors(run.folder.model_to_evaluate())
        restore_saved(self.learner.model, saved)
        run.begin()
        logits = self._evaluate()
        for name in [saved["epoch"], "best"] if asked is None else [asked]:
            self.processes.on_main(partial(run.folder.write_pred, logits, name))
        self.processes.on_main(lambda: run.results().write_evaluation(logits, saved["epoch"]))

    def repair(self, score_base: ScoreBase) -> None:
        """The base's scores are the run's one epoch. Its own model is saved untrained, for its features."""
        run = self.run
        run.base = base = score_base(run.dataset, self._held_out)
        logits = {split: base.logits[rows] for split, rows in self._held_out.items()}
        run.begin()
        self.processes.on_main(lambda: keep_attributes(run.dataset, run.folder))
        run.history.add({split: run.scorer.summary(split, logits) for split in logits}, logits, self.config)
        if self.config.eval_only:
            return self.processes.on_main(lambda: run.results().write_evaluation(logits, 0))
        content = model_file_content(self.learner.model.state_dict(), 0, run.history.best_score)
        self.processes.on_main(lambda: save_tensors(run.folder.model_file("best"), content))
        self.processes.on_main(lambda: run.results().write_training(run.history))

    def logits_of(self, rows: np.ndarray) -> np.ndarray:
        """Of any rows of the dataset, from the latest epoch's model."""
        with with_head(self.learner.model, self._head):
            return self.learner.predict(self.learner.evaluation_batches(rows))

    def _train_epochs(self) -> None:
        if self._epoch and not self._batch:
            self.processes.on_main(self._write_files)  # a kill may have come between the checkpoint and its files
        with (
            self._logs.opened(n_done=self._epoch * self.learner.n_batches + self._batch),
            handling_signals(SIGNALS, lambda number, _: self._signals.append(number)),
        ):
            while self._epoch < self.config.n_epochs:
                self._clock = time.monotonic()
                if self.config.solver == "exact":
                    self._seen = [self.learner.fit_exactly(self._validate)]
                else:
                    self._take_steps()
                self._finish_epoch()

    def _take_steps(self) -> None:
        config, learner = self.config, self.learner
        for batch in learner.batches(self._epoch, self._batch):
            self._batch += 1
            ends_step = self._batch % config.gradient_accumulation_steps == 0 or self._batch == learner.n_batches
            self._seen.append(learner.learn(batch, ends_step))
            self._logs.count_batch()
            if not ends_step:
                continue
            step = ceil(self._batch / config.gradient_accumulation_steps)
            if step % config.log_every == 0:
                loss = float(self._seen[-1].objective[-1])
                if not np.isfinite(loss):
                    self._require_finite()  # under fp16 one overflow is no harm: that step was skipped
                self._logs.log_step(self._epoch, step, loss)
            if self.processes.count == 1 or step % _STEPS_BETWEEN_SIGNAL_VOTES == 0:
                self._obey_signals()
            if config.checkpoint_every and (self._epoch * learner.n_steps + step) % config.checkpoint_every == 0:
                self._save_checkpoint()

    def _validate(self) -> Summary:
        self._obey_signals()  # a resumed run fits the path again from its start
        self._refit()
        splits = [split for split in ("val", "val" + FLIPPED) if split in self._held_out]
        logits = {split: self.logits_of(self._held_out[split]) for split in splits}
        return self.run.scorer.summary("val", logits, is_for_selection=True)

    def _finish_epoch(self) -> None:
        epoch, scorer, seen = self._epoch, self.run.scorer, Seen(*(tensor.cpu() for tensor in self._all_seen()))
        self._count_time()  # a GPU has only now caught up
        self._require_finite()
        if not seen.objective.isfinite().all() and self.config.precision != "fp16":
            log.warning("The loss was not finite in some batches, though the weights are. Is it a mean over no rows?")
        # Under fp16 a batch may overflow. Its step was skipped, and its rows count as undecided.
        seen = seen._replace(logits=seen.logits.where(seen.logits.isfinite().all(dim=1, keepdim=True), 0))
        self._refit()
        logits = self._evaluate()
        if not all(np.isfinite(values).all() for values in logits.values()):
            self._diverged()
        summaries = {split: scorer.summary(split, logits) for split in logits}
        on_train = scorer.train_summary(seen.id.numpy(), seen.y.numpy(), seen.z.numpy(), seen.logits.numpy())
        self.run.add_epoch(summaries, logits)
        self._logs.add_training(epoch, seen, on_train)
        self._logs.add_held_out(epoch, seen, logits, summaries)
        self.learner.optimization.end_epoch(flat({"train": on_train, **summaries}[self.config.scheduler_metric_split]))
        self._batch, self._seen, self._clock = 0, [], time.monotonic()
        self._save_checkpoint()
        self.processes.on_main(self._write_files)
        if self._epoch < self.config.n_epochs:
            self._obey_signals(is_saved=True)

    def _all_seen(self) -> Seen:
        self._seen = [Seen(*map(torch.cat, zip(*self._seen, strict=True)))]
        return self._seen[0]

    def _refit(self) -> None:
        run, rows = self.run, self.run.refit_rows
        if rows is not None:
            head = refitted_head(run.algorithm, self.learner.model, run.dataset, rows, self.learner.features(rows))
            self._head = self.processes.gathered(head)[0]  # a random fit may differ between processes

    def _evaluate(self) -> dict[str, np.ndarray]:
        def obey_signals() -> None:
            # A checkpoint must hold the trained head, not a refitted one.
            if self._signals and self.processes.count == 1 and self.run.refit_rows is None:
                self._clock = time.monotonic()
                self._obey_signals()

        with with_head(self.learner.model, self._head):
            logits = self.learner.predict(self._evaluation, after_batch=obey_signals)
        parts = np.split(logits, np.cumsum([len(rows) for rows in self._held_out.values()])[:-1])
        return {split: part.copy() for split, part in zip(self._held_out, parts, strict=True)}

    def _count_time(self) -> None:
        now = time.monotonic()
        self.run.history.train_seconds += now - self._clock
        self._clock = now

    def _save_checkpoint(self) -> None:
        """All processes must call this together."""
        self._count_time()
        self._require_finite()
        state, seen = self.learner.state_dict(), [list(self._all_seen())] if self._seen else []
        if self._epoch == self.config.n_epochs and self.config.scheduler in PER_STEP_SCHEDULES:
            # No epoch can be added to such a schedule, and Adam's state is twice the size of the model.
            state["optimizer"] = {**state["optimizer"], "state": {}}
        progress = {"batch": self._batch, "seen": seen, "tables": self._logs.tables, "refitted_head": self._head}
        self.run.save_checkpoint(state | {"progress": progress})
        self._clock = time.monotonic()

    def _read_checkpoint(self) -> dict[str, Any]:
        """Refuses one that cannot be continued."""
        folder, state = self.run.folder, self.run.read_checkpoint()
        if "progress" not in state:
            raise UserError(f"{folder.path / CHECKPOINT} was written under --wilds_dir. Resume it there.")
        is_best_the_latest = state["history"].best_epoch == len(state["history"].epochs) - 1
        is_best_written_again = is_best_the_latest and state["progress"]["batch"] == 0
        if not is_best_written_again and os.path.exists(folder.model_file("best")):
            check_whole(folder.model_file("best"))  # it may well be the run's result
        return state

    def _restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self.run.history, progress, device = state["history"], state["progress"], self.processes.device
        self._batch, self._logs.tables = progress["batch"], progress["tables"]
        self._head = progress["refitted_head"]
        self._seen = [Seen(*(tensor.to(device) for tensor in part)) for part in seen_of(state, self.run.dataset.rows)]
        log.info("Resuming at epoch %d, batch %d.", self._epoch, self._batch)

    def _write_files(self) -> None:
        weights = self.learner.model.state_dict() | self._head
        write_epoch(self.run.folder, self.run.history, weights, self.learner.step.for_model_file())
        self._logs.write_tables()

    def _obey_signals(self, is_saved: bool = False) -> None:
        noted = self._signals[:]  # one that comes while we save waits for the next call
        del self._signals[: len(noted)]
        if not (received := [number for own in self.processes.gathered(noted) for number in own]):
            return
        if not is_saved:
            self._save_checkpoint()
        where = f"Saved at epoch {self._epoch}, batch {self._batch}"
        for number in received:
            if number not in SAVE_AND_CONTINUE:
                raise RunStopped(f"{where} on {signal.Signals(number).name}. Continue with --resume.", 128 + number)
        log.info("%s.", where)

    def _require_finite(self) -> None:
        if not self.learner.optimization.is_finite():
            self._diverged()

    def _diverged(self) -> NoReturn:
        has_checkpoint = (self.run.folder.path / CHECKPOINT).exists()
        kept = "The last good checkpoint is kept." if has_checkpoint else "Nothing was saved."
        remedy = "Start again with a lower --lr, or with --max_grad_norm 1."
        if not registry.algorithms.is_ours(self.config.algorithm):
            remedy += " Or the method's own loss is NaN, as the mean over a group that a batch lacks would be."
        raise RunStopped(
            f"Training diverged in epoch {self._epoch}, by batch {self._batch}: the loss or the weights are no longer "
            f"finite. {kept} {remedy}"
        )


def write_epoch(folder: RunFolder, history: History, weights: Head, beside: dict[str, torch.Tensor]) -> None:
    """WILDS's models and predictions, for the latest finished epoch."""
    config, epoch = folder.config, len(history.epochs) - 1
    kept: dict[int | str, bool] = {
        "best": config.save_best and history.best_epoch == epoch,
        "last": config.save_last,
        epoch: config.save_step is not None and (epoch + 1) % config.save_step == 0,
    }
    for name in (name for name, is_kept in kept.items() if is_kept):
        for split in history.last_logits:  # a kill may leave predictions missing, but never another epoch's
            folder.pred_file(split, name).unlink(missing_ok=True)
        save_tensors(folder.model_file(name), model_file_content(weights, epoch, history.best_score) | beside)
        folder.write_pred(history.last_logits, name)


@contextmanager
def handling_signals(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
