"""cdplugin wilds_evaluate."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command


def add_to(commands: Any) -> None:
    add_command(commands, "wilds_evaluate", wilds_evaluate).add_argument("checkout", type=Path, metavar="WILDS_DIR")


def wilds_evaluate(checkout: Path, rest: list[str]) -> None:
    """Run a WILDS checkout's evaluate.py on current libraries.

    The arguments after WILDS_DIR are that script's own.
    """
    from cdplugin.hosts.wilds.launch import run_evaluate_script

    run_evaluate_script(checkout, rest)
