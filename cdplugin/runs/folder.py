"""A run's folder: who may write to it, and what it holds."""

import logging
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError, listing
from cdplugin.core.user_code import stored_function
from cdplugin.data import stored
from cdplugin.data.tables import DATA_HAS_CHANGED
from cdplugin.data.writing import PARTIAL_SUFFIX, exclusive, write_json, write_text
from cdplugin.datasets.flipped import unflipped
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import Dataset, split_rows
from cdplugin.datasets.preparation import Preparation
from cdplugin.models.classifier import Classifier
from cdplugin.models.frozen import restored_model
from cdplugin.models.spec import ModelSpec
from cdplugin.runs.comparing import PATH_OPTIONS, check_same_run, sources_of, with_defaults_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.ownership import is_saved, own_epoch_files, run_files, stage_folders, wilds_files
from cdplugin.runs.record import RunRecord, RunStart
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.settings import with_batches_for
from cdplugin.runs.upgrade import preparation_from
from cdplugin.runs.weights import load_tensors, model_weights, restore_saved

log = logging.getLogger(__name__)


class RunFolder:
    """The --log_dir of one command. `config` is that command's, once `follow_record` has completed it."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.path = config, Path(config.log_dir)
        self.allows_colons = True
        self.start: RunStart | None = None  # for a command that continues or evaluates a run
        self.preparation = Preparation()
        self.infers_attributes = False  # known once the data is loaded
        self._wandb_id = uuid.uuid4().hex[:12] if config.use_wandb else None

    def model_file(self, epoch: int | str) -> Path:
        return self.file_named(f"{self.config.dataset_name}_seed:{self.config.seed}_epoch:{epoch}_model.pth")

    def model_to_evaluate(self) -> Path:
        """The file that --eval_only reads."""
        return self.model_file("best" if self.config.eval_epoch is None else self.config.eval_epoch)

    def pred_file(self, split: str, epoch: int | str) -> Path:
        return self.file_named(
            f"{self.config.dataset_name}_split:{split}_seed:{self.config.seed}_epoch:{epoch}_pred.csv"
        )

    def file_named(self, wilds_name: str) -> Path:
        """A folder may have been copied from another disk, so a file that exists keeps its spelling."""
        plain = self.path / stored.without_colons(wilds_name)
        return plain if not self.allows_colons or os.path.exists(plain) else self.path / wilds_name

    def selected_model(self, spec: ModelSpec, device: torch.device) -> Classifier:
        """Built anew from its file, and ready to predict."""
        saved = load_tensors(self.model_file("best"))
        if registry.models.is_loose(spec.name):
            spec = replace(spec, name=stored_function(spec.name, self.config.code.get("model"), self.path))
        model = restored_model(spec, self.config.model_kwargs, model_weights(saved), device, self.path)
        restore_saved(model, saved)
        return model.to(device).eval()

    def write_pred(self, logits: Mapping[str, np.ndarray | torch.Tensor], epoch: int | str) -> None:
        if self.config.save_pred:
            for split, values in logits.items():
                write_text(self.pred_file(split, epoch), "".join(f"{label}\n" for label in values.argmax(1).tolist()))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder, and refuses what would damage a run that is already in it."""
        config = self.config
        if config.eval_only and not self.path.is_dir():
            raise UserError(f"--eval_only needs a run in --log_dir, and {self.path} does not exist.")
        with exclusive(self.path, "run", "--log_dir"):
            if not (config.resume or config.overwrite or config.eval_only) and run_files(self.path):
                raise UserError(
                    f"{self.path} already holds a run. Continue it with --resume, replace it with --overwrite, "
                    "or choose another --log_dir."
                )
            self.allows_colons = stored.allows_colons(self.path)
            if not self.allows_colons:
                example = self.model_file("best").name
                log.info("File names in %s cannot hold colons, so they are like %s.", self.path, example)
            yield

    def follow_record(self) -> RunConfig:
        """A stored run goes on with the defaults that it began with. Refuses a command that asks for another run."""
        file = self.path / stored.SETTINGS
        if not self.config.overwrite and (stored.is_our_json(file) or stored.is_damaged_json(file)):
            self.start = RunStart.read(self.path, self.config.algorithm)
            self._wandb_id = self.start.wandb_id or self._wandb_id
            self.preparation = preparation_from(self.start.preparation)
            began = self.start.config
            with suppress(UserError):  # --eval_only may have turned the dial since
                began = replace(began, max_cost=RunRecord.read(self.path).config.max_cost)
            self.config = with_defaults_of(began, self.config)
            check_same_run(began, self.config)
            self._keep_saving()
        return self.config

    def _keep_saving(self) -> None:
        """A file that was left as it is would pass for the selected or the last epoch's."""
        files = [file for file in own_epoch_files(self.path, self.config) if file.epoch in ("best", "last")]
        needed = {f"save_{file.epoch}" for file in files} | {"save_pred" for file in files if file.split}
        kept: dict[str, Any] = {flag: True for flag in sorted(needed) if not getattr(self.config, flag)}
        if kept:
            log.info("This run keeps %s on, so that its files stay current.", listing([f"--{flag}" for flag in kept]))
            self.config = replace(self.config, **kept)

    def adopt(self, dataset: Dataset) -> DataIdentity:
        """Notes how the data was prepared, and settles what depends on its size. Refuses data that has changed."""
        data = DataIdentity.of(dataset)
        if not self.start:
            self.config = with_batches_for(len(split_rows(dataset, "train")), self.config)
        elif not self.start.has_data(*data):
            raise UserError(DATA_HAS_CHANGED)
        self.preparation = getattr(unflipped(as_given(dataset)), "preparation", self.preparation)
        return data

    def check_room(self, splits: Collection[str]) -> None:
        """Refuses a run that would replace a file that no run wrote, or delete its own input."""
        config, own = self.config, run_files(self.path)
        goes_on = (config.resume or config.eval_only) and not config.is_stage
        if goes_on and not own and (epochs := own_epoch_files(self.path, config)):
            own = wilds_files(self.path, epochs)  # WILDS alone made this run, and --overwrite would not delete it
        if in_the_way := [path for path in self._targets(splits) if os.path.lexists(path) and path not in own]:
            raise UserError(
                f"This run would replace {listing([path.relative_to(self.path) for path in in_the_way], 5)} in "
                f"{self.path}, which no record there shows to be a run's. Move it away, or choose another --log_dir."
            )
        inputs = [config.dataset_kwargs.get(option) for option in PATH_OPTIONS]
        for name in (*inputs, config.checkout_flags.get("pretrained_model_path")):
            if name and Path(str(name)).expanduser().resolve() in map(Path.resolve, own):
                raise UserError(f"This run would replace its own input, {name}. Choose another --log_dir.")

    def _targets(self, splits: Collection[str]) -> Iterator[Path]:
        """All that this command may write or delete."""
        config, names = self.config, [stored.RESULTS, stored.GROUPS]
        if not config.eval_only:
            names += [stored.SETTINGS, stored.CHECKPOINT, stored.LOG]
            if self.infers_attributes:
                names.append(stored.ATTRIBUTES)
            if not stored.is_our_json(self.path.resolve().parent / stored.MANIFEST):
                names.append(stored.FAILURE)  # where a sweep notes why a run never began
        if not config.eval_only or config.wilds_dir:
            names += [f"{split}_{kind}.csv" for split in splits for kind in ("eval", "algo")]
        yield from (self.path / name for name in names)
        for file in own_epoch_files(self.path, config):
            if file.split if config.eval_only else is_saved(file, config):
                yield file.path
        predictions = self.path / stored.PREDICTIONS
        if not predictions.is_dir():
            yield predictions
        yield from (predictions / name for name in (stored.SCHEMA, stored.MISTAKES))
        yield from (predictions / f"{split}.csv" for split in splits if split != "train")
        if "test_flipped" in splits:
            yield predictions / stored.FLIPPED_PAIRS

    def begin(self, data: DataIdentity, spec: ModelSpec | None, run_log: RunLog) -> None:
        """The first write. Everything that can refuse the command has run by now."""
        if not self.config.eval_only:
            for file in self._leftovers():
                file.unlink(missing_ok=True)
            start = RunStart(
                config=self.config,
                **data._asdict(),
                model=asdict(spec) if spec else None,
                preparation=self.preparation.facts,
                infers_attributes=self.infers_attributes,
                wandb_id=self._wandb_id,
                sources=sources_of(self.config),
            )
            write_json(self.path / stored.SETTINGS, start.as_stored())
        run_log.path = self.path / stored.LOG
        run_log.add_to_file("")

    def _leftovers(self) -> Iterator[Path]:
        """What must go before training: the run that is replaced, and what a failure or a kill left."""
        if not self.start:  # an earlier run's stages are not this one's
            for stage in stage_folders(self.path):
                yield from (stage / stored.STAGE_OUTPUTS, *run_files(stage))
        if self.config.overwrite:
            yield from run_files(self.path)
        yield self.path / stored.FAILURE
        for file in (*self.path.glob(".*"), *self.path.glob(f"{stored.PREDICTIONS}/.*")):
            if re.fullmatch(rf"\..+\.(csv|json|pt|pth|txt)\.\d+{PARTIAL_SUFFIX}", file.name):
                yield file

    def wandb_options(self) -> dict[str, object]:
        """For wandb.init, so that a resumed run continues its curves. What the user typed comes first."""
        if self.config.eval_only:
            return dict(self.config.wandb_kwargs)
        return {"id": self._wandb_id, "resume": "allow", "allow_val_change": True, **self.config.wandb_kwargs}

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
                    write_text(self.path / stored.FAILURE, f"{error}\n")
            raise
