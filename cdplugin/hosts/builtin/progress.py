"""What the loop tells its user while it trains, in the log and in Weights & Biases."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tqdm import tqdm

from cdplugin.core.errors import import_extra
from cdplugin.evaluation.readable import shown
from cdplugin.evaluation.summary import OFFICIAL_FIGURES, Summary, single_value
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.wilds_files import Row
from cdplugin.runs.folder import RunFolder

_SECONDS_BETWEEN_LINES = 30
log = logging.getLogger(__name__)


class ProgressLines:
    """A bar on a terminal, and a line now and then for a log. `n_done` counts the batches before a resume."""

    def __init__(self, learner: Learner, n_done: int) -> None:
        self._n_steps, self._n_batches = learner.n_steps, learner.n_batches * learner.config.n_epochs
        self._n_before = self._n_done = n_done
        self._started = self._last_line = time.monotonic()
        wanted = learner.config.progress_bar if learner.processes.is_main else False
        hidden = None if wanted is None else not wanted  # None: shown on a terminal
        self.bar = tqdm(
            total=self._n_batches, initial=n_done, unit="batch", smoothing=0.02, leave=False, disable=hidden
        )

    def count_batch(self) -> None:
        self._n_done += 1
        self.bar.update()

    def log_step(self, epoch: int, step: int, loss: float) -> None:
        now, level = time.monotonic(), logging.DEBUG
        if now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line, level = now, logging.INFO
        seconds_a_batch = (now - self._started) / (self._n_done - self._n_before)
        left = tqdm.format_interval(seconds_a_batch * (self._n_batches - self._n_done))
        log.log(level, "Epoch %d, step %d of %d: loss %.4f, %s left", epoch, step, self._n_steps, loss, left)


def log_epoch(epoch: int, loss: float, summaries: Mapping[str, Summary], is_best: bool) -> None:
    def figures(summary: Summary) -> str:
        names = ("acc_avg", *OFFICIAL_FIGURES, "acc_wg", "acc_wc", "corr_within_y", "flip_rate")
        text = "  ".join(f"{name} {shown(single_value(summary, name))}" for name in names if name in summary)
        return f"{text}  (inferred groups)" if summary.get("n_inferred") else text

    log.info(
        "Epoch %d  loss %.4f  val: %s%s", epoch, loss, figures(summaries["val"]), "  (best so far)" if is_best else ""
    )
    for split, summary in summaries.items():
        if split != "val":
            log.debug("  %s: %s", split, figures(summary))


_KEY = "WANDB_API_KEY"


class Wandb:
    """Logs each CSV row under the keys that WILDS uses."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._wandb = folder, import_extra("wandb", "wandb", "--use_wandb")

    @contextmanager
    def running(self) -> Iterator[None]:
        config = self._folder.config
        with ExitStack() as stack:
            if config.wandb_api_key_path:
                stack.enter_context(_with_key(Path(config.wandb_api_key_path).read_text().strip()))
            options = {"dir": config.log_dir, "config": config.as_stored(), **self._folder.wandb_options()}
            self._run = self._wandb.init(**options)
            stack.callback(self._run.finish)
            yield

    def log(self, table: str, row: Row) -> None:
        self._run.log({f"{table}/{key}": value for key, value in row.items()})


@contextmanager
def _with_key(key: str) -> Iterator[None]:
    previous = os.environ.get(_KEY)
    os.environ[_KEY] = key
    try:
        yield
    finally:
        del os.environ[_KEY]
        if previous is not None:
            os.environ[_KEY] = previous
