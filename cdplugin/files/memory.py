"""Remembers what was worked out from each file, for as long as the file stays as it is."""

import json
import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from cdplugin.files.writing import write_text

Stamp = list[int]
_SECOND = 10**9


class FileMemory:
    """A digest for each path, kept in the JSON file `store`. Losing that file costs only time."""

    def __init__(self, store: Path) -> None:
        self._store = store
        self._new: dict[str, list[Any]] = {}

    def recall(self, path: str) -> str | None:
        entry = self._entries.get(os.path.abspath(path))
        return entry[1] if entry and entry[0] == stamp_of(path) else None

    def note(self, path: str, stamp: Stamp | None, digest: str) -> None:
        """`stamp` must have been taken before the file was read."""
        if stamp is not None:
            name = os.path.abspath(path)
            self._entries[name] = self._new[name] = [stamp, digest]

    def save(self) -> None:
        """Only into a folder that exists, so a run that needs no cache starts none."""
        if self._new and self._store.parent.is_dir():
            with suppress(OSError):  # a cache that another user owns is still good to read
                write_text(self._store, json.dumps(self._stored() | self._new))
            self._new = {}

    @cached_property
    def _entries(self) -> dict[str, list[Any]]:
        return self._stored()

    def _stored(self) -> dict[str, list[Any]]:
        try:
            return dict(json.loads(self._store.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}


def stamp_of(path: str) -> Stamp | None:
    """Size and times. None if the file is absent, or so new that a second write could leave its times the same."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    tick = 2 * _SECOND if status.st_mtime_ns % _SECOND == 0 else _SECOND // 50  # FAT counts in two seconds
    if abs(time.time_ns() - status.st_mtime_ns) < tick:
        return None
    # Copying tools restore the time of modification, but none can restore the time of the last change.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
