"""The cdplugin command. Each subcommand imports what it needs only when it runs."""

import inspect
import logging
import sys
from collections.abc import Sequence
from typing import Any

import cdplugin
from cdplugin.cli import (
    audit,
    export,
    harness,
    listing,
    monitor,
    predict,
    report,
    scan,
    sweep,
    wilds_evaluate,
    worksheet,
)
from cdplugin.core.errors import UserError, exit_status, for_terminal
from cdplugin.runs.flags import Parser


class _WarningFormatter(logging.Formatter):
    """Marks a logged line as a warning, and keeps a user's text in it from steering the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(f"Warning: {record.getMessage()}")


def main(arguments: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))


def _dispatch(arguments: Sequence[str]) -> int | None:
    handler, logger = logging.StreamHandler(), logging.getLogger("cdplugin")
    handler.setFormatter(_WarningFormatter())
    logger.addHandler(handler)
    try:
        given = _parsed(arguments)
        command = given.pop("command")
        return command(**given)
    except UserError as error:
        if arguments and arguments[0] == "audit":
            audit.record_refusal(arguments, error)
        raise
    except OSError as error:
        raise UserError(f"{error.filename or 'A file'} cannot be used: {error.strerror or error}.") from None
    finally:
        logger.removeHandler(handler)


def _parsed(arguments: Sequence[str]) -> dict[str, Any]:
    parser = _parser()
    parsed, rest = parser.parse_known_args(arguments)
    if "rest" in inspect.signature(parsed.command).parameters:
        parsed.rest = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(parsed)


def _parser() -> Parser:
    parser = Parser(
        prog="cdplugin", description="Find, measure and remove shortcuts. To train one model, use run_expt.py."
    )
    parser.add_argument("--version", action="version", version=cdplugin.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (listing, scan, sweep, report, harness, wilds_evaluate, audit, worksheet, predict, export, monitor):
        module.add_to(commands)
    return parser
