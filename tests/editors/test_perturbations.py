"""The editors that spoil an input, in an audit and in training."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cdplugin
from cdplugin.editors.names import EDITORS
from tests import support


def edits(name, x):
    editor = EDITORS[name].build("", None)
    assert editor.edit(x, 0) is x
    return [editor.edit(x, target) for target in range(1, editor.n_contexts)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("case", "Straße, ok", ["straße, ok", "STRASSE, OK"]),
        (
            "punctuation",
            'Well, "don\'t" pay 3.5% - or -2.',
            ["Well don't pay 3.5% or -2", 'Well, "don\'t" pay 3.5% - or -2!'],
        ),
        ("punctuation", "好，不好？", ["好不好", "好，不好？"]),
        ("punctuation", "one,two...three", ["one two three", "one,two...three!"]),
        ("punctuation", "?!", ["?!", "?!"]),
        ("typos", "a cat 2024 不好不好", ["a cat 2024 不好不好"] * 3),
    ],
)
def test_texts(name, text, expected):
    assert edits(name, text) == expected


@given(st.lists(st.sampled_from(["kettle", "a", "Привет", "naïve!", "42"]), min_size=1, max_size=40))
def test_a_typo_swaps_drops_or_doubles_one_inner_letter(words):
    text, n_long = " ".join(words), sum(len(word) > 3 for word in words)
    swapped, dropped, doubled = edits("typos", text)
    n_typos = 1 + n_long // 10 if n_long else 0
    assert sorted(swapped) == sorted(text) and len(text) - len(dropped) == len(doubled) - len(text) == n_typos
    assert [word[0] for word in dropped.split()] == [word[0] for word in words]


def test_images():
    plain = Image.new("RGB", (20, 10), (100, 40, 200))
    assert [x.getpixel((0, 0)) for x in edits("brightness", plain)] == [(50, 20, 100), (150, 60, 255)]
    assert edits("grey", plain)[0].getpixel((0, 0)) == (76, 76, 76)
    noisy = Image.fromarray(np.random.default_rng(0).integers(256, size=(10, 20, 3), dtype=np.uint8))
    for name in ("blur", "jpeg"):
        (edited,) = edits(name, noisy)
        assert (edited.size, edited.mode) == (noisy.size, "RGB") and np.std(edited) < 0.9 * np.std(noisy)


def test_an_audit_finds_a_model_that_reads_capitals_and_its_command_needs_no_attribute():
    support.write_csv(support.review_rows(600))
    options = {
        "text": "body",
        "label": "rating",
        "model": lambda texts: ["bad" if x.isupper() else "good" for x in texts],
    }
    found = cdplugin.audit("reviews.csv", **options, editor=["case", "typos"])
    assert [one["flip_rate"] for one in found["editors"].values()] == [1, 0]
    flags = f"{found['command'].removeprefix('run_expt.py')} --model bag_of_words --model_kwargs cased=true"
    flags = flags.replace("--log_dir=logs/without_case", "")
    ours, erm = support.train(flags), support.train(flags.replace("LogitPairing", "ERM"), "erm")
    assert ours["splits"]["test_flipped"]["flip_rate"] < erm["splits"]["test_flipped"]["flip_rate"] / 3
    assert ours["labels_used"] == {"train": 0, "val": 0} and "no attribute" not in str(ours["warnings"])
    audited = cdplugin.audit("reviews.csv", model="erm", label="rating", editor="case")["editors"]["case"]
    assert audited["flip_rate"] == erm["splits"]["test_flipped"]["flip_rate"]


@pytest.mark.parametrize("algorithm", ["GuessCDA", "FullCDA"])
def test_edited_rows_keep_their_groups_whatever_the_attribute(algorithm):
    frame = pd.DataFrame(support.review_rows())
    frame.assign(topic=np.resize(["a", "b", "c"], 300)).to_csv("reviews.csv", index=False)
    found = support.train(f"{support.TABLE} editor=punctuation --algorithm {algorithm} --n_epochs 1")
    assert found["splits"]["test_flipped"]["count_by_group"] == {
        k: 2 * n for k, n in found["splits"]["test"]["count_by_group"].items()
    }
    assert found["splits"]["test_flipped"]["n_pairs"] == 60 and found["labels_used"]["train"] == 0


@pytest.mark.slow
def test_a_frozen_image_model_trains_on_them(tiny_siglip):
    support.write_images()
    options = {"image": "file", "label": "shape", "attribute": "place", "editor": "brightness", "n_epochs": 1}
    run = cdplugin.fit("images.csv", **options, algorithm="FullCDA", model=tiny_siglip, freeze_featurizer=True)
    audited = cdplugin.audit("images.csv", model=run, label="shape", editor="brightness")["editors"]["brightness"]
    assert audited["n_edits"] == 2 * audited["n_editable"] == run.results["splits"]["test_flipped"]["n"]
    assert audited["flip_rate"] == run.results["splits"]["test_flipped"]["flip_rate"]
