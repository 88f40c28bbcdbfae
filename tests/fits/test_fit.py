import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse

from cdplugin import Algorithm, PriorCorrectedClassifier, UserError, audit, fit, load_run
from tests import support
from tests.support import TABLE, assert_same_run, saved_probabilities, train

WORDS = {"text": "body", "label": "rating", "attribute": "topic", "model": "bag_of_words", "n_epochs": 2}


@pytest.fixture
def reviews():
    return pd.DataFrame(support.review_rows())


def test_it_is_the_commands_run(reviews):
    support.write_csv(support.review_rows())
    train(f"{TABLE} --algorithm PriorCorrectedERM --algorithm_kwargs tau=1.5 --n_epochs 2")
    arrays = {"text": reviews.body.tolist(), "label": reviews.rating.to_numpy(), "attribute": reviews[["topic"]]}
    for number, (data, columns) in enumerate([("reviews.csv", {}), (reviews[::-1][::-1], {}), (None, arrays)]):
        run = fit(data, **{**WORDS, **columns}, tau=1.5, log_dir=f"fit{number}")
        assert_same_run("logs", run.log_dir)
        assert type(run) is type(load_run("logs"))
    assert fit(reviews, **WORDS, prior="paper").results["config"]["algorithm_kwargs"]["prior"] == "paper"


def test_it_needs_no_folder_and_leaves_the_process_and_the_frame_alone(reviews, capsys):
    before = reviews.copy(), torch.get_rng_state(), list(logging.getLogger("cdplugin").handlers)
    run = fit(reviews, **{**WORDS, "label": reviews.rating == "good"})
    assert list(Path.cwd().iterdir()) == [run.log_dir.parent]
    assert reviews.equals(before[0]) and torch.equal(torch.get_rng_state(), before[1])
    assert logging.getLogger("cdplugin").handlers == before[2]
    printed = capsys.readouterr()
    assert "Epoch 1  loss" in printed.out and "batch/s" in printed.err
    assert run.predict(["great sturdy fine"]) == [True]


def test_a_notebook_shows_a_table_in_which_names_stay_text(reviews):
    run = fit(reviews.replace({"topic": {"books": "<img src=x>"}}), **WORDS)
    page, worst = run._repr_html_(), f"{run.results['splits']['test']['acc_wg']:.3f} ["
    assert "<img" not in page and "&lt;img src=x&gt;" in page and f"<td>{worst}" in page and worst in repr(run)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"label": "ratings"}, "Did you mean 'rating'"),
        ({"n_epoch": 3}, "Did you mean 'n_epochs'"),
        ({"lr": -1}, "must be above 0"),
        ({"prior": "flat"}, "one of paper, balanced"),
        ({"algorithm": "ERM", "prior": "paper"}, "Unknown argument of fit, 'prior'"),
        ({"label": [0, 1]}, "label has 2 rows"),
        ({"text": None}, "one of text=COLUMN"),
        ({"wilds_dir": "x"}, "process of its own"),
        ({"resume": True}, "needs the log_dir"),
    ],
)
def test_a_mistake_raises_and_leaves_nothing(change, phrase, reviews):
    with pytest.raises(UserError, match=phrase):
        fit(reviews, **{**WORDS, **change})
    assert not list(Path.cwd().iterdir())


class Smoothed(Algorithm):
    def loss(self, logits, batch):
        return torch.nn.functional.cross_entropy(logits, batch.y, label_smoothing=0.5)


def test_options_that_only_python_can_give(reviews):
    def swap(x, *, assumed, target, rng):
        return f"{['books', 'tools'][target]} {x.partition(' ')[2]}"

    stars = reviews.assign(rating=np.where(reviews.rating == "good", 5, 1))
    options = {"label_map": {np.int64(1): "no, never", 5: "yes"}, "editor": swap, "algorithm": Smoothed}
    run = fit(stars[:200], test_path=stars[200:], **WORDS, **options, log_dir="logs")
    assert run.classes == ["no, never", "yes"] and run.results["splits"]["test_flipped"]["n_pairs"] == 100
    assert run.results["algorithm"].endswith(":Smoothed")
    with pytest.raises(UserError, match="data has changed"):
        fit(stars[:200], test_path=stars[201:], **WORDS, **options, log_dir="logs", resume=True)


@pytest.mark.parametrize("shape", [np.asarray, sparse.csr_matrix, pd.DataFrame, np.ndarray.tolist])
def test_scikit_learns_x(shape):
    frame = support.feature_frame(200).dropna()
    X = np.column_stack([frame.height, np.stack(frame.shade)])
    run = fit(shape(X), label=frame.kind, attribute=frame.site.to_numpy()[:, None], weight_decay=0.01)
    rows, saved = saved_probabilities(run.log_dir)
    np.testing.assert_allclose(run.predict_proba(shape(X[rows])), saved, atol=1e-5)
    assert run.results["splits"]["test"]["acc_avg"] > 0.8


@pytest.mark.parametrize("form", [Image.open, lambda file: np.asarray(Image.open(file)), Path])
def test_images_in_memory(form):
    images = support.write_images(48, (8, 8))
    flags = {"label": images["shape"], "attribute": images.place, "model": "small_cnn", "n_epochs": 1}
    inputs = list(map(form, images.file))
    run = fit(inputs, **flags)
    assert run.results["splits"] == fit(images, image="file", **flags).results["splits"]
    rows, saved = saved_probabilities(run.log_dir)
    np.testing.assert_allclose(run.predict_proba([inputs[row] for row in rows]), saved, atol=1e-5)


def test_waterbirds_from_fit_and_from_the_estimator(real_data):
    frame = pd.read_parquet(real_data / "waterbirds_dinov2_small.parquet")
    run = fit(frame, features="embedding", label="bird", attribute="background", split="split")
    worst_group = run.results["splits"]["test"]["acc_wg"]
    assert worst_group >= 0.91

    training, test = (frame[frame.split == split] for split in ("train", "test"))
    model = PriorCorrectedClassifier().fit(np.stack(training.embedding), training.bird, attribute=training.background)
    is_right = model.predict(np.stack(test.embedding)) == test.bird
    assert is_right.groupby([test.bird, test.background]).mean().min() >= 0.91
    found = audit(label=test.bird, attribute=test.background, score=run.predict_proba(test))
    assert found["acc_wg"] == worst_group


def test_a_series_in_another_order_is_refused(reviews):
    shuffled = reviews.sample(frac=1, random_state=0)
    with pytest.raises(UserError, match="data and label have the same index in different orders"):
        fit(shuffled, **{**WORDS, "label": reviews.rating})
    run = fit(shuffled, **{**WORDS, "label": shuffled.rating}, algorithm="ERM")
    assert audit(label=shuffled.rating, pred=shuffled.rating, attribute=shuffled.topic)["acc_wg"] == 1
    with pytest.raises(UserError, match="inputs and z have the same index"):
        run.predict(shuffled.body, z=reviews.topic)


def test_a_notebooks_usual_slips_are_named(reviews, caplog):
    with pytest.raises(UserError, match="keep_together=topic joins the rows into 2 set"):
        fit(reviews, **WORDS, keep_together="topic")
    run = fit(reviews, **WORDS, log_dir="used")
    with pytest.raises(UserError, match="overwrite=True"):
        fit(reviews, **WORDS, log_dir="used")
    with pytest.raises(UserError, match=r"An input is missing \(nan\)"):
        run.predict(["fine", np.nan])
    run = fit(support.feature_frame(), features="height,colour", label="kind", attribute="site")
    run.predict([{"height": 150, "colour": None}, {"heigth": 190, "colour": "red"}])
    assert "1 of 2 inputs lack the key 'height'" in caplog.text and "key 'colour'" not in caplog.text


class Weighted(Algorithm):
    def __init__(self, train, *, weights=None):
        super().__init__(train)


def test_an_option_is_stored_whole_or_refused():
    columns = {"features": "height", "label": "kind", "algorithm": Weighted, "log_dir": "logs", "n_epochs": 1}
    frame, weights = support.feature_frame(), np.ones(2000)
    assert fit(frame, **columns, weights=weights).results["config"]["algorithm_kwargs"]["weights"] == [1] * 2000
    weights[1000] = 50
    with pytest.raises(UserError, match="other settings"):
        fit(frame, **columns, weights=weights, resume=True)
    with pytest.raises(UserError, match=r"weights.*function"):
        fit(frame, **columns, weights=lambda row: 1, overwrite=True)


def test_pythons_ways_to_say_the_same_give_the_same_run():
    frame = support.feature_frame()
    names = dict(zip(frame.kind.unique(), "ab", strict=True))
    plain = fit(frame, features="height", label="kind", label_map=names, device="cpu")
    other = {"label_map": pd.Series(names), "device": torch.device("cpu"), "optimizer_kwargs": {}}
    same = fit(frame, features="height", label="kind", **other)
    assert same.results["config"]["solver"] == "exact" and same.results["splits"] == plain.results["splits"]
