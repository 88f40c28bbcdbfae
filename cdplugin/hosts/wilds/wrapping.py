"""Every point at which we hook into a checkout."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import IO, Any

from cdplugin.core import registry
from cdplugin.core.errors import UserError, for_terminal, unknown
from cdplugin.core.patches import allow_numpy_scalars, import_with_adamw
from cdplugin.hosts.wilds.run import CheckoutRun
from cdplugin.hosts.wilds.settings import Choices, TypedKeyValues
from cdplugin.runs.flags import peek
from cdplugin.runs.weights import save_tensors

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
_FILE_PREFIXES = ("get_model_prefix", "get_pred_prefix")  # a fork may name its files otherwise
log = logging.getLogger(__name__)


def wrap_checkout(examples: Path, script: dict[str, Any], our_flags: dict[str, Any]) -> ExitStack:
    """`script` holds the global names of the script that is about to run."""
    allow_numpy_scalars()  # checkpoints written without us may hold a NumPy best_val_metric
    try:
        import_with_adamw("optimizer")
        for module in ("train", "transforms", "configs.utils", "algorithms.initializer"):
            import_module(module)
    except ImportError as error:
        raise UserError(f"The checkout at {examples.parent} cannot be imported: {error}.") from None
    _register_our_parts()
    CheckoutRun.current = CheckoutRun(script, our_flags)
    utils = import_module("utils")
    prefixes = {f"utils.{name}": "file_prefix" for name in _FILE_PREFIXES if hasattr(utils, name)}
    for target, method in (_WRAPPED | prefixes).items():
        module, _, name = target.rpartition(".")
        _rebind(examples, module, name, partial(_call, method, getattr(import_module(module), name)))
    for name, stand_in in {**_loggers(utils), "ParseKwargs": TypedKeyValues, "save_model": _save_model}.items():
        _rebind(examples, "utils", name, stand_in)
    return CheckoutRun.current.opened


def _register_our_parts() -> None:
    supported, datasets = vars(import_module("configs.supported")), import_module("wilds").supported_datasets
    datasets += [name for name in registry.datasets.targets if name not in datasets]
    algorithms = supported["algorithms"] = Choices(supported["algorithms"], registry.algorithms.targets)
    supported["models"] = Choices(supported["models"], registry.models.targets)
    named, _ = peek(sys.argv[1:], "dataset", "algorithm")
    if "dataset" in named and named["dataset"] not in datasets:
        raise unknown("dataset", named["dataset"], datasets)
    if (name := named.get("algorithm", "ERM")) not in algorithms.theirs and name not in registry.algorithms:
        raise unknown("algorithm", name, algorithms)


def _call(method: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return attrgetter(method)(CheckoutRun.current)(original, *arguments, **options)


def _rebind(examples: Path, home: str, name: str, replacement: Any) -> None:
    """In its own module, and in every module of the checkout that has already imported it by name."""
    original = getattr(import_module(home), name)
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        is_theirs = module_name in (home, "__main__") or str(names.get("__file__")).startswith(str(examples))
        if is_theirs and names.get(name) is original:
            names[name] = replacement


def _save_model(algorithm: Any, epoch: int, best_val_metric: float, path: str) -> None:
    """WILDS's content, written atomically."""
    content = {"algorithm": algorithm.state_dict(), "epoch": epoch, "best_val_metric": float(best_val_metric)}
    save_tensors(Path(path), content)


def _loggers(utils: Any) -> dict[str, type]:
    """Stand-ins for the checkout's own, which truncate their files before any check has run."""

    class Logger(utils.Logger):
        """Prints, and leaves log.txt to our own log."""

        def __init__(self, fpath: str | None = None, mode: str = "w") -> None:
            super().__init__()

        def write(self, msg: str) -> None:
            super().write(for_terminal(msg))  # it quotes the names of groups
            log.debug("%s", msg.removesuffix("\n"))

        def close(self) -> None:
            """Theirs also closes stdout."""

    class BatchLogger(utils.BatchLogger):
        """Opens its file when the first row comes."""

        def __init__(self, csv_path: str, mode: str = "w", use_wandb: bool = False) -> None:
            super().__init__(os.devnull, mode, use_wandb)
            self.file.close()
            self.path, self.split = csv_path, Path(csv_path).stem

        def setup(self, log_dict: dict[str, Any]) -> None:
            self.file: IO[str] = open(self.path, self.mode, encoding="utf-8")  # noqa: SIM115 - closed by the script
            super().setup(log_dict)

    return {"Logger": Logger, "BatchLogger": BatchLogger}
