"""How a subcommand joins the cdplugin command."""

from collections.abc import Callable
from typing import Any

from cdplugin.runs.flags import Parser, typed_as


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
