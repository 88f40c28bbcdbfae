"""What a run prints, and its log.txt."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from cdplugin.core.errors import for_terminal
from cdplugin.core.global_state import recorded_logs


class RunLog(logging.Handler):
    """Prints at once, but writes log.txt only once the run has started: a refused command leaves no trace."""

    def __init__(self, quiet: bool = False) -> None:
        super().__init__()
        self.quiet = quiet
        self.warnings: list[str] = []
        self.path: Path | None = None
        self._pending: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = for_terminal(record.getMessage())
        if record.levelno >= logging.WARNING:
            if text in self.warnings:
                return
            self.warnings.append(text)
            text = f"Warning: {text}"
        if self.quiet:
            return
        with suppress(OSError):  # a closed pipe must not cost a run
            if record.levelno >= logging.INFO:
                tqdm.write(text, file=sys.stdout)
                sys.stdout.flush()
        self.add_to_file(text + "\n")

    def add_to_file(self, text: str) -> None:
        self._pending.append(text)
        if self.path:
            with self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._pending)
            self._pending.clear()

    @contextmanager
    def listening(self) -> Iterator["RunLog"]:
        """A stage's log stands in for its run's while the stage trains."""
        logger = logging.getLogger("cdplugin")
        level, propagate, handlers = logger.level, logger.propagate, logger.handlers
        logger.handlers = [*(handler for handler in handlers if not isinstance(handler, RunLog)), self]
        logger.setLevel(logging.DEBUG)  # debug lines go to log.txt alone
        logger.propagate = False
        try:
            yield self
        finally:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Afterwards the list holds what was warned of meanwhile."""
    warnings: list[str] = []
    with recorded_logs() as records:
        yield warnings
    warnings += [record.getMessage() for record in records if record.levelno >= logging.WARNING]
