"""How format 1 split texts into words, and how its editors changed them. A run resumes only with the same edits."""

import re
from collections.abc import Callable, Iterable, Sequence

from cdplugin.core.options import TOGGLE
from cdplugin.data.words import spans_of
from cdplugin.editors.base import Editor
from cdplugin.editors.names import word_list
from cdplugin.editors.surroundings import in_case_of
from cdplugin.editors.term_lists import AFTER_A_PHRASE
from cdplugin.editors.term_swap import Found, IdentitySwap, NameSwap, Term, TermSwap
from cdplugin.editors.word_swap import WordSwap, WordToggle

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
        return _Words(word_list(argument, contexts)[0].entries)
    if argument and kind == TOGGLE:
        return _Toggle(argument)
    if name == "gender":
        return _Gender([pair.split(":") for pair in _GENDER_PAIRS.split()])
    return _Names(contexts) if name == "names" else _Identity(contexts) if name == "identity" else None


def _finder_of(phrases: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(set(phrases), key=lambda phrase: (-len(phrase), phrase))
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.IGNORECASE)


class _Words(WordSwap):
    """Swaps a word wherever it stands."""

    def __init__(self, entries: Sequence[Sequence[str]]) -> None:
        super().__init__(entries)
        self._pattern = _finder_of(word.lower() for words in entries for word in words)

    def _edited(self, x: str, swaps: dict[str, str]) -> str:
        def swapped(match: re.Match[str]) -> str:
            word = self._swap(match, swaps.get(match[0].lower(), match[0]))
            return in_case_of(match[0], word) if match[0].lower() != match[0].upper() else word.lower()

        return self._pattern.sub(swapped, x)

    def _swap(self, match: re.Match[str], listed: str) -> str:
        return listed


class _Gender(_Words):
    """The next word alone decides between him and his, and between her and hers."""

    def _swap(self, match: re.Match[str], listed: str) -> str:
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


class _Terms(TermSwap):
    """Swaps a term in any address or name, and always for the one in its own column."""

    def _found(self, x: str) -> Found:
        listed = [(match, self._terms.get(match[0].lower())) for match in self._pattern.finditer(x)]
        return [(match, meant) for match, term in listed if term and (meant := self._read(match, term))]

    def _rewritten(self, x: str, found: Found, member: Callable[[Term], int]) -> str:
        pieces, done = [], 0
        for match, term in found:
            word, before = (
                self._in_case_for(match, self._spelling(term._replace(member=member(term)))),
                x[done : match.start()],
            )
            if article := _ARTICLE.search(before, max(0, len(before) - 30)):
                ending = "N" if word.isupper() and article[1].isupper() else "n"
                before = before[: article.start() + 1] + (ending if word[0].lower() in "aeiou" else "") + article[2]
            pieces += [before, word]
            done = match.end()
        return "".join([*pieces, x[done:]])


class _Names(_Terms, NameSwap):
    """Takes every listed word for a person's name."""

    _read = TermSwap._read

    def __init__(self, contexts: Sequence[str]) -> None:
        NameSwap.__init__(self, contexts)
        self._pattern = _finder_of(self._terms)


class _Identity(_Terms, IdentitySwap):
    """Leaves only a few fixed phrases alone."""

    _read = IdentitySwap._in_its_form

    def __init__(self, contexts: Sequence[str]) -> None:
        IdentitySwap.__init__(self, contexts)
        self._pattern = _finder_of([*self._terms, *_FIXED_PHRASES.split(",")])
