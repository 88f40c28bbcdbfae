"""Signals only raise a flag; the training loop saves at the next point where that is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

SAVE_AND_CONTINUE = getattr(signal, "SIGUSR1", None)
_WATCHED = [number for number in (signal.SIGINT, signal.SIGTERM, SAVE_AND_CONTINUE) if number is not None]


class Signals:
    def __init__(self) -> None:
        self.received = 0

    @property
    def must_stop(self) -> bool:
        return self.received not in (0, SAVE_AND_CONTINUE)

    @contextmanager
    def watching(self) -> Iterator[None]:
        numbers = _WATCHED if threading.current_thread() is threading.main_thread() else []
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        if not self.must_stop:
            self.received = number


def ignore_signals(worker: int) -> None:
    """Ctrl-C and Slurm signal every process. Loader workers must outlive that, so that the run can save."""
    for number in _WATCHED:
        signal.signal(number, signal.SIG_IGN)
