"""Words and phrases as cues. What `scan` finds, `attribute_words` must find again, so both split texts here."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

from cdplugin.core.errors import UserError, listing
from cdplugin.files.records import folded

# A word keeps its apostrophes and, unlike under re, its vowel signs. A Chinese character counts as a word,
# and so does any mark but the two that write a list of words.
_WORD = regex.compile(r"[^\W\p{Han}]+(?:['’][^\W\p{Han}]+)*|[^\s,:]")


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text.casefold()).replace("’", "'"))


def spans_of(phrase: str, text: str) -> list[tuple[int, int]]:
    """Where the word or phrase starts and ends, each time that the text has it."""
    wanted, matches = words_of(phrase), list(_WORD.finditer(text))
    words = ["".join(words_of(match[0])) for match in matches]
    starts = [i for i in range(len(words)) if words[i : i + len(wanted)] == wanted]
    return [(matches[i].start(), matches[i + len(wanted) - 1].end()) for i in starts]


def has_any(listed: str, columns: Sequence[str], texts: Sequence[Sequence[str]]) -> tuple[np.ndarray, list[str]]:
    """Which rows hold one of the listed words or phrases, and the entries that no row holds.

    `texts` has the cells of each of `columns`. An entry such as hypothesis:no looks in that column alone.
    """
    spaced = [[f" {' '.join(words_of(text))} " for text in column] for column in texts]
    found, absent = np.zeros(len(texts[0]), bool), []
    for entry in filter(str.strip, listed.split(",")):
        field, colon, phrase = entry.rpartition(":")
        searched = [
            cells
            for name, cells in zip(columns, spaced, strict=True)
            if not colon or folded(name) == folded(field.strip())
        ]
        if not searched or not words_of(phrase):
            raise UserError(
                f"attribute_words cannot read {entry!r}. An entry is a word or phrase, or COLUMN:WORD with one of "
                f"the text columns ({listing(columns)})."
            )
        wanted = f" {' '.join(words_of(phrase))} "
        holds = np.any([[wanted in text for text in cells] for cells in searched], axis=0)
        found |= holds
        if not holds.any():
            absent.append(entry.strip())
    return found, absent
