"""Turns expected failures into one message and an exit status."""

import io
import sys
from collections.abc import Callable

from cdplugin.core.errors import RunStopped, UserError, print_failure


def exit_status(command: Callable[[], int | None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot encode every name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command() or 0
    except (UserError, RunStopped) as error:
        return print_failure(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
