"""One writer a folder. The operating system frees the lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cdplugin.core.errors import UserError


@contextmanager
def exclusive(folder: Path, holder: str, flag: str, patience: float = 0) -> Iterator[None]:
    """`holder` is "run" or "sweep", and `flag` is the one that chooses the folder."""
    lock = FileLock(folder / f".{holder}.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except Timeout:
        raise UserError(f"Another {holder} is using {folder}. Wait for it, or choose another {flag}.") from None
    except OSError as error:
        raise UserError(f"{flag} {folder} cannot be used: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
