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

from cdplugin.algorithms.base import Algorithm, Batch
from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError
from cdplugin.datasets.base import FLIPPED, AttributeDataset, modality_of
from cdplugin.datasets.identity import DataIdentity
from cdplugin.datasets.loading import load_dataset
from cdplugin.evaluation.readable import readable
from cdplugin.evaluation.summary import Summary, flat
from cdplugin.files.stored import CHECKPOINT, RESULTS
from cdplugin.hosts.wilds.configuring import configure, typed_flags
from cdplugin.hosts.wilds.datasets import their_dataset, with_our_rows
from cdplugin.hosts.wilds.domains import aligns_labelled_domains, choose_domains, domains_a_batch
from cdplugin.hosts.wilds.models import Models
from cdplugin.hosts.wilds.record import Record
from cdplugin.hosts.wilds.saved_files import FilePrefix, check_models_to_load
from cdplugin.hosts.wilds.selection import Steering
from cdplugin.hosts.wilds.tagging import CONTEXT, ROW, TaggedSubset
from cdplugin.models.batch_norm import tolerate_single_rows
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.idle_flags import check_idle_flags
from cdplugin.runs.results import Results, hardware_of
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.scoring import Scorer
from cdplugin.training.training_set import build_algorithm, describe, groupby_fields, model_spec, training_summary

Original = Callable[..., Any]
log = logging.getLogger(__name__)


class CheckoutRun:
    def __init__(
        self, our_flags: dict[str, Any], their_algorithms: list[str], their_models: list[str], stack: ExitStack
    ) -> None:
        self._our_flags = our_flags
        self._configure = partial(
            configure, our_flags=our_flags, their_algorithms=their_algorithms, their_models=their_models
        )
        self._their_algorithms, self._stack = their_algorithms, stack
        self.log, self.models = RunLog(), Models(their_models)
        self.dataset: Any = None  # stays None for a dataset that is not single-label classification
        self._data = DataIdentity()
        self._tagged: TaggedSubset | None = None
        self._captured: list[torch.Tensor] = []
        self._logits: dict[str, np.ndarray] = {}
        self._summaries: dict[str, Summary] = {}

    def populate_defaults(self, original: Original, config: Namespace) -> Namespace:
        self._typed = typed_flags(config, self._our_flags)
        self.config = self._configure(original, config)
        self._folder = RunFolder(self.config)
        for context in (self.log.listening(), self._folder.claimed(), self._folder.noting_failures()):
            self._stack.enter_context(context)
        choose_domains(self.config, self._typed)
        self._folder.follow_record(self._typed)
        self.models.recorded_revision = self._folder.recorded.get("model_revision")
        self._settings = copy.deepcopy(vars(self.config))
        check_models_to_load(self.config, self._folder)
        if getattr(self.config, "use_wandb", False):
            self.config.wandb_kwargs = self._folder.wandb_options()
        return self.config

    def file_prefix(self, original: Original, *arguments: Any) -> str:
        prefix = FilePrefix(original(*arguments))
        prefix.folder = self._folder
        return prefix

    def get_dataset(
        self, original: Original, dataset: str, version: Any = None, unlabeled: bool = False, **options: Any
    ) -> Any:
        if unlabeled:
            return their_dataset(original, dataset, version, unlabeled, options)
        if dataset in registry.datasets:
            location = {key: options.pop(key) for key in ("root_dir", "download", "split_scheme") if key in options}
            loaded = load_dataset(dataset, options, version=version, input_rules=self.config.input_rules, **location)
            self.dataset = loaded
        else:
            theirs = their_dataset(original, dataset, version, unlabeled, options)
            is_required = self.config.algorithm not in self._their_algorithms
            self.dataset = with_our_rows(theirs, options, self.config, is_required)
            loaded = theirs if self.dataset is None else self.dataset
        modality = None if self.dataset is None else modality_of(self.dataset)
        check_idle_flags(self._typed, self.config, modality, has_gpu=torch.cuda.is_available())
        self._folder.check_room(loaded.split_dict)
        if self.dataset is not None:
            self._data = DataIdentity.of(loaded)
            if self.config.groupby_fields:
                self.config.groupby_fields = groupby_fields(loaded, self.config.groupby_fields)
        return loaded

    def get_train_loader(self, original: Original, loader: str, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if self.dataset is not None and getattr(dataset, "dataset", None) is self.dataset:
            dataset = self._tagged = TaggedSubset(dataset, self.config)
            is_settled = "n_groups_per_batch" in self._typed or (self._folder.recorded and self.config.input_rules == 1)
            if loader == "group" and "grouper" in options and aligns_labelled_domains(self.config) and not is_settled:
                n_domains = len(options["grouper"].metadata_to_group(dataset.metadata_array).unique())
                self.config.n_groups_per_batch = domains_a_batch(self.config, n_domains)
                options["n_groups_per_batch"] = self._settings["n_groups_per_batch"] = self.config.n_groups_per_batch
        try:
            return original(loader, dataset, *arguments, **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"WILDS cannot build the training loader: {error}") from None

    def initialize_algorithm(
        self, original: Original, config: Namespace, datasets: Any, train_grouper: Any, **options: Any
    ) -> Any:
        self._folder.check_same_run(self._settings, self._data)
        is_ours = config.algorithm not in self._their_algorithms
        if self._tagged is None:
            if is_ours:
                raise UserError(
                    f"{config.algorithm} needs the script to build its loader with WILDS's get_train_loader."
                )
            return original(config, datasets, train_grouper, **options)
        splits = {split: np.asarray(parts["dataset"].indices) for split, parts in datasets.items()}
        describe(self.dataset, splits)
        ours = None
        if is_ours:
            ours = build_algorithm(training_summary(self.dataset, splits["train"], train_grouper, config), config)
        self._scorer = Scorer(self.dataset, splits, ours, config)
        config.eval_splits = [split for split in self._scorer.evaluated if split != "val" or config.eval_only]
        as_erm = Namespace(**{**vars(config), "algorithm": "ERM"})
        theirs = original(as_erm if is_ours else config, datasets, train_grouper, **options)
        tolerate_single_rows(theirs)
        self._record = Record(self._folder.path / CHECKPOINT, theirs, ours)
        if ours is not None:
            self._tagged.augment = ours.for_workers().augment if ours.augments else None
            # Not a submodule, so that the checkpoint loads as ERM's.
            theirs.objective = partial(_objective, theirs, theirs.objective, ours.to(config.device))
        for method in ("update", "evaluate"):
            setattr(theirs, method, partial(self._capture, getattr(theirs, method)))
        for split, parts in datasets.items():  # on a copy, since the loaders' subsets are pickled for workers
            parts["dataset"] = copy.copy(parts["dataset"])
            parts["dataset"].eval = partial(self._score, split, parts["dataset"].eval)
        self._algorithm, self._loaders = theirs, {split: parts["loader"] for split, parts in datasets.items()}
        needs = ours.needs if ours is not None else () if config.algorithm == "ERM" else ("attribute labels",)
        spec = None
        if modality_of(self.dataset):
            spec = replace(model_spec(self.dataset, Namespace(**self._settings)), revision=self.models.revision)
        hardware = hardware_of(config.device)
        self._results = Results(self._scorer, self._settings, self._data, spec, needs, hardware, self.log.warnings)
        return theirs

    def train(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._settings, self._data, self.models.revision, self.log)
        if self.config.resume and not arguments["epoch_offset"]:
            log.info("There is nothing to resume in %s, so this run starts afresh.", self._folder.path)
        self._steering = Steering(arguments["best_val_metric"], self.config.val_metric_decreasing)
        if self._tagged is None:
            return original(**arguments)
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
        started = time.monotonic()
        if self._tagged is not None:
            self._tagged.epoch.fill_(epoch)
        results, y_pred = original(algorithm, dataset, logger, epoch, config, train, **options)
        if train and self._tagged is not None:
            self._record.history.train_seconds += time.monotonic() - started
            self._record.keep_algorithm(epoch)
            self._logits = {}
        elif dataset["split"] == "val":
            is_best = None
            if self._tagged is not None:
                is_best = self._record.history.would_be_best(self._summaries["val"], config)
            results[config.val_metric] = self._steering.score_for_wilds(float(results[config.val_metric]), is_best)
        if not train and self._tagged is not None and dataset["split"] == self._last_split():
            self._close_epoch()
        return results, y_pred

    def evaluate(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._settings, self._data, self.models.revision, self.log)
        # WILDS takes any --eval_epoch for the best one, and would overwrite best_pred.
        original(**{**arguments, "is_best": self.config.eval_epoch is None})
        if self._tagged is not None:
            self._results.write_evaluation(self._logits, arguments["epoch"])

    def _capture(self, method: Original, *arguments: Any, **options: Any) -> Any:
        """WILDS takes the argmax before a dataset sees the outputs."""
        results = method(*arguments, **options)
        if not results["y_pred"].isfinite().all():
            raise RunStopped("Training diverged: the outputs are no longer finite. Saved models are kept. Lower --lr.")
        self._captured.append(results["y_pred"].float().cpu())
        return results

    def _score(
        self, split: str, original: Original, y_pred: Any, y_true: Any, metadata: torch.Tensor
    ) -> tuple[dict[str, float], str]:
        logits, self._captured = torch.cat(self._captured).numpy(), []
        if split == "train":
            ids, z = metadata[:, [ROW, CONTEXT]].long().numpy().T
            summary = self._scorer.train_summary(ids, y_true.numpy(), z, logits)
        else:
            self._logits[split] = logits
            if split == "val" and "val" + FLIPPED in self._loaders:  # selection comes before WILDS reaches it
                self._logits["val" + FLIPPED] = self._predict("val" + FLIPPED)
            summary = self._summaries[split] = self._scorer.summary(split, self._logits)
        row = flat(summary)
        if not isinstance(self.dataset, AttributeDataset):  # scripts may read WILDS's own group columns
            row |= {key: value for key, value in original(y_pred, y_true, metadata)[0].items() if key not in row}
        return row, readable({split: summary}) + "\n"

    @torch.no_grad()
    def _predict(self, split: str) -> np.ndarray:
        outputs = [self._algorithm.process_batch(batch)["y_pred"].float().cpu() for batch in self._loaders[split]]
        return torch.cat(outputs).numpy()

    def _last_split(self) -> str:
        """WILDS evaluates val first, and then the others in order."""
        return ["val", *(split for split in self._scorer.evaluated if split != "val")][-1]

    def _close_epoch(self) -> None:
        summaries = {split: self._summaries[split] for split in self._scorer.evaluated}
        self._record.history.add(summaries, self._logits, self.config)
        self._record.save()

    def _restore_history(self, n_epochs_done: int) -> None:
        log.warning("WILDS restarts its optimiser and schedule on --resume. The built-in runner resumes exactly.")
        self._record.restore(n_epochs_done - 1, self.config.device)
        if len(self._record.history.epochs) == n_epochs_done - 1:  # killed between WILDS's checkpoint and its tests
            self._algorithm.eval()
            self._logits = {split: self._predict(split) for split in self._scorer.evaluated}
            self._summaries = {split: self._scorer.summary(split, self._logits) for split in self._logits}
            self._close_epoch()
            self._folder.write_pred(self._logits, "last")
            if self._record.history.best_epoch == n_epochs_done - 1:
                self._folder.write_pred(self._logits, "best")
        if len(self._record.history.epochs) != n_epochs_done:
            raise UserError(
                f"{self._folder.path} lacks our record of its earlier epochs. Use --eval_only or --overwrite."
            )


def _objective(theirs: Any, plain: Original, ours: Algorithm, results: dict[str, Any]) -> torch.Tensor:
    if not theirs.training:
        return plain(results)
    tags = results["metadata"].to(results["y_pred"].device).long()
    return ours.loss(results["y_pred"], Batch(tags[:, ROW], results["y_true"], tags[:, CONTEXT], results["g"]))
