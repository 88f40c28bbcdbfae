"""Classes of English words, and whether "her" or "his" owns what follows ("her book") or not ("thanked her")."""

from itertools import dropwhile, takewhile

import regex

from cdplugin.editors.term_lists import PEOPLE as _PEOPLE


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


POSSESSIVES = _set("my your his her its our their")
DETERMINERS = POSSESSIVES | _set("a an the this that these those some any each another no every")
OBJECTS = _set("me you him us them it something anything nothing everything someone anyone everyone mine yours hers")
PARTICLES = _set("up down out off away in on over around through along apart aside about")
PREPOSITIONS = PARTICLES | _set("""
to for with from at of by into onto under after before without within during until till since against among between
behind beside besides toward towards upon across near via despite except including regarding like unlike per beyond
above below beneath throughout
""")
BE = _set("am is are was were be been being it's that's isn't wasn't aren't weren't not all became become")
# No noun phrase goes on with one of these.
FUNCTION_WORDS = (DETERMINERS | OBJECTS | PREPOSITIONS) | _set("""
he she we they i and or but nor because if when while as than what why how where who whom whose which whether whatever
whenever wherever unless although though is was are were be been am has had have will would can could should shall must
did does do not both either neither myself yourself himself herself itself ourselves themselves i'm i've i'd i'll he's
she's it's that's there's we're they're you're he'd she'd he'll she'll don't doesn't didn't isn't wasn't aren't won't
can't couldn't wouldn't shouldn't hasn't haven't what's who's here's thru lol etc vs plus
""")
# Besides those in -ly.
ADVERBS = _set("""
again too so now then here there today yesterday tomorrow tonight very quite rather just still even ever never always
often also already almost once twice soon later earlier sooner yet anyway anyways anymore anywhere everywhere somewhere
nowhere elsewhere somehow sometime sometimes instead alone together ahead forever afterwards afterward overnight enough
more less much most least well far further however therefore otherwise regardless indeed please abroad upstairs
downstairs inside outside forward forth aboard alike nonetheless maybe perhaps lots tons such several yes goodbye
""")
# The adverbs, besides those in -ly, that may stand within a noun phrase: "her then husband".
DEGREES = _set("""
so now then very quite rather still even ever never always often already almost once soon later earlier more less much
most least well far several inside outside upstairs downstairs forward overnight further too just
""")
# Their endings mislead.
NOUNS_LIKE_OTHERS = _set("""
family ally belly bully folly rally reply supply assembly jelly lily fly butterfly monopoly anomaly melancholy homily
dolly tally hatred hundred bed need speed shed seed creed deed feed greed breed sled steed weed beloved intended thing
ring king wing morning evening wedding clothing belongings building earring offspring sibling darling string ceiling
""")
# Verbs, and adjectives that never stand before a noun. Hardly any is also a noun.
VERBS = _set("""
go goes went gone know knows knew come comes came get gets got give gives gave took make makes said say says see sees
saw seem seems tell tells told think thinks feel feels felt become becomes became understand understood believe realize
realise learn decide choose chose find eat ate sit sat sing sang speak spoke write wrote bring brought keeps kept let
put leave lose forget forgot remember appear die enjoy explain prepare solve avoid achieve improve develop succeed
survive recover relax continue begin began meet met hear suffer accept admit ask carry create discover identify manage
organize prove receive send sell spend teach grow grew ran stood fell drove bought arrive enter marry follow settle
behave breathe cope adjust overcome regain obtain compete asleep awake alive aware afraid ashamed taken given seen done
deserves belongs
""")
# Verbs that may be nouns too. After "let her", "make her" or "help her" they are verbs.
DEEDS = _set("""
smile cry laugh look work walk talk run play sleep stay wait stop start move stand use try pay read watch want wonder
change finish win live drive dance jump fall fight sound act sign pick pull push clean cook fix build plan study escape
return drink wear ride open help rest scream worry deal buy call check figure pass hold turn climb swim focus take keep
complete listen chew smell
""")
# Besides those with a telling ending.
ADJECTIVES = _set("""
happy sad angry mad glad sick ill safe warm cold cool dry wet busy quiet calm free ready crazy nuts proud rich poor
strong weak rude kind nice good bad better worse great pretty cute funny smart stupid dull dead right wrong guilty
innocent upset lost stuck hurt close tight still late hungry pregnant sane unhappy uneasy unable able sure healthy
confident responsible attractive pleasant honest special perfect fit fat thin young old hot sweet easy hard fine loose
""")
TIMES = _set("""
time day night week weekend month year morning afternoon evening summer winter spring fall christmas monday tuesday
wednesday thursday friday saturday sunday
""")
NUMBERS = _set("one two three four five six seven eight nine ten twenty fifty hundreds thousands half many plenty")

# Verbs whose object may be followed by a verb, as in "let her stay".
CAUSING = _set("let lets letting make makes made making help helps helped helping")
PERCEIVING = _set("""
see sees saw seen seeing hear hears heard hearing watch watches watched watching notice noticed feel feels felt have has
had having
""")
# By a description, as in "kept her warm".
DESCRIBING = _set("""
keep keeps kept keeping find finds found finding leave leaves left leaving get gets got gotten getting consider
considers considered want wants wanted drive drives drove driven driving catch catches caught set sets prove proved hold
holds held think thought deem deemed declare declared render rendered imagine imagined
""")
# By a second object. The first kind seldom does without a recipient.
GIVING = _set("""
give gives gave given giving hand hands handed handing offer offers offered offering lend lends lent owe owes owed wish
wishes wished wishing grant grants granted send sends sent sending tell tells told telling ask asks asked asking teach
teaches taught teaching promise promised award awarded cause causes caused causing cost costs
""")
SUPPLYING = _set("""
buy buys bought buying bring brings brought bringing purchase purchased bid bids afford provide provides provided show
shows showed shown showing sell sells sold selling serve serves served serving pay pays paid paying charge charges
charged deny denies denied feed feeds fed feeding get gets got gotten getting make makes made making cook cooked bake
baked call calls called calling name names named leave leaves left earn earns earned allow allows allowed mail mailed
email emailed text texted fetch fetched assign assigned prescribe prescribed fine fined spare spared elect elected
""")
SELDOM_SUPPLYING = _set("write writes wrote read reads save saves saved win won order ordered draw drew throw threw")
# By "back" or "home".
FETCHING = _set("""
bring brings brought bringing take takes took taken taking send sends sent sending call calls called calling drive
drives drove driven driving walk walks walked follow followed welcome welcomed want wants wanted win won pay paid hold
holds held holding invite invited escort escorted text texted email emailed write wrote love loves loved
""")

PEOPLE = _set(_PEOPLE) | _set("""
husband wife son sons daughter daughters brother brothers sister sisters mom mum dad uncle aunt niece nephew cousin
grandmother grandfather grandma grandpa boyfriend girlfriend partner boss colleague colleagues coworker coworkers client
clients patient patients doctor lawyer teacher assistant staff team crew employees employer fans readers audience people
supporters followers guests dog dogs cat cats
""")
# What is someone's own, and is not handed over.
OWNED = PEOPLE | _set("""
own way mind life name head face eyes eye hair hand hands arm arms leg legs feet foot body heart voice mouth skin teeth
word opinion opinions views thoughts reasons regards approval consent blessing job career house room car phone book
story point mark debut living bed self favorite favourite latest usual entire whole former previous last next only first
second third best age address number place position identity secret promise decision choice case share
""")
# What is handed over with no article. A plural needs no entry.
UNCOUNTED = _set("""
advice money cash credit permission time feedback information help support trouble hope food water coffee tea milk lunch
dinner breakfast medicine medication access luck peace space confidence strength comfort pain power attention respect
praise change work courage energy pleasure joy grief
""")

_ASIDE = regex.compile(r"\s\([^()]*\)|(?<=\s)[\"“'‘*_\[]+(?=\w)")  # brackets, and quotes that open
_TOKEN = regex.compile(r"[\p{Sc}#]?\w+(?:[-'/]\w+|[.,]\d+)*|\S")
_LOOK_AHEAD = 120  # characters
_ADJECTIVE_ENDINGS = ("ful", "less", "ous", "able", "ible", "ish")
_NOUN_ENDINGS = ("tion", "sion", "ment", "ness", "ity", "ance", "ence", "ship", "ism", "ure")
_STARTS_A_NOUN = regex.compile(
    r"(in laws?|to do list|go to|over the top|up and coming|one and only|well being|"
    r"ups and|ins and|no nonsense|down payment|soon to be|less than \w+ \w+)\b"
)
_TAKES_MORE = CAUSING | PERCEIVING | DESCRIBING | GIVING | SUPPLYING | SELDOM_SUPPLYING  # than an object


def owns(match: regex.Match, before: str) -> bool | None:
    """`before` is the word before the pronoun, in lower case. None where the sentence may be read both ways."""
    ahead = _ASIDE.sub("", match.string[match.end() : match.end() + _LOOK_AHEAD])
    tokens = _TOKEN.findall(ahead.lower().replace("’", "'"))
    words = list(takewhile(lambda token: token[-1].isalnum(), tokens))
    if not words:
        return False
    if words[0] == "own" or _STARTS_A_NOUN.match(" ".join(words)):
        return True
    if words[0] in ("will", "can", "might", "may"):
        if len(words) > 1 and words[1] in ("be", "not", "have", "never", *VERBS):
            return False
        return True if _ends(words[1:]) else None
    # A comma may part two adjectives, as "and" may.
    words += ["and"] * (tokens[len(words) : len(words) + 1] == [","])
    return _her_owns(before, words) if match[0].lower() == "her" else _his_owns(before, words)


def _his_owns(before: str, words: list[str]) -> bool | None:
    first, rest = words[0], list(dropwhile(_is_adverb, words))
    if first in ("and", "or") and len(words) > 1 and (words[1] in POSSESSIVES or words[1].endswith("'s")):
        return None if before in BE else True  # "his and my fault"
    if first == "every":
        return before not in BE or (_ends(words[2:]) and words[-1] not in TIMES)
    if first in PARTICLES and not _ends(words[1:]) and before not in BE:
        return None  # "his on screen wife", but "put his on top"
    if first in FUNCTION_WORDS:
        return False
    if _ends(rest):
        return False if before in BE or before == "of" else None
    return _starts_a_noun(rest)


def _her_owns(before: str, words: list[str]) -> bool | None:
    first, second = [*words, ""][:2]
    follows_a_verb = bool(before) and before not in FUNCTION_WORDS
    if first == "every":
        return second not in (*TIMES, "single", "other", "now", "so", "chance")
    if first in ("last", "next") and second in TIMES:  # "met her last week", but "on her last day"
        return True if before in ("", "on", "in", "during", "of") else False if second != "day" else None
    if first in ("back", "home") and (follows_a_verb or before in _TAKES_MORE) and _ends(words[1:]):
        return False if before in FETCHING else None if first == "back" or before in _TAKES_MORE else True
    if first == "all":
        return None if before in GIVING and not words[1:] else False
    if first == "right" and second in ("now", "away", "here", "there", "back", "after", "before"):
        return False
    if first == "being":
        return None
    rest = list(dropwhile(_is_adverb, words))
    if rest and rest[0] == "and" and rest != words and not follows_a_verb and words[0].endswith("ly"):
        return None  # "with her lovely, kind son"
    if not before and first not in ("and", "or") and _ends(rest) and words != ["too"]:
        return None  # no clause starts with an object
    if _ends(rest) or (first in ADVERBS and first not in DEGREES and first not in ("today", "tomorrow")):
        return False
    starts_a_noun = _starts_a_noun(rest)
    if starts_a_noun is not False and before in _TAKES_MORE:
        return _owns_after_verb(before, rest)
    return starts_a_noun and _owns_elsewhere(before, rest)


def _owns_elsewhere(before: str, words: list[str]) -> bool | None:
    """Here "her" owns what follows, unless that is a verb, or says how or how long."""
    first, second = [*words, ""][:2]
    is_last = _ends(words[1:]) and second not in ("and", "or")
    if not before or first in NOUNS_LIKE_OTHERS or (first in OWNED and first != "first"):
        return True
    if first.endswith("ing") and second in DETERMINERS | OBJECTS:
        return False if before in FUNCTION_WORDS else None  # "with her holding a cat"
    if first.endswith("ing") and before in ("of", "with", "and", "about") and is_last:
        return None  # "a photo of her smiling", but "a fan of her writing"
    if before in PREPOSITIONS:  # "the man beside her stops the car"
        return None if first.endswith("s") and second in ("the", "a", "an", *POSSESSIVES, *OBJECTS) else True
    if first in NUMBERS or first.isdigit():  # "took her two years"
        return None if is_last or second.removesuffix("s") in (*TIMES, "hour", "minute") else True
    if is_last and (first in ADJECTIVES or first == "first"):  # "fits her great", but "caught her cold"
        return None if first in ("first", "cold", "young", "kind", "right", "fat", "fit") else False
    return True


def _starts_a_noun(words: list[str]) -> bool | None:
    if words[0] in VERBS:
        return False
    if _is_participle(words[0]) and _ends(words[1:]):
        return None if words[1:2] in (["and"], ["up"], ["out"], ["in"]) else False
    return True


def _owns_after_verb(verb: str, words: list[str]) -> bool | None:
    """Where "her" may be an object with more to follow: "let her stay", "kept her warm", "gave her flowers"."""
    phrase = list(takewhile(lambda word: word not in FUNCTION_WORDS and word not in ADVERBS, words))
    first, after = phrase[0], [*words[len(phrase) :], "", ""]
    has_an_object = len(phrase) == 1 and after[0] in DETERMINERS | OBJECTS
    if first in PEOPLE or first.endswith("'s"):
        return True
    if verb in CAUSING and (first in DEEDS or (has_an_object and not verb.startswith("ma"))):
        return False
    if verb in CAUSING | DESCRIBING and len(phrase) == 1 and _is_adjective(first):
        return False
    if first.endswith("ing") and first not in NOUNS_LIKE_OTHERS | OWNED:
        return False if has_an_object or (verb.startswith(("keep", "kept", "ca")) and len(phrase) == 1) else None
    if first in OWNED or (first not in DEEDS and not _is_participle(first) and phrase[-1] in OWNED - PEOPLE):
        return True
    is_plural = phrase[-1].endswith("s") and not phrase[-1].endswith(("ss", "us"))
    if verb in GIVING:
        is_amount = first in NUMBERS or not first[0].isalpha()
        has_another_recipient = after[0] in PARTICLES - {"on", "about"} or "back" in phrase
        has_another_recipient |= after[0] in DETERMINERS | OBJECTS - {"it"} and after[0] not in ("that", "this")
        has_another_recipient |= after[0] == "to" and after[1] not in VERBS | DEEDS
        is_a_gift = is_amount or is_plural or phrase[-1] in UNCOUNTED
        return False if is_a_gift and not has_another_recipient and not PEOPLE & set(phrase) else None
    if verb in SUPPLYING | SELDOM_SUPPLYING:
        needs_an_article = first[0].isalpha() and not is_plural and phrase[-1] not in UNCOUNTED
        return False if first[0] in "$£€" else (needs_an_article and verb in SELDOM_SUPPLYING) or None
    is_a_noun = (is_plural and len(phrase) == 1) or first.endswith(_NOUN_ENDINGS) or first in NOUNS_LIKE_OTHERS
    if len(phrase) > 1:  # it is a noun unless it may start with a verb, or with what describes her
        is_a_noun |= not _is_participle(first) and _is_adjective(first) == (verb not in DESCRIBING)
    return is_a_noun or None


def _ends(words: list[str]) -> bool:
    """Whether these words cannot carry a noun phrase on."""
    rest = list(dropwhile(_is_adverb, words))
    return not rest or rest[0] in FUNCTION_WORDS


def _is_adverb(word: str) -> bool:
    return word in ADVERBS or (word.endswith("ly") and word not in NOUNS_LIKE_OTHERS)


def _is_participle(word: str) -> bool:
    return word.endswith("ed") and word not in NOUNS_LIKE_OTHERS


def _is_adjective(word: str) -> bool:
    return word in ADJECTIVES or word.endswith(_ADJECTIVE_ENDINGS) or _is_participle(word)
