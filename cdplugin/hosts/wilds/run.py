"""One run inside a checkout. Each public method wraps the WILDS function of the same name."""

import copy
import logging
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.data.stored import CHECKPOINT, RESULTS
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.inferred import InferredDataset
from cdplugin.datasets.interface import Dataset, find_input_kind, splits_of
from cdplugin.datasets.loading import load_dataset
from cdplugin.hosts.wilds.our_algorithm import OurAlgorithm
from cdplugin.hosts.wilds.parts import Models, their_dataset, with_our_rows
from cdplugin.hosts.wilds.saved_files import FilePrefix, Record, check_models_to_load
from cdplugin.hosts.wilds.scores import Predictor, Scores, Steering
from cdplugin.hosts.wilds.settings import (
    aligns_labelled_domains,
    choose_domains,
    config_of,
    configure,
    domains_a_batch,
    typed_flags,
)
from cdplugin.hosts.wilds.tagging import TaggedSubset
from cdplugin.models.base import ModelSpec, tolerate_single_rows
from cdplugin.runs.comparing import with_its_code
from cdplugin.runs.config import RunConfig
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.results import Results, hardware_of
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.scoring import Scorer
from cdplugin.runs.settings import check_idle_flags, with_every_option
from cdplugin.training.attribute_labels import as_the_run_sees_it, keep_attributes, lacks_labels
from cdplugin.training.refitting import rows_to_refit_on
from cdplugin.training.requirements import build_algorithm, needs_of
from cdplugin.training.stages import Stages, TrainStage
from cdplugin.training.training_set import Subsample, describe, groupby_fields, training_summary

Original = Callable[..., Any]
log = logging.getLogger(__name__)


class CheckoutRun:
    """`settings` is the script's Namespace, which it goes on changing. `config` is what the run stores."""

    def __init__(
        self,
        our_flags: dict[str, Any],
        their_algorithms: list[str],
        their_models: list[str],
        train_stage: TrainStage,
        parent: "CheckoutRun | None" = None,
    ) -> None:
        self.our_flags, self._their_algorithms, self._their_models = our_flags, their_algorithms, their_models
        self._train_stage, self._parent, self._is_stage = train_stage, parent, parent is not None
        self.log, self.models = RunLog(), Models(their_models)
        self.opened = ExitStack()  # to be closed when the script ends
        self.dataset: Dataset | None = None  # stays None for a dataset that is not single-label classification
        self._data = DataIdentity()
        self._spec: ModelSpec | None = None
        self._tagged: TaggedSubset | None = None
        self._ours: OurAlgorithm | None = None

    @property
    def config(self) -> RunConfig:
        return self._folder.config

    @property
    def _is_ours(self) -> bool:
        return self.config.algorithm not in self._their_algorithms

    def populate_defaults(self, original: Original, config: Namespace) -> Namespace:
        typed = typed_flags(config, self.our_flags)
        self.settings = configure(original, config, self.our_flags, self._their_algorithms, self._their_models)
        choose_domains(self.settings, typed)
        begun = RunConfig.from_stored(copy.deepcopy(vars(self.settings)), typed)
        begun = with_its_code(replace(begun, is_stage=self._is_stage))
        self._folder = RunFolder(with_every_option(begun, begun.algorithm not in self._their_algorithms))
        for context in (self.log.listening(), self._folder.claimed(), self._folder.noting_failures()):
            self.opened.enter_context(context)
        if not self._is_ours and begun.algorithm != "ERM" and begun.algorithm in registry.algorithms:
            log.info("WILDS and cdplugin both have a %s. Under --wilds_dir, WILDS's own runs.", begun.algorithm)
        self._follow_record()
        self.models.stored = self._folder.recorded.get("model")
        check_models_to_load(self._folder)
        if self.config.use_wandb:
            self.settings.wandb_kwargs = self._folder.wandb_options()
        return self.settings

    def _follow_record(self) -> None:
        before = self.config.as_stored()
        now = self._folder.follow_record().as_stored()
        vars(self.settings).update({name: value for name, value in now.items() if value != before[name]})

    def file_prefix(self, original: Original, *arguments: Any) -> str:
        prefix = FilePrefix(original(*arguments))
        prefix.folder = self._folder
        return prefix

    def get_dataset(
        self, original: Original, dataset: str, version: Any = None, unlabeled: bool = False, **options: Any
    ) -> Any:
        if unlabeled:
            return their_dataset(original, dataset, version, unlabeled, options)
        loaded: Any
        if self._parent is not None and isinstance(self._parent.dataset, InferredDataset):
            loaded = self.dataset = self._parent.dataset
        elif dataset in registry.datasets:
            location = {key: options.pop(key) for key in ("root_dir", "download", "split_scheme") if key in options}
            loaded = load_dataset(dataset, options, version=version, preparation=self._folder.preparation, **location)
            self.dataset = loaded
        else:
            theirs = their_dataset(original, dataset, version, unlabeled, options)
            is_required = self._is_ours or self.config.attribute_labels != "all"
            self.dataset = with_our_rows(theirs, options, self.settings, is_required, self._folder.preparation)
            loaded = theirs if self.dataset is None else self.dataset
        kind = None if self.dataset is None else find_input_kind(self.dataset)
        check_idle_flags(self.config, kind, has_gpu=torch.cuda.is_available(), has_begun=bool(self._folder.recorded))
        self._folder.infers_attributes = self.dataset is not None and lacks_labels(self.dataset, self.config)
        self._folder.check_room(loaded.split_dict)
        if self.dataset is None:
            return loaded
        self._data = self._folder.adopt(loaded)
        self.settings.batch_size = self.config.batch_size
        if self._folder.infers_attributes:
            requires = registry.algorithms.load(self.config.algorithm).requires if self._is_ours else ()
            splits = splits_of(loaded, self.config.frac)
            self.dataset = as_the_run_sees_it(loaded, splits, self._folder, requires, self.settings.device)
        if self.config.groupby_fields:
            self.settings.groupby_fields = groupby_fields(self.dataset, self.config.groupby_fields)
        return self.dataset

    def get_train_loader(self, original: Original, loader: str, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if self.dataset is not None and getattr(dataset, "dataset", None) is self.dataset:
            dataset = self._tagged = TaggedSubset(dataset)
            is_settled = "n_groups_per_batch" in self.config.typed or bool(self._folder.recorded)
            if loader == "group" and "grouper" in options and aligns_labelled_domains(self.settings) and not is_settled:
                n_domains = len(options["grouper"].metadata_to_group(dataset.metadata_array).unique())
                n = domains_a_batch(self.settings, n_domains)
                options["n_groups_per_batch"] = self.settings.n_groups_per_batch = n
                self._folder.config = replace(self.config, n_groups_per_batch=n)
        try:
            return original(loader, dataset, *arguments, **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"WILDS cannot build the training loader: {error}") from None

    def initialize_algorithm(
        self, original: Original, config: Namespace, datasets: Any, train_grouper: Any, **options: Any
    ) -> Any:
        if self.dataset is None or self._tagged is None:
            if self._is_ours:
                raise UserError(
                    f"{config.algorithm} needs the script to build its loader with WILDS's get_train_loader."
                )
            return original(config, datasets, train_grouper, **options)
        splits = {split: np.asarray(parts["dataset"].indices) for split, parts in datasets.items()}
        describe(self.dataset, splits)
        algorithm = refit_rows = None
        if self._is_ours:
            train = training_summary(self.dataset, splits["train"], train_grouper, config_of(config))
            algorithm = build_algorithm(train, self.config)
            subsample = self._tagged.subsample = Subsample(algorithm, train, config_of(config))
            refit_rows = rows_to_refit_on(algorithm, self.dataset, splits["val"], subsample.left_out, self._folder)
        scorer = Scorer(self.dataset, splits, self.config, algorithm, refit_rows)
        config.eval_splits = [split for split in scorer.evaluated if split != "val" or config.eval_only]
        as_erm = Namespace(**{**vars(config), "algorithm": "ERM"})
        theirs = original(as_erm if self._is_ours else config, datasets, train_grouper, **options)
        tolerate_single_rows(theirs)
        self.predictor = Predictor(theirs, datasets["val"]["loader"])
        needs = [] if config.algorithm == "ERM" else ["attribute labels"]
        if algorithm is not None:
            self._ours = OurAlgorithm(
                algorithm, train, refit_rows, theirs, self.predictor, self._tagged, self.config, config.device
            )
            needs = needs_of(algorithm)
        self._record = Record(self._folder.path / CHECKPOINT, theirs, self._ours)
        self._scores = Scores(scorer, theirs, datasets)
        if find_input_kind(self.dataset):
            self._spec = self.models.spec_of(self.dataset, self.config)
        hardware, stored = hardware_of(config.device), self.config.as_stored()
        self._results = Results(scorer, stored, self._data, self._spec, needs, hardware, self.log.warnings)
        return theirs

    def train(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._data, self._spec, self.log)
        if self.config.resume and not arguments["epoch_offset"] and not self._is_stage:
            log.info("There is nothing to resume in %s, so this run starts afresh.", self._folder.path)
        self._steering = Steering(arguments["best_val_metric"], self.config.val_metric_decreasing)
        if self._tagged is None:
            return original(**arguments)
        keep_attributes(self._tagged.dataset, self._folder)
        if self._ours is not None:
            stages = Stages(self.config, self._ours.train, self._train_stage)
            self._ours.prepare(stages)
            self._record.history.train_seconds = stages.train_seconds
        if arguments["epoch_offset"]:
            self._restore_history(arguments["epoch_offset"])
        (self._folder.path / RESULTS).unlink(missing_ok=True)
        original(**arguments)
        self._results.write_training(self._record.history)

    def run_epoch(
        self,
        original: Original,
        algorithm: Any,
        dataset: Any,
        logger: Any,
        epoch: int,
        config: Namespace,
        train: bool,
        **options: Any,
    ) -> Any:
        one_pass = partial(original, algorithm, dataset, logger, epoch, config, train, **options)
        if train:
            return one_pass() if self._tagged is None else self._train_epoch(one_pass, self._tagged, epoch)
        results, y_pred = one_pass()
        if dataset["split"] == "val":
            is_best = None
            if self._tagged is not None:
                is_best = self._record.history.would_be_best(self._scores.summaries["val"], self.config)
            results[config.val_metric] = self._steering.score_for_wilds(float(results[config.val_metric]), is_best)
        if self._tagged is not None and dataset["split"] == self._scores.last_split:
            self._close_epoch()
        return results, y_pred

    def evaluate(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._data, self._spec, self.log)
        # WILDS takes any --eval_epoch for the best one, and would overwrite best_pred.
        original(**{**arguments, "is_best": self.config.eval_epoch is None})
        if self._tagged is not None:
            self._results.write_evaluation(self._scores.logits, arguments["epoch"])

    def _train_epoch(self, one_pass: Original, tagged: TaggedSubset, epoch: int) -> Any:
        started = time.monotonic()
        tagged.epoch.fill_(epoch)
        if self._ours is not None:
            self._ours.before_training_an_epoch()
        outcome = one_pass()
        self._record.history.train_seconds += time.monotonic() - started
        if self._ours is not None:
            self._ours.after_training_an_epoch()
        self._record.keep_algorithm(epoch)
        self._scores.logits = {}
        return outcome

    def _close_epoch(self) -> None:
        summaries = {split: self._scores.summaries[split] for split in self._scores.scorer.evaluated}
        self._record.history.add(summaries, self._scores.logits, self.config)
        self._record.save()

    def _restore_history(self, n_epochs_done: int) -> None:
        log.warning("WILDS restarts its optimiser and schedule on --resume. The built-in runner resumes exactly.")
        self._record.restore(n_epochs_done - 1, self.settings.device, self._scores.scorer)
        if len(self._record.history.epochs) == n_epochs_done - 1:  # killed between WILDS's checkpoint and its tests
            self._scores.score_every_split()
            self._close_epoch()
            self._folder.write_pred(self._scores.logits, "last")
            if self._record.history.best_epoch == n_epochs_done - 1:
                self._folder.write_pred(self._scores.logits, "best")
        if len(self._record.history.epochs) != n_epochs_done:
            raise UserError(
                f"{self._folder.path} lacks our record of its earlier epochs. Use --eval_only or --overwrite."
            )
