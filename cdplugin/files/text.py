"""A file's lines as text, whatever its compression and encoding, within stated limits."""

import codecs
import gzip
import hashlib
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from cdplugin.core.errors import UserError

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_UNPACKED_RATIO = 200  # applies past FREE_UNPACKED_BYTES; real tables pack 3- to 30-fold
FREE_UNPACKED_BYTES = 256 * 2**20
_CHUNK = 2**20
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
log = logging.getLogger(__name__)


def existing_file(path: str | Path) -> Path:
    file = Path(path).expanduser()
    if not file.is_file():
        problem = "is a folder, not a file" if file.is_dir() else "does not exist"
        raise UserError(f"{file} {problem}. Check the path; a relative one starts from {Path.cwd()}.")
    return file


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_unpacked_size(path: Path, unpacked: int) -> None:
    if unpacked > max(FREE_UNPACKED_BYTES, MAX_UNPACKED_RATIO * path.stat().st_size):
        raise UserError(
            f"{path} unpacks to over {MAX_UNPACKED_RATIO} times its size, which is past the limit. "
            "If it really is data, save it uncompressed."
        )


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Unpacks gzip, going by the content and not the name."""
    try:
        with path.open("rb") as raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # type: ignore[misc]
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is a truncated or damaged gzip file ({error}). Fetch it again.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


class TextFile:
    """Checks the whole file once, so that a damaged one is refused before any row is used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.encoding = self._encoding()

    def lines(self, limit: int | None = None) -> Iterator[str]:
        limit = limit or MAX_LINE_CHARACTERS
        with open_bytes(self.path) as file:
            text = io.TextIOWrapper(file, self.encoding)
            try:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise UserError(f"{self.path}, line {number}: over the limit of {limit:,} characters.")
                    yield line
            except UnicodeError:
                raise UserError(f"{self.path} is not valid {self.encoding} text. Save it as UTF-8.") from None

    def _encoding(self) -> str:
        decoder = codecs.getincrementaldecoder("utf-8")()
        size = n_lines = 0
        first_bad_line, has_utf8 = None, False
        with open_bytes(self.path) as file:
            start = file.read(4096)
            wide = _wide_encoding(start)
            if not wide and b"\0" in start:
                raise UserError(f"{self.path} is not a text table. Save it as CSV, JSON, Parquet or xlsx.")
            chunk = start
            while chunk:
                size += len(chunk)
                check_unpacked_size(self.path, size)
                if not wide and (not chunk.isascii() or decoder.getstate()[0]):
                    has_utf8 = has_utf8 or bool(_UTF8_LETTER.search(chunk))
                    try:
                        decoder.decode(chunk)
                    except UnicodeDecodeError as error:
                        decoder.reset()
                        first_bad_line = first_bad_line or n_lines + chunk[: error.start].count(b"\n") + 1
                n_lines += chunk.count(b"\n")
                chunk = file.read(_CHUNK)
        if decoder.getstate()[0]:
            first_bad_line = first_bad_line or n_lines + 1
        if wide or not first_bad_line:
            return wide or "utf-8-sig"
        if has_utf8 or start.startswith(codecs.BOM_UTF8):
            raise UserError(f"{self.path} mixes UTF-8 with another encoding (line {first_bad_line}). Save it as UTF-8.")
        log.warning("%s is not UTF-8 (line %d), so it is read as Windows-1252.", self.path, first_bad_line)
        return "cp1252"


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
