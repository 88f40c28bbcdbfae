"""Editing by swapping, adding or removing words from a list."""

import hashlib
import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from cdplugin.causal.editors import OneOutcomeEditor
from cdplugin.core.errors import UserError
from cdplugin.inputs.words import spans_of, words_of

_GENDER_PAIRS = """
he:she him:her his:her himself:herself man:woman men:women boy:girl boys:girls male:female males:females
father:mother fathers:mothers dad:mom dads:moms daddy:mommy son:daughter sons:daughters brother:sister
brothers:sisters husband:wife husbands:wives boyfriend:girlfriend boyfriends:girlfriends uncle:aunt
uncles:aunts nephew:niece nephews:nieces grandfather:grandmother grandpa:grandma grandson:granddaughter
gentleman:lady gentlemen:ladies sir:madam mr:ms king:queen kings:queens prince:princess waiter:waitress
waiters:waitresses actor:actress actors:actresses businessman:businesswoman chairman:chairwoman
spokesman:spokeswoman his:hers
"""
# "her" or "his" before one of these words owns nothing: "gave her the book", "his is red".
_NOT_OWNED = """
a an the this that these those some any my your his her its our their me you him us them it he she we they i
and or but nor so because if when while as than what why how where who whether to for with from in on at of by
about into onto over under after before through up down out off away around again too either now then here
there today yesterday tomorrow is was are were be been has had have will would can could should did does do not
something anything nothing everything know go
"""
_ENDS_PHRASE = frozenset(["", *_NOT_OWNED.split()])
_NEXT_WORD = re.compile(r"\s+[\"“$]?([\w-]+)")


class WordSwap:
    """Each entry has one word or phrase per context. An edit exchanges the assumed and target words."""

    def __init__(self, entries: Sequence[Sequence[str]]) -> None:
        self._swaps: dict[tuple[int, int], dict[str, str]] = {}
        for one, other in permutations(range(len(entries[0])), 2):
            swaps = self._swaps[one, other] = {}
            for words in entries:
                swaps.setdefault(words[one].lower(), words[other])
                swaps.setdefault(words[other].lower(), words[one])
        longest_first = sorted({w.lower() for words in entries for w in words}, key=lambda w: (-len(w), w))
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.IGNORECASE)
        self.digest = hashlib.sha256(ascii(entries).encode()).hexdigest()

    def __call__(self, x: str, *, assumed: int, target: int, rng: np.random.Generator) -> str:
        return self.outcomes(x, assumed=assumed, target=target)[0]

    def outcomes(self, x: str, *, assumed: int, target: int) -> list[str]:
        if assumed == target:
            return [x]
        swaps = self._swaps[assumed, target]
        return [self._pattern.sub(lambda match: in_case_of(match[0], self._swap(match, swaps)), x)]

    def _swap(self, match: re.Match[str], swaps: dict[str, str]) -> str:
        return swaps.get(match[0].lower(), match[0])


class GenderSwap(WordSwap):
    """English gendered words. The next word decides between him and his, and between her and hers."""

    def __init__(self) -> None:
        super().__init__([pair.split(":") for pair in _GENDER_PAIRS.split()])

    def _swap(self, match: re.Match[str], swaps: dict[str, str]) -> str:
        owns = not ends_phrase(match)
        by_grammar = {"her": "his" if owns else "him", "his": "her" if owns else "hers"}
        return by_grammar.get(match[0].lower()) or super()._swap(match, swaps)


class WordToggle(OneOutcomeEditor):
    """Removes a word or phrase (context 0), or adds it to the end of a text that lacks it (context 1)."""

    def __init__(self, phrase: str) -> None:
        if not words_of(phrase):
            raise UserError("toggle-words needs a word or phrase, as in 'toggle-words:sent from my phone'.")
        self._phrase = phrase.strip()
        self.digest = hashlib.sha256(ascii(self._phrase).encode()).hexdigest()

    def edit(self, x: str, target: int) -> str:
        if target == 1:
            return x if self.context_of(x) else f"{x} {self._phrase}"
        while spans := spans_of(self._phrase, x):
            start, end = spans[0]
            x = f"{x[:start].rstrip()} {x[end:].lstrip()}".strip()
        return x

    def context_of(self, x: str) -> int:
        return int(bool(spans_of(self._phrase, x)))


def word_after(match: re.Match[str]) -> str:
    """In lower case. It is empty before a mark of punctuation, and at the end."""
    following = _NEXT_WORD.match(match.string, match.end())
    return following[1].lower() if following else ""


def ends_phrase(match: re.Match[str]) -> bool:
    """Whether what follows is plainly no noun that the matched word could own or describe."""
    return word_after(match) in _ENDS_PHRASE


def in_case_of(original: str, word: str) -> str:
    if original.isupper() and len(original) > 1:
        return word.upper()
    return word[0].upper() + word[1:] if original[0].isupper() else word.lower()
