"""Turns expected failures into one message and an exit status."""

import sys
from collections.abc import Callable

from cdplugin.errors import RunStopped, UserError


def exit_status(command: Callable[[], int | None]) -> int:
    try:
        return command() or 0
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except RunStopped as error:
        print(f"Stopped: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
