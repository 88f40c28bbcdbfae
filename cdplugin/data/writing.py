"""Writing files whole or not at all, one writer at a time, and keeping text as text in a spreadsheet."""

import csv
import glob
import hashlib
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from cdplugin.core.errors import UserError, printable

_SIGN = re.compile(r"[\s\x00-\x1f]*+([=+\-@＝＋－＠﹦﹢﹣﹫])")
_NAME = r"(?<![\w.])[^\W\d][\w.]*+"
_ACTIVE = re.compile(
    rf"""
    {_NAME} \(                                        # a function
    | {_NAME} \s++ \( (?! [^\W\d] (?:[^\W\d]|[ ,.'’!?-])*+ \) )  # the same after a space, but no aside in brackets
    | \|                                              # a command for another program
    | ![\w$'] | '\s*+[!\#]                            # another sheet or file
    | ^[+-]++ \$? [A-Za-z]{{1,3}} \$? \d++ \b | ^@ \$? [A-Z]{{1,3}} \$? \d++ \b   # a cell
    | ^[+@-] [\d\s.,()%/+-]{{0,200}} [\d)%] \s*+ [+*^&=<>] [\s(+-]*+ [\w$"]  # a sum
    | ^[+@-]++ \s*+ = \s*+ \w
    """,
    re.VERBOSE,
)


def is_formula(text: str) -> bool:
    """After =, anything is. After another sign, it takes a function, a reference or a sum."""
    if not (sign := _SIGN.match(text)):
        return False
    text = unicodedata.normalize("NFKC", text[sign.start(1) :]).rstrip()
    return len(text) > 1 if text[0] == "=" else bool(_ACTIVE.search(text))


PARTIAL_SUFFIX = ".partial"
RECORD = ".cdplugin-outputs"
_PAGE_SUFFIXES = (".html", ".htm", ".xml", ".md", ".tex")  # no reader takes these for data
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
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # a full disk or a size limit names no file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def claim_outputs(
    paths: Iterable[Path | None],
    *,
    inputs: Iterable[Path | str | None] = (),
    flag: str = "--out",
    overwrite: bool | None = None,
) -> None:
    """Refuses outputs that would destroy something. A command calls this before its slow work.

    An output may be new, empty, or a file that `write_output` wrote and nobody has changed since. Any other needs
    `overwrite`, which is None for a command without that flag. One of the `inputs` (files, folders and patterns) is
    refused whatever is given, under any link or spelling, and so is a file in an input folder, except for a page.
    None, and inputs that are not on disk, are passed over. `flag` names the outputs in a message.
    """
    names = [os.path.expanduser(source) for source in inputs if source is not None]
    sources = [Path(found) for name in names for found in _on_disk(name)]
    claimed: set[Path] = set()
    for path in filter(None, paths):
        if path.resolve() in claimed:
            raise UserError(f"{path} is named for two outputs. Give each its own file.")
        claimed.add(path.resolve())
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is {'a folder' if path.is_dir() else 'not a regular file'}. Name a file.")
        if blocker := next((above for above in path.parents if above.is_file()), None):
            raise UserError(f"{blocker} is a file, where a folder is needed. Choose another {flag}.")
        is_free = not path.exists() or not path.stat().st_size or _is_recorded(path)
        for source in sources:
            _check_apart(path, source, is_free and path.suffix.lower() in _PAGE_SUFFIXES, flag)
        if not (is_free or overwrite):
            remedy = "move it" if overwrite is None else "add --overwrite"
            raise UserError(f"{path} exists, and may hold your work. Choose another {flag}, or {remedy}.")


def write_output(path: Path, text: str | bytes, encoding: str = "utf-8") -> None:
    """Writes a claimed file so that the next run of the command may replace it, for as long as it is unchanged.

    Its digest goes into a hidden file beside it, which travels with a copy of the folder. Lines are only ever added,
    and before the output changes, so neither a kill nor another command that writes in the folder loses one.
    """
    content = text if isinstance(text, bytes) else text.encode(encoding, "replace")
    line = _record_line(path, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    if line not in _record_beside(path):
        # Another user's record, in a shared folder such as /tmp, costs only the right to replace this file unasked.
        with suppress(PermissionError), path.with_name(RECORD).open("ab") as record:
            record.write(line)
    with atomic(path) as file:
        file.write(content)


def _on_disk(name: str) -> list[str]:
    if os.path.exists(name):
        return [name]
    return list(filter(os.path.isfile, glob.glob(name, recursive=True))) if "*" in name else []


def _check_apart(path: Path, source: Path, is_harmless_inside: bool, flag: str) -> None:
    if source.is_dir() and is_harmless_inside:
        return
    if path.exists() and any(file.is_file() and file.samefile(path) for file in (source, *source.rglob("*"))):
        raise UserError(f"{path} is an input of this command. Choose another {flag}.")
    if any(above.exists() and above.samefile(source) for above in path.parent.resolve().joinpath(path.name).parents):
        raise UserError(f"{path} lies in the input {source}, and would become part of it. Choose another {flag}.")


def _is_recorded(path: Path) -> bool:
    record = _record_beside(path)
    return b"  " + os.fsencode(path.name) + b"\n" in record and _record_line(path, path.read_bytes()) in record


def _record_beside(path: Path) -> bytes:
    record = path.with_name(RECORD)
    return record.read_bytes().replace(b"\r\n", b"\n") if os.access(record, os.R_OK) else b""


def _record_line(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # git changes line ends on Windows
    return os.fsencode(f"{digest}  {path.name}\n")


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with atomic(path) as file:
        file.write(text.encode(encoding, "replace"))


def as_json_data(value: object) -> Any:
    """As it reads back once it has been stored, with None for NaN and infinity."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def strict_json(value: object, indent: int | None = 1, ensure_ascii: bool = False) -> str:
    text = json.dumps(as_json_data(value), indent=indent, ensure_ascii=ensure_ascii)
    return re.sub(r"[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", text)  # JSON escapes only the others


def write_json(path: Path, value: object) -> None:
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


@contextmanager
def locked(lock_file: Path, refusal: str, patience: float = 0) -> Iterator[None]:
    """`refusal` is the message for when another process holds the lock."""
    try:
        held = FileLock(lock_file).acquire(timeout=patience)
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
