"""cdplugin audit."""

from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_reading_flags
from cdplugin.core.choices import Missing, PriorKind
from cdplugin.core.errors import UserError
from cdplugin.core.options import Count, Share
from cdplugin.runs.flags import typed_as


def add_to(commands: Any) -> None:
    parser = add_command(commands, "audit", print_audit)
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE")
    add("--label", metavar="COLUMN")
    add("--attribute", metavar="COLUMN", help="several: a,b")
    add("--score", metavar="COLUMN", help="probability of the label that sorts last")
    add("--positive", metavar="LABEL", help="the label that --score is the probability of")
    add("--pred", metavar="COLUMN", help="predicted label")
    add("--pair", metavar="COLUMN", help="rows that share a value are counterfactuals")
    add("--threshold", type=typed_as(Share), metavar="T", help="a score or a share of raters is positive from here up")
    add("--label_map", metavar="MAP", help="such as 1-2:bad,4-5:good; other rows are dropped and counted")
    add("--min_group_size", type=typed_as(Count), metavar="N")
    add("--missing", choices=get_args(Missing), help="what to do with a row that has an empty cell")
    add_reading_flags(parser)
    add("--calibrate", action="store_true", help="a run's files: also score with a temperature fitted on its val.csv")
    add("--correct", choices=get_args(PriorKind), help="an ERM run's files: prior correction after training; needs z")
    add("--json", action="store_true", help="print a split's entry of results.json")


def print_audit(files: list[Path], calibrate: bool, correct: PriorKind | None, json: bool, **of_a_table: Any) -> None:
    """Score any model's predictions.

    FILE is one table or folder of yours, or one or more files from a run's predictions folder.
    """
    from cdplugin.api.auditing import audit
    from cdplugin.api.auditing_runs import audit_run_files
    from cdplugin.evaluation.readable import readable
    from cdplugin.files.writing import strict_json

    given = {name: value for name, value in of_a_table.items() if value is not None}
    if not given:
        splits = audit_run_files(files, correct, calibrate)
    elif len(files) > 1 or correct or calibrate:
        raise UserError(
            "Several files, --correct and --calibrate are for a run's own predictions, without column flags."
        )
    elif not {"label", "attribute"} <= set(given):
        raise UserError("For your own table, name its columns with --label, --attribute, and --score or --pred.")
    else:
        splits = {files[0].name: audit(files[0], **given)}
    print(strict_json(list(splits.values())[-1], ensure_ascii=True) if json else readable(splits))
