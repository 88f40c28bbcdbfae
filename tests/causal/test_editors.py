import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cdplugin.causal.editors import ColorEditor, RewriteTable, SuffixEditor
from cdplugin.causal.word_swap import GenderSwap, WordSwap, WordToggle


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
    assert edit(GenderSwap(), text) == edit(GenderSwap(), text, 1, 0) == expected
    assert edit(GenderSwap(), text, 1, 1) == text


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
