"""cdplugin export."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command
from cdplugin.core.errors import printable
from cdplugin.core.options import ExportFormat


def add_to(commands: Any) -> None:
    add = add_command(commands, "export", export).add_argument
    add("run", type=Path, metavar="RUN", help="the folder of a finished run")
    add("--to", choices=get_args(ExportFormat), required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def export(run: Path, to: ExportFormat, out: Path) -> None:
    """Write a run's model as a folder that needs no cdplugin."""
    from cdplugin.predictors.kinds import load_run

    load_run(run, "cpu").export(out, to=to)
    print(printable(f"{out} holds the model. {out / 'README.md'} shows how to load it."))
