"""cdplugin audit."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_reading_flags
from cdplugin.core.errors import UserError, printable
from cdplugin.core.options import Count, Missing, PriorKind, Share
from cdplugin.runs.flags import Parser, typed_as


def add_to(commands: Any) -> None:
    parser = add_command(commands, "audit", print_audit)
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("files", type=Path, nargs="+", metavar="FILE")
    add("--label", metavar="COLUMN")
    add("--attribute", metavar="COLUMN", help="several: a,b")
    add("--label_map", metavar="MAP", help="such as 1-2:bad,4-5:good; other rows are dropped and counted")
    add("--pair", metavar="COLUMN", help="rows that share a value are counterfactuals")
    add("--threshold", type=typed_as(Share), metavar="T", help="a score or a share of raters is positive from here up")
    add("--positive", metavar="LABEL", help="the label that a score is the probability of")
    add("--min_group_size", type=typed_as(Count), metavar="N")
    add("--missing", choices=get_args(Missing), help="what to do with a row that has an empty cell")
    add_reading_flags(parser)

    add = parser.add_argument_group("to run a model").add_argument
    add("--model", help="a Hugging Face classifier, a run's folder, or module:function")
    add("--text", metavar="COLUMN", help="for pairs: a,b; with --score or --pred, lets intervals allow for templates")
    add("--image", metavar="COLUMN")
    add(
        "--editor",
        **several,
        help="gender, names, identity, background, toggle-words:PHRASE, words:FILE, rewrites:FILE or file.py:function",
    )
    add("--masks", metavar="COLUMN_OR_FOLDER", help="for the background editor")

    add = parser.add_argument_group("for predictions that exist").add_argument
    add("--score", metavar="COLUMN", help="probability of the label in its name, or else of the last")
    add("--pred", metavar="COLUMN", help="predicted label")
    add("--calibrate", action="store_true", help="a run's files: also score with a temperature fitted on its val.csv")
    add("--correct", choices=get_args(PriorKind), help="an ERM run's files: prior correction after training; needs z")

    add = parser.add_argument_group("limits and output").add_argument
    add("--min", **several, dest="least", metavar="METRIC=N", help="exit with status 1 below this, as in acc_wg=0.8")
    add("--max", **several, dest="most", metavar="METRIC=N", help="the same above it, as in flip_rate=0.02")
    add("--junit", type=Path, metavar="FILE", help="write the limits as test results for CI")
    add("--html", type=Path, metavar="FILE", help="write a page")
    add("--json", action="store_true", help="print a split's entry of results.json")


def print_audit(
    least: list[str] | None, most: list[str] | None, junit: Path | None, html: Path | None, json: bool, **options: Any
) -> int:
    """Score any model or its predictions, and test it for flips.

    FILE is one table or folder of yours, or one or more files from a run's predictions folder.
    """
    from cdplugin.audits.limits import Limit, checks_of
    from cdplugin.audits.report import for_a_terminal, gate_line, write_junit, write_page
    from cdplugin.data.writing import claim_outputs, strict_json

    inputs = _files_among([*options["files"], options["model"], options["masks"], *(options["editor"] or ())])
    if junit:  # if the audit fails or is killed, no earlier pass is left standing
        claim_outputs([junit], inputs=inputs, flag="--junit")
        write_junit(junit, [], "The audit did not finish.")
    if junit and not (least or most):
        raise UserError("--junit reports limits, and there is none. Add --min or --max.")
    claim_outputs([junit, html], inputs=inputs, flag="--html")
    limits = [Limit.of("min", text) for text in least or ()] + [Limit.of("max", text) for text in most or ()]
    with redirect_stdout(sys.stderr):  # what a user's model prints is no part of the result
        splits = _audited(**options)

    checks = checks_of(limits, splits)
    print(strict_json(list(splits.values())[-1], ensure_ascii=True) if json else for_a_terminal(splits), flush=True)
    if html:
        write_page(splits, checks, html)
        print(printable(f"The page is {html}."), file=sys.stderr)
    if junit:
        write_junit(junit, checks)
    failed = [check for check in checks if not check.passes]
    for check in failed:
        print(printable(f"Failed: {check.verdict}"), file=sys.stderr)
    if checks:
        print(gate_line(checks), file=sys.stderr)
    return 1 if failed else 0


def record_refusal(arguments: Sequence[str], error: UserError) -> None:
    """Puts the error in the file of --junit. It finds that flag itself, since the others may be what was refused."""
    from cdplugin.audits.report import write_junit
    from cdplugin.data.writing import claim_outputs

    parser = Parser(add_help=False)
    parser.add_argument("--junit", type=Path, nargs="?")
    known, others = parser.parse_known_args(arguments[1:])
    if known.junit:
        with suppress(UserError, OSError):  # the refusal is the one message to show
            claim_outputs([known.junit], inputs=_files_among(others))
            write_junit(known.junit, [], str(error))


def _files_among(arguments: Sequence[Any]) -> list[str]:
    """Whatever may be a path in them, as in words:FILE, file.py:function and --model=FOLDER."""
    texts = [re.sub(r"^--\w+=", "", str(argument)) for argument in arguments if argument is not None]
    return [path for text in texts for path in (text, text.partition(":")[2], text.rpartition(":")[0]) if path]


def _audited(files: list[Path], calibrate: bool, correct: PriorKind | None, **of_a_table: Any) -> dict[str, Any]:
    from cdplugin.audits.audit import audit, audit_run_files

    given = {name: value for name, value in of_a_table.items() if value is not None}
    if not given:
        return audit_run_files(files, correct, calibrate)
    if len(files) > 1 or correct or calibrate:
        raise UserError(
            "Several files, --correct and --calibrate are for a run's own predictions, without column flags."
        )
    if "editor" in given:  # gender,names is as clear as gender names, but a file's name may hold a comma
        given["editor"] = [name for text in given["editor"] for name in ([text] if ":" in text else text.split(","))]
    return {files[0].name: audit(files[0], **given)}
