"""cdplugin worksheet export, fill and import."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_encoding_flag
from cdplugin.core.errors import printable
from cdplugin.core.options import Contexts, ContextSource, Count, Probability
from cdplugin.runs.flags import add_flag, typed_as


def add_to(commands: Any) -> None:
    worksheet = commands.add_parser("worksheet", help="Ask people or a language model for rewrites.")
    sheets = worksheet.add_subparsers(required=True, metavar="export|fill|import")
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

    filling = add_command(sheets, "fill", answer_sheet)
    add = filling.add_argument
    add("sheet", type=Path)
    add("--model", required=True, help="a Hugging Face name or folder; with --base_url, the server's name for a model")
    add("--base_url", metavar="URL", help="an OpenAI-compatible server, which gets the texts and OPENAI_API_KEY")
    add("--parallel", type=typed_as(Count), metavar="N", help="requests at a time, with --base_url (default: 4)")
    add("--max_tokens", type=typed_as(Count), metavar="N", help="a longer answer counts as cut off")
    add("--out", type=Path, help="fill a copy, in CSV, and leave the sheet as it is")
    add_encoding_flag(filling)

    importing = add_command(sheets, "import", read_sheet)
    add = importing.add_argument
    add("sheet", type=Path)
    add("--out", type=Path, default=Path("rewrites.csv"))
    add("--overwrite", action="store_true")
    add_encoding_flag(importing)


def write_sheet(sheet: Path, **options: Any) -> None:
    """Write a sheet that asks for each text in other contexts."""
    from cdplugin.worksheets.sheet import export_sheet

    print(f"{sheet} asks for {export_sheet(sheet, **options):,} rewrites.")


def answer_sheet(sheet: Path, model: str, out: Path | None, **options: Any) -> int:
    """Have a language model fill in the blank rows of a sheet.

    Run it again to go on after a stop. No text leaves this machine without --base_url.
    """
    from cdplugin.worksheets.fill import Outcome, fill_sheet

    if not (counts := fill_sheet(sheet, model, out=out, **options)):
        print(printable(f"{sheet} has no blank row to fill{', so no copy is made' if out else ''}."))
        return 0
    in_words = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in get_args(Outcome))
    print(printable(f"Asked {model} for {counts.total():,} rewrites: {in_words}."))
    if counts["written"]:
        print(printable(f"They are marked as model-written in {out or sheet}. Read some before you import it."))
    return 1 if counts["failed"] else 0


def read_sheet(**options: Any) -> None:
    """Turn a filled sheet into a table of rewrites."""
    from cdplugin.worksheets.rewrites import import_sheet

    print(import_sheet(**options))
