"""One run inside a checkout. Each public method wraps the WILDS function of the same name."""

import copy
import logging
import math
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin import registry
from cdplugin.algorithms.base import Algorithm, Batch
from cdplugin.datasets.base import FLIPPED, AttributeDataset, fingerprint, modality_of
from cdplugin.datasets.loading import get_dataset
from cdplugin.errors import RunStopped, UserError
from cdplugin.evaluation.summary import Summary, flat, readable
from cdplugin.files.stored import CHECKPOINT, FORMAT, RESULTS, check_format
from cdplugin.hosts.checkout.configuring import configure
from cdplugin.hosts.checkout.datasets import their_dataset, with_our_rows
from cdplugin.hosts.checkout.models import Models
from cdplugin.hosts.checkout.tagging import CONTEXT, ROW, TaggedSubset
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.results import Results, hardware_of
from cdplugin.runs.run_log import RunLog
from cdplugin.runs.scoring import History, Scorer
from cdplugin.runs.training_set import build_algorithm, describe, groupby_fields, model_spec, training_summary
from cdplugin.runs.weights import load_tensors, save_tensors

Original = Callable[..., Any]
log = logging.getLogger(__name__)


class CheckoutRun:
    def __init__(
        self, our_flags: dict[str, Any], their_algorithms: list[str], their_models: list[str], stack: ExitStack
    ) -> None:
        self._configure = partial(
            configure, our_flags=our_flags, their_algorithms=their_algorithms, their_models=their_models
        )
        self._their_algorithms, self._stack = their_algorithms, stack
        self.log, self.models = RunLog(), Models(their_models)
        self.dataset: Any = None  # stays None for a dataset that is not single-label classification
        self._fingerprint = ""
        self._tagged: TaggedSubset | None = None
        self._history = History()
        self._captured: list[torch.Tensor] = []
        self._logits: dict[str, np.ndarray] = {}
        self._summaries: dict[str, Summary] = {}

    def populate_defaults(self, original: Original, config: Namespace) -> Namespace:
        self.config = self._configure(original, config)
        self._settings, self._folder = copy.deepcopy(vars(self.config)), RunFolder(self.config)
        for context in (self.log.listening(), self._folder.claimed(), self._folder.noting_failures()):
            self._stack.enter_context(context)
        return self.config

    def get_dataset(
        self, original: Original, dataset: str, version: Any = None, unlabeled: bool = False, **options: Any
    ) -> Any:
        if unlabeled:
            return their_dataset(original, dataset, version, unlabeled, options)
        if dataset in registry.datasets:
            loaded = get_dataset(dataset, version=version, **options)
        else:
            theirs = their_dataset(original, dataset, version, unlabeled, options)
            loaded = with_our_rows(theirs, options, self.config, self.config.algorithm not in self._their_algorithms)
            if loaded is None:
                return theirs
        self.dataset, self._fingerprint = loaded, fingerprint(loaded)
        if self.config.groupby_fields:
            self.config.groupby_fields = groupby_fields(loaded, self.config.groupby_fields)
        return loaded

    def get_train_loader(self, original: Original, loader: str, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if self.dataset is not None and getattr(dataset, "dataset", None) is self.dataset:
            dataset = self._tagged = TaggedSubset(dataset, self.config)
        try:
            return original(loader, dataset, *arguments, **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"WILDS cannot build the training loader: {error}") from None

    def initialize_algorithm(
        self, original: Original, config: Namespace, datasets: Any, train_grouper: Any, **options: Any
    ) -> Any:
        self._folder.check_same_run(self._settings, self._fingerprint)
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
        spec = model_spec(self.dataset, Namespace(**self._settings)) if modality_of(self.dataset) else None
        hardware = hardware_of(config.device)
        self._results = Results(
            self._scorer, self._settings, self._fingerprint, spec, needs, hardware, self.log.warnings
        )
        return theirs

    def train(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._settings, self._fingerprint, self.log)
        if self.config.resume and not arguments["epoch_offset"]:
            log.info("There is nothing to resume in %s, so this run starts afresh.", self._folder.path)
        if self._tagged is None:
            return original(**arguments)
        if arguments["epoch_offset"]:
            self._restore_history(arguments["epoch_offset"])
        (self._folder.path / RESULTS).unlink(missing_ok=True)
        original(**arguments)
        self._results.write(self._history)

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
        if train:
            self._history.train_seconds += time.monotonic() - started
            self._logits = {}
        elif self._tagged is not None and dataset["split"] == self._last_split():
            self._close_epoch()
        if dataset["split"] == "val" and math.isnan(results[config.val_metric]):  # it would stay "best" for ever
            results[config.val_metric] = math.inf if config.val_metric_decreasing else -math.inf
        return results, y_pred

    def evaluate(self, original: Original, **arguments: Any) -> None:
        self._folder.begin(self._settings, self._fingerprint, self.log)
        # WILDS takes any --eval_epoch for the best one, and would overwrite best_pred.
        original(**{**arguments, "is_best": self.config.eval_epoch is None})
        if self._tagged is not None:
            self._results.write_evaluation(self._logits, arguments["epoch"])

    @staticmethod
    def save_model(algorithm: Any, epoch: int, best_val_metric: float, path: str) -> None:
        """WILDS's content, written atomically."""
        content = {"algorithm": algorithm.state_dict(), "epoch": epoch, "best_val_metric": float(best_val_metric)}
        save_tensors(Path(path), content)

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
            summary = self._scorer.train_summary(metadata[:, ROW].long().numpy(), logits)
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
        self._history.add(summaries, self._logits, self.config)
        save_tensors(self._folder.path / CHECKPOINT, {"format": FORMAT, "history": vars(self._history)})

    def _restore_history(self, n_epochs_done: int) -> None:
        log.warning("WILDS restarts its optimiser and schedule on --resume. The built-in runner resumes exactly.")
        if (self._folder.path / CHECKPOINT).exists():
            state = load_tensors(self._folder.path / CHECKPOINT)
            check_format(self._folder.path / CHECKPOINT, state.get("format"))
            self._history = History(**state["history"])
        if len(self._history.epochs) == n_epochs_done - 1:  # killed between WILDS's checkpoint and its tests
            self._algorithm.eval()
            self._logits = {split: self._predict(split) for split in self._scorer.evaluated}
            self._summaries = {split: self._scorer.summary(split, self._logits) for split in self._logits}
            self._close_epoch()
            for name in ("last", "best")[: 1 + (self._history.best_epoch == n_epochs_done - 1)]:
                self._folder.write_pred(self._logits, name)
        if len(self._history.epochs) != n_epochs_done:
            raise UserError(
                f"{self._folder.path} lacks our record of its earlier epochs. Use --eval_only or --overwrite."
            )


def _objective(theirs: Any, plain: Original, ours: Algorithm, results: dict[str, Any]) -> torch.Tensor:
    if not theirs.training:
        return plain(results)
    tags = results["metadata"].to(results["y_pred"].device).long()
    return ours.loss(results["y_pred"], Batch(tags[:, ROW], results["y_true"], tags[:, CONTEXT], results["g"]))
