"""cdplugin audit."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, get_args

from cdplugin.cli.command import add_command, add_limit_flags, add_reading_flags, gate_status
from cdplugin.core.errors import UserError, printable
from cdplugin.core.options import Count, Missing, PriorKind, Share
from cdplugin.runs.flags import Parser, typed_as


class _EditorNames:
    """Listed only when the help is shown, so that no other command waits for the editors' imports."""

    def __str__(self) -> str:
        from cdplugin.editors.names import editor_choices

        return ", ".join(editor_choices())


def add_to(commands: Any) -> None:
    parser = add_command(commands, "audit", print_audit)
    add = parser.add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("files", type=Path, nargs="+", metavar="FILE")
    add("--label", metavar="COLUMN")
    add("--attribute", metavar="COLUMN", help="several: a,b")
    add("--attribute_words", metavar="WORDS", help="such as no,never: whether the text has one is an attribute")
    add("--attribute_prompts", metavar="PHRASES", help="such as 'a forest|an ocean': the best fit is an attribute")
    add("--prompt_model", metavar="MODEL", help="scores the phrases (default: SigLIP, or MiniLM for texts)")
    add("--label_map", metavar="MAP", help="such as 1-2:bad,4-5:good; other rows are dropped and counted")
    add("--pair", metavar="COLUMN", help="rows that share a value are counterfactuals")
    add("--threshold", type=typed_as(Share), metavar="T", help="a score or a share of raters is positive from here up")
    add("--positive", metavar="LABEL", help="the label that a score is the probability of")
    add("--min_group_size", type=typed_as(Count), metavar="N")
    add("--missing", choices=get_args(Missing), help="what to do with a row that has an empty cell")
    add_reading_flags(parser)

    add = parser.add_argument_group("to run a model").add_argument
    add("--model", help="a Hugging Face classifier, a run's or an ONNX export's folder, or module:function")
    add("--text", metavar="COLUMN", help="for pairs: a,b; with --score or --pred, lets intervals allow for templates")
    add("--image", metavar="COLUMN")
    editor: Any = add("--editor", **several)
    editor.help, editor.names = "%(names)s", _EditorNames()
    add("--masks", metavar="COLUMN_OR_FOLDER", help="for the background editor")

    add = parser.add_argument_group("for predictions that exist").add_argument
    add("--score", metavar="COLUMN", help="probability of the label in its name, or else of the last")
    add("--pred", metavar="COLUMN", help="predicted label")
    add("--calibrate", action="store_true", default=None, help="a run's files: also score with its temperature")
    add("--correct", choices=get_args(PriorKind), help="an ERM run's files: prior correction after training; needs z")

    output = parser.add_argument_group("limits and output")
    add_limit_flags(output, "flip_rate=0.02")
    add = output.add_argument
    add("--junit", type=Path, metavar="FILE", help="write the limits as test results for CI")
    add("--html", type=Path, metavar="FILE", help="write a page")
    add("--json", action="store_true", help="print a split's entry of results.json")


def print_audit(json: bool, junit: Path | None, html: Path | None, **options: Any) -> int:
    """Score any model or its predictions, and test it for flips.

    FILE is one table or folder of yours, or one or more files from a run's predictions folder.
    """
    from cdplugin.audits.gate import gated_audit
    from cdplugin.audits.report import for_a_terminal
    from cdplugin.data.writing import strict_json

    given = {name: value for name, value in options.items() if value is not None}
    if "editor" in given:  # gender,names is as clear as gender names, but a file's name may hold a comma
        given["editor"] = [name for text in given["editor"] for name in ([text] if ":" in text else text.split(","))]
    with redirect_stdout(sys.stderr):  # what a user's model prints is no part of the result
        splits, checks = gated_audit(junit=junit, html=html, **given)
    print(strict_json(list(splits.values())[-1], ensure_ascii=True) if json else for_a_terminal(splits), flush=True)
    if html:
        print(printable(f"The page is {html}."), file=sys.stderr)
    return gate_status(checks)


def record_refusal(arguments: Sequence[str], error: UserError) -> None:
    """Puts the error in the file of --junit. It finds that flag itself, since the others may be what was refused."""
    from cdplugin.audits.gate import record_error

    parser = Parser(add_help=False)
    parser.add_argument("--junit", type=Path, nargs="?")
    known, others = parser.parse_known_args(arguments[1:])
    if known.junit:
        record_error(known.junit, error, others)
