"""Starts a checkout's own run_expt.py, or prepares a fork's, with our parts registered."""

import atexit
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from cdplugin.core.errors import RunStopped, UserError, print_failure
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, examples_folder, peek


def register(wilds_dir: str | os.PathLike[str] | None = None) -> None:
    """Call at the top of a copy of WILDS's run_expt.py, before its other imports.

    `wilds_dir` defaults to the checkout that the calling script lies in.
    """
    previous_hook = sys.excepthook

    def one_message(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if isinstance(error, UserError | RunStopped):
            sys.exit(print_failure(error))
        previous_hook(kind, error, trace)

    sys.excepthook = one_message
    script = Path(sys._getframe(1).f_globals.get("__file__", "script.py")).resolve()
    atexit.register(_install(examples_folder(wilds_dir or script.parent)).close)


def run_checkout(arguments: list[str]) -> None:
    given, _ = peek(arguments, "wilds_dir", "dataset", "root_dir")
    examples = examples_folder(given["wilds_dir"])
    implied = [f"--{name}={FLAGS[name].default}" for name in ("dataset", "root_dir") if name not in given]
    sys.argv = [str(examples / "run_expt.py"), *implied, *arguments]
    # No __pycache__ in the user's checkout, from this process or from spawned workers.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    with _install(examples):
        # By path, because the installed run_expt.py command can hide the checkout's.
        spec = importlib.util.spec_from_file_location("run_expt", examples / "run_expt.py")
        assert spec is not None and spec.loader is not None
        script = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(script)
        script.main()


@cache
def _install(examples: Path) -> Any:
    ours, sys.argv[1:] = peek(sys.argv[1:], *OUR_FLAGS)  # WILDS builds its parser inside main(), out of reach
    sys.path[:0] = [str(examples), str(examples.parent)]
    if "algorithms" not in sys.modules:  # a namespace package, which any installed `algorithms` would hide
        spec = importlib.util.spec_from_loader("algorithms", None, is_package=True)
        assert spec is not None
        spec.submodule_search_locations = [str(examples / "algorithms")]
        sys.modules["algorithms"] = importlib.util.module_from_spec(spec)
    from cdplugin.hosts.wilds.wrapped_functions import install

    return install(examples, {**ours, "wilds_dir": str(examples.parent)})
