"""cdplugin worksheet export, fill and import."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_encoding_flag
from cdplugin.core.errors import UserError, printable
from cdplugin.core.options import Contexts, ContextSource, Count, Probability
from cdplugin.runs.flags import FLAGS, add_flag, typed_as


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
    from cdplugin.data.writing import claim_outputs
    from cdplugin.datasets.loading import load_dataset
    from cdplugin.worksheets.export import export_sheet

    if dataset is None:
        raise UserError("Name the dataset with -d, and its options with --dataset_kwargs, as for run_expt.py.")
    options_of_data = dataset_kwargs or {}
    inputs = [path for value in (dataset, *options_of_data.values()) for path in _paths_in(value)]
    claim_outputs([sheet], inputs=inputs, flag="name", overwrite=overwrite)
    loaded = load_dataset(dataset, options_of_data, root_dir, download)
    is_among_downloads = Path(root_dir).resolve() in sheet.resolve().parent.parents  # each has a folder there
    if sheet.exists() and is_among_downloads and "path" not in options_of_data:
        raise UserError(f"{sheet} lies in --root_dir, and may be an input of this command. Choose another name.")
    print(f"{sheet} asks for {export_sheet(loaded, sheet, seed=seed, **options):,} rewrites.")


def answer_sheet(
    sheet: Path,
    model: str,
    base_url: str | None,
    parallel: int | None,
    max_tokens: int | None,
    out: Path | None,
    encoding: str | None,
) -> int:
    """Have a language model fill in the blank rows of a sheet.

    Run it again to go on after a stop. No text leaves this machine without --base_url.
    """
    from cdplugin.data.writing import claim_outputs
    from cdplugin.worksheets.fill import fill_sheet
    from cdplugin.worksheets.writers import Outcome, Writer

    def start_writer() -> Writer:
        if base_url is not None:
            from cdplugin.worksheets.server_writer import ServerWriter

            return ServerWriter(base_url, model, max_tokens, parallel or 4)
        from cdplugin.worksheets.local_writer import LocalWriter

        return LocalWriter(model, max_tokens)

    if parallel and base_url is None:
        raise UserError("--parallel counts the requests to a server. Add --base_url, or drop it.")
    if out is not None and out.exists():
        raise UserError(f"{out} exists, and may hold someone's work. To go on with it, give it as the sheet.")
    claim_outputs([out], inputs=[sheet, None if base_url else model])
    counts = fill_sheet(sheet, out, model, start_writer, encoding)
    if not counts:
        print(printable(f"{sheet} has no blank row to fill{', so no copy is made' if out else ''}."))
        return 0
    in_words = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in get_args(Outcome))
    print(printable(f"Asked {model} for {counts.total():,} rewrites: {in_words}."))
    if counts["written"]:
        print(printable(f"They are marked as model-written in {out or sheet}. Read some before you import it."))
    return 1 if counts["failed"] else 0


def read_sheet(sheet: Path, out: Path, overwrite: bool, encoding: str | None) -> None:
    """Turn a filled sheet into a table of rewrites."""
    from cdplugin.data.writing import claim_outputs
    from cdplugin.worksheets.probe import FEWEST_TEXTS, placement
    from cdplugin.worksheets.sheet import import_lines, read_lines

    claim_outputs([out], inputs=[sheet], overwrite=overwrite)
    lines = read_lines(sheet, encoding)
    outcome = import_lines(lines, sheet, out)
    counts = {kind: len(outcome.get(kind, ())) for kind in ("rewritten", "blank", "unchanged", "unknown")}
    in_words = ", ".join(f"{n:,} {kind}" for kind, n in counts.items())
    print(f"Coverage {counts['rewritten'] / sum(counts.values()):.1%}: {in_words}")
    writers = Counter(line.written_by for line in lines if line.written_by and line.state == "rewritten")
    for writer, n in writers.items():
        print(printable(f"{n:,} written by {writer}"))
    if (found := placement(lines)) is None:
        print(f"No probe checked the rewrites: it needs {FEWEST_TEXTS} texts of each context that assume no other.")
    else:
        print(
            f"A probe of words places {found.n_in_target:,} of {found.n_rewrites:,} rewrites "
            f"({found.n_in_target / found.n_rewrites:.1%}) in their target context, against {found.n_before:,} of the "
            f"texts as they were. It tells the context of {found.accuracy:.1%} of original texts."
        )
    print(f"Train with --dataset_kwargs editor=rewrites:{out}")


def _paths_in(value: str) -> Iterator[str]:
    """What a dataset's option may name: a path, a pattern, or the file in words:FILE or file.py:function."""
    for name in map(os.path.expanduser, (value, value.partition(":")[2], value.rpartition(":")[0])):
        yield name
        if "*" in name:
            yield from glob.glob(name, recursive=True)
    if ":" in value:
        yield value.rpartition(":")[0].replace(".", "/") + ".py"
