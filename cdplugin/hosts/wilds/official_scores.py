"""Runs a checkout's own evaluate.py, with WILDS's breaks on current libraries patched."""

import runpy
import sys
from pathlib import Path

from cdplugin.core.errors import UserError
from cdplugin.core.global_state import write_no_bytecode
from cdplugin.core.patches import object_strings, patch_wilds
from cdplugin.runs.flags import examples_folder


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
