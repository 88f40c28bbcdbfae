"""An ONNX export as the model of an audit."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cdplugin
from tests import support

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["words", "tokens", "pair", "image", "features"])
def test_it_scores_as_its_run_does(kind, tiny_bert):
    reviews = pd.DataFrame(support.pair_rows(100)).assign(body=lambda frame: frame.body.str.title())
    frame, columns, flags = {
        "words": lambda: (reviews, {"text": "body"}, {"model": "bag_of_words", "model_kwargs": {"cased": True}}),
        "tokens": lambda: (reviews.assign(body=reviews["first"]), {"text": "body"}, {"model": tiny_bert, "lr": 0.01}),
        "pair": lambda: (reviews, {"text": "first,body"}, {"model": tiny_bert, "lr": 0.01}),
        "image": lambda: (
            support.write_images().rename(columns={"shape": "rating"}),
            {"image": "file"},
            {"model": "small_cnn"},
        ),
        "features": lambda: (
            support.feature_frame().rename(columns={"kind": "rating"}),
            {},
            {"features": "height,colour,shade"},
        ),
    }[kind]()
    run = cdplugin.fit(frame, label="rating", algorithm="ERM", **columns, **flags, **{"n_epochs": 2} if columns else {})
    run.export("shipped", to="onnx")
    ours, shipped = (cdplugin.audit(frame, label="rating", model=model, **columns) for model in (run, "shipped"))
    assert shipped["acc_avg"] == ours["acc_avg"] and shipped["log_loss"] == pytest.approx(ours["log_loss"], abs=1e-5)
    assert shipped["log_loss"] != pytest.approx(np.log(2), abs=1e-4)


def test_a_released_export_opens_and_a_damaged_one_is_named(refused):
    support.write_csv(support.review_rows())
    support.train(f"{support.TABLE} --algorithm ERM")
    assert support.shell("cdplugin export logs --to onnx --out shipped") == 0
    options, audit = (
        {"text": "body", "label": "rating", "model": "shipped"},
        "cdplugin audit reviews.csv --label rating",
    )
    before, file = cdplugin.audit("reviews.csv", **options), Path("shipped/preprocessing.json")
    steps = {name: value for name, value in json.loads(file.read_text()).items() if name != "cased"}
    file.write_text(json.dumps(steps | {"format": 1, "word_pattern": r"\w+|[!?]"}))
    assert cdplugin.audit("reviews.csv", **options) == before
    refused(f"{audit} --model shipped", "--text")
    refused(f"{audit} --text body,topic --model shipped", "reads text")
    refused(f"{audit} --text body --model shipped/model.onnx", "the folder")
    Path("shipped/model.onnx").write_bytes(b"cut")
    refused(f"{audit} --text body --model shipped", "cannot be opened")
    file.unlink()
    refused(f"{audit} --text body --model shipped", "no preprocessing.json")
