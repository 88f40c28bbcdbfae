"""cdplugin worksheet export and import."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command
from cdplugin.core.choices import Contexts, ContextSource
from cdplugin.core.errors import UserError
from cdplugin.core.options import Probability
from cdplugin.runs.flags import FLAGS, add_flag, typed_as


def add_to(commands: Any) -> None:
    worksheet = commands.add_parser("worksheet", help="Ask people for rewrites.")
    sheets = worksheet.add_subparsers(required=True, metavar="export|import")
    exporting = add_command(sheets, "export", write_sheet)
    add = exporting.add_argument
    add("sheet", type=Path, help="the CSV file to write")
    for name in ("dataset", "dataset_kwargs", "root_dir", "download", "seed"):
        add_flag(exporting, name, "as in run_expt.py")
    add("--contexts", choices=get_args(Contexts), default="likely", help="every likely context, or one drawn")
    add("--threshold", type=typed_as(Probability), default=0.01, help="for --contexts likely")
    add("--context_model", choices=get_args(ContextSource), default="auto")
    add("--splits", nargs="+", default=["train", "test"], help="test rewrites give the flip rate (default: train test)")
    add("--overwrite", action="store_true")

    add = add_command(sheets, "import", read_sheet).add_argument
    add("sheet", type=Path)
    add("--out", type=Path, default=Path("rewrites.csv"))
    add("--overwrite", action="store_true")
    add("--encoding", help="such as cp1251, for a file that is not UTF-8, UTF-16 or Windows-1252")


def write_sheet(
    sheet: Path,
    overwrite: bool,
    dataset: str | None = None,
    dataset_kwargs: dict[str, str] | None = None,
    root_dir: str = FLAGS["root_dir"].default,
    download: bool = FLAGS["download"].default,
    seed: int = FLAGS["seed"].default,
    **options: Any,
) -> None:
    """Write a sheet that asks for each text in other contexts."""
    from cdplugin.api.worksheets import export_sheet
    from cdplugin.datasets.loading import load_dataset

    _require_new(sheet, overwrite)
    if dataset is None:
        raise UserError("Name the dataset with -d, and its options with --dataset_kwargs, as for run_expt.py.")
    loaded = load_dataset(dataset, dataset_kwargs or {}, root_dir, download)
    print(f"{sheet} asks for {export_sheet(loaded, sheet, seed=seed, **options):,} rewrites.")


def read_sheet(sheet: Path, out: Path, overwrite: bool, encoding: str | None) -> None:
    """Turn a filled sheet into a table of rewrites."""
    from cdplugin.api.worksheets import import_sheet

    _require_new(out, overwrite and out.resolve() != sheet.resolve())
    outcome = import_sheet(sheet, out, encoding)
    counts = {kind: len(outcome.get(kind, ())) for kind in ("rewritten", "blank", "unchanged", "unknown")}
    in_words = ", ".join(f"{n:,} {kind}" for kind, n in counts.items())
    print(f"Coverage {counts['rewritten'] / sum(counts.values()):.1%}: {in_words}")
    print(f"Train with --dataset_kwargs editor=rewrites:{out}")


def _require_new(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} exists, and may hold someone's work. Choose another name, or add --overwrite.")
