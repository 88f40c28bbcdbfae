"""Signals only raise a flag; the training loop saves at the next point where that is safe."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

SAVE_AND_CONTINUE = getattr(signal, "SIGUSR1", None)
_WATCHED = [number for number in (signal.SIGINT, signal.SIGTERM, SAVE_AND_CONTINUE) if number is not None]


class Signals:
    """`received` is the number of the signal to obey, or 0."""

    def __init__(self) -> None:
        self.received = 0

    @property
    def must_stop(self) -> bool:
        return self.received not in (0, SAVE_AND_CONTINUE)

    def watching(self) -> AbstractContextManager[None]:
        return _handled(_WATCHED, self._note)

    def _note(self, number: int, frame: Any) -> None:
        if not self.must_stop:
            self.received = number


def ignoring_save_requests() -> AbstractContextManager[None]:
    """Outside the loop there is nothing new to save, and by default SIGUSR1 would kill the run."""
    return _handled([SAVE_AND_CONTINUE] if SAVE_AND_CONTINUE else [], signal.SIG_IGN)


@contextmanager
def _handled(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def ignore_signals(worker: int) -> None:
    """Ctrl-C and Slurm signal every process. Loader workers must outlive that, so that the run can save."""
    for number in _WATCHED:
        signal.signal(number, signal.SIG_IGN)
