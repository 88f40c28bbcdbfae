"""What a word is, for every model, editor and command that splits a text.

The patterns are for the `regex` module. Their users agree on the words, and differ in the punctuation that they count.
"""

import logging
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce

import numpy as np
import regex

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.spellings import folded

# Where a script has no spaces, only a dictionary could find the words, so each character stands for one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\p{Line_Break=SA}"  # the last is Thai, Lao, Khmer and Myanmar
_CHARACTER = rf"[{_UNSPACED}][\p{{M}}\u0e33\u0eb3\uff9e\uff9f]*"
_PICTURE = r"\p{Extended_Pictographic}"
# A flag, a keycap, or pictures with their skin tones, tags and joiners. A last U+FE0F only asks for colour.
_EMOJI = (
    r"\p{Regional_Indicator}{2}|[0-9#*]\ufe0f?\u20e3|"
    rf"{_PICTURE}(?:\ufe0f?(?:[\p{{Emoji_Modifier}}\U000e0020-\U000e007f]|\u200d{_PICTURE}))*"
)
_LETTER = rf"[^\W{_UNSPACED}{_PICTURE}]"  # unlike under re, a vowel sign is one


def _words(marks: str, ending: str = "") -> str:
    return rf"(?![\s\p{{M}}\p{{Cf}}])(?:{_EMOJI}|{_LETTER}+{ending}|{_CHARACTER}|{marks})"


def _with_pairs(words: str) -> str:
    """`findall` also gives each two neighbours in a script without spaces, since a bag forgets their order."""
    return rf"(?|(?=((?:{_CHARACTER}){{2}}))|({words}))"


# For models. Smileys, symbols and the marks of a question or an exclamation count.
BAG_PATTERN = _with_pairs(_words(r"[:;]-?[()]|[\p{S}\p{No}#%&*@!?¡¿؟！？]"))
# For probes of the attribute, which any mark may give away.
PROBE_PATTERN = _with_pairs(_words(r"\S"))
# For cues that a user names. Apostrophes stay in their word, and any mark counts but the two that write a list of cues.
CUE_PATTERN = _words(r"[^,:]", ending=rf"(?:['’]{_LETTER}+)*")

log = logging.getLogger(__name__)
_compiled = cache(regex.compile)
_SEAM = regex.compile(rf"(?=[{_UNSPACED}])(?!\p{{M}})(?<={_CHARACTER})")  # where no space would stand


def words_of(text: str, pattern: str = CUE_PATTERN) -> list[str]:
    return _compiled(pattern).findall(unicodedata.normalize("NFC", text.casefold()).replace("’", "'"))


def joined(*pieces: str) -> str:
    """With spaces between them, where the script has spaces."""
    return reduce(
        lambda left, right: left + right if _SEAM.match(left + right, len(left)) else f"{left} {right}", pieces
    )


def length_of(text: str) -> int:
    """In words. A mark counts only if it stands alone."""
    return len(text.split()) + len(_SEAM.findall(text))


def bare_words(text: str) -> list[str]:
    """What stands between spaces, without punctuation, so that "well-made," is one word."""
    return _SEAM.sub(" ", _compiled(r"\p{P}+").sub("", text.casefold())).split()


def finder_of(phrases: Iterable[str]) -> regex.Pattern:
    """Matches the phrases as whole words in any letter case, the longest first."""
    either = "|".join(map(regex.escape, sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase))))
    start = rf"(?:(?<!{_LETTER})|(?=[{_UNSPACED}{_PICTURE}])|(?<=\ufe0f))(?<!\u200d)"
    end = rf"(?:(?!{_LETTER})|(?<={_CHARACTER}|{_PICTURE}\ufe0f?))"
    end += r"(?!\ufe0f?[\u200d\p{Emoji_Modifier}]|(?!\ufe0f)\p{M})"  # what would make it another character
    return regex.compile(f"{start}(?:{either}){end}", regex.IGNORECASE)


def spans_of(phrase: str, text: str, pattern: str = CUE_PATTERN) -> list[tuple[int, int]]:
    """Where the word or phrase starts and ends, each time that the text has it."""
    wanted, matches = words_of(phrase, pattern), list(_compiled(pattern).finditer(text))
    words = ["".join(words_of(match[0], pattern)) for match in matches]
    starts = [i for i in range(len(words)) if words[i : i + len(wanted)] == wanted]
    return [(matches[i].start(), matches[i + len(wanted) - 1].end()) for i in starts]


def has_any(
    listed: str, columns: Sequence[str], texts: Sequence[Sequence[str]], pattern: str = CUE_PATTERN
) -> tuple[np.ndarray, list[str]]:
    """Which rows hold one of the listed words or phrases, and the entries that no row holds.

    `texts` has the cells of each of `columns`. An entry such as hypothesis:no looks in that column alone.
    """
    spaced = [[f" {' '.join(words_of(text, pattern))} " for text in column] for column in texts]
    found, absent = np.zeros(len(texts[0]), bool), []
    prefixes = "|".join(rf"\s*{regex.escape(name)}\s*:" for name in columns)  # a column's name may hold commas
    for entry in filter(str.strip, regex.findall(f"(?:{prefixes})?[^,]*", listed, regex.IGNORECASE)):
        field, colon, phrase = entry.rpartition(":")
        searched = [
            cells
            for name, cells in zip(columns, spaced, strict=True)
            if not colon or folded(name) == folded(field.strip())
        ]
        if not searched or not words_of(phrase, pattern):
            raise UserError(
                f"attribute_words cannot read {entry!r}. An entry is a word or phrase, or COLUMN:WORD with one of "
                f"the text columns ({listing(columns)})."
            )
        wanted = f" {' '.join(words_of(phrase, pattern))} "
        holds = np.any([[wanted in text for text in cells] for cells in searched], axis=0)
        found |= holds
        if not holds.any():
            absent.append(entry.strip())
    return found, absent


def words_column(
    listed: str, columns: Sequence[str], texts_of: Callable[[str], Sequence[str]], pattern: str = CUE_PATTERN
) -> Column:
    """The attribute that attribute_words gives. `columns` are those of the texts, if the inputs are texts."""
    if not columns:
        raise UserError("attribute_words looks for words in texts, so it needs text=COLUMN (in audit, --text).")
    found, absent = has_any(listed, columns, list(map(texts_of, columns)), pattern)
    if found.all() or not found.any():
        raise UserError(
            f"{'Every' if found.any() else 'No'} row has one of attribute_words={listed}, so they tell no rows apart. "
            "They are matched as whole words, in any letter case."
        )
    if absent:
        log.warning("attribute_words lists %s, which no row has.", listing(absent))
    log.info("%d of %d rows have one of attribute_words.", found.sum(), len(found))
    return Column("has_words", ("no", "yes"), found.astype(np.int64))
