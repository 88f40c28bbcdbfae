"""How a subcommand joins the cdplugin command."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cdplugin.core.errors import printable
from cdplugin.runs.flags import Parser, typed_as

if TYPE_CHECKING:
    from cdplugin.audits.gate import Check


def add_command(commands: Any, name: str, function: Callable[..., int | None]) -> Parser:
    """`function` gets each argument by its name, and its docstring is the help.

    If it has a parameter `rest`, that gets the words which the returned parser does not know.
    """
    description = function.__doc__ or ""
    parser = commands.add_parser(name, help=description.partition("\n")[0], description=description)
    parser.set_defaults(command=function)
    return parser


def add_encoding_flag(parser: Parser) -> None:
    parser.add_argument("--encoding", help="such as cp1251, for a file that is not UTF-8, UTF-16 or Windows-1252")


def add_reading_flags(parser: Parser) -> None:
    add_encoding_flag(parser)
    parser.add_argument(
        "--header", type=typed_as(bool), metavar="BOOL", help="false for a file without one: its columns are 1, 2, ..."
    )


def add_predicting_flags(parser: Parser) -> None:
    """The file that a run is given, and how to read it."""
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="a table, or a folder of shards or images")
    add("--text", metavar="COLUMN", help="if it is not the column that the run was trained on; for pairs: a,b")
    add("--image", metavar="COLUMN", help="the same for images")
    add("--base", metavar="MODEL", help="the model that the run repairs, if it is your own code or has moved")
    add_reading_flags(parser)


def add_limit_flags(parser: Any, example_of_most: str) -> None:
    shared = {"nargs": "+", "action": "extend", "default": [], "metavar": "METRIC=N"}
    parser.add_argument("--min", **shared, dest="least", help="exit with status 1 below this, as in acc_wg=0.8")
    parser.add_argument("--max", **shared, dest="most", help=f"the same above it, as in {example_of_most}")


def gate_status(checks: Sequence["Check"]) -> int:
    """Says which limits failed."""
    from cdplugin.audits.gate import gate_line

    failed = [printable(f"Failed: {check.verdict}") for check in checks if not check.passes]
    if checks:
        print(*failed, gate_line(checks), sep="\n", file=sys.stderr)
    return 1 if failed else 0
