"""Named properties, and attribute_property."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageFilter
from scipy.stats import chi2_contingency

import cdplugin
from cdplugin.data.properties import PROPERTIES, Pixels, best_cut
from tests import support

TABLE = "-d table --algorithm PriorCorrectedERM --model bag_of_words --n_epochs 1 --dataset_kwargs path=reviews.csv label=rating"


def of(name, x):
    return PROPERTIES[name].measure(Pixels(x) if isinstance(x, Image.Image) else x)


def test_images_worked_out_by_hand():
    halves = Image.new("RGB", (18, 2), "black")
    halves.paste((255, 255, 255), (0, 0, 9, 2))
    expected = {"brightness": 0.5, "contrast": 1, "size": 6, "aspect": 9, "saturation": 0, "blur": 0}
    assert {name: of(name, halves) for name in expected} == pytest.approx(expected)
    plain = {colour: Image.new("RGB", (1, 1), colour) for colour in ("red", "lime", "blue", "#ff0020", "#804040")}
    assert [round(of("hue", x)) for x in plain.values()] == [0, 120, 240, -7, 0]
    assert of("saturation", plain["#804040"]) == pytest.approx(0.5) and of("brightness", plain["red"]) == pytest.approx(
        0.299
    )
    assert of("size", Image.new("RGB", (9000, 10))) == 300 and of("contrast", Image.new("RGB", (4, 4))) == 0


def test_darkness_is_not_taken_for_blur_or_greyness_or_low_contrast():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8))
    dark = ImageEnhance.Brightness(image).enhance(0.3)
    for name in ("blur", "saturation", "contrast"):
        assert of(name, dark) == pytest.approx(of(name, image), abs=0.02)
    blurs = [of("blur", image.filter(ImageFilter.GaussianBlur(radius))) for radius in (0, 0.6, 1, 1.5)]
    assert blurs == sorted(set(blurs))


def test_texts_worked_out_by_hand():
    text = "ÉTÉ 2024, non!"
    expected = {"length": 3, "capitals": 3 / 6, "punctuation": 2 / 12, "digits": 4 / 12}
    assert {name: of(name, text) for name in expected} == pytest.approx(expected)
    assert of("capitals", "不好") == 0 and of("overlap", ("The cat sat.", "the dog sat down.")) == 0.5


@given(st.integers(0, 1000), st.integers(2, 4))
def test_the_cut_has_the_highest_chi_squared_of_all(seed, n_classes):
    rng = np.random.default_rng(seed)
    y = rng.integers(n_classes, size=200)
    numbers = (rng.normal(size=200) + 2 * y).round(1)
    edge = best_cut(numbers, y)

    def statistic(at):
        return chi2_contingency(pd.crosstab(numbers > at, y), correction=False).statistic

    assert statistic(edge) == pytest.approx(max(map(statistic, np.unique(numbers)[4:-4])))


def test_without_a_tie_the_cut_is_in_the_middle():
    rng = np.random.default_rng(0)
    assert {best_cut(np.arange(100.0), rng.integers(2, size=100)) for _ in range(50)} == {49}
    assert best_cut(np.array([0.1, 0.1, 0.93])) == 0.5 and best_cut(np.ones(5)) is None


@pytest.fixture
def shouting():
    """A tenth of the rows are in capitals, so the middle would be the wrong cut."""
    frame, rng = pd.DataFrame(support.review_rows(600)), np.random.default_rng(0)
    shouts = rng.random(600) < np.where(frame.rating == "bad", 0.2, 0.01)
    frame["body"] = np.where(shouts, frame.body.str.upper(), frame.body)
    frame.assign(split=np.resize(["train", "train", "val", "train", "test"], 600)).to_csv("reviews.csv", index=False)
    return shouts


def test_a_run_cuts_by_its_training_rows_and_keeps_the_cut(shouting, monkeypatch, refused):
    flags = f"{TABLE} text=body attribute_property=capitals split=split"
    first = support.train(flags)
    test = pd.read_csv("logs/predictions/test.csv")
    assert (test.z == shouting[test.id]).all()
    with monkeypatch.context() as patched:  # as if a library had changed
        patched.setitem(PROPERTIES, "capitals", PROPERTIES["digits"])
        assert support.train(f"{flags} --eval_only")["splits"] == first["splits"]
    refused(f"run_expt.py --log_dir logs {flags.replace('capitals', 'length')} --eval_only", "data")

    frame = pd.read_csv("reviews.csv")
    frame.loc[frame.split != "train", "rating"] = np.where(frame.body.str.len() > 50, "bad", "good")[
        frame.split != "train"
    ]
    frame.to_csv("reviews.csv", index=False)
    support.train(flags, "other")
    cuts = [json.loads(Path(run, "run.json").read_text())["preparation"]["property"] for run in ("logs", "other")]
    assert cuts[0] == cuts[1]


def test_one_text_of_a_pair_beside_another_attribute():
    frame = pd.read_csv(support.write_csv(support.pair_rows()))
    options = {"path": "reviews.csv", "text": "first,body", "label": "rating", "attribute": "topic"}
    topic, length = cdplugin.get_dataset("table", **options, attribute_property="body:length").rows.attributes
    edge = float(length.values[0].removeprefix("up to "))
    assert topic.name == "topic" and (length.codes == (frame.body.str.split().str.len() > edge)).all()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("text=body attribute_property=blur", "capitals"),
        ("text=body attribute_property=overlap", "length"),
        ("text=body attribute_property=topic:length", "one text column"),
        ("text=body attribute_property=punctuation", "the same punctuation"),
        ("features=topic attribute_property=length", "images or texts"),
    ],
)
def test_mistakes(options, phrase, shouting, refused):
    refused(f"run_expt.py --log_dir logs {TABLE} {options}", phrase)
