"""How a subcommand joins the cdplugin command."""

from collections.abc import Callable
from typing import Any

from cdplugin.runs.flags import Parser


def add_command(commands: Any, name: str, function: Callable[..., int | None]) -> Parser:
    """`function` gets each argument by its name, and its docstring is the help.

    If it has a parameter `rest`, that gets the words which the returned parser does not know.
    """
    description = function.__doc__ or ""
    parser = commands.add_parser(name, help=description.partition("\n")[0], description=description)
    parser.set_defaults(command=function)
    return parser
