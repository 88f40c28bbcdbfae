"""How a subcommand joins the cdplugin command, and how a failure becomes one message and an exit status."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cdplugin.core.errors import RunStopped, UserError, print_failure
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


class _Terminated(KeyboardInterrupt):
    """SIGTERM ends a command as Ctrl-C does, through every `finally` that removes a temporary file."""


def exit_status(command: Callable[[], int | None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _unwinding_on_sigterm():
            return command() or 0
    except (UserError, RunStopped) as error:
        return print_failure(error)
    except KeyboardInterrupt as error:
        print("Interrupted.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def terminate(number: int, frame: Any) -> None:
        if not isinstance(sys.exception(), _Terminated):  # `timeout` sends it twice, which must not cut tidying short
            raise _Terminated

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
