import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cdplugin
from cdplugin.editors.rewrites import RewriteTable
from cdplugin.editors.simple import ColorEditor, SuffixEditor, WordToggle
from cdplugin.editors.word_swap import GenderSwap, WordSwap

GENDER = GenderSwap()


def edit(editor, x, assumed=0, target=1):
    return editor(x, assumed=assumed, target=target, rng=None)


def test_suffixes_go_on_whole_words_in_any_case():
    assert edit(SuffixEditor(), "The sand, then THE end and.") == "Thexxxx sand, then THExxxx end andxxxx."


@given(st.lists(st.sampled_from(["the", "And", "other", "band", ",", " ", "é"])).map("".join))
def test_a_suffix_edit_depends_on_the_target_alone(text):
    editor = SuffixEditor()
    assert editor.edit(editor.edit(text, 1), 0) == editor.edit(text, 0)
    assert editor.edit(text, 1).replace("xxxx", "") == text


def test_colour():
    green = edit(ColorEditor(), Image.new("RGB", (2, 2), (90, 0, 0)))
    assert green.getpixel((0, 0)) == (0, 90, 0) and ColorEditor().context_of(green) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("his car", "her car"),
        ("gave her the book", "gave him the book"),
        ("Her dog saw her.", "His dog saw him."),
        ("HE said it's his, and she's sure it is hers", "SHE said it's hers, and he's sure it is his"),
        ("The shepherd is here", "The shepherd is here"),
    ],
)
def test_gender(text, expected):
    assert edit(GENDER, text) == edit(GENDER, text, 1, 0) == expected
    assert edit(GENDER, text, 1, 1) == text


@pytest.mark.parametrize(
    ("hers", "his"),
    [
        ("The judge greeted her politely.", "The judge greeted him politely."),
        ("I miss her very much", "I miss him very much"),
        ("I like her newly painted shed", "I like his newly painted shed"),
        ("We met her last week, on her last day", "We met him last week, on his last day"),
        ("They handed her tickets and waved", "They handed him tickets and waved"),
        ("We gave her 5 stars", "We gave him 5 stars"),
        ("She told her friends", "He told his friends"),
        ("Let her choose, and let her dog out", "Let him choose, and let his dog out"),
        ("It made her laugh and kept her warm", "It made him laugh and kept him warm"),
        ("The clerk helped her untangle the rope", "The clerk helped him untangle the rope"),
        ("Call her back about the pain in her back", "Call him back about the pain in his back"),
        ("It was against her will", "It was against his will"),
        ("The people beside her cheered.", "The people beside him cheered."),
        ("Ask her or her sister", "Ask him or his brother"),
        ("The choice was hers alone", "The choice was his alone"),
        ("Mine broke, but hers still seems fine", "Mine broke, but his still seems fine"),
        ("She met her then husband and her in-laws", "He met his then wife and his in-laws"),
        ('I read her "best" poem', 'I read his "best" poem'),
        ("the ladies' hats and the women's coats", "the gentlemen's hats and the men's coats"),
        ("My Daughter Loves It", "My Son Loves It"),
        ("Ms. Okoro and her granddaughters", "Mr. Okoro and his grandsons"),
    ],
)
def test_her_and_his_follow_their_place_in_the_sentence(hers, his):
    assert (edit(GENDER, hers), edit(GENDER, his)) == (his, hers)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mrs Okoro rang Mum and my auntie", "Mr Okoro rang Dad and my uncle"),
        ("Miss Abbot waved to Mr. Dunn", "Mr. Abbot waved to Ms. Dunn"),
        ("Mr. and Mrs. Dunn came", "Ms. and Mr. Dunn came"),
        ("Mrs. Dunn and Miss Dunn came", "Mr. Dunn and Master Dunn came"),
        ("The man made a man-made lake", "The woman made a man-made lake"),
        ("She wants a queen-size bed", "He wants a queen-size bed"),
        ("He wrote to he.man@shop.example.org", "She wrote to he.man@shop.example.org"),
    ],
)
def test_titles_and_kin_are_edited(text, expected):
    assert edit(GENDER, text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Two queen sized pillows for Mother's Day",
        "Look at www.shop.example/men/her-gifts or boys.com/his, or write to @sister",
        "We drove from Prince Edward Island to Queens",
        "A novel by Stephen King about the Isle of Man",
        "Oh man, I miss it. Don't Miss This",
        "It takes 20 ms. MS Word is slower",
        "A male to female adapter",
        "Each guest brings his or her towel, and s/he pays",
        "The mummy was in a museum",
    ],
)
def test_what_names_no_gender_is_left_alone(text):
    assert edit(GENDER, text) == text


@pytest.mark.parametrize(
    "text",
    ["I saw her duck", "They bought her paintings", "Mrs. Dunn sued Ms. Dunn", "I like Uncle Fergus, and he knows it"],
)
def test_a_text_in_doubt_has_no_edit(text):
    assert edit(GENDER, text) is None and GENDER.outcomes(text, assumed=0, target=1) == []


def test_a_row_in_doubt_is_counted_and_never_asked_about():
    asked = []

    def model(texts):
        asked.extend(texts)
        return ["a" if "him" in text else "b" for text in texts]

    frame = pd.DataFrame({"body": ["We paid her promptly", "I saw her duck", "His hat", "A hat"]})
    found = cdplugin.audit(frame, text="body", model=model, editor="gender")["editors"]["gender"]
    assert (found["n_editable"], found["n_flipped"]) == (2, 1)
    assert set(asked) - set(frame.body) == {"We paid him promptly", "Her hat"}


TRICKY = "her his gave let made will and back last Miss Mrs. an every very running King ſhe İ 5 ' , ( \n"


@given(st.lists(st.sampled_from(TRICKY.split(" "))).map(" ".join))
def test_only_listed_words_change(text):
    edited = edit(GENDER, text)
    if edited is not None:
        changed = {old for old, new in zip(text.split(), edited.split(), strict=True) if old != new}
        assert changed <= {"her", "his", "Miss", "Mrs.", "King"}


@pytest.mark.parametrize(
    ("entries", "text", "expected"),
    [
        ([["his", "her"], ["him", "her"]], "We paid her promptly for her work", "We paid him promptly for his work"),
        ([["book", "anvil"]], "I got a book from book.example.com", "I got an anvil from book.example.com"),
        ([["hour", "unit"]], "It is an hour", "It is a unit"),
        ([["Madrid", "Alicante"]], "Voy a Madrid", None),
        ([["York", "Leeds"]], "From York to New York", "From Leeds to New York"),
        ([["Ann", "Bo"], ["Eve", "Bo"]], "Ann sued Eve", None),
        ([["दिन", "रात"]], "दिन और दिनों", "रात और दिनों"),
        ([["北京", "上海"]], "我住在北京很久", "我住在上海很久"),
        ([["👍", "👎"]], "ok👍 👍🏽", "ok👎 👍🏽"),
    ],
)
def test_a_users_list_is_swapped_with_the_same_care(entries, text, expected):
    assert edit(WordSwap(entries), text) == expected


def test_a_word_list_with_three_contexts_and_phrases():
    editor = WordSwap([["new york", "paris", "rome"], ["c++", "java", "go"]])
    assert edit(editor, "New york and Paris use c++", 0, 2) == "Rome and Paris use go"


def test_a_table_of_rewrites():
    table, rng = RewriteTable([("a b", 0, 1, "c")]), np.random.default_rng(0)
    assert [table("a  b", assumed=a, target=t, rng=rng) for a, t in ((0, 1), (0, 0), (1, 0))] == ["c", "a  b", None]


@pytest.mark.parametrize(
    ("text", "without", "with_it"),
    [
        ("It broke. BYE,  Sam", "It broke.", "It broke. BYE,  Sam"),
        ("bye sam it broke bye, sam", "it broke", "bye sam it broke bye, sam"),
        ("Goodbye, Sam", "Goodbye, Sam", "Goodbye, Sam Bye, Sam"),
    ],
)
def test_toggling_a_phrase(text, without, with_it):
    editor = WordToggle("Bye, Sam")
    assert [editor.edit(text, target) for target in (0, 1)] == [without, with_it]
    assert [editor.context_of(x) for x in (without, with_it)] == [0, 1]


@pytest.mark.parametrize(
    ("phrase", "with_it", "without"),
    [("包邮", "质量好包邮发货快", "质量好发货快"), ("❤", "so ❤\ufe0f nice", "so nice"), ("ฟรี", "ส่งฟรีวันนี้", "ส่งวันนี้")],
)
def test_a_toggle_leaves_no_trace_in_other_scripts(phrase, with_it, without):
    assert WordToggle(phrase).edit(with_it, 0) == without
