"""The one reader behind every table: finds the wanted columns, and streams their cells as text."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pandas as pd

from cdplugin.core.errors import UserError, unknown
from cdplugin.files.formats import open_source
from cdplugin.files.text import existing_file

Wanted = str | tuple[str, ...]
log = logging.getLogger(__name__)


def folded(name: str) -> str:
    """A name without what people vary by accident: letter case, spacing, and 1.0 for 1."""
    return tidy(name).casefold()


def value_key(name: str) -> str:
    """What makes two labels or attribute values one: `folded`, and +1 for 1."""
    return re.sub(r"^\+(?=\d+([.,]\d+)?$)", "", folded(name))


def tidy(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).strip("\ufeff\u200b").split())
    return re.sub(r"^([+-]?\d+)[.,]00?$|^([+-]?\d+)\.0+$", r"\1\2", name)


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        text = value.strip()
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        # JSON can hold half an emoji, which no tokenizer accepts.
        return text if text.isascii() else unicodedata.normalize("NFC", text).encode(errors="replace").decode()
    if value is None or value is pd.NA or (isinstance(value, float) and value != value):
        return ""
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value)


class Records:
    """Streams (row number, texts) for the wanted columns.

    A wanted name may hold `*`, which selects every match, or be a tuple of alternatives.
    An optional column that the file lacks is left out of `names`.
    """

    skips_repeated_header = True  # as left by joining two exports

    def __init__(
        self, path: str | Path, required: Sequence[Wanted], optional: Sequence[Wanted] = (), encoding: str | None = None
    ) -> None:
        self.path = existing_file(path)
        self.source = open_source(self.path, lambda header: sum(not _find(w, header) for w in required), encoding)
        header = self.source.header
        self.columns: dict[str, int] = {}
        self.matches: dict[str, list[str]] = {}
        for wanted in (*required, *optional):
            found = match_columns(wanted, header, self.path, wanted in required)
            self.columns |= found
            self.matches[wanted if isinstance(wanted, str) else wanted[0]] = list(found)

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def where(self, number: object) -> str:
        return f"{self.path}, {self.source.unit} {number}"

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        positions = list(self.columns.values())
        heading = [self.source.header[i].strip() for i in positions] if self.skips_repeated_header else None
        for number, cells in self.source.rows(positions):
            texts = [cell_text(cells[i]) for i in positions]
            if texts == heading and list(cells) == self.source.header:
                log.warning("%s repeats the header and is skipped.", self.where(number))
            elif any(texts) or any(map(cell_text, cells)):
                yield number, texts


def match_columns(wanted: Wanted, header: Sequence[str], owner: object, is_required: bool) -> dict[str, int]:
    key, found = wanted if isinstance(wanted, str) else wanted[0], _find(wanted, header)
    if not found and is_required:
        raise unknown("column", key, filter(None, map(tidy, header)), f"These are the columns of {owner}.")
    is_pattern = "*" in key and folded(key) not in map(folded, header)
    names = [tidy(header[i]) if is_pattern else key for i in found]
    if len(set(map(folded, names))) < len(names):
        raise UserError(f"Several columns of {owner} are named {key!r}. Rename all but one.")
    return dict(zip(names, found, strict=True))


def _find(wanted: Wanted, header: Sequence[str]) -> list[int]:
    for name in [wanted] if isinstance(wanted, str) else wanted:
        key = folded(name)
        found = [i for i, cell in enumerate(header) if len(cell) < 1000 and folded(cell) == key]
        if not found and "*" in name:
            found = [i for i, cell in enumerate(header) if cell.strip() and fnmatchcase(folded(cell), key)]
        if found:
            return found
    return []
