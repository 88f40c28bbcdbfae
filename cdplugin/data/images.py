"""Any saved image as upright RGB, and what lets a run on cached features read no file."""

import hashlib
import io
import json
import os
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from cdplugin.core.errors import UserError
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.data.text_files import file_digest
from cdplugin.data.writing import write_text

MAX_PIXELS = 150_000_000
_MOST_CLASS_NUMBER = 100
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"]
_SECOND = 10**9
Stamp = list[int]


def load_image(source: str | Path | bytes) -> Image.Image:
    """From a file, or from the bytes that a table holds of one."""
    return _read(source, upright_rgb)


def load_mask(source: str | Path | bytes) -> Image.Image:
    """A mask in any of the usual forms, as white on the subject and black elsewhere."""
    return _read(source, _black_and_white)


def load_as_wilds_does(path: str) -> Image.Image:
    """The pixels that a WILDS benchmark's own class gives, which ignores any rotation or transparency."""
    return _read(path, lambda image: image.convert("RGB"))


def _read(source: str | Path | bytes, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    path, file = ("in the table", io.BytesIO(source)) if isinstance(source, bytes) else (source, source)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return convert(image)
    except Image.DecompressionBombError:
        raise UserError(f"The image {path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is in no known format" if is_unknown else getattr(error, "strerror", None) or error
        raise UserError(f"The image {path} cannot be read ({cause}). Replace it or remove its row.") from None


def _black_and_white(mask: Image.Image) -> Image.Image:
    is_lossy, mask = mask.format == "JPEG", ImageOps.exif_transpose(mask)
    alpha = np.asarray(mask.convert("RGBA"))[..., 3] if mask.has_transparency_data else np.zeros(1)
    if alpha.min() < alpha.max():  # a cut-out
        values = alpha
    elif mask.mode in ("L", "I", "F") or mask.mode.startswith("I;16"):
        values = np.asarray(mask)
    else:
        values = np.asarray(mask.convert("RGB")).max(axis=2)
    # A palette or small numbers name classes, and any but 0 is a subject. Other values are shades of doubt.
    names_classes = mask.mode == "P" or (mask.mode != "F" and values.max() <= _MOST_CLASS_NUMBER)
    least = 0 if names_classes and not is_lossy and alpha.min() == alpha.max() else values.max() / 2
    return Image.fromarray((values > least).astype(np.uint8) * 255)


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest pixels to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_key(image: Image.Image) -> bytes:
    """Sixteen bytes that identify its pixels."""
    if isinstance(image, DeferredImage) and image.unread_key:
        return image.unread_key
    return hashlib.blake2b(f"{image.mode}{image.size}".encode() + image.tobytes(), digest_size=16).digest()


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

    def digest_of(self, path: str) -> str:
        """That of the file's bytes, which are read only if it has changed."""
        if (digest := self.recall(path)) is None:
            stamp, digest = stamp_of(path), file_digest(Path(path))
            self.note(path, stamp, digest)
        return digest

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


class DeferredImage(Image.Image):
    """An RGB image of a dataset's `row`. Like one that PIL has just opened, it gets its pixels on first use."""

    # What is left of them after pickling, which keeps the pixels alone.
    row: int | None = None
    unread_key: bytes | None = None
    _make: Callable[[], Image.Image] | None = None

    def __init__(self, row: int, key: bytes, make: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._mode = "RGB"
        self.row, self.unread_key, self._make = row, key, make

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if self._make is not None:
            made = self._make()
            self.im, self._size = made.im, made.size
            self._make = self.unread_key = None  # whoever has the pixels may draw on them
        return super().load()


class StoredImages:
    """A file for each row, which is read only if something about it is not yet known. `read` gives the row's input."""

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
        key = image_key(image)
        self._keys.note(path, stamp, key.hex())
        return key, image

    def key(self, row: int) -> bytes:
        return self.known_key(row) or self.load(row)[0]

    def digest(self) -> str:
        """Of the bytes of all files."""
        digests = [self._digests.digest_of(path) if os.path.isfile(path) else "absent" for path in self.paths]
        self.save()
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]

    def save(self) -> None:
        self._keys.save()
        self._digests.save()
