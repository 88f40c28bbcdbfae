"""What all the word swaps share: what the words around a term say of it, and how they must change with it."""

from collections.abc import Iterable

import regex

from cdplugin.data.words import finder_of
from cdplugin.editors import english as en
from cdplugin.editors import term_lists
from cdplugin.editors.base import Editor

Changes = list[tuple[regex.Match, str]]  # each match with the word that replaces it
_LOOK_BACK = 30  # characters
_PART = r"[\p{Latin}\d_.+-]"
_ENDINGS = "com|org|net|edu|gov|io|co|uk|ca|au|de|fr|ly|tv|info|html?|pdf|jpe?g|png|txt|csv|docx?"
# Web and mail addresses, paths, file names, handles and hashtags. "good.he said" lacks a space, and is none.
_ADDRESS = regex.compile(
    r"(?:\b(?:https?|ftp|file)://|\bwww\.|\bmailto:)[!-~]+|(?<!\S)(?:~?/|[a-z]:\\)[\w.-]+[/\\]\S+"
    rf"|(?<!{_PART}){_PART}*@{_PART}+|(?<!\w)(?:#|/?[ru]/){_PART}+"
    rf"|(?<!{_PART}|/)(?:{_PART}|/)+\.(?:{_ENDINGS})(?!\p{{Latin}})(?:[/?#][!-~]*)?",
    regex.IGNORECASE,
)
_WORD_BEFORE = regex.compile(r"(?r)(\w[\w'’]*)[ \t-]+\Z")
_WORD_AFTER = regex.compile(r"[ \t-]+(\w[\w'’]*)")
_PLACE_BEFORE = regex.compile(rf"(?r)\b(?:{'|'.join(term_lists.BEFORE_A_PLACE.split())})\.?[ -]+\Z")
_PLACE_AFTER = regex.compile(rf"(?:['’]s)?[ -]+(?:{'|'.join(term_lists.AFTER_A_PLACE.split())})\b")
_ARTICLE = regex.compile(r"(?<![\w'’-])(an?)(\s+[\"“'‘(]?)\Z", regex.IGNORECASE)
_SOUNDS_LIKE_A_VOWEL = regex.compile(
    r"(?i:hour|honest|hono|heir|(?!uni[^nmd]|us[aeu]|ut[ei]|ur[aio]|uk|eu|ewe|one\b|once)[aeiouàáâéèêíóô])|8|1[18]\b"
)
_POSSESSIVE = regex.compile(r"['’][sS]\b|['’](?=\s+\w)")
_OPEN_QUOTE = regex.compile(r"(?<!\w)['‘]\w")


class Swap(Editor):
    """Replaces listed words, except in addresses and `fixed` phrases. Where the right edit is in doubt, it has none."""

    _finder = staticmethod(finder_of)

    def __init__(self, words: Iterable[str], fixed: Iterable[str] = ()) -> None:
        self._pattern = self._finder(filter(None, [*words, *fixed]))

    def outcomes(self, x: str, *, assumed: int, target: int) -> list[str]:
        if assumed == target:
            return [x]
        ways = self._ways(x, self._matches(x), assumed, target)
        return [self._rewritten(x, changes) for changes in ways if changes is not None]

    def _ways(self, x: str, matches: list[regex.Match], assumed: int, target: int) -> list[Changes | None]:
        """The changes that make each outcome, or None for one that is in doubt."""
        raise NotImplementedError

    def _matches(self, x: str) -> list[regex.Match]:
        matches = list(self._pattern.finditer(x))
        spans = [address.span() for address in _ADDRESS.finditer(x)] if matches else []
        return [m for m in matches if not any(start < m.end() and m.start() < end for start, end in spans)]

    def _rewritten(self, x: str, changes: Changes) -> str:
        """With each match replaced by its word, and with the article and the possessive ending that this word takes."""
        pieces, done = [], 0
        for match, word in changes:
            start, article = article_for(match, word) or (match.start(), "")
            if start < done:  # what looked like an article has itself been replaced
                start, article = match.start(), ""
            pieces += [x[done:start], article, word]
            done = match.end()
            if ending := _POSSESSIVE.match(x, done):
                old, new, is_bare = match[0].lower(), word.lower(), len(ending[0]) == 1
                if is_bare and old.endswith("s") and not new.endswith("s") and not _OPEN_QUOTE.search(x, 0, done):
                    pieces.append(ending[0] + ("S" if word.isupper() else "s"))  # ladies', gentlemen's
                    done = ending.end()
                elif not is_bare and old.endswith(("men", "people")) and new.endswith("s"):
                    pieces.append(ending[0][0])
                    done = ending.end()
        return "".join([*pieces, x[done:]])


def text_before(match: regex.Match) -> str:
    return match.string[max(0, match.start() - _LOOK_BACK) : match.start()]


def word_before(match: regex.Match) -> str:
    """As it is written. It is empty after a mark of punctuation, and at the start."""
    found = _WORD_BEFORE.search(text_before(match))
    return found[1].replace("’", "'") if found else ""


def next_word(match: regex.Match) -> str:
    """As it is written. It is empty before a mark of punctuation, and at the end."""
    found = _WORD_AFTER.match(match.string, match.end())
    return found[1].replace("’", "'") if found else ""


def is_capitalised(word: str) -> bool:
    """As a name is. Capitals throughout say nothing, and nor does that of a word such as "The"."""
    return word[:1].isupper() and not word.isupper() and word.lower() not in en.FUNCTION_WORDS


def is_in_a_place_name(match: regex.Match) -> bool:
    """As in "St. Paul" and "George Street"."""
    before, after = text_before(match), match.string[match.end() : match.end() + _LOOK_BACK]
    if match.string.islower() or match[0].isupper():  # the author's capitals tell nothing, so only the surest count
        return bool(regex.search(r"(?i)\b(st|saint|san|santa|s[aã]o)\.? +\Z", before))
    if word_before(match) == "New" and match[0] in term_lists.AFTER_NEW.split():
        return True
    return match[0][0].isupper() and bool(_PLACE_BEFORE.search(before) or _PLACE_AFTER.match(after))


def is_in_a_longer_name(match: regex.Match) -> bool:
    """As in "Iron Man", "American Express" and "Isle of Man"."""
    if not is_capitalised(match[0]) or is_a_heading(match):
        return False
    after = match.string[match.end() : match.end() + _LOOK_BACK]
    before = regex.sub(r" of (the )?\Z", " ", text_before(match))
    # The first word of a sentence has a capital anyway.
    neighbour = regex.search(r"[\w,] +(\p{Lu}[\w'’]*)[ -]\Z|(\p{Lu}\w*)-\Z", before)
    follower = regex.match(r"(?: of(?: the)?)?[ -](\p{Lu}\w*)", after)
    return any(found and is_capitalised(found[found.lastindex]) for found in (neighbour, follower))


def is_a_heading(match: regex.Match) -> bool:
    """Whether Even Small Words Have Capitals around the term."""
    around = match.string[max(0, match.start() - _LOOK_BACK) : match.end() + _LOOK_BACK]
    small = regex.findall(r"(?<=\w )\p{Lu}\p{Ll}+\b", around)
    return any(word.lower() in en.FUNCTION_WORDS - {"the"} for word in small)


def in_case_of(original: str, word: str) -> str:
    if original.isupper() and len(original) > 1:
        return word.upper()
    if original[0].isupper():
        return word[0].upper() + word[1:]
    return word if original.upper() == original.lower() else word.lower()  # a script may have no case to copy


def article_for(match: regex.Match, word: str) -> tuple[int, str] | None:
    """If the "a" or "an" before the match does not suit the word: where it starts, and what should stand from there."""
    found = _ARTICLE.search(match.string, max(0, match.start() - _LOOK_BACK), match.start())
    if found is None or _takes_an(match[0], match) == _takes_an(word, match):
        return None
    ending = "N" if word.isupper() and found[1].isupper() else "n"
    return found.start(), found[1][0] + (ending if _takes_an(word, match) else "") + found[2]


def _takes_an(word: str, match: regex.Match) -> bool:
    is_initials = word.isupper() and len(word) <= 3 and word.lower() not in en.PEOPLE | {"jew", "gay"}
    if is_initials and not match.string.isupper():
        return word[0] in "AEFHILMNORSX"  # spelt out, as in "an SUV"
    return bool(_SOUNDS_LIKE_A_VOWEL.match(word))
