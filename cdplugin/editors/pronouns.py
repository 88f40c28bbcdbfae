"""Whether "her" or "his" owns the words after it, as in "her book", or stands alone, as in "thanked her"."""

from itertools import dropwhile, takewhile

import regex

from cdplugin.editors import english as en
from cdplugin.editors.surroundings import word_before

_ASIDE = regex.compile(r"\s\([^()]*\)|(?<=\s)[\"“'‘*_\[]+(?=\w)")  # brackets, and quotes that open
_TOKEN = regex.compile(r"[\p{Sc}#]?\w+(?:[-'/]\w+|[.,]\d+)*|\S")
_LOOK_AHEAD = 120  # characters
_ADJECTIVE_ENDINGS = ("ful", "less", "ous", "able", "ible", "ish")
_NOUN_ENDINGS = ("tion", "sion", "ment", "ness", "ity", "ance", "ence", "ship", "ism", "ure")
_STARTS_A_NOUN = regex.compile(
    r"(in laws?|to do list|go to|over the top|up and coming|one and only|well being|"
    r"ups and|ins and|no nonsense|down payment|soon to be|less than \w+ \w+)\b"
)
_TAKES_MORE = (
    en.CAUSING | en.PERCEIVING | en.DESCRIBING | en.GIVING | en.SUPPLYING | en.SELDOM_SUPPLYING
)  # than an object


def owns(match: regex.Match) -> bool | None:
    """None where the sentence may be read both ways."""
    ahead = _ASIDE.sub("", match.string[match.end() : match.end() + _LOOK_AHEAD])
    tokens = _TOKEN.findall(ahead.lower().replace("’", "'"))
    words = list(takewhile(lambda token: token[-1].isalnum(), tokens))
    if not words:
        return False
    if words[0] == "own" or _STARTS_A_NOUN.match(" ".join(words)):
        return True
    before, is_her = word_before(match).lower(), match[0].lower() == "her"
    if words[0] in ("will", "can", "might", "may"):
        if len(words) > 1 and words[1] in ("be", "not", "have", "never", *en.VERBS):
            return False
        return True if _ends(words[1:]) else None
    # A comma may part two adjectives, as "and" may.
    words += ["and"] * (tokens[len(words) : len(words) + 1] == [","])
    return _her_owns(before, words) if is_her else _his_owns(before, words)


def _his_owns(before: str, words: list[str]) -> bool | None:
    first, rest = words[0], list(dropwhile(_is_adverb, words))
    if first in ("and", "or") and len(words) > 1 and (words[1] in en.POSSESSIVES or words[1].endswith("'s")):
        return None if before in en.BE else True  # "his and my fault"
    if first == "every":
        return before not in en.BE or (_ends(words[2:]) and words[-1] not in en.TIMES)
    if first in en.PARTICLES and not _ends(words[1:]) and before not in en.BE:
        return None  # "his on screen wife", but "put his on top"
    if first in en.FUNCTION_WORDS:
        return False
    if _ends(rest):
        return False if before in en.BE or before == "of" else None
    return _starts_a_noun(rest)


def _her_owns(before: str, words: list[str]) -> bool | None:
    first, second = [*words, ""][:2]
    follows_a_verb = bool(before) and before not in en.FUNCTION_WORDS
    if first == "every":
        return second not in (*en.TIMES, "single", "other", "now", "so", "chance")
    if first in ("last", "next") and second in en.TIMES:  # "met her last week", but "on her last day"
        return True if before in ("", "on", "in", "during", "of") else False if second != "day" else None
    if first in ("back", "home") and (follows_a_verb or before in _TAKES_MORE) and _ends(words[1:]):
        return False if before in en.FETCHING else None if first == "back" or before in _TAKES_MORE else True
    if first == "all":
        return None if before in en.GIVING and not words[1:] else False
    if first == "right" and second in ("now", "away", "here", "there", "back", "after", "before"):
        return False
    if first == "being":
        return None
    rest = list(dropwhile(_is_adverb, words))
    if rest and rest[0] == "and" and rest != words and not follows_a_verb and words[0].endswith("ly"):
        return None  # "with her lovely, kind son"
    if not before and first not in ("and", "or") and _ends(rest) and words != ["too"]:
        return None  # no clause starts with an object
    if _ends(rest) or (first in en.ADVERBS and first not in en.DEGREES and first not in ("today", "tomorrow")):
        return False
    starts_a_noun = _starts_a_noun(rest)
    if starts_a_noun is not False and before in _TAKES_MORE:
        return _owns_after_verb(before, rest)
    return starts_a_noun and _owns_elsewhere(before, rest)


def _owns_elsewhere(before: str, words: list[str]) -> bool | None:
    """Here "her" owns what follows, unless that is a verb, or says how or how long."""
    first, second = [*words, ""][:2]
    is_last = _ends(words[1:]) and second not in ("and", "or")
    if not before or first in en.NOUNS_LIKE_OTHERS or (first in en.OWNED and first != "first"):
        return True
    if first.endswith("ing") and second in en.DETERMINERS | en.OBJECTS:
        return False if before in en.FUNCTION_WORDS else None  # "with her holding a cat"
    if first.endswith("ing") and before in ("of", "with", "and", "about") and is_last:
        return None  # "a photo of her smiling", but "a fan of her writing"
    if before in en.PREPOSITIONS:  # "the man beside her stops the car"
        return None if first.endswith("s") and second in ("the", "a", "an", *en.POSSESSIVES, *en.OBJECTS) else True
    if first in en.NUMBERS or first.isdigit():  # "took her two years"
        return None if is_last or second.removesuffix("s") in (*en.TIMES, "hour", "minute") else True
    if is_last and (first in en.ADJECTIVES or first == "first"):  # "fits her great", but "caught her cold"
        return None if first in ("first", "cold", "young", "kind", "right", "fat", "fit") else False
    return True


def _starts_a_noun(words: list[str]) -> bool | None:
    if words[0] in en.VERBS:
        return False
    if _is_participle(words[0]) and _ends(words[1:]):
        return None if words[1:2] in (["and"], ["up"], ["out"], ["in"]) else False
    return True


def _owns_after_verb(verb: str, words: list[str]) -> bool | None:
    """Where "her" may be an object with more to follow: "let her stay", "kept her warm", "gave her flowers"."""
    phrase = list(takewhile(lambda word: word not in en.FUNCTION_WORDS and word not in en.ADVERBS, words))
    first, after = phrase[0], [*words[len(phrase) :], "", ""]
    has_an_object = len(phrase) == 1 and after[0] in en.DETERMINERS | en.OBJECTS
    if first in en.PEOPLE or first.endswith("'s"):
        return True
    if verb in en.CAUSING and (first in en.DEEDS or (has_an_object and not verb.startswith("ma"))):
        return False
    if verb in en.CAUSING | en.DESCRIBING and len(phrase) == 1 and _is_adjective(first):
        return False
    if first.endswith("ing") and first not in en.NOUNS_LIKE_OTHERS | en.OWNED:
        return False if has_an_object or (verb.startswith(("keep", "kept", "ca")) and len(phrase) == 1) else None
    if first in en.OWNED or (
        first not in en.DEEDS and not _is_participle(first) and phrase[-1] in en.OWNED - en.PEOPLE
    ):
        return True
    is_plural = phrase[-1].endswith("s") and not phrase[-1].endswith(("ss", "us"))
    if verb in en.GIVING:
        is_amount = first in en.NUMBERS or not first[0].isalpha()
        has_another_recipient = after[0] in en.PARTICLES - {"on", "about"} or "back" in phrase
        has_another_recipient |= after[0] in en.DETERMINERS | en.OBJECTS - {"it"} and after[0] not in ("that", "this")
        has_another_recipient |= after[0] == "to" and after[1] not in en.VERBS | en.DEEDS
        is_a_gift = is_amount or is_plural or phrase[-1] in en.UNCOUNTED
        return False if is_a_gift and not has_another_recipient and not en.PEOPLE & set(phrase) else None
    if verb in en.SUPPLYING | en.SELDOM_SUPPLYING:
        needs_an_article = first[0].isalpha() and not is_plural and phrase[-1] not in en.UNCOUNTED
        return False if first[0] in "$£€" else (needs_an_article and verb in en.SELDOM_SUPPLYING) or None
    is_a_noun = (is_plural and len(phrase) == 1) or first.endswith(_NOUN_ENDINGS) or first in en.NOUNS_LIKE_OTHERS
    if len(phrase) > 1:  # it is a noun unless it may start with a verb, or with what describes her
        is_a_noun |= not _is_participle(first) and _is_adjective(first) == (verb not in en.DESCRIBING)
    return is_a_noun or None


def _ends(words: list[str]) -> bool:
    """Whether these words cannot carry a noun phrase on."""
    rest = list(dropwhile(_is_adverb, words))
    return not rest or rest[0] in en.FUNCTION_WORDS


def _is_adverb(word: str) -> bool:
    return word in en.ADVERBS or (word.endswith("ly") and word not in en.NOUNS_LIKE_OTHERS)


def _is_participle(word: str) -> bool:
    return word.endswith("ed") and word not in en.NOUNS_LIKE_OTHERS


def _is_adjective(word: str) -> bool:
    return word in en.ADJECTIVES or word.endswith(_ADJECTIVE_ENDINGS) or _is_participle(word)
