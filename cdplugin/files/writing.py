"""Writing files whole or not at all, and keeping text as text in a spreadsheet."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cdplugin.core.errors import UserError, printable

PARTIAL_SUFFIX = ".partial"
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_PROTECTED = re.compile(r"'+[=+\-@\t\r]")


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """A kill or a full disk inside this block leaves the previous file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(path: Path, mark: str, writer: str, flag: str) -> None:
    """A command replaces its own earlier file, which holds `mark`, but no other of that name."""
    if path.exists() and (path.is_dir() or mark.encode() not in path.read_bytes()):
        raise UserError(
            f"{path} is not from an earlier {writer}, and would be replaced. Move it, or choose another {flag}."
        )


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomic(path) as file:
        file.write(text.encode(encoding, "replace"))


def strict_json(value: Any, indent: int | None = 1, ensure_ascii: bool = False) -> str:
    text = json.dumps(with_nulls(value), indent=indent, allow_nan=False, ensure_ascii=ensure_ascii, default=str)
    return re.sub(r"[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text)  # JSON escapes only the others


def write_json(path: Path, value: Any) -> None:
    write_text(path, strict_json(value) + "\n")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Numbers are written as they are; text is protected from being run as a formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(protect, header))
    writer.writerows([protect(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return buffer.getvalue()


def protect(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unprotect(text: str) -> str:
    return text[1:] if _PROTECTED.match(text) else text


def aligned(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """A plain-text table whose first `left` columns are flush left and the rest flush right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join(c.ljust(widths[i]) if i < left else c.rjust(widths[i]) for i, c in enumerate(row)) for row in cells
    ]
    return "\n".join(line.rstrip() for line in lines)


def with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
