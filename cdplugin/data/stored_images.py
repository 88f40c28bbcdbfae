"""A dataset's image files, each of which is read only when something about it is not yet known."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from cdplugin.data.images import FileMemory, stamp_of
from cdplugin.data.kinds import IMAGE
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.data.text_files import file_digest


class StoredImages:
    """`paths` has a file for each row, and `read` turns one into the input that the dataset gives for it."""

    def __init__(self, paths: Sequence[str], read: Callable[[str], Image.Image], root_dir: str) -> None:
        self.paths, self._read = paths, read
        cache = Path(root_dir) / FEATURE_CACHE
        self._keys = FileMemory(cache / f"keys_{read.__name__}.json")  # two readers may differ in their pixels
        self._digests = FileMemory(cache / "file_digests.json")

    def known_key(self, row: int) -> bytes | None:
        digits = self._keys.recall(self.paths[row])
        return None if digits is None else bytes.fromhex(digits)

    def read(self, row: int) -> Image.Image:
        return self._read(self.paths[row])

    def load(self, row: int) -> tuple[bytes, Image.Image]:
        """The image with its key, which is then known."""
        path = self.paths[row]
        stamp, image = stamp_of(path), self._read(path)
        key = IMAGE.key(image)
        self._keys.note(path, stamp, key.hex())
        return key, image

    def key(self, row: int) -> bytes:
        return self.known_key(row) or self.load(row)[0]

    def digest(self) -> str:
        """Of the bytes of all files."""
        digests = [self._digests.recall(path) or self._read_digest(path) for path in self.paths]
        self.save()
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    def save(self) -> None:
        self._keys.save()
        self._digests.save()

    def _read_digest(self, path: str) -> str:
        if not Path(path).is_file():
            return "absent"
        stamp, digest = stamp_of(path), file_digest(Path(path))
        self._digests.note(path, stamp, digest)
        return digest
