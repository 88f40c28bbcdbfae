"""cdplugin sweep."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command
from cdplugin.cli.run_expt import parse_flags
from cdplugin.core.options import Count, Index, Keep, literal
from cdplugin.runs.flags import KeyValues, typed_as


def add_to(commands: Any) -> None:
    add = add_command(commands, "sweep", run_sweep).add_argument
    add("file", help="a TOML file, or a name from `cdplugin list sweeps`")
    add("--out", type=Path, help="folder for the runs and the report (default: runs/NAME)")
    add("--seeds", type=typed_as(Index), nargs="+", help="in place of the file's")
    add("--algorithms", nargs="+", metavar="NAME", help="in place of the file's; one that it lists keeps its settings")
    add("--search", type=typed_as(Count), metavar="N", help="tune each method with N settings, on the first seed")
    add("--launcher", choices=["local", "slurm"], default="local")
    add("--parallel", type=typed_as(Count), metavar="N", help="local runs at once (default: one a GPU or four cores)")
    slurm = "such as gpus_per_node=1 mem=32G partition=gpu; outranks the file's [slurm]"
    add("--slurm", nargs="+", action=KeyValues, default={}, metavar="KEY=VALUE", help=slurm)
    add("--keep", choices=get_args(Keep), help="weights to keep of finished runs (default: best)")
    add("--dry_run", action="store_true", help="check the file and print the commands")


def run_sweep(file: str, rest: list[str], slurm: dict[str, str], **options: Any) -> int:
    """Run a grid or a search of experiments, and report on it.

    Flags of run_expt.py after FILE apply to every run. Run it again to resume.
    """
    from cdplugin.sweeps.sweep import sweep

    n_failed = sweep(file, parse_flags(rest), slurm={key: literal(value) for key, value in slurm.items()}, **options)
    return 1 if n_failed else 0
