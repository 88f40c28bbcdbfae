"""cdplugin sweep."""

import signal
from pathlib import Path
from typing import Any, get_args

from cdplugin.cli import run_expt
from cdplugin.cli.command import add_command
from cdplugin.core.errors import RunStopped, UserError, for_terminal
from cdplugin.core.options import Count, Index, Keep, literal
from cdplugin.runs.flags import KeyValues, parse_flags, typed_as


def add_to(commands: Any) -> None:
    add = add_command(commands, "sweep", sweep).add_argument
    add("file", help="a TOML file, or a name from `cdplugin list sweeps`")
    add("--out", type=Path, help="folder for the runs and the report (default: runs/NAME)")
    add("--seeds", type=typed_as(Index), nargs="+", help="in place of the file's")
    add("--algorithms", nargs="+", metavar="NAME", help="in place of the file's; one that it lists keeps its settings")
    add(
        "--search",
        type=typed_as(Count),
        metavar="N",
        help="try N settings of each method on the first seed, and run the best on all",
    )
    add("--launcher", choices=["local", "slurm"], default="local")
    add(
        "--parallel",
        type=typed_as(Count),
        metavar="N",
        help="local runs at once (default: one a GPU, or a share of the cores)",
    )
    add(
        "--slurm",
        nargs="+",
        action=KeyValues,
        default={},
        metavar="KEY=VALUE",
        help="such as gpus_per_node=1 mem=32G partition=gpu; outranks the file's [slurm]",
    )
    add("--keep", choices=get_args(Keep), help="weights to keep of finished runs (default: best)")
    add("--dry_run", action="store_true", help="check the file and print the commands")


def sweep(
    file: str,
    out: Path | None,
    seeds: list[int] | None,
    algorithms: list[str] | None,
    search: int | None,
    launcher: str,
    parallel: int | None,
    slurm: dict[str, str],
    keep: Keep | None,
    dry_run: bool,
    rest: list[str],
) -> int:
    """Run a grid or a search of experiments, and report on it.

    Flags of run_expt.py after FILE apply to every run. Run it again to resume.
    """
    from cdplugin.reports.report import claim_report, report
    from cdplugin.sweeps.planning import read_sweep
    from cdplugin.sweeps.sweep import print_plan, run_sweep

    if slurm and launcher != "slurm":
        raise UserError("--slurm applies only with --launcher slurm.")
    plan = read_sweep(file, parse_flags(rest), seeds, algorithms, search, out)
    folder = plan.folder
    for note in plan.notes:
        print(for_terminal(note))
    if dry_run:
        print_plan(plan)
        return 0
    claim_report(folder, [folder])
    settings = {key: literal(value) for key, value in slurm.items()}
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        n_failed = run_sweep(plan, run_expt.main, launcher, parallel, keep or plan.file.keep, settings)
    except KeyboardInterrupt:
        raise RunStopped("Interrupted. The same command continues the sweep.", 130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    print("\n" + report([folder], folder, current_only=True))
    return 1 if n_failed else 0
