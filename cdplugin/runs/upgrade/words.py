"""How format 1 split texts into words, and how its editors changed them. A run resumes only with the same edits."""

import re
from collections.abc import Iterable, Sequence

from cdplugin.core.options import TOGGLE
from cdplugin.core.rows import Column
from cdplugin.data.words import spans_of
from cdplugin.editors.base import Editor
from cdplugin.editors.simple import WordToggle
from cdplugin.editors.swap import Changes, Swap, in_case_of
from cdplugin.editors.term_lists import AFTER_A_PHRASE
from cdplugin.editors.term_swap import IdentitySwap, NameSwap, TermSwap
from cdplugin.editors.word_swap import WordList

BAG_OF_WORDS_PATTERN = r"[\p{L}\p{N}_]+|[!?]"
ATTRIBUTE_WORDS_PATTERN = r"[^\W\p{Han}]+(?:['’][^\W\p{Han}]+)*|[^\s,:]"

_GENDER_PAIRS = """
he:she him:her his:her himself:herself man:woman men:women boy:girl boys:girls male:female males:females
father:mother fathers:mothers dad:mom dads:moms daddy:mommy son:daughter sons:daughters brother:sister
brothers:sisters husband:wife husbands:wives boyfriend:girlfriend boyfriends:girlfriends uncle:aunt
uncles:aunts nephew:niece nephews:nieces grandfather:grandmother grandpa:grandma grandson:granddaughter
gentleman:lady gentlemen:ladies sir:madam mr:ms king:queen kings:queens prince:princess waiter:waitress
waiters:waitresses actor:actress actors:actresses businessman:businesswoman chairman:chairwoman
spokesman:spokeswoman his:hers
"""
_FIXED_PHRASES = """north america,south america,latin america,central america,north american,south american,\
latin american,central american,captain america,new mexico,french fries,french press,french door,french doors,\
french toast,german shepherd,egg whites,deep blacks,blacks and whites"""
_NEXT_WORD = re.compile(r"\s+[\"“$]?([\w-]+)")
_ARTICLE = re.compile(r"(?<![\w'’-])(an?)(\s+[\"“'‘]?)\Z", re.IGNORECASE)


def former_editor(name: str, contexts: Sequence[str]) -> Editor | None:
    """What `editor=name` meant for these values of the attribute, or None if it still means that."""
    kind, _, argument = name.partition(":")
    if argument and kind == "words":
        return _Words.build(argument, Column.without_rows("z", contexts))
    if argument and kind == TOGGLE:
        return _Toggle(argument)
    if name == "gender":
        return _Gender([pair.split(":") for pair in _GENDER_PAIRS.split()])
    return _Names(contexts) if name == "names" else _Identity(contexts) if name == "identity" else None


class _Swap(Swap):
    """Swaps a word wherever it stands, even in an address or a name."""

    _corrects_articles = False

    @staticmethod
    def _finder(phrases: Iterable[str]) -> re.Pattern[str]:
        longest_first = sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase))
        return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.IGNORECASE)

    def _matches(self, x: str) -> list[re.Match[str]]:
        return list(self._pattern.finditer(x))

    def _rewritten(self, x: str, changes: Changes) -> str:
        pieces, done = [], 0
        for match, word in changes:
            before = x[done : match.start()]
            if self._corrects_articles and (article := _ARTICLE.search(before, max(0, len(before) - 30))):
                ending = "N" if word.isupper() and article[1].isupper() else "n"
                before = before[: article.start() + 1] + (ending if word[0].lower() in "aeiou" else "") + article[2]
            pieces += [before, word]
            done = match.end()
        return "".join([*pieces, x[done:]])


class _Words(_Swap, WordList):
    """Is never in doubt."""

    def _ways(self, x: str, matches: list[re.Match[str]], assumed: int, target: int) -> list[Changes | None]:
        words = [(m, self._word(m, self._swaps[assumed, target].get(m[0].lower(), m[0]))) for m in matches]
        return [[(m, in_case_of(m[0], word) if m[0].lower() != m[0].upper() else word.lower()) for m, word in words]]

    def _word(self, match: re.Match[str], listed: str) -> str:
        return listed


class _Gender(_Words):
    """The next word alone decides between him and his, and between her and hers."""

    def _word(self, match: re.Match[str], listed: str) -> str:
        after = _NEXT_WORD.match(match.string, match.end())
        owns = after is not None and after[1].lower() not in AFTER_A_PHRASE.split()
        return {"her": "his" if owns else "him", "his": "her" if owns else "hers"}.get(match[0].lower(), listed)


class _Toggle(WordToggle):
    """Always leaves a space."""

    def edit(self, x: str, target: int) -> str:
        if target == 1:
            return x if self.context_of(x) else f"{x} {self._phrase}"
        while spans := spans_of(self._phrase, x, ATTRIBUTE_WORDS_PATTERN):
            x = f"{x[: spans[0][0]].rstrip()} {x[spans[0][1] :].lstrip()}".strip()
        return x

    def context_of(self, x: str) -> int:
        return int(bool(spans_of(self._phrase, x, ATTRIBUTE_WORDS_PATTERN)))


class _Names(_Swap, NameSwap):
    """Takes every listed word for a person's name, and swaps it for the one in its own column."""

    _FIXED, _corrects_articles = "", True
    _read, _words = TermSwap._read, TermSwap._words


class _Identity(_Swap, IdentitySwap):
    """Leaves only a few fixed phrases alone."""

    _FIXED, _corrects_articles = _FIXED_PHRASES, True
    _read, _words = IdentitySwap._in_its_form, TermSwap._words
