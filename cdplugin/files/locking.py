"""One writer at a time. The operating system frees a lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cdplugin.core.errors import UserError


@contextmanager
def locked(lock_file: Path, refusal: str, patience: float = 0) -> Iterator[None]:
    """`refusal` is the message for when another process holds the lock."""
    lock = FileLock(lock_file)
    try:
        held = lock.acquire(timeout=patience)
    except Timeout:
        raise UserError(refusal) from None
    with held:
        yield


@contextmanager
def exclusive(folder: Path, holder: str, flag: str, patience: float = 0) -> Iterator[None]:
    """Makes and locks a folder. `holder` is "run" or "sweep", and `flag` is the one that chooses the folder."""
    refusal = f"Another {holder} is using {folder}. Wait for it, or choose another {flag}."
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / f".{holder}.lock", refusal, patience))
        except OSError as error:
            raise UserError(f"{flag} {folder} cannot be used: {error.strerror}.") from None
        yield
