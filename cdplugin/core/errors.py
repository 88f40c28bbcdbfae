"""Errors that are shown as one message, without a traceback, and the exit status that they end in."""

import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Bad input. The one argument is a message that names the cause and the remedy.

    Raised in a plugin, it ends the command with that message and status 2:

        raise UserError("margin must be below the width. Lower it.")
    """


class RunStopped(RuntimeError):
    """A run that began well and cannot go on. Its last checkpoint is whole."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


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
    def terminate(number: int, frame: object) -> None:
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


def print_failure(error: UserError | RunStopped) -> int:
    """Returns the exit status."""
    if isinstance(error, RunStopped):
        print(for_terminal(f"Stopped: {error}"), file=sys.stderr)
        return error.exit_status
    # From a loader worker, torch passes an error on with the worker's whole traceback before its message.
    message = str(error).rpartition(f"\n{__name__}.UserError: ")[2].rstrip()
    print(for_terminal(f"Error: {message}"), file=sys.stderr)
    return 2


def for_terminal(text: str) -> str:
    """Lines that may quote a user's text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def printable(text: str) -> str:
    """The same, on one line."""
    return for_terminal(text).replace("\n", " ")


def first_line(error: Exception) -> str:
    """Of a library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0][:200]


def listing(items: Sequence[object], most: int = 12) -> str:
    shown = ", ".join(printable(text if len(text) <= 60 else f"{text[:59]}…") for text in map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def unknown(what: str, name: str, choices: Iterable[str], hint: str = "") -> UserError:
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    suggestion = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    known = listing(list(by_folded.values()), 30) or "none"
    return UserError(f"Unknown {what} {name!r}.{suggestion} Choices: {known}. {hint}".rstrip())


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise UserError(
            f"{purpose} needs the '{extra}' extra: run pip install \".[{extra}]\" in cdplugin's folder, "
            f"or pip install {module}."
        ) from None
