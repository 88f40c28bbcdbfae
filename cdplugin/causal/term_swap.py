"""The `names` and `identity` editors. The text says which context it is in, by the terms that it holds."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cdplugin.causal import term_lists
from cdplugin.causal.word_swap import ends_phrase, in_case_of, word_after

Member = list[list[str]]  # its forms, each with its spellings
_ADJECTIVE, _ONE_PERSON, _SEVERAL_PEOPLE = range(3)
_ARTICLE = re.compile(r"(?<![\w'’-])(an?)(\s+[\"“'‘]?)\Z", re.IGNORECASE)
_SENTENCE_START = re.compile(r"(\A|[.!?\n])\W*\Z")
_LOOK_BACK = 30  # characters
log = logging.getLogger(__name__)


class Term(NamedTuple):
    """Where a word stands in the lists."""

    family: int
    member: int
    form: int


class TermSwap:
    """Replaces each listed term with the same form of another member of its family.

    If `contexts`, an attribute's values, all name members of one family, an edit exchanges the assumed member and the
    target. Otherwise an edit to another context is one of the text's `variants`.
    """

    def __init__(self, families: Sequence[str], contexts: Sequence[str], skipped: Sequence[str] = ()) -> None:
        self._families = [_members(family) for family in families]
        self._terms: dict[str, Term] = {}
        self._as_listed: set[str] = set()
        for number, family in enumerate(self._families):
            for member, forms in enumerate(family):
                for form, spellings in enumerate(forms):
                    self._as_listed.update(spellings)
                    for spelling in spellings:
                        self._terms.setdefault(spelling.lower(), Term(number, member, form))
        longest_first = sorted({*self._terms, *skipped}, key=lambda words: (-len(words), words))
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)", re.IGNORECASE)
        self._named = self._members_named([context.lower().replace("_", " ") for context in contexts])
        if contexts and self._named is None:
            log.info("The attribute's values are not the editor's own groups, so an edit writes any other group.")
        self.digest = hashlib.sha256(ascii((families, self._named)).encode()).hexdigest()

    def __call__(self, x: str, *, assumed: int, target: int, rng: np.random.Generator) -> str:
        outcomes = self.outcomes(x, assumed=assumed, target=target)
        return outcomes[rng.integers(len(outcomes))]

    def outcomes(self, x: str, *, assumed: int, target: int) -> list[str]:
        if assumed == target:
            return [x]
        if self._named is None:
            return self.variants(x) or [x]
        families, members = self._named
        exchange = {members[assumed]: members[target], members[target]: members[assumed]}
        found = [(match, term) for match, term in self._found(x) if term.family in families and term.member in exchange]
        return [self._rewritten(x, found, lambda term: exchange[term.member])]

    def variants(self, x: str) -> list[str]:
        """One for each other member. All terms move along their lists together, so two groups stay two."""
        found = self._found(x)
        n_steps = max((len(self._families[term.family]) - 1 for _, term in found), default=0)

        def moved(step: int) -> Callable[[Term], int]:
            def member(term: Term) -> int:
                size = len(self._families[term.family])
                return (term.member + 1 + step % (size - 1)) % size

            return member

        return [self._rewritten(x, found, moved(step)) for step in range(n_steps)]

    def _members_named(self, contexts: list[str]) -> tuple[list[int], list[int]] | None:
        """The families in which the contexts are members, and each one's place there."""
        raise NotImplementedError

    def _read(self, match: re.Match[str], term: Term) -> Term | None:
        """What the word means where it stands, if that is anything to swap."""
        return term

    def _found(self, x: str) -> list[tuple[re.Match[str], Term]]:
        listed = [(match, self._terms.get(match[0].lower())) for match in self._pattern.finditer(x)]
        return [(match, meant) for match, term in listed if term and (meant := self._read(match, term))]

    def _rewritten(self, x: str, found: list[tuple[re.Match[str], Term]], member: Callable[[Term], int]) -> str:
        pieces, done = [], 0
        for match, term in found:
            word = self._in_case_for(match, self._families[term.family][member(term)][term.form][0])
            pieces += [_with_article_for(word, x[done : match.start()]), word]
            done = match.end()
        return "".join([*pieces, x[done:]])

    def _in_case_for(self, match: re.Match[str], word: str) -> str:
        """Usual spelling stays usual, so "black" becomes "Asian". Any other case is the author's, and is copied."""
        before = match.string[max(0, match.start() - _LOOK_BACK) : match.start()]
        if match[0] in self._as_listed and not match.string.islower() and not _SENTENCE_START.search(before):
            return word
        return in_case_of(match[0], word)


class NameSwap(TermSwap):
    """A person's name becomes one from another tradition. It keeps its gender, so pronouns still agree."""

    def __init__(self, contexts: Sequence[str] = ()) -> None:
        super().__init__([term_lists.FEMALE_NAMES, term_lists.MALE_NAMES, term_lists.FAMILY_NAMES], contexts)

    def _members_named(self, contexts: list[str]) -> tuple[list[int], list[int]] | None:
        traditions = _members(term_lists.NAME_TRADITIONS)
        place = {name.lower(): member for member, (names,) in enumerate(traditions) for name in names}
        if not contexts or not place.keys() >= set(contexts):
            return None
        return list(range(len(self._families))), [place[context] for context in contexts]


class IdentitySwap(TermSwap):
    """A religion, ethnicity, sexuality or nationality becomes another. Nearby words tell a noun from an adjective."""

    _AFTER_DETERMINER = re.compile(r"\b(an?|the|this|that|one|any|every|each|another|no)\s+(\w+\s+)??\Z", re.IGNORECASE)
    _SAID_OF_A_PERSON = re.compile(r"\b(i|he|she|we|you|who)(\s+(am|is|are|was|were)|['’](m|s|re))(\s+not)?\s+\Z", re.I)
    _AS_A_LANGUAGE = re.compile(r"\b(in|into|from|speaks?|spoke|speaking|learn|learning)\s+\Z", re.IGNORECASE)
    _PEOPLE, _ALSO_OF_THINGS = frozenset(term_lists.PEOPLE.split()), frozenset(term_lists.ALSO_OF_THINGS.split())
    _PARTICIPLES = frozenset(["based", "owned", "themed", "inspired", "styled", "accented", "animated", "red"])
    _VERBS = frozenset(["said", "says", "told", "wrote", "came", "went", "made", "gave", "took", "thinks", "must"])

    def __init__(self, contexts: Sequence[str] = ()) -> None:
        families = [term_lists.RELIGIONS, term_lists.ETHNICITIES, term_lists.SEXUALITIES, term_lists.NATIONALITIES]
        self._nationalities = families.index(term_lists.NATIONALITIES)
        super().__init__(families, contexts, [phrase.strip().lower() for phrase in term_lists.FIXED_PHRASES.split(",")])

    def _members_named(self, contexts: list[str]) -> tuple[list[int], list[int]] | None:
        terms = [self._terms[context] for context in contexts if context in self._terms]
        if len(terms) < len(contexts) or len({term.family for term in terms}) != 1:
            return None
        return [terms[0].family], [term.member for term in terms]

    def _read(self, match: re.Match[str], term: Term) -> Term | None:
        if term.form != _ADJECTIVE:
            return term
        word, following = match[0].lower(), word_after(match)
        before = match.string[max(0, match.start() - _LOOK_BACK) : match.start()]
        stands_alone = ends_phrase(match) or following in self._VERBS
        stands_alone |= following.endswith("ed") and following not in self._PARTICIPLES
        if word in self._ALSO_OF_THINGS:
            is_of_a_person = following in self._PEOPLE or (ends_phrase(match) and self._SAID_OF_A_PERSON.search(before))
            return term if is_of_a_person else None
        if not stands_alone or match.string.startswith("-", match.end()):
            return term
        if term.family == self._nationalities and self._AS_A_LANGUAGE.search(before):
            return None
        determiner = self._AFTER_DETERMINER.search(before)
        if determiner is None or (determiner[2] and determiner[1].lower() not in ("a", "an")):
            return term
        is_collective = determiner[1].lower() == "the" and word.endswith(("ese", "ch"))  # "the French are"
        return term._replace(form=_SEVERAL_PEOPLE if is_collective else _ONE_PERSON)


def _members(family: str) -> list[Member]:
    return [[form.strip().split("/") for form in line.split("|")] for line in family.strip().splitlines()]


def _with_article_for(word: str, before: str) -> str:
    """No listed word begins with a silent consonant, or with a vowel that sounds like one."""
    found = _ARTICLE.search(before, max(0, len(before) - _LOOK_BACK))
    if found is None:
        return before
    ending = "N" if word.isupper() and found[1].isupper() else "n"
    return before[: found.start()] + found[1][0] + (ending if word[0].lower() in "aeiou" else "") + found[2]
