"""One run from start to end. All that can refuse it comes before the first write."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cdplugin.core import registry
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import seeded, settings_for_training
from cdplugin.core.reuse import reused
from cdplugin.data.stored import CHECKPOINT, RESULTS, epoch_files
from cdplugin.datasets.edited_rows import EditedGroups
from cdplugin.datasets.interface import Dataset, Splits, input_kind, splits_of
from cdplugin.datasets.loading import load_dataset
from cdplugin.datasets.preparation import Preparation
from cdplugin.hosts.builtin.checkpoint import read_checkpoint
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.loop import Loop
from cdplugin.hosts.builtin.processes import Processes
from cdplugin.hosts.builtin.signals import ignoring_save_requests
from cdplugin.models.building import pinned
from cdplugin.runs.config import RunConfig
from cdplugin.runs.flags import SGD_FLAGS, arguments_of, parse_flags
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.results import Results, hardware_of, log_results
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.scoring import Scorer
from cdplugin.runs.settings import check_idle_flags, resolve
from cdplugin.runs.solvers import obstacle_to_exact
from cdplugin.runs.upgrade import read_record
from cdplugin.runs.weights import load_tensors, model_weights, restore_model
from cdplugin.training.attribute_labels import as_the_run_sees_it, keep_attributes, lacks_labels
from cdplugin.training.refitting import rows_to_refit_on
from cdplugin.training.requirements import build_algorithm, model_spec, needs_of
from cdplugin.training.stages import NOT_INHERITED, Stages
from cdplugin.training.training_set import Subsample, describe, groupby_fields, training_summary

log = logging.getLogger(__name__)


def run(config: RunConfig, dataset: Dataset | None = None, in_memory: Mapping[str, Any] | None = None) -> None:
    """Trains or evaluates in `config.log_dir`, on `dataset` or else on the one that `config` names.

    `in_memory` holds those of that dataset's options which no flag can, such as a DataFrame.
    The process is left as it was found: its random streams, import path, logging and cuDNN settings.
    """
    processes = Processes(config)
    with (
        closing(processes),
        settings_for_training(processes.device),
        ignoring_save_requests(),
        _opened(config, processes) as (folder, run_log),
    ):
        if dataset is None:
            dataset = dataset_of(folder.config, in_memory, folder.preparation if folder.recorded else None)
        _run_in(folder, run_log, dataset, splits_of(dataset, config.frac), processes)


def dataset_of(
    config: RunConfig, in_memory: Mapping[str, Any] | None = None, preparation: Preparation | None = None
) -> Dataset:
    location = config.root_dir, config.download, config.version, config.split_scheme
    arguments = config.dataset, {**config.dataset_kwargs, **(in_memory or {})}, *location, preparation
    return reused("dataset", arguments, lambda: load_dataset(*arguments))


def assemble(folder: RunFolder, dataset: Dataset, splits: Splits, processes: Processes) -> Loop:
    from wilds.common.grouper import CombinatorialGrouper  # only now, since our datasets package patches wilds first

    config = folder.config
    describe(dataset, splits)
    grouper = CombinatorialGrouper(dataset, groupby_fields(dataset, config.groupby_fields))
    train = training_summary(dataset, splits["train"], grouper, config)
    algorithm = build_algorithm(train, config)
    subsample = Subsample(algorithm, train, config)
    refit_rows = rows_to_refit_on(algorithm, dataset, splits["val"], subsample.left_out, folder)
    scorer = Scorer(dataset, splits, config, algorithm, refit_rows)
    used = {split: splits[split] for split in ("train", *scorer.evaluated)}
    spec = pinned(model_spec(dataset, config), config.model_kwargs, folder.recorded.get("model"))
    learner = Learner(
        dataset, used, train, subsample, algorithm, spec, config, processes, EditedGroups(dataset, grouper)
    )
    return Loop(learner, scorer, folder, refit_rows)


@contextmanager
def _opened(config: RunConfig, processes: Processes) -> Iterator[tuple[RunFolder, RunLog]]:
    """Claims the run's folder, listens to the log and seeds every random stream."""
    folder = RunFolder(config)
    with RunLog(quiet=not processes.is_main).listening() as run_log, ExitStack() as stack:
        processes.on_main(lambda: stack.enter_context(folder.claimed()))
        with folder.noting_failures(processes.is_main), seeded(config.seed, processes.device):
            settings = folder.follow_record().as_stored()
            log.debug("".join(f"{name}: {value}\n" for name, value in settings.items()))
            yield folder, run_log


def _run_in(folder: RunFolder, run_log: RunLog, dataset: Dataset, splits: Splits, processes: Processes) -> Loop | None:
    """None if there was nothing left to do."""
    check_idle_flags(
        folder.config, input_kind(dataset), has_gpu=best_device().type != "cpu", has_begun=bool(folder.recorded)
    )
    data, config = folder.adopt(dataset), folder.config
    folder.infers_attributes = lacks_labels(dataset, config)
    processes.on_main(lambda: folder.check_room(splits))
    is_resumed = config.resume and not config.eval_only
    has_checkpoint = (folder.path / CHECKPOINT).exists()
    if is_resumed and not has_checkpoint and _report_if_finished(folder):
        return None
    requires = registry.algorithms.load(config.algorithm).requires
    dataset = as_the_run_sees_it(
        dataset, splits, folder, requires, processes.device, lambda own: processes.gathered(own)[0]
    )
    loop = assemble(folder, dataset, splits, processes)
    learner, hardware = loop.learner, hardware_of(processes.device, processes.count)
    log.info("%s with %s on %s (%s).", config.method_name, config.model, hardware, config.precision)
    needs = needs_of(learner.algorithm)
    results = Results(loop.scorer, config.as_stored(), data, learner.spec, needs, hardware, run_log.warnings)
    begin = partial(folder.begin, data, learner.spec, run_log)
    if config.eval_only:
        saved = load_tensors(folder.model_file("best" if config.eval_epoch is None else config.eval_epoch))
        restore_model(learner.model, model_weights(saved))
        processes.on_main(begin)
        _evaluate(loop, saved["epoch"], results)
        return loop
    if is_resumed and not has_checkpoint and not config.is_stage:
        log.info("There is nothing to resume in %s, so this run starts afresh.", folder.path)
    checkpoint = read_checkpoint(folder) if is_resumed and has_checkpoint else None
    processes.on_main(begin)
    processes.on_main(lambda: keep_attributes(dataset, folder))
    stages = Stages(config, learner.train, partial(_train_stage, loop), processes.on_main)
    learner.prepare(stages)
    loop.history.train_seconds = stages.train_seconds
    if checkpoint is not None:
        loop.restore(checkpoint)
        del checkpoint  # a second copy of the weights and of the optimiser
    if len(loop.history.epochs) < config.n_epochs:
        processes.on_main(lambda: (folder.path / RESULTS).unlink(missing_ok=True))
    loop.train()
    processes.on_main(lambda: results.write_training(loop.history))
    return loop


def _evaluate(loop: Loop, epoch: int, results: Results) -> None:
    logits, asked = loop.evaluate(), loop.config.eval_epoch
    names: list[int | str] = [epoch, "best"] if asked is None else [asked]
    for name in names:
        loop.processes.on_main(partial(loop.folder.write_pred, logits, name))
    loop.processes.on_main(lambda: results.write_evaluation(logits, epoch))


def _train_stage(parent: Loop, flags: Mapping[str, Any], path: Path, rows: np.ndarray) -> np.ndarray:
    typed = {name: value for name, value in parent.config.typed.items() if name not in NOT_INHERITED}
    typed |= parse_flags(arguments_of(flags))
    takes_steps = typed.keys() & SGD_FLAGS or obstacle_to_exact(registry.algorithms.load(typed["algorithm"]), typed)
    if takes_steps and "solver" not in flags:
        typed.pop("solver", None)
    config = resolve(typed | {"log_dir": str(path), "resume": True})
    with _opened(replace(config, is_stage=True), parent.processes) as (folder, run_log):
        loop = _run_in(folder, run_log, parent.scorer.dataset, parent.scorer.splits, parent.processes)
        if loop is None:
            raise UserError(f"The stage in {path} has lost its {CHECKPOINT}. Start again with --overwrite.")
        return loop.logits_of(rows)


def _report_if_finished(folder: RunFolder) -> bool:
    """For --resume without a checkpoint, which a sweep deletes once a run is done."""
    if (folder.path / RESULTS).exists():
        results = read_record(folder.path / RESULTS)
        if len(results["history"]) >= folder.config.n_epochs:
            log.info("This run has already finished.")
            log_results(results, folder.path)
            return True
    if any(file.ending == "model.pth" for file in epoch_files(folder.path)):
        raise UserError(
            f"{folder.path} holds models but no {CHECKPOINT}, so its training cannot be continued here. "
            "Use --eval_only, --overwrite or another --log_dir."
        )
    return False
