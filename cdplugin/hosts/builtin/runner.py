"""One run from start to end."""

import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cdplugin.core import registry
from cdplugin.core.devices import has_bf16
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import reused, seeded, settings_for_training
from cdplugin.data.stored import CHECKPOINT, RESULTS, epoch_files
from cdplugin.datasets.interface import Dataset, Splits, splits_of
from cdplugin.datasets.loading import load_dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.loop import SAVE_AND_CONTINUE, Loop, handling_signals
from cdplugin.runs.config import RunConfig
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.record import RunRecord
from cdplugin.runs.results import hardware_of, log_results
from cdplugin.runs.settings import resolve
from cdplugin.training.deployment import ScoreBase
from cdplugin.training.processes import Processes, joined_processes
from cdplugin.training.run import NOT_INHERITED, TrainingRun

log = logging.getLogger(__name__)


def run(
    config: RunConfig,
    dataset: Dataset | None = None,
    in_memory: Mapping[str, object] | None = None,
    base: ScoreBase | None = None,
) -> None:
    """Trains or evaluates in `config.log_dir`, on `dataset` or else on the one that `config` names.

    `in_memory` holds those of that dataset's options which no flag can, such as a DataFrame. A repair needs `base`.
    The process is left as it was found: its random streams, import path, logging and cuDNN settings.
    """
    assert (base is None) == (config.repaired is None)
    with (
        joined_processes(config.device[0] if config.device else None) as processes,
        settings_for_training(processes.device),
        handling_signals(SAVE_AND_CONTINUE, signal.SIG_IGN),  # by default it would kill a run outside its loop
        _opened(config, processes) as opened,
    ):
        if dataset is None:
            dataset = dataset_of(opened.config, in_memory, _preparation(opened.folder))
        _carry_out(opened, dataset, splits_of(dataset, config.frac), base)


def _preparation(folder: RunFolder) -> Preparation | None:
    """The repair of a run deals its rows as that did, so that it can use the same file."""
    config = folder.config
    if not folder.start and config.repaired and not (config.base and Path(config.base, RESULTS).is_file()):
        folder.preparation.is_for_a_repair = True
        return folder.preparation
    return folder.preparation if folder.start else None


def dataset_of(
    config: RunConfig, in_memory: Mapping[str, object] | None = None, preparation: Preparation | None = None
) -> Dataset:
    location = config.root_dir, config.download, config.version, config.split_scheme
    arguments = config.dataset, {**config.dataset_kwargs, **(in_memory or {})}, *location, preparation
    return reused("dataset", arguments, lambda: load_dataset(*arguments))


@contextmanager
def _opened(config: RunConfig, processes: Processes) -> Iterator[TrainingRun]:
    run = TrainingRun(config, processes)
    with run.opened(), seeded(config.seed, processes.device):
        if run.precision != run.config.precision:
            log.warning("This run began in %s, which this device lacks, and goes on in fp32.", run.config.precision)
        elif run.precision == "bf16" and not has_bf16(processes.device):
            log.warning("This device has no bf16 instructions, so --precision bf16 is emulated, which is slow.")
        log.debug("".join(f"{name}: {value}\n" for name, value in run.config.as_stored().items()))
        yield run


def _carry_out(run: TrainingRun, dataset: Dataset, splits: Splits, base: ScoreBase | None = None) -> Loop | None:
    """None if there was nothing left to do."""
    run.adopt(dataset)
    config = run.config
    goes_on, has_checkpoint = config.resume and not config.eval_only, (run.folder.path / CHECKPOINT).exists()
    if goes_on and not has_checkpoint and _report_if_finished(run.folder):
        return None
    run.limit_labels(splits)
    loop = Loop(Learner(run, splits))
    hardware = hardware_of(run.processes.device, run.processes.count)
    log.info("%s with %s on %s (%s).", config.method_name, config.model, hardware, run.precision)
    if "lr" in config.defaulted and registry.models.is_users(config.model):
        log.info(
            "It trains for %d epochs at a rate of %g. --lr and --n_epochs change that.", config.n_epochs, config.lr
        )
    if base:
        loop.repair(base)
    elif config.eval_only:
        loop.evaluate_saved_model()
    else:
        loop.train(partial(_train_stage, run), is_resumed=goes_on and has_checkpoint)
    return loop


def _train_stage(
    parent: TrainingRun, settings: Mapping[str, object], folder: Path, with_features: bool
) -> dict[str, np.ndarray]:
    inherited = {name: value for name, value in parent.config.typed.items() if name not in NOT_INHERITED}
    if inherited.get("solver") == "exact":  # which is chosen again if the stage allows it
        del inherited["solver"]
    config = resolve({**inherited, **settings, "log_dir": str(folder), "resume": True})
    with _opened(replace(config, is_stage=True), parent.processes) as stage:
        if (loop := _carry_out(stage, parent.dataset, parent.splits)) is None:
            raise UserError(f"The stage in {folder} has lost its {CHECKPOINT}. Start again with --overwrite.")
        rows = parent.train.id
        return {"logits": loop.logits_of(rows)} | ({"features": loop.learner.features(rows)} if with_features else {})


def _report_if_finished(folder: RunFolder) -> bool:
    """For --resume without a checkpoint, which a sweep deletes once a run is done."""
    record = RunRecord.read(folder.path) if (folder.path / RESULTS).exists() else None
    if record and (record.repair or len(record.history) >= folder.config.n_epochs):
        log.info("This run has already finished.")
        log_results(record, folder.path)
        return True
    if not folder.config.repaired and any(file.ending == "model.pth" for file in epoch_files(folder.path)):
        raise UserError(
            f"{folder.path} holds models but no {CHECKPOINT}, so its training cannot be continued here. "
            "Use --eval_only or another --log_dir."
        )
    return False
