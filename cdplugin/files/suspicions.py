"""Values that are read as they stand, though they may not mean what they seem to. Each gets a warning or a refusal."""

import logging
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches

import numpy as np
import pandas as pd

from cdplugin.core.errors import listing
from cdplugin.core.rows import Column

# Among numbers these mean "missing". Among words they may be real: NA is also North America.
MISSING_AMONG_NUMBERS = {"na", "n/a", "none", "null", "-", "?"}
_CODES_FOR_UNKNOWN = {"-1", "-99", "-100", "-999"}
# Whatever may change a meaning stays: 1.5 is not 15, .5 is not 5, -1 is not 1, and A- is not A.
_MARKS = r"""[,:;!?'"’“”()\[\]_ ]"""
_PUNCTUATION = re.compile(
    rf"(?<!\d){_MARKS}|{_MARKS}(?!\d)"  # a mark that is not between digits
    r"|\.(?!\d)"  # a full stop that is not before one
    r"|(?<=[^\W\d])-(?=[^\W\d])"  # a hyphen between letters
)
_TYPO_RARITY = 20  # how many times commoner a similar spelling must be
_MOST_VALUES_COMPARED = 100
_MOST_NAMED = 5
log = logging.getLogger(__name__)


def warn_of_odd_values(column: Column, numbers: np.ndarray, where: Callable[[int], str]) -> None:
    """A placeholder or a misspelt value would be a class or a group of its own, and most likely the worst.

    `numbers` holds each of the column's values as a number, or NaN.
    """
    sizes = np.bincount(column.codes)
    doubts = [*_placeholders(column, numbers), *_near_twins(column, sizes)]
    for code, doubt in doubts:
        first_row = where(int((column.codes == code).argmax()))
        log.warning("%s: %r is %r in %d row(s), %s", first_row, column.name, column.values[code], sizes[code], doubt)
    if len(numbers) > 2 and ((numbers >= 0) & (numbers <= 1)).all():
        log.warning(
            "%r holds %d numbers from 0 to 1 (%s), and each counts as a value of its own. If they are shares of "
            "raters, cut them at a threshold: threshold=0.5 (in an audit, --threshold 0.5) makes 0.5 or more a 1.",
            *(column.name, len(numbers), listing(column.values, 4)),
        )


def _placeholders(column: Column, numbers: np.ndarray) -> Iterator[tuple[int, str]]:
    is_a_sign = sorted(numbers.tolist()) == [-1, 1]
    for code, value in enumerate(column.values):
        if value.casefold() in MISSING_AMONG_NUMBERS:
            yield code, "which counts as a value. If it means missing, empty those cells."
        elif value in _CODES_FOR_UNKNOWN and (numbers < 0).sum() == 1 and not is_a_sign:
            remedy = "If so, empty those cells and add missing=drop (in an audit, --missing drop)."
            yield code, f"which counts as a value, but often means 'no label'. {remedy}"


def _near_twins(column: Column, sizes: np.ndarray) -> Iterator[tuple[int, str]]:
    def and_its_twin(twin: int, remedy: str) -> str:
        return f"and {column.values[twin]!r} in {sizes[twin]}. These count as two values; {remedy}."

    commonest: dict[str, int] = {}
    repeats = {}
    for code in np.argsort(-sizes, kind="stable").tolist():
        bare = _PUNCTUATION.sub("", column.values[code].casefold())
        if bare and commonest.setdefault(bare, code) != code:
            repeats[code] = commonest[bare]
    for code, twin in list(repeats.items())[:_MOST_NAMED]:
        yield code, and_its_twin(twin, "they differ only in punctuation, so spell them alike if they are one")

    words = [code for code, value in enumerate(column.values) if not re.search(r"\d", value) and code not in repeats]
    if len(words) > _MOST_VALUES_COMPARED:
        return
    for code in words:
        common = {column.values[c].casefold(): c for c in words if sizes[c] >= _TYPO_RARITY * sizes[code]}
        for match in get_close_matches(column.values[code].casefold(), common, n=1, cutoff=0.74):
            yield code, and_its_twin(common[match], "correct it if it is a typo")


def first_ambiguous_number(cells: pd.Series, separator: str) -> int | None:
    """The position of a number such as 1,200 or 1.200 whose mark may set off thousands as well as decimals."""
    has_comma, has_point = (cells.str.contains(mark, regex=False).to_numpy(bool) for mark in ",.")
    if separator == ",":
        has_comma = np.zeros_like(has_comma)  # here a comma never marks decimals, so such a cell is no number
    for marked, other, mark in ((has_comma, has_point, ","), (has_point, has_comma, ".")):
        if not marked.any() or not cells[marked].str.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}").all():
            continue
        # A program that writes 1.200 for 1.2 also writes 950.000 for 950.
        is_uneven = not marked.all() and cells[marked].str.endswith("0").any()
        if is_uneven or other.any() or (mark == "," and separator != ";"):
            return int(marked.argmax())
    return None


def are_mostly_decimals(cells: pd.Series) -> bool:
    """Numbers with a mark between their digits, and perhaps a unit, such as $1,200.50 or 3.5 kg."""
    return bool(cells.str.fullmatch(r"\D{0,3}\d+([., ]\d+)+\D{0,4}").mean() > 0.5)


def are_vectors(cells: pd.Series) -> bool:
    """Whether every cell is a list of numbers, as JSON, Parquet or NumPy spells one."""
    return bool(cells.str.fullmatch(r"[\[(](?:[\s\d,.eE+\-\[\]]|NaN|nan|null)*\d(?:[\s,.\]]|NaN|nan|null)*[\])]").all())
