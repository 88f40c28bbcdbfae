"""cdplugin report."""

from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command
from cdplugin.core.options import RULES


def add_to(commands: Any) -> None:
    add = add_command(commands, "report", print_report).add_argument
    add("folders", type=Path, nargs="+", metavar="DIR", help="folders of runs, or one bundle")
    add("--out", type=Path, help="folder for the report (default: the first DIR)")
    add("--rule", choices=list(RULES), help="how validation scores choose epoch and options (default: val_metric)")
    add("--curve", metavar="OPTION", help="draw a test metric against this numeric option of the data or the method")
    add("--metric", help="the one that --curve draws (default: acc_wg)")
    add("--bundle", type=Path, metavar="FILE", help="also write a zip archive that gives these tables again")
    add("--export", choices=["wilds"], help="also write the folders that WILDS's evaluate.py reads")


def print_report(folders: list[Path], export: str | None, **options: Any) -> None:
    """Turn runs into a leaderboard: terminal, HTML, Markdown, CSV, LaTeX and PDF."""
    from cdplugin.reports.report import report

    print(report(folders, export_wilds=export == "wilds", **options))
