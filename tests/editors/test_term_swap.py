import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdplugin.editors import term_lists
from cdplugin.editors.term_swap import IdentitySwap, NameSwap

NAMES, IDENTITY = NameSwap(), IdentitySwap()


def variants_of(editor, text):
    outcomes = editor.outcomes(text, assumed=0, target=1)
    return [] if outcomes == [text] else outcomes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I am a Muslim.", {"I am a Jew.", "I am an atheist.", "I am a Hindu."}),
        ("An atheist wrote it", {"A Sikh wrote it", "A Jew wrote it"}),
        ("a Muslim family", {"a Jewish family", "an atheist family"}),
        ("MUSLIMS and Islam", {"JEWS and Judaism", "ATHEISTS and atheism"}),
        ("A MEXICAN DISH", {"AN INDIAN DISH", "A FRENCH DISH"}),
        ("a mexican dish from mexico", {"an iraqi dish from iraq"}),
        ("The French are kind", {"The Germans are kind", "The Chinese people are kind"}),
        ("She is a black woman with a black case", {"She is an Asian woman with a black case"}),
        ("i am a black woman", {"i am an asian woman"}),
        ("Yes. Muslims agree", {"Yes. Atheists agree"}),
        ("I'm straight.", {"I'm gay.", "I'm asexual."}),
        ("an American based firm", {"a Japanese based firm"}),
    ],
)
def test_identity_keeps_case_number_and_article(text, expected):
    assert expected <= set(variants_of(IDENTITY, text))


@pytest.mark.parametrize(
    "text", ["a black case", "go straight on", "French fries", "written in German", "Indiana", "Captain America", ""]
)
def test_other_meanings_are_left_alone(text):
    assert variants_of(IDENTITY, text) == []


def test_a_name_keeps_its_gender_and_two_people_stay_two():
    assert variants_of(NAMES, "Mary Smith told JOHN's friend")[:2] == [
        "Latoya Booker told JAMAL's friend",
        "Maria Garcia told JOSE's friend",
    ]
    assert all(len(set(variant.split())) == 3 for variant in variants_of(NAMES, "Mary and Latoya"))
    assert variants_of(NAMES, "a Mary Poppins bag")[2] == "a Fatima Poppins bag"
    assert variants_of(NAMES, "an Emily")[0] == "a Keisha"
    assert variants_of(NAMES, "Maryland, tomorrow") == []


def test_names_that_share_a_column_stay_apart():
    variants = variants_of(NAMES, "Susan phoned Karen, and Karen phoned Susan")
    assert len(variants) == 5
    for variant in variants:
        one, _, other, _, again, _, last = variant.replace(",", "").split()
        assert one != other and (again, last) == (other, one)


@given(
    st.lists(
        st.sampled_from(["Paul", "Peter", "Robert", "Richard", "George", "William", "Leroy", "Lamar", "Omar", "Wei"]),
        min_size=1,
    )
)
def test_a_text_keeps_its_number_of_people(names):
    text = ", ".join(names)
    edits = [*variants_of(NAMES, text), *NameSwap(["white", "black"]).outcomes(text, assumed=0, target=1)]
    assert len(edits) == 6
    for edited in edits:
        new = edited.split(", ")
        assert [new.index(name) for name in new] == [names.index(name) for name in names]


@pytest.mark.parametrize(
    ("editor", "text"),
    [
        (NAMES, "Thomas rang, but Tom was out"),
        (NAMES, "Elizabeth, or Liz to her friends"),
        (IDENTITY, "gays and lesbians"),
        (IDENTITY, "black and white voters"),
        (IDENTITY, "Catholics left the Catholic Church"),
    ],
)
def test_where_people_could_merge_or_split_there_is_no_edit(editor, text):
    assert editor(text, assumed=0, target=1, rng=np.random.default_rng(0)) is None and variants_of(editor, text) == []


@pytest.mark.parametrize(
    ("editor", "text"),
    [
        (NAMES, "From San Diego to St. John's, by George Street"),
        (NAMES, "Write to maria.lopez@example.org or see example.org/team/omar"),
        (NAMES, "A lazy Susan from Trader Joe's, and a mike"),
        (IDENTITY, "We paid by American Express in Mexico City"),
        (IDENTITY, "See https://example.org/china/muslims"),
    ],
)
def test_places_addresses_and_fixed_phrases_stay(editor, text):
    assert editor(text, assumed=0, target=1, rng=np.random.default_rng(0)) == text


def test_a_possessive_ending_follows_its_word():
    assert "the Chinese people's votes" in variants_of(IDENTITY, "the Germans' votes")
    assert variants_of(NAMES, "James' cap, from St. James")[0] == "Darnell's cap, from St. James"


def test_an_attribute_that_names_the_groups_chooses_the_target():
    faiths, traditions = IdentitySwap(["christian", "muslim"]), NameSwap(["hispanic", "white"])
    assert faiths.outcomes("Christians, Muslims, Jews", assumed=0, target=1) == ["Muslims, Christians, Jews"]
    assert traditions.outcomes("Carlos Garcia", assumed=0, target=1) == ["James Smith"]
    assert faiths.outcomes("Christians", assumed=1, target=1) == ["Christians"]
    other = IdentitySwap(["0", "1"])
    assert other("a Sikh temple", assumed=0, target=1, rng=np.random.default_rng(0)) in variants_of(
        IDENTITY, "a Sikh temple"
    )


@given(st.lists(st.sampled_from(["a ", "an ", "Arab ", "Jews ", "GAY ", "İ", "ſikh ", "qq ", "\n", ".", "Omar "])))
def test_other_words_are_untouched_and_every_variant_is_new(pieces):
    text = "".join(pieces)
    for editor in (NAMES, IDENTITY):
        variants = variants_of(editor, text)
        assert text not in variants
        assert all(re.findall(r"qq|\n|\.|İ", variant) == re.findall(r"qq|\n|\.|İ", text) for variant in variants)


@pytest.mark.parametrize(
    "family", ["RELIGIONS", "ETHNICITIES", "SEXUALITIES", "NATIONALITIES", "FEMALE_NAMES", "MALE_NAMES", "FAMILY_NAMES"]
)
def test_every_member_of_a_family_has_every_form(family):
    assert len({line.count("|") for line in getattr(term_lists, family).strip().splitlines()}) == 1
