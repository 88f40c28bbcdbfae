"""A file's lines as text, whatever its compression and encoding, within stated limits."""

import gzip
import hashlib
import io
import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from cdplugin.core.errors import UserError, listing

MAX_LINE_CHARACTERS = 16 * 2**20
MAX_UNPACKED_RATIO = 200  # applies past FREE_UNPACKED_BYTES; real tables pack 3- to 30-fold
FREE_UNPACKED_BYTES = 256 * 2**20
_CHUNK = 2**20
_SAMPLE_BYTES = 64 * 2**20  # the encoding is told from this much, since review files can outgrow memory
# Given more to choose from, the library takes small Windows-1252 files for Big5.
_ENCODINGS, _WIDE_ENCODINGS = ["utf_8", "cp1252"], ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]")  # Windows-1252 would show Ã© or â€™
# Western text thick with accents scores up to about 0.25, over the default limit, and misread Russian about 1.
_MOST_DISORDER = 0.35
_BYTE_ORDER_MARK = "\ufeff"
_REMEDY = (
    "Save it as UTF-8, or name its encoding, such as cp1252 for Western Windows or cp1251 for Cyrillic: "
    "encoding=cp1251 for the data of `table`, and --encoding cp1251 in other commands."
)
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


def check_to_the_end(path: Path, file: IO[bytes]) -> None:
    """Reads the rest of an open file, which checks gzip's own checksum and the unpacked size."""
    check_unpacked_size(path, file.tell())
    while file.read(_CHUNK):
        check_unpacked_size(path, file.tell())


class TextFile:
    """A text file in the given `encoding`, or else in UTF-8, UTF-16, UTF-32 or Windows-1252."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        with open_bytes(path) as file:
            start = file.read(_SAMPLE_BYTES)
            check_to_the_end(path, file)  # so that a damaged file is refused before any row is used
        self.encoding = encoding or self._detected(start)

    def lines(self, limit: int = MAX_LINE_CHARACTERS, as_written: bool = False) -> Iterator[str]:
        """Each ends in \\n, or with `as_written` as it does in the file."""
        with self._opened("" if as_written else None) as text:
            for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise UserError(f"{self.path}, line {number}: over the limit of {limit:,} characters.")
                yield line.removeprefix(_BYTE_ORDER_MARK) if number == 1 else line

    def start(self) -> str:
        with self._opened() as text:
            return text.read(4096).removeprefix(_BYTE_ORDER_MARK)

    def whole(self, limit: int) -> str:
        whole = io.StringIO()
        for line in self.lines(limit):
            if whole.write(line) and whole.tell() > limit:
                raise UserError(f"{self.path} is over the limit of {limit:,} characters for one document.")
        return whole.getvalue()

    @contextmanager
    def _opened(self, newline: str | None = None) -> Iterator[IO[str]]:
        with open_bytes(self.path) as file:
            try:
                text = io.TextIOWrapper(file, self.encoding, newline=newline)
            except LookupError:
                raise UserError(f"Unknown encoding {self.encoding!r}. Use a name such as cp1251 or utf-8.") from None
            try:
                yield text
            except UnicodeError:
                raise UserError(f"{self.path} is not valid {self.encoding} text. {_REMEDY}") from None

    def _detected(self, start: bytes) -> str:
        if len(start) == _SAMPLE_BYTES:
            start = start.rstrip(bytes(range(128, 256)))  # the cut may have split a character
        if b"\0" in start:  # as in any table in UTF-16. Without that sign, any even number of bytes would pass for it
            choices, limit = _ENCODINGS + _WIDE_ENCODINGS, _MOST_DISORDER
        else:  # what is valid UTF-8 is meant so, however odd its symbols
            choices, limit = _ENCODINGS, math.inf
        matches = from_bytes(start, cp_isolation=choices, threshold=limit, preemptive_behaviour=False)
        if b"\0" not in start and any({"utf_8", "ascii"} & set(match.could_be_from_charset) for match in matches):
            return "utf_8"
        match = matches.best()
        if match is None or match.chaos > _MOST_DISORDER:
            raise UserError(f"{self.path} is not a text table in UTF-8, and its encoding cannot be told. {_REMEDY}")
        if match.encoding == "cp1252":
            if _UTF8_LETTER.search(start):
                raise UserError(f"{self.path} mixes UTF-8 with another encoding, so some would be garbled. {_REMEDY}")
            words = dict.fromkeys(word for word in re.split(r"[\s,;]", str(match)[:_CHUNK]) if not word.isascii())
            log.warning(
                "%s is read as Windows-1252, with words such as %s. If those are wrong: %s",
                *(self.path, listing(list(words)[:3]) or "none at its start", _REMEDY),
            )
        return match.encoding
