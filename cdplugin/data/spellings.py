"""Which spellings are one value, and which get a warning or a refusal since they may not mean what they seem to."""

import json
import logging
import re
import unicodedata
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from difflib import get_close_matches
from itertools import combinations, islice

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.rows import MOST_JOINT_VALUES, Column

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?")
ALWAYS_MISSING = {"", "nan", "#n/a", "<na>", "#value!", "#ref!", "#div/0!", "#name?"}
# Among numbers these mean "missing". Among words they may be real: NA is also North America.
MISSING_AMONG_NUMBERS = {"na", "n/a", "none", "null", "-", "?"}
_TRUTH = {"true": "1", "false": "0"}
_CODES_FOR_UNKNOWN = {"-1", "-99", "-100", "-999"}
# Whatever may change a meaning stays: 1.5 is not 15, .5 is not 5, -1 is not 1, and A- is not A.
_MARKS = r"""[,:;!?'"’“”()\[\]_ ]"""
_PUNCTUATION = re.compile(
    rf"(?<!\d){_MARKS}|{_MARKS}(?!\d)"  # a mark that is not between digits
    r"|\.(?!\d)"  # a full stop that is not before one
    r"|(?<=[^\W\d])-(?=[^\W\d])"  # a hyphen between letters
)
# As codes are written: 0389, 1.10, 2E1. Only a quantity is written as +1, .5 or 1e5.
_CODE_OF_DIGITS = re.compile(r"\d+(\.\d+|E\d+)?")
# Beside its counterpart, a short value is a word and no symbol.
_SHORT_WORDS = ({"ok"}, {"yes", "no"}, {"y", "n"}, {"m", "f"}, {"t", "f"}, {"up", "down"}, {"on", "off"})
_TYPO_RARITY = 20  # how many times commoner a similar spelling must be
_MOST_VALUES_COMPARED = 100
_MOST_NAMED = 5
log = logging.getLogger(__name__)


def folded(name: str) -> str:
    """A name without what people vary by accident: letter case, spacing, and 1.0 for 1."""
    return tidy(name).casefold()


def value_key(name: str) -> str:
    """What makes two labels or attribute values one: `folded`, any spelling of a number, and True for 1."""
    key = folded(name)
    if not NUMBER.fullmatch(key):
        return _TRUTH.get(key, key)
    digits = f"{Decimal(key):f}"  # a float would merge long ids
    if "." in digits:
        digits = digits.rstrip("0").rstrip(".")
    return "0" if digits == "-0" else digits


def tidy(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).strip("\ufeff\u200b").split())
    return re.sub(r"^([+-]?\d+)[.,]00?$|^([+-]?\d+)\.0+$", r"\1\2", name) if name.endswith("0") else name


def cell_text(value: object) -> str:
    if isinstance(value, str):
        text = value.strip()
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        # JSON can hold half an emoji, which no tokenizer accepts.
        return text if text.isascii() else unicodedata.normalize("NFC", text).encode(errors="replace").decode()
    if isinstance(value, dict | list | array):
        return json.dumps(value.tolist() if isinstance(value, array) else value, default=str)
    return "" if pd.isna(value) is True else str(value)


def class_name(given: object) -> str:
    """Hugging Face calls a class without a name LABEL_0, and so on."""
    return re.sub(r"^LABEL_(?=\d+$)", "", cell_text(given))


def codes_of(spellings: Iterable[str], values: Sequence[str], key_of: Callable[[str], str] = value_key) -> list[int]:
    """The position of each among `values`, as it is spelt or else as it is meant, or -1."""
    last_first = list(enumerate(values))[::-1]
    as_spelt, as_meant = ({key(value): code for code, value in last_first} for key in (folded, key_of))
    return [as_spelt.get(folded(one), as_meant.get(key_of(one), -1)) for one in spellings]


def code_of(value: str, values: Sequence[str], what: str) -> int:
    if (code := codes_of([value], values)[0]) < 0:
        raise unknown(what, value, values)
    return code


def split_names(names: str | Sequence[str] | None) -> list[str]:
    """The columns in an option such as `attribute=a,b`."""
    parts = names.split(",") if isinstance(names, str) else names or []
    return [part.strip() for part in parts if part.strip()]


def check_spellings(name: str, spellings: Sequence[str], where: Callable[[int], str]) -> None:
    """Refuses a column in which two spellings would count as one value, though they may be different codes.

    `spellings` are its distinct tidied cells, and `where(i)` names a row that has `spellings[i]`.
    """
    by_key: dict[str, list[int]] = {}
    for i, spelling in enumerate(spellings):
        by_key.setdefault(value_key(_with_point(spelling)), []).append(i)
    for alike in by_key.values():
        for i, j in combinations(alike, 2):
            if may_be_different_codes(spellings[i], spellings[j], by_key):
                raise UserError(
                    f"{where(j)}: {name!r} is {spellings[j]!r}, which is ambiguous: it may be the {spellings[i]!r} of "
                    f"{where(i)}, or another code. If they are one, spell them alike. If they are two, rename one, "
                    f"as in {spellings[j] + '_2'!r}."
                )


def may_be_different_codes(one: str, other: str, keys: Collection[str]) -> bool:
    """For two spellings with one `value_key`. `keys` are those of all values in their column."""
    one, other = _with_point(one), _with_point(other)
    if one == other:
        return False
    if one.casefold() != other.casefold():
        return bool(_CODE_OF_DIGITS.fullmatch(one) and _CODE_OF_DIGITS.fullmatch(other))
    key = value_key(one)
    if key != one.casefold() or any(key in words and all(word in keys for word in words) for words in _SHORT_WORDS):
        return False
    # Case tells symbols apart (Co and CO, a and A, mSv and MSv) and random ids, but not words (Good, GOOD, iPhone).
    n_letters = sum(letter.lower() != letter.upper() for letter in one)
    if n_letters == 2 and one.lower() in (one, other) and not _has_odd_case(one + " " + other):  # UK, Uk and uk
        return False
    n_odd = _has_odd_case(one) + _has_odd_case(other)
    return n_letters <= 2 or n_odd == 2 or (n_odd == 1 and n_letters <= 4)


def _has_odd_case(spelling: str) -> bool:
    words = re.findall(r"[^\W_]+", spelling)
    return any(word not in (word.lower(), word.upper(), word.capitalize()) for word in words)


def _with_point(spelling: str) -> str:
    return re.sub(r"^(\d+),(\d\d?|\d{4,})$", r"\1.\2", spelling)


def question_values(column: Column, numbers: np.ndarray, where: Callable[[int], str], may_refuse: bool) -> None:
    """A placeholder or a misspelt value would be a class or a group of its own, and most likely the worst.

    `numbers` holds each of the column's values as a number, or NaN.
    """
    values, sizes = column.values, np.bincount(column.codes)

    def named(code: int) -> str:
        return f"{where(int((column.codes == code).argmax()))}: {column.name!r} is {values[code]!r}"

    doubts, twins = dict(_placeholders(values, numbers)), _marked_twins(values, sizes)
    for code, twin in islice(twins.items(), _MOST_NAMED):
        # Among a few values, <=50K and <=50K. would quietly be two classes. Among many, such a pair is to be expected.
        if may_refuse and len(values) <= MOST_JOINT_VALUES:
            raise UserError(
                f"{named(code)}, which is ambiguous: it differs from {values[twin]!r} only in punctuation or in the "
                "width of its letters. If they are one, spell them alike or use label_map. If not, rename one."
            )
        doubts[code] = f"and {values[twin]!r} in {sizes[twin]}. They differ only in punctuation, but count as two."
    words = [code for code, value in enumerate(values) if not re.search(r"\d", value) and code not in twins]
    for code in words if len(words) <= _MOST_VALUES_COMPARED else ():
        common = {values[c].casefold(): c for c in words if sizes[c] >= _TYPO_RARITY * sizes[code]}
        for twin in map(common.__getitem__, get_close_matches(values[code].casefold(), common, n=1, cutoff=0.74)):
            doubts.setdefault(code, f"and {values[twin]!r} in {sizes[twin]}. Correct it if it is a typo.")
    for code, doubt in doubts.items():
        log.warning("%s in %d row(s), %s", named(code), sizes[code], doubt)
    if len(numbers) > 2 and ((numbers >= 0) & (numbers <= 1)).all():
        log.warning(
            "%r holds %d numbers from 0 to 1 (%s), and each counts as a value of its own. If they are shares of "
            "raters, cut them at a threshold: threshold=0.5 (in an audit, --threshold 0.5) makes 0.5 or more a 1.",
            *(column.name, len(numbers), listing(column.values, 4)),
        )


def _placeholders(values: Sequence[str], numbers: np.ndarray) -> Iterator[tuple[int, str]]:
    is_a_sign = sorted(numbers.tolist()) == [-1, 1]
    for code, value in enumerate(values):
        if value.casefold() in MISSING_AMONG_NUMBERS:
            yield code, "which counts as a value. If it means missing, empty those cells."
        elif value in _CODES_FOR_UNKNOWN and (numbers < 0).sum() == 1 and not is_a_sign:
            remedy = "If so, empty those cells and add missing=drop (in an audit, --missing drop)."
            yield code, f"which counts as a value, but often means 'no label'. {remedy}"


def _marked_twins(values: Sequence[str], sizes: np.ndarray) -> dict[int, int]:
    """For each value that is a commoner one but for marks, that one."""
    commonest: dict[str, int] = {}
    twins = {}
    for code in np.argsort(-sizes, kind="stable").tolist():
        bare = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", values[code]).casefold())
        if bare and commonest.setdefault(bare, code) != code:
            twins[code] = commonest[bare]
    return twins


def truth_as_numbers(cells: pd.Series) -> pd.Series:
    return cells.str.lower().replace(_TRUTH)


def ambiguous_number(cells: pd.Series, separator: str) -> str | None:
    """The first number such as 1,200 or 1.200 whose mark may set off thousands as well as decimals."""
    has_comma, has_point = (cells.str.contains(mark, regex=False).to_numpy(bool) for mark in ",.")
    if separator == ",":
        has_comma = np.zeros_like(has_comma)  # here a comma never marks decimals, so such a cell is no number
    for marked, other, mark in ((has_comma, has_point, ","), (has_point, has_comma, ".")):
        shape = rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}"
        # The first rows settle most columns.
        if not marked.any() or not all(cells.iloc[:n][marked[:n]].str.fullmatch(shape).all() for n in (100, None)):
            continue
        # A program that writes 1.200 for 1.2 also writes 950.000 for 950.
        is_uneven = not marked.all() and cells[marked].str.endswith("0").any()
        if is_uneven or other.any() or (mark == "," and separator != ";"):
            return cells[marked].iloc[0]
    return None


def are_vectors(cells: pd.Series) -> bool:
    """Whether every cell is a list of numbers, as JSON, Parquet or NumPy spells one."""
    return bool(cells.str.fullmatch(r"[\[(](?:[\s\d,.eE+\-\[\]]|NaN|nan|null)*\d(?:[\s,.\]]|NaN|nan|null)*[\])]").all())
