"""One run from start to end. All that can refuse it comes before the first write."""

import logging
import random
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError
from cdplugin.datasets.base import modality_of
from cdplugin.datasets.edited_rows import EditedGroups
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.loading import load_dataset
from cdplugin.files.names import epoch_files
from cdplugin.files.stored import CHECKPOINT, RESULTS, read_versioned_json
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.loop import Loop
from cdplugin.hosts.builtin.processes import Processes
from cdplugin.hosts.builtin.signals import ignoring_save_requests
from cdplugin.models.building import with_revision
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.idle_flags import check_idle_flags
from cdplugin.runs.results import Results, hardware_of, log_results
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.scoring import Scorer
from cdplugin.runs.weights import load_tensors, model_weights, restore_model
from cdplugin.training.training_set import build_algorithm, describe, groupby_fields, model_spec, training_summary

log = logging.getLogger(__name__)


def run(config: Namespace, typed: Mapping[str, Any]) -> None:
    """`typed` holds the flags that the user gave."""
    processes, folder = Processes(config), RunFolder(config)
    with RunLog(quiet=not processes.is_main).listening() as run_log, ExitStack() as stack:
        stack.enter_context(ignoring_save_requests())
        stack.callback(processes.close)
        processes.on_main(lambda: stack.enter_context(folder.claimed()))
        with folder.noting_failures(processes.is_main):
            _run_in(folder, typed, processes, run_log)


def load_data(config: Namespace) -> tuple[Any, dict[str, np.ndarray]]:
    """Seeds every random stream, then loads the dataset and the row numbers of its splits."""
    random.seed(config.seed)
    np.random.seed(config.seed)
    torch.manual_seed(config.seed)
    location = config.root_dir, config.download, config.version, config.split_scheme
    dataset = load_dataset(config.dataset, config.dataset_kwargs, *location, config.input_rules)
    return dataset, {split: dataset.get_subset(split, config.frac).indices for split in dataset.split_dict}


def assemble(
    dataset: Any,
    splits: dict[str, np.ndarray],
    config: Namespace,
    processes: Processes,
    folder: RunFolder | None = None,
) -> Loop:
    from wilds.common.grouper import CombinatorialGrouper

    folder = folder or RunFolder(config)
    describe(dataset, splits)
    grouper = CombinatorialGrouper(dataset, groupby_fields(dataset, config.groupby_fields))
    train = training_summary(dataset, splits["train"], grouper, config)
    algorithm = build_algorithm(train, config)
    scorer = Scorer(dataset, splits, algorithm, config)
    used = {split: splits[split] for split in ("train", *scorer.evaluated)}
    spec = with_revision(model_spec(dataset, config), config.model_kwargs, folder.recorded.get("model_revision"))
    learner = Learner(dataset, used, train, algorithm, spec, config, processes, EditedGroups(dataset, grouper))
    if algorithm.fits_on_validation:  # a model without features is refused now, not after an epoch
        learner.predict(learner.evaluation_batches(scorer.refit_rows[: processes.count]), features=True)
    return Loop(learner, scorer, folder)


def _run_in(folder: RunFolder, typed: Mapping[str, Any], processes: Processes, run_log: RunLog) -> None:
    config, settings = folder.config, vars(folder.config)
    folder.follow_record(typed)
    log.debug("".join(f"{name}: {value}\n" for name, value in settings.items()))
    dataset, splits = load_data(config)
    check_idle_flags(typed, config, modality_of(dataset), has_gpu=best_device().type != "cpu")
    data = DataIdentity.of(dataset)
    folder.check_same_run(settings, data)
    processes.on_main(lambda: folder.check_room(splits))
    has_checkpoint = (folder.path / CHECKPOINT).exists()
    if config.resume and not config.eval_only and not has_checkpoint and _report_if_finished(folder):
        return
    loop = assemble(dataset, splits, config, processes, folder)
    hardware = hardware_of(processes.device, processes.count)
    log.info("%s with %s on %s (%s).", config.algorithm, config.model, hardware, config.precision)
    if config.eval_only:
        content = load_tensors(folder.model_file("best" if config.eval_epoch is None else config.eval_epoch))
        restore_model(loop.learner.model, model_weights(content))
    elif config.resume and has_checkpoint:
        loop.restore()
    elif config.resume:
        log.info("There is nothing to resume in %s, so this run starts afresh.", folder.path)
    spec, needs = loop.learner.spec, loop.learner.algorithm.needs
    processes.on_main(lambda: folder.begin(settings, data, spec.revision, run_log))
    results = Results(loop.scorer, settings, data, spec, needs, hardware, run_log.warnings)
    if config.eval_only:
        logits = loop.evaluate()
        for name in (content["epoch"], "best") if config.eval_epoch is None else (config.eval_epoch,):
            processes.on_main(partial(folder.write_pred, logits, name))
        processes.on_main(lambda: results.write_evaluation(logits, content["epoch"]))
    else:
        _train(loop, folder)
        processes.on_main(lambda: results.write_training(loop.history))


def _train(loop: Loop, folder: RunFolder) -> None:
    if len(loop.history.epochs) < loop.config.n_epochs:
        loop.processes.on_main(lambda: (folder.path / RESULTS).unlink(missing_ok=True))
    if loop.wandb:
        loop.wandb.start()
    try:
        loop.train()
    finally:
        if loop.wandb:
            loop.wandb.finish()


def _report_if_finished(folder: RunFolder) -> bool:
    """For --resume without a checkpoint, which a sweep deletes once a run is done."""
    if (folder.path / RESULTS).exists():
        results = read_versioned_json(folder.path / RESULTS)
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
