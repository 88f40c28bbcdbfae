"""A run's folder: who may write to it, and what it holds."""

import json
import shutil
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cdplugin.choices import PER_STEP_SCHEDULES
from cdplugin.errors import RunStopped, UserError
from cdplugin.files.locking import exclusive
from cdplugin.files.stored import CHECKPOINT, FAILURE, FORMAT, PREDICTIONS, RESULTS, SETTINGS, read_versioned_json
from cdplugin.files.writing import PARTIAL_SUFFIX, strict_json, write_json, write_text
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.settings import result_settings

_RUN_FILES = [
    RESULTS,
    SETTINGS,
    CHECKPOINT,
    "log.txt",
    "*_eval.csv",
    "*_algo.csv",
    "*_epoch:*_model.pth",
    "*_epoch:*_pred.*",
]
_SHAPE_AN_EVALUATION = [
    *("dataset", "algorithm", "algorithm_kwargs", "seed", "val_metric", "model", "freeze_featurizer"),
    *("max_token_length", "transform", "target_resolution", "resize_scale"),
]
_SCHEDULES_OVER_ALL_EPOCHS = (*PER_STEP_SCHEDULES, "FixMatchLR")


class RunFolder:
    def __init__(self, config: Namespace) -> None:
        self.config, self.path = config, Path(config.log_dir)

    def model_file(self, epoch: int | str) -> Path:
        return self.path / f"{self.config.dataset}_seed:{self.config.seed}_epoch:{epoch}_model.pth"

    def pred_file(self, split: str, epoch: int | str) -> Path:
        return self.path / f"{self.config.dataset}_split:{split}_seed:{self.config.seed}_epoch:{epoch}_pred.csv"

    def write_pred(self, logits: Mapping[str, Any], epoch: int | str) -> None:
        for split, values in logits.items() if self.config.save_pred else ():
            write_text(self.pred_file(split, epoch), "".join(f"{label}\n" for label in values.argmax(1).tolist()))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, and refuses what would damage a run that is already in it."""
        if self.config.eval_only and not self.path.is_dir():
            raise UserError(f"--eval_only needs a run in --log_dir, and {self.path} does not exist.")
        with exclusive(self.path, "run", "--log_dir"):
            if self._run_files() and not (self.config.resume or self.config.overwrite or self.config.eval_only):
                raise UserError(
                    f"{self.path} already holds a run. Continue it with --resume, replace it with --overwrite, "
                    "or choose another --log_dir."
                )
            yield

    def recorded(self) -> dict[str, Any] | None:
        exists = (self.path / SETTINGS).exists() and not self.config.overwrite
        return read_versioned_json(self.path / SETTINGS) if exists else None

    def check_same_run(self, settings: dict[str, Any], fingerprint: str) -> None:
        if (recorded := self.recorded()) is None:
            return
        before, now = (result_settings(json.loads(strict_json(c))) for c in (recorded["config"], settings))
        # More epochs continue the same run, unless the schedule was laid out over the old number.
        if now["n_epochs"] > before["n_epochs"] and before["scheduler"] not in _SCHEDULES_OVER_ALL_EPOCHS:
            before["n_epochs"] = now["n_epochs"]
        keys = _SHAPE_AN_EVALUATION if self.config.eval_only else before
        if changes := [change for key in keys for change in _changes(f"--{key}", before[key], now.get(key))]:
            raise UserError(
                f"The run in {self.path} has other settings: {'; '.join(changes)}. "
                "Restore them, or use another --log_dir."
            )
        if recorded["fingerprint"] != fingerprint:
            raise UserError(
                f"The data has changed since the run in {self.path} began. Restore the file and "
                "--dataset_kwargs, or start again in another --log_dir."
            )

    def begin(self, settings: dict[str, Any], fingerprint: str, log: RunLog) -> None:
        """The first write. Everything that can refuse the command has run by now."""
        if self.config.overwrite:
            for file in self._run_files():
                file.unlink()
            shutil.rmtree(self.path / PREDICTIONS, ignore_errors=True)
        for folder in (self.path, self.path / PREDICTIONS):
            for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):  # left by a kill during a save
                partial.unlink()
        if not self.config.eval_only:
            (self.path / FAILURE).unlink(missing_ok=True)
            write_json(self.path / SETTINGS, {"format": FORMAT, "config": settings, "fingerprint": fingerprint})
        log.path = self.path / "log.txt"
        log.add_to_file("")

    @contextmanager
    def noting_failures(self, is_writer: bool = True) -> Iterator[None]:
        """A full disk becomes a plain message, and a report can say why the run stopped."""
        try:
            yield
        except OSError as error:
            raise RunStopped(
                f"Cannot use {error.filename or self.path}: {error.strerror or error}. The last checkpoint is "
                "whole; mend that, then continue with --resume."
            ) from None
        except RunStopped as error:
            if is_writer and error.exit_status == 1:
                with suppress(OSError):
                    write_text(self.path / FAILURE, f"{error}\n")
            raise

    def _run_files(self) -> list[Path]:
        return sorted({file for pattern in _RUN_FILES for file in self.path.glob(pattern)})


def _changes(name: str, before: Any, now: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before | now:
            yield from _changes(f"{name} {key}", before.get(key, "the default"), now.get(key, "the default"))
    elif before != now:
        yield f"{name} was {before}, now {now}"
