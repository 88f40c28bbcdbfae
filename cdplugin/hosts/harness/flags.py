"""Reads a few of a script's flags before the script does."""

from collections.abc import Sequence
from typing import Any

from cdplugin.runs.flags import Parser


def peek_at(arguments: Sequence[str], flag: str, default: Any = None, nargs: str | None = None) -> Any:
    parser = Parser(add_help=False, allow_abbrev=True)  # as the script's own does
    parser.add_argument(f"--{flag}", default=default, nargs=nargs)
    return getattr(parser.parse_known_args(arguments)[0], flag)


def with_replaced(arguments: Sequence[str], names: dict[str, str]) -> list[str]:
    """Each of `names` is replaced where it is a whole value, after a space or after an equals sign."""
    replaced = []
    for argument in arguments:
        flag, _, value = argument.partition("=")
        if flag.startswith("--") and value in names:
            replaced.append(f"{flag}={names[value]}")
        else:
            replaced.append(names.get(argument, argument))
    return replaced
