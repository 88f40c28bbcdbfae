"""Every point at which we hook into a checkout. Its own files stay as they are."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.global_state import seeded
from cdplugin.core.patches import patch_examples, patch_wilds, patched_loggers
from cdplugin.hosts.wilds.run import CheckoutRun
from cdplugin.hosts.wilds.saved_files import save_model
from cdplugin.hosts.wilds.settings import TypedKeyValues
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, arguments_of, peek
from cdplugin.training.stages import NOT_INHERITED


class ScriptRuns:
    """`current` is the run that the checkout's wrapped functions serve. `main` calls the script once more."""

    def __init__(
        self,
        main: Callable[[], object],
        our_flags: dict[str, Any],
        their_algorithms: list[str],
        their_models: list[str],
    ) -> None:
        self._main, self._their_names = main, (their_algorithms, their_models)
        self.current = CheckoutRun(our_flags, *self._their_names, self._train_stage)

    def close(self) -> None:
        self.current.opened.close()

    def _train_stage(self, flags: Mapping[str, Any], folder: Path, rows: np.ndarray) -> np.ndarray:
        parent, argv = self.current, sys.argv
        our_flags = {name: value for name, value in parent.our_flags.items() if name not in NOT_INHERITED}
        asked_of_us, asked_of_wilds = peek(arguments_of(flags), *OUR_FLAGS)
        our_flags |= asked_of_us
        _, inherited = peek(argv[1:], *NOT_INHERITED, *(flags.keys() & FLAGS.keys()))
        self.current = CheckoutRun(our_flags, *self._their_names, self._train_stage, parent)
        sys.argv = [argv[0], *inherited, *asked_of_wilds, f"--log_dir={folder}", "--resume"]
        try:
            # The script seeds torch for the stage, and leaves gradients off.
            with self.current.opened, seeded(parent.config.seed, parent.settings.device), torch.enable_grad():
                self._main()
                return self.current.predictor.logits(rows)
        finally:
            self.current, sys.argv = parent, argv


class _AnyAlgorithm(list[str]):
    """argparse's choices for --algorithm, which may also be a module:Class."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in registry.algorithms


class _AnyModel(list[str]):
    """argparse's choices for --model: any name may turn out to be a folder or a hub model."""

    def __contains__(self, name: object) -> bool:
        return True


# Each function, with the method of the current `CheckoutRun` that is given it and its arguments.
_WRAPPED = {
    "configs.utils.populate_defaults": "populate_defaults",
    "wilds.get_dataset": "get_dataset",
    "transforms.initialize_transform": "models.initialize_transform",
    "wilds.common.data_loaders.get_train_loader": "get_train_loader",
    "models.initializer.initialize_model": "models.initialize_model",
    "algorithms.initializer.initialize_algorithm": "initialize_algorithm",
    "train.train": "train",
    "train.run_epoch": "run_epoch",
    "train.evaluate": "evaluate",
}
_FILE_PREFIXES = ("get_model_prefix", "get_pred_prefix")


def install(examples: Path, our_flags: dict[str, Any], main: Callable[[], object]) -> ScriptRuns:
    """Returns what must be closed when the script ends. `main` calls the script."""
    patch_wilds()
    try:
        patch_examples()
        for module in ("train", "transforms", "configs.utils", "algorithms.initializer"):
            import_module(module)
    except ImportError as error:
        raise UserError(f"The checkout at {examples.parent} cannot be imported: {error}.") from None
    supported, wilds = (vars(import_module(name)) for name in ("configs.supported", "wilds"))
    runs = ScriptRuns(main, our_flags, list(supported["algorithms"]), list(supported["models"]))
    wilds["supported_datasets"] += [n for n in registry.datasets.targets if n not in wilds["supported_datasets"]]
    supported["algorithms"] = _AnyAlgorithm(dict.fromkeys([*supported["algorithms"], *registry.algorithms.targets]))
    supported["models"] = _AnyModel([*supported["models"], *registry.models.targets])
    named, _ = peek(sys.argv[1:], "dataset", "algorithm")
    for kind, choices in (("dataset", wilds["supported_datasets"]), ("algorithm", supported["algorithms"])):
        if kind in named and named[kind] not in choices:
            raise unknown(kind, named[kind], choices)

    # A fork may name its files otherwise.
    prefixes = {f"utils.{name}": "file_prefix" for name in _FILE_PREFIXES if hasattr(import_module("utils"), name)}
    for target, method in (_WRAPPED | prefixes).items():
        module, _, name = target.rpartition(".")
        _rebind(examples, module, name, partial(_call, runs, method, getattr(import_module(module), name)))
    logger, batch_logger = patched_loggers(lambda text: runs.current.log.add_to_file(text))
    stand_ins = {"Logger": logger, "BatchLogger": batch_logger, "ParseKwargs": TypedKeyValues, "save_model": save_model}
    for name, stand_in in stand_ins.items():
        _rebind(examples, "utils", name, stand_in)
    return runs


def _call(runs: ScriptRuns, method: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return attrgetter(method)(runs.current)(original, *arguments, **options)


def _rebind(examples: Path, home: str, name: str, replacement: Any) -> None:
    """In its own module, and in every module of the checkout that has already imported it by name."""
    original = getattr(import_module(home), name)
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        is_theirs = module_name in (home, "__main__") or str(names.get("__file__")).startswith(str(examples))
        if is_theirs and names.get(name) is original:
            names[name] = replacement
