"""bag_of_words, and the words that it shares with scans and probes."""

import re

import pandas as pd
import pytest
import regex
import torch
from hypothesis import given
from hypothesis import strategies as st

import cdplugin
from cdplugin.core.errors import UserError
from cdplugin.data.kinds import TEXT
from cdplugin.data.words import BAG_PATTERN, PROBE_PATTERN, length_of, words_of
from cdplugin.models.small import bag_of_words
from cdplugin.models.spec import ModelSpec

FAMILY = "👨\u200d👩\u200d👧"
# The two texts of a pair differ only in what a careless split loses.
PAIRS = [
    ("आज दिन है", "आज दान है"),
    ("இது கடல்", "இது காடல்"),
    ("it came 👍🏻", "it came 👍🏿"),
    ("made in 🇸🇪", "made in 🇪🇸"),
    (f"for {FAMILY}", "for 👨👩👧"),
    ("paid in €", "paid in £"),
    ("it came :)", "it came :("),
    ("这是牛奶", "这是奶牛"),
    ("これはおいしい", "これはまずい"),
    ("อาหารดีมาก", "อาหารดูมาก"),
    ("ອາຫານດີ", "ອາຫານບໍ່ດີ"),
    ("ម្ហូបល្អ", "ម្ហូបមិនល្អ"),
    ("အစားကောင်း", "အစားမကောင်း"),
]


def test_a_bag_tells_texts_apart_in_any_script():
    for pair in PAIRS:
        one, other = bag_of_words(ModelSpec("bag_of_words", 2, "text")).preprocess.once(pair)
        assert sorted(one.tolist()) != sorted(other.tolist()), pair


def test_a_run_learns_what_only_a_vowel_sign_tells():
    pair, endings = PAIRS[0], [chr(ord("一") + i) for i in range(240)]  # so that no text repeats
    frame = pd.DataFrame({"body": [pair[i % 2] + ending for i, ending in enumerate(endings)], "y": ["a", "b"] * 120})
    frame["shop"] = ["x", "x", "y", "y"] * 60
    run = cdplugin.fit(frame, text="body", label="y", attribute="shop", algorithm="ERM", model="bag_of_words")
    assert list(run.predict([text + "上下" for text in pair])) == ["a", "b"]
    assert run.results["splits"]["test"]["acc_avg"] == 1


def test_a_probe_tells_them_apart_too():
    for pair in PAIRS:
        one, other = TEXT.coarse_features(pair).toarray()
        assert (one != other).any(), pair


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("किताबें अच्छी", ["किताबें", "अच्छी"]),
        (f"ok{FAMILY}👍🏽🇰🇪🇯🇵", ["ok", FAMILY, "👍🏽", "🇰🇪", "🇯🇵"]),
        ("❤\ufe0flove 1\ufe0f\u20e3st", ["❤", "love", "1\ufe0f\u20e3", "st"]),
        ("新iPhoneケース", ["新", "iphone", "ケ", "ー", "ス"]),
        ("น้ำ\u200bดี", ["น้ำ", "ดี"]),
        ("좋은 제품", ["좋은", "제품"]),
    ],
)
def test_words(text, expected):
    assert words_of(text) == expected


def test_a_length_counts_characters_where_there_are_no_spaces():
    assert [length_of(text) for text in ("It's fine, thanks.", "质量很好", "ดีมาก ok")] == [3, 4, 5]


@given(st.text("abz_09 \n.,'\"-!?/é"))
def test_plain_english_splits_as_under_re(text):
    assert regex.findall(BAG_PATTERN, text) == re.findall(r"\w+|[!?]", text)
    assert regex.findall(PROBE_PATTERN, text) == re.findall(r"\w+|[^\w\s]", text)


def test_the_network_is_an_embedding_bag_that_does_without_one(monkeypatch):
    classifier = bag_of_words(ModelSpec("bag_of_words", 2, "text"), n_buckets=50)
    network, preprocess = classifier.network, classifier.preprocess
    assert list(network.state_dict()) == ["words.weight", "head.weight", "head.bias"]
    torch.nn.init.normal_(network.words.weight)
    rows = preprocess.once(["a b b c", "d"])
    bags = [torch.nn.functional.embedding_bag(ids[None], network.words.weight, mode="sum") for ids in rows]
    expected = network.head(torch.cat([bags[0] / 2, bags[1]]))
    monkeypatch.delattr(torch, "embedding_bag")
    logits = network(preprocess.collate(rows))
    torch.testing.assert_close(logits, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), network.words.weight) for out in (logits, expected)))


@pytest.mark.parametrize(("pattern", "phrase"), [("[a", "not a regular expression"), ("(a)(b)", "several groups")])
def test_a_bad_pattern_is_refused(pattern, phrase):
    with pytest.raises(UserError, match=phrase):
        bag_of_words(ModelSpec("bag_of_words", 2, "text"), word_pattern=pattern)
