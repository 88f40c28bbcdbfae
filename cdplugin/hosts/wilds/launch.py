"""Starts a checkout's own run_expt.py or evaluate.py, or prepares a fork's. Its files stay as they are."""

import atexit
import importlib.util
import os
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from cdplugin.core.errors import RunStopped, UserError, print_failure
from cdplugin.core.global_state import write_no_bytecode
from cdplugin.core.patches import object_strings, patch_wilds
from cdplugin.runs.flags import FLAGS, OUR_FLAGS, examples_folder, peek

_installed: dict[Path, ExitStack] = {}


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
    examples = examples_folder(given["wilds_dir"])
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
        with object_strings():
            runpy.run_path(str(script), run_name="__main__")
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"WILDS's evaluate.py stopped: {error}") from None


def _install(examples: Path, script: dict[str, Any]) -> ExitStack:
    """Returns what must be closed when the script ends. A fork that registers us may also be given as --wilds_dir."""
    if examples not in _installed:
        ours, sys.argv[1:] = peek(sys.argv[1:], *OUR_FLAGS)  # WILDS builds its parser inside main(), out of reach
        sys.path[:0] = [str(examples), str(examples.parent)]
        # A namespace package, which any installed `algorithms` would hide.
        sys.modules.setdefault("algorithms", ModuleType("algorithms")).__path__ = [str(examples / "algorithms")]
        patch_wilds()
        from cdplugin.hosts.wilds.wrapping import wrap_checkout  # only now, since wilds must be the checkout's

        _installed[examples] = wrap_checkout(examples, script, {**ours, "wilds_dir": str(examples.parent)})
    return _installed[examples]
