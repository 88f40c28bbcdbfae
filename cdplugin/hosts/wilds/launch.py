"""Starts a checkout's scripts, or prepares a fork's, with every point at which we hook in. No file is changed."""

import atexit
import importlib.util
import logging
import os
import runpy
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from cdplugin.core import registry
from cdplugin.core.errors import RunStopped, UserError, for_terminal, print_failure, unknown
from cdplugin.core.global_state import write_no_bytecode
from cdplugin.core.options import literal
from cdplugin.core.patches import allow_numpy_scalars, import_with_adamw, old_pandas, patch_wilds
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, KeyValues, examples_folder, peek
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
_installed: dict[Path, ExitStack] = {}
log = logging.getLogger(__name__)


def register(wilds_dir: str | os.PathLike[str] | None = None) -> None:
    """Call at the top of a copy of WILDS's run_expt.py, before its other imports.

    Args:
        wilds_dir: The checkout. By default it is the one that the calling script lies in.

    Example:
        import cdplugin; cdplugin.register()
    """
    previous_hook = sys.excepthook

    def one_message(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, UserError | RunStopped):
            sys.exit(print_failure(error))
        previous_hook(kind, error, trace)

    sys.excepthook = one_message
    script = sys._getframe(1).f_globals
    examples = examples_folder(wilds_dir or Path(script.get("__file__", "script.py")).resolve().parent)
    atexit.register(_install(examples, script).close)


def run_checkout(arguments: list[str]) -> None:
    given, _ = peek(arguments, "wilds_dir", "dataset", "root_dir")
    examples = examples_folder(str(given["wilds_dir"]))
    implied = [f"--{name}={FLAGS[name].default}" for name in ("dataset", "root_dir") if name not in given]
    sys.argv = [str(examples / "run_expt.py"), *implied, *arguments]
    write_no_bytecode()
    # By path, because the installed run_expt.py command can hide the checkout's.
    spec = importlib.util.spec_from_file_location("run_expt", examples / "run_expt.py")
    assert spec is not None and spec.loader is not None
    script = importlib.util.module_from_spec(spec)
    with _install(examples, vars(script)):
        spec.loader.exec_module(script)
        script.main()


def run_evaluate_script(checkout: Path, arguments: list[str]) -> None:
    script = examples_folder(checkout) / "evaluate.py"
    write_no_bytecode()
    sys.path.insert(0, str(script.parent.parent))
    sys.argv = [str(script), *arguments]
    patch_wilds()
    try:
        with old_pandas():
            runpy.run_path(str(script), run_name="__main__")
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"WILDS's evaluate.py stopped: {error}") from None


def _install(examples: Path, script: dict[str, Any]) -> ExitStack:
    """`script` holds the global names of the script that is about to run. Returns what must be closed when it ends."""
    if examples in _installed:  # a fork that registers us may also be given as --wilds_dir
        return _installed[examples]
    our_flags, sys.argv[1:] = peek(sys.argv[1:], *OUR_FLAGS)  # WILDS builds its parser inside main(), out of reach
    _import_checkout(examples)
    _register_our_parts()
    from cdplugin.hosts.wilds.run import CheckoutRun  # only now, since wilds must be the checkout's

    def call(method: str, original: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return attrgetter(method)(CheckoutRun.current)(original, *arguments, **options)

    utils = import_module("utils")
    prefixes = {f"utils.{name}": "file_prefix" for name in _FILE_PREFIXES if hasattr(utils, name)}
    for target, method in (_WRAPPED | prefixes).items():
        module, _, name = target.rpartition(".")
        _rebind(examples, module, name, partial(call, method, getattr(import_module(module), name)))
    for name, stand_in in {**_loggers(utils), "ParseKwargs": _TypedKeyValues, "save_model": _save_model}.items():
        _rebind(examples, "utils", name, stand_in)
    CheckoutRun.current = CheckoutRun(script, our_flags | {"wilds_dir": str(examples.parent)})
    return _installed.setdefault(examples, CheckoutRun.current.opened)


def _import_checkout(examples: Path) -> None:
    sys.path[:0] = [str(examples), str(examples.parent)]
    # A namespace package, which any installed `algorithms` would hide.
    sys.modules.setdefault("algorithms", ModuleType("algorithms")).__path__ = [str(examples / "algorithms")]
    patch_wilds()
    allow_numpy_scalars()  # checkpoints written without us may hold a NumPy best_val_metric
    try:
        import_with_adamw("optimizer")
        for module in ("train", "transforms", "configs.utils", "algorithms.initializer"):
            import_module(module)
    except ImportError as error:
        raise UserError(f"The checkout at {examples.parent} cannot be imported: {error}.") from None


def _register_our_parts() -> None:
    supported, datasets = vars(import_module("configs.supported")), import_module("wilds").supported_datasets
    named, _ = peek(sys.argv[1:], "dataset", "algorithm")
    ours = [*registry.datasets.targets, *filter(registry.datasets.is_loose, [str(named.get("dataset"))])]
    datasets += [name for name in ours if name not in datasets]
    algorithms = supported["algorithms"] = _Choices(supported["algorithms"], registry.algorithms.targets)
    supported["models"] = _Choices(supported["models"], registry.models.targets)
    if "dataset" in named and named["dataset"] not in datasets:
        raise unknown("dataset", str(named["dataset"]), datasets, registry.OWN_CODE_HINT["dataset"])
    if (name := str(named.get("algorithm", "ERM"))) not in algorithms.theirs and name not in registry.algorithms:
        raise unknown("algorithm", name, algorithms)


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
    save_tensors(Path(path), content | getattr(algorithm, "for_model_file", dict)())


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


class _Choices(list[str]):
    """argparse's choices for --algorithm or --model. Any name may turn out to be a file, a folder or a hub model."""

    def __init__(self, theirs: list[str], ours: Iterable[str]) -> None:
        super().__init__(dict.fromkeys([*theirs, *ours]))
        self.theirs = theirs

    def __contains__(self, name: object) -> bool:
        return True


class _TypedKeyValues(KeyValues):
    """WILDS's ParseKwargs leaves 1e-3 a string and fails on a value that holds `=`."""

    def __call__(self, parser: Any, namespace: object, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        if self.dest == "dataset_kwargs":  # a dataset's options have types of their own
            return
        options = getattr(namespace, self.dest)
        for key, value in options.items():
            if key != "revision":  # a commit may look like a number
                options[key] = literal(value)
