"""cdplugin monitor."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from cdplugin.cli.command import add_command, add_limit_flags, add_predicting_flags, gate_status


def add_to(commands: Any) -> None:
    parser = add_command(commands, "monitor", print_estimate)
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run")
    add_predicting_flags(parser)
    add_limit_flags(parser, "mix:GROUP=0.5")
    parser.add_argument("--json", action="store_true", help="print what run.estimate returns")


def print_estimate(run: str, file: Path, json: bool, **options: Any) -> int:
    """Estimate the mix of groups in a file without labels, and a run's accuracy on it.

    Rows that are unlike every group get no figure, and so fail any limit.
    """
    from cdplugin.audits.monitor import for_a_terminal, monitor
    from cdplugin.data.writing import strict_json

    with redirect_stdout(sys.stderr):  # what a user's model prints is no part of the result
        estimate, checks = monitor(run, file, **{name: value for name, value in options.items() if value is not None})
    print(strict_json(estimate, ensure_ascii=True) if json else for_a_terminal(estimate), flush=True)
    return gate_status(checks)
