"""The cdplugin command. Each subcommand imports what it needs only when it runs."""

import logging
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import cdplugin
from cdplugin.cli.exits import exit_status
from cdplugin.core.choices import KEEP, RULES, Contexts, ContextSource, Missing, PriorKind
from cdplugin.core.errors import RunStopped, UserError, for_terminal
from cdplugin.core.options import Count, Index, Probability, literal
from cdplugin.runs.flags import FLAGS, KeyValues, Parser, add_flag, parse_flags, typed_as

_KINDS = ["algorithms", "datasets", "models", "metrics", "sweeps"]


class _WarningFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(f"Warning: {record.getMessage()}")


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: Sequence[str]) -> int | None:
    parser = _parser()
    given, rest = parser.parse_known_args(arguments)
    if rest and given.command not in (_sweep, _wilds_evaluate):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    given.rest = rest
    handler, logger = logging.StreamHandler(), logging.getLogger("cdplugin")
    handler.setFormatter(_WarningFormatter())
    logger.addHandler(handler)
    try:
        return given.command(given)
    except OSError as error:
        raise UserError(f"{error.filename or 'A file'} cannot be used: {error.strerror or error}.") from None
    finally:
        logger.removeHandler(handler)


def _parser() -> Parser:
    parser = Parser(prog="cdplugin", description="Measure and remove shortcuts. To train one model, use run_expt.py.")
    parser.add_argument("--version", action="version", version=cdplugin.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(group: Any, name: str, function: Any) -> Any:
        subparser = group.add_parser(name, help=function.__doc__.partition("\n")[0], description=function.__doc__)
        subparser.set_defaults(command=function)
        return subparser.add_argument

    add = command(commands, "list", _list)
    add("kind", nargs="?", choices=_KINDS)

    add = command(commands, "sweep", _sweep)
    add("file", help="a TOML file, or a name from `cdplugin list sweeps`")
    add("--out", type=Path, help="folder for the runs and the report (default: runs/NAME)")
    add("--seeds", type=typed_as(Index), nargs="+", help="in place of the file's")
    add("--algorithms", nargs="+", metavar="NAME", help="in place of the file's; one that it lists keeps its settings")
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
    add("--keep", choices=KEEP, help="weights to keep of finished runs (default: best)")
    add("--dry_run", action="store_true", help="check the file and print the commands")

    add = command(commands, "report", _report)
    add("folders", type=Path, nargs="+", metavar="DIR")
    add("--out", type=Path, help="folder for the report (default: the first DIR)")
    add("--rule", choices=list(RULES), default="val_metric", help="how validation scores choose epoch and options")
    add("--export", choices=["wilds"], help="also write the folders that WILDS's evaluate.py reads")

    add = command(commands, "wilds_evaluate", _wilds_evaluate)
    add("checkout", type=Path, metavar="WILDS_DIR")

    add = command(commands, "audit", _audit)
    add("files", type=Path, nargs="+", metavar="FILE")
    add("--label", metavar="COLUMN")
    add("--attribute", metavar="COLUMN", help="several: a,b")
    add("--score", metavar="COLUMN", help="probability of the label that sorts last")
    add("--positive", metavar="LABEL", help="the label that --score is the probability of")
    add("--pred", metavar="COLUMN", help="predicted label")
    add("--pair", metavar="COLUMN", help="rows that share a value are counterfactuals")
    add("--min_group_size", type=typed_as(Count), metavar="N")
    add("--missing", choices=get_args(Missing), help="what to do with a row that has an empty cell")
    add("--calibrate", action="store_true", help="a run's files: also score with a temperature fitted on its val.csv")
    add("--correct", choices=get_args(PriorKind), help="an ERM run's files: prior correction after training; needs z")
    add("--json", action="store_true", help="print a split's entry of results.json")

    worksheet = commands.add_parser("worksheet", help="Ask people for rewrites.")
    sheets = worksheet.add_subparsers(required=True, metavar="export|import")
    add = command(sheets, "export", _export_sheet)
    add("sheet", type=Path, help="the CSV file to write")
    for name in ("dataset", "dataset_kwargs", "root_dir", "download", "seed"):
        add_flag(sheets.choices["export"], name, "as in run_expt.py")
    add("--contexts", choices=get_args(Contexts), default="likely", help="every likely context, or one drawn")
    add("--threshold", type=typed_as(Probability), default=0.01, help="for --contexts likely")
    add("--context_model", choices=get_args(ContextSource), default="auto")
    add("--splits", nargs="+", default=["train", "test"], help="test rewrites give the flip rate (default: train test)")
    add("--overwrite", action="store_true")
    add = command(sheets, "import", _import_sheet)
    add("sheet", type=Path)
    add("--out", type=Path, default=Path("rewrites.csv"))
    add("--overwrite", action="store_true")
    return parser


def _list(given: Namespace) -> None:
    """Show what is registered, with its options."""
    from cdplugin.cli.listing import listing

    print(listing([given.kind] if given.kind else _KINDS))


def _sweep(given: Namespace) -> int:
    """Run a grid of experiments, and report on it.

    Flags of run_expt.py after FILE apply to every run. Run it again to resume.
    """
    from cdplugin.cli import run_expt
    from cdplugin.reports.reporting import check_room_for_report, report
    from cdplugin.sweeps.sweep_file import read_sweep
    from cdplugin.sweeps.sweeping import print_plan, run_sweep

    if given.slurm and given.launcher != "slurm":
        raise UserError("--slurm applies only with --launcher slurm.")
    slurm = {key: literal(value) for key, value in given.slurm.items()}
    sweep = read_sweep(given.file, parse_flags(given.rest), given.seeds, given.algorithms)
    folder = given.out or Path("runs") / sweep.name
    if given.dry_run:
        print_plan(sweep, folder)
        return 0
    check_room_for_report(folder)
    keep = given.keep or sweep.content.get("keep", "best")
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        n_failed = run_sweep(sweep, folder, run_expt.main, given.launcher, given.parallel, keep, slurm)
    except KeyboardInterrupt:
        raise RunStopped("Interrupted. The same command continues the sweep.", 130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    print("\n" + report([folder], folder, current_only=True))
    return 1 if n_failed else 0


def _report(given: Namespace) -> None:
    """Turn runs into a leaderboard: terminal, HTML, Markdown, CSV and LaTeX."""
    from cdplugin.reports.reporting import report

    print(report(given.folders, given.out or given.folders[0], given.rule, given.export == "wilds"))


def _wilds_evaluate(given: Namespace) -> None:
    """Run a WILDS checkout's evaluate.py on current libraries.

    The arguments after WILDS_DIR are that script's own.
    """
    from cdplugin.hosts.wilds.official_scores import run_evaluate_script

    run_evaluate_script(given.checkout, given.rest)


def _audit(given: Namespace) -> None:
    """Score any model's predictions.

    FILE is one table of yours, or one or more files from a run's predictions folder.
    """
    from cdplugin.api.auditing import audit, audit_run_files
    from cdplugin.evaluation.readable import readable
    from cdplugin.files.writing import strict_json

    names = ("label", "attribute", "score", "positive", "pred", "pair", "min_group_size", "missing")
    columns = {name: getattr(given, name) for name in names if getattr(given, name) is not None}
    if not columns:
        splits = audit_run_files(given.files, given.correct, given.calibrate)
    elif len(given.files) > 1 or given.correct or given.calibrate:
        raise UserError(
            "Several files, --correct and --calibrate are for a run's own predictions, without column flags."
        )
    elif not {"label", "attribute"} <= set(columns):
        raise UserError("For your own table, name its columns with --label, --attribute, and --score or --pred.")
    else:
        splits = {given.files[0].name: audit(given.files[0], **columns)}
    print(strict_json(list(splits.values())[-1], ensure_ascii=True) if given.json else readable(splits))


def _export_sheet(given: Namespace) -> None:
    """Write a sheet that asks for each text in other contexts."""
    from cdplugin.api.worksheets import export_sheet
    from cdplugin.datasets.loading import get_dataset

    _require_new(given.sheet, given.overwrite)
    if "dataset" not in given:
        raise UserError("Name the dataset with -d, and its options with --dataset_kwargs, as for run_expt.py.")
    root_dir, download, seed = (getattr(given, name, FLAGS[name].default) for name in ("root_dir", "download", "seed"))
    dataset = get_dataset(given.dataset, root_dir, download, **getattr(given, "dataset_kwargs", {}))
    options = {name: getattr(given, name) for name in ("contexts", "threshold", "context_model", "splits")}
    print(f"{given.sheet} asks for {export_sheet(dataset, given.sheet, seed=seed, **options):,} rewrites.")


def _import_sheet(given: Namespace) -> None:
    """Turn a filled sheet into a table of rewrites."""
    from cdplugin.api.worksheets import import_sheet

    _require_new(given.out, given.overwrite and given.out.resolve() != given.sheet.resolve())
    outcome = import_sheet(given.sheet, given.out)
    counts = {kind: len(outcome.get(kind, ())) for kind in ("rewritten", "blank", "unchanged", "unknown")}
    print(
        f"Coverage {counts['rewritten'] / sum(counts.values()):.1%}: "
        + ", ".join(f"{n:,} {kind}" for kind, n in counts.items())
    )
    print(f"Train with --dataset_kwargs editor=rewrites:{given.out}")


def _require_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists, and may hold someone's work. Choose another name, or add --overwrite.")
