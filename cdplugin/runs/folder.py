"""A run's folder: who may write to it, and what it holds."""

import logging
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdplugin.core.errors import RunStopped, UserError, listing
from cdplugin.core.options import PER_STEP_SCHEDULES
from cdplugin.data.stored import (
    ATTRIBUTES,
    CHECKPOINT,
    FAILURE,
    FLIPPED_PAIRS,
    FORMAT,
    LOG,
    MISTAKES,
    PREDICTIONS,
    RESULTS,
    SCHEMA,
    SETTINGS,
    EpochFile,
    allows_colons,
    epoch_files,
    without_colons,
)
from cdplugin.data.tables import DATA_HAS_CHANGED
from cdplugin.data.writing import PARTIAL_SUFFIX, exclusive, write_json, write_text
from cdplugin.datasets.flipped import unflipped
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import Dataset, split_rows
from cdplugin.datasets.preparation import Preparation
from cdplugin.models.base import ModelSpec
from cdplugin.runs.comparing import PATH_OPTIONS, changes, edited_parts, settings_beside, with_defaults_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.ownership import delete_stages, files_of_run, is_in_a_sweep
from cdplugin.runs.record import RunStart
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.settings import with_batches_for
from cdplugin.runs.upgrade import preparation_from, read_record

_SHAPE_AN_EVALUATION = [
    *("dataset", "algorithm", "algorithm_kwargs", "seed", "val_metric", "model", "freeze_featurizer"),
    *("attribute_labels", "infer_attribute", "max_token_length", "transform", "target_resolution", "resize_scale"),
]
_SCHEDULES_OVER_ALL_EPOCHS = (*PER_STEP_SCHEDULES, "FixMatchLR")
log = logging.getLogger(__name__)


class RunFolder:
    """The --log_dir of one command. `config` is that command's, once `follow_record` has completed it."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.path = config, Path(config.log_dir)
        self.allows_colons = True
        self.recorded: dict[str, Any] = {}  # run.json, for a command that continues or evaluates a run
        self.start: RunStart | None = None  # for a command that continues or evaluates a run
        self.preparation = Preparation()
        self.infers_attributes = False  # known once the data is loaded
        self.wandb_id = uuid.uuid4().hex[:12]

    def model_file(self, epoch: int | str) -> Path:
        return self.file_named(f"{self.config.dataset}_seed:{self.config.seed}_epoch:{epoch}_model.pth")

    def pred_file(self, split: str, epoch: int | str) -> Path:
        return self.file_named(f"{self.config.dataset}_split:{split}_seed:{self.config.seed}_epoch:{epoch}_pred.csv")

    def file_named(self, wilds_name: str) -> Path:
        """A folder may have been copied from another disk, so a file that exists keeps its spelling."""
        plain = self.path / without_colons(wilds_name)
        return plain if not self.allows_colons or os.path.exists(plain) else self.path / wilds_name

    def write_pred(self, logits: Mapping[str, Any], epoch: int | str) -> None:
        if not self.config.save_pred:
            return
        for split, values in logits.items():
            write_text(self.pred_file(split, epoch), "".join(f"{label}\n" for label in values.argmax(1).tolist()))

    def run_files(self) -> list[Path]:
        return files_of_run(self.path, self.config.dataset, self.config.seed)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, and refuses what would damage a run that is already in it."""
        if self.config.eval_only and not self.path.is_dir():
            raise UserError(f"--eval_only needs a run in --log_dir, and {self.path} does not exist.")
        with exclusive(self.path, "run", "--log_dir"):
            if self.run_files() and not (self.config.resume or self.config.overwrite or self.config.eval_only):
                raise UserError(
                    f"{self.path} already holds a run. Continue it with --resume, replace it with --overwrite, "
                    "or choose another --log_dir."
                )
            self.allows_colons = allows_colons(self.path)
            if not self.allows_colons:
                log.info(
                    "File names in %s cannot hold colons, so they are like %s.", self.path, self.model_file("best").name
                )
            yield

    def follow_record(self) -> RunConfig:
        """A stored run goes on with the defaults that it began with. Refuses a command that asks for another run."""
        if self.config.overwrite or self.path / SETTINGS not in self.run_files():
            return self.config
        self.recorded = read_record(self.path / SETTINGS, self.config.algorithm)
        self.start = RunStart.read(self.path, self.config.algorithm)
        self.wandb_id = self.recorded.get("wandb_id") or self.wandb_id
        self.preparation = preparation_from(self.start.preparation)
        before = RunConfig.from_stored(self.recorded["config"])
        self.config = with_defaults_of(before, self.config)
        self._check_same_settings(before)
        return self.config

    def _check_same_settings(self, stored: RunConfig) -> None:
        before, now = settings_beside(stored, self.config)
        if (edited := edited_parts(stored, self.config)) and not self.config.eval_only:
            raise UserError(
                f"The file of {listing(edited)} has changed since the run in {self.path} began, or a module that it "
                "imports has. Restore it, or start again with --overwrite or in another --log_dir."
            )
        # More epochs continue the same run, unless the schedule was laid out over the old number.
        is_longer = before["solver"] == now["solver"] == "sgd" and now["n_epochs"] > before["n_epochs"]
        if is_longer and before["scheduler"] not in _SCHEDULES_OVER_ALL_EPOCHS:
            before["n_epochs"], is_longer = now["n_epochs"], False
        keys = _SHAPE_AN_EVALUATION if self.config.eval_only else list(before)
        if before["solver"] != now["solver"] and not self.config.eval_only:
            keys = ["solver"]  # many others follow from it
        if changed := [change for key in keys for change in changes(f"--{key}", before[key], now.get(key))]:
            why = ""
            if is_longer and not self.config.eval_only:
                why = f"Its schedule, {before['scheduler']}, spans the old number of epochs. "
            raise UserError(
                f"The run in {self.path} has other settings: {'; '.join(changed)}. "
                f"{why}Restore them, or use another --log_dir."
            )

    def adopt(self, dataset: Dataset) -> DataIdentity:
        """Notes how the data was prepared, and settles what depends on its size. Refuses data that has changed."""
        data = DataIdentity.of(dataset)
        if self.recorded and not data.matches(self.recorded):
            raise UserError(DATA_HAS_CHANGED)
        self.preparation = getattr(unflipped(as_given(dataset)), "preparation", self.preparation)
        if not self.recorded:
            self.config = with_batches_for(len(split_rows(dataset, "train")), self.config)
        return data

    def check_room(self, splits: Iterable[str]) -> None:
        """Refuses a run that would replace a file that no run wrote, or delete its own input."""
        own = self.run_files()
        if in_the_way := [path for path in self._targets(list(splits)) if os.path.lexists(path) and path not in own]:
            raise UserError(
                f"This run would replace {listing([path.relative_to(self.path) for path in in_the_way], 5)} in "
                f"{self.path}, and no run of this folder wrote that. Move it away, or choose another --log_dir."
            )
        inputs = [self.config.dataset_kwargs.get(option) for option in PATH_OPTIONS]
        for name in (*inputs, self.config.checkout_flags.get("pretrained_model_path")):
            if name and Path(name).expanduser().resolve() in [path.resolve() for path in own]:
                raise UserError(f"This run would replace its own input, {name}. Choose another --log_dir.")

    def begin(self, data: DataIdentity, spec: ModelSpec | None, run_log: RunLog) -> None:
        """The first write. Everything that can refuse the command has run by now."""
        if not self.recorded and not self.config.eval_only:  # what is left of an earlier run's stages is not ours
            delete_stages(self.path)
        if self.config.overwrite:
            for file in self.run_files():
                file.unlink()
        for folder in (self.path, self.path / PREDICTIONS):
            for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):  # left by a kill during a save
                if re.fullmatch(rf"\..+\.(csv|json|pt|pth|txt)\.\d+{PARTIAL_SUFFIX}", partial.name):
                    partial.unlink()
        if not self.config.eval_only:
            (self.path / FAILURE).unlink(missing_ok=True)
            record = {
                "format": FORMAT,
                "config": self.config.as_stored(),
                **data._asdict(),
                "model": spec and asdict(spec),
            }
            record["preparation"] = self.preparation.facts
            if self.infers_attributes:
                record["infers_attributes"] = True
            if self.config.use_wandb or "wandb_id" in self.recorded:
                record["wandb_id"] = self.wandb_id
            write_json(self.path / SETTINGS, record)
        run_log.path = self.path / LOG
        run_log.add_to_file("")

    def wandb_options(self) -> dict[str, Any]:
        """For wandb.init, so that a resumed run continues its curves. What the user typed comes first."""
        if self.config.eval_only:
            return dict(self.config.wandb_kwargs)
        return {"id": self.wandb_id, "resume": "allow", "allow_val_change": True, **self.config.wandb_kwargs}

    @contextmanager
    def noting_failures(self, is_writer: bool = True) -> Iterator[None]:
        """A full disk becomes a plain message, and a report can say why the run stopped."""
        try:
            yield
        except OSError as error:
            raise RunStopped(
                f"Cannot use {error.filename or self.path}: {error.strerror or error}. The last checkpoint is "
                "whole; put that right, then continue with --resume."
            ) from None
        except RunStopped as error:
            if is_writer and error.exit_status == 1 and not self.config.eval_only:
                with suppress(OSError):
                    write_text(self.path / FAILURE, f"{error}\n")
            raise

    def _targets(self, splits: list[str]) -> list[Path]:
        """All that this command may write or delete."""
        config, held_out = self.config, [split for split in splits if split != "train"]
        targets = [self.path / RESULTS]
        if not config.eval_only:
            targets += [self.path / name for name in (SETTINGS, CHECKPOINT, LOG)]
            if self.infers_attributes:
                targets.append(self.path / ATTRIBUTES)
            if not is_in_a_sweep(self.path):  # which notes there why a run never began
                targets.append(self.path / FAILURE)
        if not config.eval_only or config.wilds_dir:
            targets += [self.path / f"{split}_{kind}.csv" for split in splits for kind in ("eval", "algo")]
        targets += [file.path for file in epoch_files(self.path) if self._may_write(file)]
        if not (self.path / PREDICTIONS).is_dir():
            return [*targets, self.path / PREDICTIONS]
        names = [SCHEMA, *(f"{split}.csv" for split in held_out)]
        if "test" in splits:
            names.append(MISTAKES)
        if "test_flipped" in splits:
            names.append(FLIPPED_PAIRS)
        return targets + [self.path / PREDICTIONS / name for name in names]

    def _may_write(self, file: EpochFile) -> bool:
        config = self.config
        if not file.is_of(config.dataset, config.seed):
            return False
        if config.eval_only:
            return file.split is not None
        if not file.epoch.isdigit():
            return True
        step, epoch = config.save_step, int(file.epoch)
        return step is not None and epoch < config.n_epochs and (epoch + 1) % step == 0
