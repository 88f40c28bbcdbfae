"""Classes of English words, by which the editors read a sentence."""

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
