"""One run inside a checkout. Each public method wraps the WILDS function of the same name."""

import copy
import inspect
import logging
import math
import sys
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import seeded
from cdplugin.core.selection import Selection
from cdplugin.data.stored import CHECKPOINT
from cdplugin.datasets.inferred import InferredDataset
from cdplugin.datasets.interface import find_input_kind, splits_of
from cdplugin.datasets.loading import load_dataset
from cdplugin.hosts.wilds.algorithm import Original, OurAlgorithm, ScoredAlgorithm, TaggedSubset
from cdplugin.hosts.wilds.parts import Models, their_dataset, with_our_rows
from cdplugin.hosts.wilds.settings import (
    aligns_labelled_domains,
    config_of,
    configure,
    domains_a_batch,
    their_algorithms,
)
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, arguments_of, checked_flags, peek
from cdplugin.runs.folder import RunFolder
from cdplugin.runs.weights import check_whole, load_tensors, restore_test_logits
from cdplugin.training.group_fit import Read
from cdplugin.training.processes import Processes
from cdplugin.training.run import NOT_INHERITED, TrainingRun
from cdplugin.training.training_set import groupby_fields

_SAVE_A_PLAIN_MODEL = ("ERM", "groupDRO", "IRM")  # of WILDS's own algorithms
log = logging.getLogger(__name__)


class CheckoutRun:
    """`settings` is the script's Namespace, which it goes on changing. `run.config` is what the run stores.

    A dataset that is not single-label classification gets the guarded folder and nothing else.
    """

    current: ClassVar["CheckoutRun"]  # a stage takes its run's place while it trains

    def __init__(self, script: dict[str, Any], our_flags: dict[str, Any], parent: TrainingRun | None = None) -> None:
        self._script, self._our_flags, self._parent = script, our_flags, parent
        self.opened = ExitStack()  # to be closed when the script ends
        self._has_our_rows = False
        self._tagged: TaggedSubset | None = None
        self._scored: ScoredAlgorithm | None = None
        self._states: dict[int, dict[str, Any]] = {}  # of the algorithm, by epoch

    def populate_defaults(self, original: Original, config: Namespace) -> Namespace:
        self.settings = config
        asked = replace(configure(original, config, self._our_flags), is_stage=self._parent is not None)
        is_ours = asked.algorithm not in their_algorithms()
        self.run = run = TrainingRun(asked, Processes(torch.device("cpu")), is_ours)
        self.opened.enter_context(run.opened())
        if not is_ours and asked.algorithm != "ERM" and asked.algorithm in registry.algorithms:
            log.info("WILDS and cdplugin both have a %s. Under --wilds_dir, WILDS's own runs.", asked.algorithm)
        before = asked.as_stored()
        vars(config).update({name: value for name, value in run.config.as_stored().items() if value != before[name]})
        self.models = Models(run.stored_model)
        _check_models_to_load(run.folder)
        if run.config.use_wandb:
            config.wandb_kwargs = run.folder.wandb_options()
        return config

    def file_prefix(self, original: Original, *arguments: Any) -> str:
        prefix = _FilePrefix(original(*arguments))
        prefix.folder = self.run.folder
        return prefix

    def get_dataset(
        self, original: Original, dataset: str, version: Any = None, unlabeled: bool = False, **options: Any
    ) -> Any:
        if unlabeled:
            return their_dataset(original, dataset, version, unlabeled, options)
        run, preparation = self.run, self.run.folder.preparation
        run.processes = Processes(torch.device(self.settings.device))  # the script has chosen it by now
        if self._parent and isinstance(self._parent.dataset, InferredDataset):
            run.adopt(self._parent.dataset)
        elif dataset in registry.datasets:
            location = {key: options.pop(key) for key in ("root_dir", "download", "split_scheme") if key in options}
            run.adopt(load_dataset(dataset, options, version=version, preparation=preparation, **location))
        else:
            theirs = their_dataset(original, dataset, version, unlabeled, options)
            is_required = run.is_ours or run.config.attribute_labels != "all"
            if (ours := with_our_rows(theirs, options, self.settings, is_required, preparation)) is None:
                run.check(theirs.split_dict, kind=None)
                return theirs
            run.adopt(ours)
        if run.folder.infers_attributes or run.config.infer_attribute:
            run.limit_labels(splits_of(run.dataset, run.config.frac))
        self._has_our_rows, self.settings.batch_size = True, run.config.batch_size
        if run.config.groupby_fields:
            self.settings.groupby_fields = groupby_fields(run.dataset, run.config.groupby_fields)
        return run.dataset

    def get_train_loader(self, original: Original, loader: str, dataset: Any, *arguments: Any, **options: Any) -> Any:
        run = self.run
        if self._has_our_rows and getattr(dataset, "dataset", None) is run.dataset:
            dataset = self._tagged = TaggedSubset(dataset)
            is_settled = "n_groups_per_batch" in run.config.typed or run.folder.start
            if loader == "group" and "grouper" in options and aligns_labelled_domains(self.settings) and not is_settled:
                n_domains = len(options["grouper"].metadata_to_group(dataset.metadata_array).unique())
                n = options["n_groups_per_batch"] = domains_a_batch(self.settings, n_domains)
                self.settings.n_groups_per_batch, run.folder.config = n, replace(run.config, n_groups_per_batch=n)
        try:
            return original(loader, dataset, *arguments, **options)
        except (ValueError, TypeError) as error:
            raise UserError(f"WILDS cannot build the training loader: {error}") from None

    def initialize_algorithm(
        self, original: Original, config: Namespace, datasets: Any, train_grouper: Any, **options: Any
    ) -> Any:
        run = self.run
        if self._tagged is None:
            if run.is_ours:
                raise UserError(f"{config.algorithm} needs the script to build its loader with get_train_loader.")
            return original(config, datasets, train_grouper, **options)
        splits = {split: np.asarray(parts["dataset"].indices) for split, parts in datasets.items()}
        run.assemble(splits, train_grouper, config_of(config))
        config.eval_splits = [split for split in run.scorer.evaluated if split != "val" or config.eval_only]
        as_erm = Namespace(**vars(config) | {"algorithm": "ERM"})
        theirs = original(as_erm if run.is_ours else config, datasets, train_grouper, **options)
        self._scored = (OurAlgorithm if run.is_ours else ScoredAlgorithm)(run, theirs, datasets)
        self._tagged.follow(run)
        if find_input_kind(run.dataset):
            run.spec = self.models.spec_of(run.dataset, run.config)
            run.reader = _reader if run.is_ours or config.algorithm in _SAVE_A_PLAIN_MODEL else None
        return theirs

    def train(self, original: Original, **arguments: Any) -> None:
        if self._scored and arguments["epoch_offset"] > 1 and not (self.run.folder.path / CHECKPOINT).exists():
            raise self._unrecorded()  # before a run.json makes the models of WILDS alone pass for ours
        self.run.begin(is_resumed=arguments["epoch_offset"] > 0)
        self._steering = Steering(arguments["best_val_metric"], self.run.config.val_metric_decreasing)
        if not (self._scored and self._tagged):
            return original(**arguments)
        self.run.prepare(self._train_stage)
        self._tagged.follow(self.run)
        if arguments["epoch_offset"]:
            self._restore(self._scored, arguments["epoch_offset"] - 1)
        self.run.complete(partial(original, **arguments))

    def run_epoch(self, original: Original, *arguments: Any, **options: Any) -> Any:
        one_pass, scored = partial(original, *arguments, **options), self._scored
        given = inspect.signature(original).bind(*arguments, **options).arguments
        split, epoch, metric = given["dataset"]["split"], given["epoch"], self.settings.val_metric
        if given["train"] and scored and self._tagged:
            self._tagged.epoch.fill_(epoch)
            outcome = scored.train_epoch(one_pass)
            # Before WILDS saves its model. A kill may come between the two, so the previous epoch's is kept too.
            if state := scored.state_dict():
                self._states = {e: kept for e, kept in self._states.items() if e == epoch - 1}
                self._states[epoch] = copy.deepcopy(state)
                self._save_checkpoint()
            return outcome
        results, y_pred = one_pass()
        if split == "val":
            is_best = self.run.history.would_be_best(scored.summaries["val"], self.run.config) if scored else None
            results[metric] = self._steering.score_for_wilds(float(results[metric]), is_best)
        if scored and len(scored.summaries) == len(self.run.scorer.evaluated):
            self._close_epoch(scored)
        return results, y_pred

    def evaluate(self, original: Original, **arguments: Any) -> None:
        self.run.begin()
        if self._scored and self.run.is_ours:
            restore_test_logits(self._scored.model, load_tensors(self.run.folder.model_to_evaluate()))
        # WILDS takes any --eval_epoch for the best one, and would overwrite best_pred.
        original(**arguments | {"is_best": self.run.config.eval_epoch is None})
        if self._scored:
            self.run.results().write_evaluation(self._scored.logits, arguments["epoch"])

    def _save_checkpoint(self) -> None:
        self.run.save_checkpoint({"algorithm_by_epoch": self._states})

    def _close_epoch(self, scored: ScoredAlgorithm) -> None:
        summaries = {split: scored.summaries[split] for split in self.run.scorer.evaluated}
        self.run.add_epoch(summaries, scored.logits)
        self._save_checkpoint()

    def _restore(self, scored: ScoredAlgorithm, epoch: int) -> None:
        """To the end of `epoch`."""
        log.warning("WILDS restarts its optimiser and schedule on --resume. The built-in runner resumes exactly.")
        run = self.run
        if (run.folder.path / CHECKPOINT).exists():
            checkpoint = run.read_checkpoint()
            run.history, self._states = checkpoint["history"], checkpoint.get("algorithm_by_epoch", {})
        if epoch in self._states:
            scored.load_state_dict(self._states[epoch])
        if len(run.history.epochs) == epoch:  # killed between WILDS's checkpoint and its tests
            scored.score_every_split()
            self._close_epoch(scored)
            for name in ["last", "best"] if run.history.best_epoch == epoch else ["last"]:
                run.folder.write_pred(scored.logits, name)
        if len(run.history.epochs) != epoch + 1:
            raise self._unrecorded()

    def _unrecorded(self) -> UserError:
        folder = self.run.folder.path
        return UserError(f"{folder} lacks our record of earlier epochs. Use --eval_only, or another --log_dir.")

    def _train_stage(self, settings: Mapping[str, object], folder: Path, with_features: bool) -> dict[str, np.ndarray]:
        """Calls the script once more."""
        if "main" not in self._script:
            raise UserError("This algorithm trains in stages, for which the script needs a main(), as WILDS's has.")
        our_flags = {name: value for name, value in self._our_flags.items() if name not in NOT_INHERITED}
        our_flags |= checked_flags({name: value for name, value in settings.items() if name in OUR_FLAGS})
        asked_of_wilds = arguments_of({name: value for name, value in settings.items() if name not in OUR_FLAGS})
        argv, (_, inherited) = sys.argv, peek(sys.argv[1:], *NOT_INHERITED, *(settings.keys() & FLAGS.keys()))
        sys.argv = [argv[0], *inherited, *asked_of_wilds, f"--log_dir={folder}", "--resume"]
        stage = CheckoutRun.current = CheckoutRun(self._script, our_flags, self.run)
        try:
            # The script seeds torch for the stage, and leaves gradients off.
            with stage.opened, seeded(self.run.config.seed, self.run.processes.device), torch.enable_grad():
                self._script["main"]()
                scored, rows = stage._scored, self.run.train.id
                assert scored is not None
                return {"logits": scored.outputs(rows)} | ({"features": scored.features(rows)} if with_features else {})
        finally:
            CheckoutRun.current, sys.argv = self, argv


class Steering:
    """Gives WILDS scores under which it agrees with us, on ties and on NaN too."""

    def __init__(self, best_so_far: float | None, lower_is_better: bool) -> None:
        self._selection, self._sign = Selection(lower_is_better), -1 if lower_is_better else 1
        self._best = None if best_so_far is None else self._sign * best_so_far

    def score_for_wilds(self, score: float, is_best: bool | None) -> float:
        """`is_best` is None where we have no view. Only a tie changes the score, and then by the last bit."""
        value, _ = self._selection.rank(score)  # NaN would stay "best" for ever
        if self._best is not None and is_best is not None:
            value = max(value, math.nextafter(self._best, math.inf)) if is_best else min(value, self._best)
        self._best = value if self._best is None else max(self._best, value)
        return self._sign * value


class _FilePrefix(str):
    """WILDS adds "epoch:best_model.pth" and the like to this, and gets a path that the folder's disk allows."""

    folder: RunFolder

    def __add__(self, ending: str) -> str:
        name = Path(f"{self}{ending}").name
        if name.endswith("_pred"):  # its suffix is added later
            return str(self.folder.file_named(f"{name}.csv").with_suffix(""))
        return str(self.folder.file_named(name))


def _reader(run: TrainingRun) -> Read:
    """The selected model as a loaded run has it."""
    assert run.spec is not None
    model = run.folder.selected_model(run.spec, run.processes.device)
    return lambda rows: model.read(map(run.dataset.get_input, rows.tolist()))


def _check_models_to_load(folder: RunFolder) -> None:
    """WILDS would load a damaged file without a word."""
    config = folder.config
    paths = [config.checkout_flags.get(name) for name in ("pretrained_model_path", "teacher_model_path")]
    if config.eval_only:
        paths.append(folder.model_to_evaluate())
    elif config.resume:
        paths += [folder.model_file("last"), folder.model_file("best")]
    for path in paths:
        if path and (file := Path(str(path))).is_file():
            check_whole(file)
