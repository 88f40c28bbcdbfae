"""cdplugin report."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command
from cdplugin.core.options import RULES


def add_to(commands: Any) -> None:
    add = add_command(commands, "report", print_report).add_argument
    add("folders", type=Path, nargs="+", metavar="DIR")
    add("--out", type=Path, help="folder for the report (default: the first DIR)")
    add("--rule", choices=list(RULES), default="val_metric", help="how validation scores choose epoch and options")
    add("--export", choices=["wilds"], help="also write the folders that WILDS's evaluate.py reads")


def print_report(folders: list[Path], out: Path | None, rule: str, export: str | None) -> None:
    """Turn runs into a leaderboard: terminal, HTML, Markdown, CSV and LaTeX."""
    from cdplugin.reports.report import report

    print(report(folders, out or folders[0], rule, export == "wilds"))
