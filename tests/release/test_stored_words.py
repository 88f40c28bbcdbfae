"""The words and edits of format 1. The expected values are what 6363c04 gave."""

import re
from pathlib import Path

import numpy as np
import pytest
import regex

from cdplugin.data.words import has_any
from cdplugin.runs.upgrade.words import ATTRIBUTE_WORDS_PATTERN, BAG_OF_WORDS_PATTERN, former_editor


@pytest.mark.parametrize(
    ("name", "contexts", "text", "expected", "digest"),
    [
        (
            "gender",
            ["a", "b"],
            "We paid her promptly for Mum's queen size bed at he.org",
            "We paid his promptly for Mum's king size bed at she.org",
            "ed10ded16a4c",
        ),
        (
            "names",
            ["a", "b"],
            "An Emily saw Susan and Karen in St. John, by the mike",
            "A Yuki saw Haruka and Haruka in St. Wei, by the minjun",
            "445064cd8d5e",
        ),
        (
            "names",
            ["hispanic", "white"],
            "Carlos met Robert and Richard",
            "James met Miguel and Miguel",
            "2eb1573111df",
        ),
        (
            "identity",
            ["a", "b"],
            "A Muslim of the Catholic Church, French fries, a French horn",
            "A Jew of the atheist Church, French fries, a Russian horn",
            "91de2b50269a",
        ),
        ("identity", ["black", "white"], "black and white voters", "black and black voters", "38a8bbfdbc22"),
        ("words:w.csv", ["a", "b"], "a book at book.com, दिनों", "a anvil at anvil.com, रातों", "476085db331c"),
        ("toggle-words:包邮", ["a", "b"], "质量好包邮发货快", "质量好 发货快", "ab05c8a531c0"),
    ],
)
def test_a_former_editor_makes_the_same_edits(name, contexts, text, expected, digest):
    Path("w.csv").write_text("a,b\nbook,anvil\nदिन,रात\n", encoding="utf-8")
    editor = former_editor(name, contexts)
    assert editor(text, assumed=1, target=0, rng=np.random.default_rng(0)) == expected
    assert editor.digest.startswith(digest)


def test_the_other_editors_are_as_they_were():
    assert not any(former_editor(name, ["a", "b"]) for name in ("suffix", "rewrites:a.csv", "words.py:edit"))


def test_the_former_patterns():
    text = "दिनों x² a_b don't 😡 好吃! ½ e\u0301?"
    assert regex.findall(BAG_OF_WORDS_PATTERN, text) == re.findall(r"\w+|[!?]", text)
    found, absent = has_any("👍,ดี", ["body"], [["👍🏽", "ดีมาก"]], ATTRIBUTE_WORDS_PATTERN)
    assert (found.tolist(), absent) == ([True, False], ["ดี"])
