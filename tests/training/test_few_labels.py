"""Runs that have the attribute on some rows or none, or from which it is hidden."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cdplugin
from tests import support
from tests.support import assert_same_run, results, train, train_in

SPLITS = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
DATA = "-d table --dataset_kwargs path=rows.csv features=core,cue_* label=kind split=split"
LABELLED = f"{DATA} attribute=site"
BALANCED = "--algorithm PriorCorrectedERM --algorithm_kwargs prior=balanced"


@pytest.fixture(autouse=True)
def frame(in_a_scratch_folder):
    """The site shows plainly in six columns. It agrees with the label on 92% of training rows, and half of the rest."""
    rng, n = np.random.default_rng(0), 1500
    y, split = rng.integers(2, size=n), np.resize(SPLITS, n)
    z = np.where(rng.random(n) < np.where(split == "train", 0.92, 0.5), y, 1 - y)
    columns = {f"cue_{i}": (2 * z - 1 + rng.normal(0, 0.6, n)).round(3) for i in range(6)}
    columns |= {"core": (2 * y - 1 + rng.normal(0, 0.9, n)).round(3), "split": split}
    frame = pd.DataFrame({**columns, "kind": np.array(["low", "tall"])[y], "site": np.array(["north", "south"])[z]})
    frame.to_csv("rows.csv", index=False)
    return frame


def true_worst_group(frame, log_dir="logs"):
    test = pd.read_csv(f"{log_dir}/predictions/test.csv")
    return (test.pred == test.y).groupby([test.y, frame.site[test.id].to_numpy()]).mean().min()


def stored_attribute(log_dir="logs"):
    (column,) = torch.load(f"{log_dir}/attributes.pt", weights_only=True)["attributes"]
    return np.array(column["values"])[column["codes"].numpy()], column["known"].numpy()


def assert_scrambling_changes_nothing(frame, flags, host=None):
    train_in(host, flags, "true")
    hidden = ~stored_attribute("true")[1]
    scrambled = frame.site.where(~hidden, np.random.default_rng(1).choice(["north", "south", "west"], len(frame)))
    frame.assign(site=scrambled).to_csv("rows.csv", index=False)
    train_in(host, flags, "scrambled")
    torch.testing.assert_close(support.weights("true", "best"), support.weights("scrambled", "best"), rtol=0, atol=0)
    true, other = results("true"), results("scrambled")
    assert [epoch["val_score"] for epoch in true["history"]] == [epoch["val_score"] for epoch in other["history"]]
    assert true["splits"]["test"]["acc_wg"] == pytest.approx(true_worst_group(frame, "true"))
    assert true["splits"]["test"]["acc_wg"] != other["splits"]["test"]["acc_wg"]


@pytest.mark.parametrize(
    ("budget", "algorithm"),
    [
        ("none", BALANCED),
        ("40", BALANCED),
        ("val", BALANCED),
        ("none", "--algorithm groupDRO --n_epochs 2"),
        ("40", "--algorithm JTT --lr 0.01 --n_epochs 2 --uniform_over_groups"),
        ("40", "--algorithm DFR"),
    ],
)
def test_scrambling_every_hidden_label_gives_the_same_model(budget, algorithm, frame):
    assert_scrambling_changes_nothing(frame, f"{LABELLED} {algorithm} --attribute_labels {budget}")


@support.checkouts
def test_scrambling_changes_nothing_in_a_checkout(checkout, frame):
    assert_scrambling_changes_nothing(frame, f"{LABELLED} {BALANCED} --attribute_labels 40 --n_epochs 2", checkout)


def test_a_budget_is_a_seeded_sample_of_validation_rows(frame):
    for seed in (0, 1):
        train(f"{LABELLED} {BALANCED} --attribute_labels 40 --seed {seed}", seed)
    (values, first), (_, second) = stored_attribute(0), stored_attribute(1)
    assert first.sum() == second.sum() == 40 and (first != second).any() and set(frame.split[first]) == {"val"}
    assert (values == frame.site)[first].all() and (values == frame.site).mean() > 0.95


@pytest.mark.parametrize(
    "host", [None, pytest.param(support.REAL, marks=pytest.mark.checkout)], ids=["built-in", "real"]
)
@pytest.mark.parametrize("share", [0, 0.1], ids=["no column", "a tenth of the rows"])
def test_the_shortcut_is_removed_without_most_labels(share, host, frame):
    frame.assign(site=frame.site.where(np.random.default_rng(0).random(len(frame)) < share)).to_csv("rows.csv")
    flags = f"{LABELLED} missing_attribute=keep" if share else f"{DATA} --infer_attribute"
    steps = "--lr 0.05 --n_epochs 4" if host else ""
    found = train_in(host, f"{flags} {BALANCED} {steps}")
    assert true_worst_group(frame) > 0.7 and found["data"]["rows"] == {"train": 900, "val": 300, "test": 300}
    assert found["inference"]["method"] == ("probe" if share else "twins")
    assert 250 < found["splits"]["test"]["n_inferred"] <= 300


def test_erm_needs_no_attribute_and_keeps_the_shortcut(frame):
    run = cdplugin.fit(
        frame, features="core,cue_*", label="kind", split="split", algorithm="ERM", val_metric="acc_wc", log_dir="logs"
    )
    test = pd.read_csv("logs/predictions/test.csv")
    assert run.results["splits"]["test"]["acc_wc"] == pytest.approx((test.pred == test.y).groupby(test.y).mean().min())
    assert true_worst_group(frame) < 0.6 and run.results["labels_used"] == {"train": 0, "val": 0}


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ("--algorithm ERM", (0, 300)),
        ("--algorithm ERM --val_metric acc_avg", (0, 0)),
        ("--algorithm ERM --attribute_labels 40", (0, 40)),
        ("--algorithm Reweighted --val_metric acc_wc", (900, 0)),
        ("--algorithm Reweighted --val_metric acc_wc --attribute_labels val", (0, 300)),
        ("--algorithm Reweighted --attribute_labels none", (0, 0)),
    ],
)
def test_results_count_the_labels_of_training_and_of_selection(flags, used):
    assert tuple(train(f"{LABELLED} {flags}")["labels_used"].values()) == used


def test_a_board_keeps_budgets_apart_and_says_what_each_used():
    train(f"{LABELLED} --algorithm ERM", "runs/erm")
    for budget in ("all", 40, "none"):
        train(f"{LABELLED} {BALANCED} --attribute_labels {budget}", f"runs/{budget}")
    assert support.shell("cdplugin report runs") == 0
    board = pd.read_csv("runs/leaderboard.csv")
    assert sorted(zip(board.train_labels, board.val_labels, strict=True)) == [(0, 0), (0, 40), (0, 300), (900, 300)]
    assert "attribute labels (300 validation)" in Path("runs/leaderboard.html").read_text()


def test_figures_on_inferred_groups_are_marked_wherever_they_show(capsys):
    train(f"{DATA} {BALANCED} --infer_attribute")
    for command in (None, "cdplugin audit logs/predictions/test.csv", "cdplugin report logs --out report"):
        assert command is None or support.shell(command) == 0
        assert "inferred" in capsys.readouterr().out
    for name in ("logs/log.txt", *(f"report/leaderboard.{kind}" for kind in ("html", "md", "tex", "csv"))):
        assert "inferred" in Path(name).read_text(), name
    train(f"{DATA} --algorithm ERM --infer_attribute", "erm")
    assert support.shell("cdplugin report logs erm --out report") == 0
    printed = capsys.readouterr().out
    assert "No gain is shown" in printed and "Gain over ERM" not in printed
    assert pd.read_csv("logs/predictions/test.csv").inferred.all() and "inferred" in str(cdplugin.load_run("logs"))


def test_a_probe_says_how_good_it_is_and_warns_if_the_features_hide_the_attribute(frame):
    plain = train(f"{LABELLED} {BALANCED} --attribute_labels 100", "plain")
    frame.assign(site=np.random.default_rng(2).permutation(frame.site)).to_csv("rows.csv", index=False)
    hidden = train(f"{LABELLED} {BALANCED} --attribute_labels 100", "hidden")
    assert plain["inference"]["probe"]["site"]["mean"] > 0.95 and "held-out labels" in Path("plain/log.txt").read_text()
    assert hidden["inference"]["probe"]["site"]["mean"] < 0.7
    assert ["unreliable" in json.dumps(found["warnings"]) for found in (plain, hidden)] == [False, True]


@pytest.mark.parametrize(
    ("category", "budget", "is_found"),
    [("appliances", "40", True), ("video_games", "none", True), ("appliances", "none", False)],
)
def test_a_word_planted_in_real_reviews_is_inferred_or_the_run_warns(category, budget, is_found, real_data):
    reviews = pd.read_json(real_data / f"amazon2018_{category}.json.gz", lines=True).dropna(subset="reviewText")
    reviews = reviews[reviews.overall != 3].drop_duplicates("reviewText").sample(3000, random_state=0)
    is_good = (reviews.overall > 3).to_numpy()
    has_word = np.random.default_rng(0).random(len(reviews)) < np.where(is_good, 0.9, 0.1)
    texts = list(reviews.reviewText.str[:200] + np.where(has_word, " walrus", ""))
    options = {"model": "bag_of_words", "n_epochs": 1, "log_dir": "logs", "attribute_labels": budget}
    run = cdplugin.fit(texts, label=is_good.astype(int), attribute=has_word.astype(int), **options)
    is_right = pd.Series(np.isin(stored_attribute()[0], ["1", "like 1"]) == has_word)
    assert (is_right.groupby([is_good, has_word]).mean().min() > 0.9) == is_found
    assert is_found or "unreliable" in str(run.results["warnings"])


def test_the_twins_warn_where_there_is_no_shortcut_to_find(frame):
    frame.assign(kind=np.random.default_rng(2).permutation(frame.kind)).to_csv("rows.csv", index=False)
    assert "unreliable" in json.dumps(train(f"{DATA} {BALANCED} --infer_attribute")["warnings"])


def test_a_resumed_run_keeps_the_groups_that_it_inferred(monkeypatch):
    flags = f"{DATA} --algorithm groupDRO --resume --scheduler StepLR"
    train(f"{flags} --n_epochs 2", "unbroken"), train(f"{flags} --n_epochs 1")
    monkeypatch.setattr("cdplugin.training.attribute_labels.Twins", None)
    train(f"{flags} --n_epochs 2")
    assert_same_run("unbroken", "logs")
    assert train(f"{flags} --n_epochs 2 --eval_only")["splits"] == results("unbroken")["splits"]


@pytest.mark.slow
def test_augmentation_and_flip_rate_work_with_hidden_labels():
    def flip_rate(algorithm, budget):
        found = train(f"--n_epochs 3 --attribute_labels {budget} --algorithm {algorithm}", f"{algorithm}_{budget}")
        return found["splits"]["test_flipped"]["flip_rate"]

    assert max(flip_rate("FullCDA", "none"), flip_rate("FullCDA", 60)) < flip_rate("ERM", "none") / 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (f"{LABELLED} --attribute_labels 301", "the 300 validation rows"),
        (f"{LABELLED} --attribute_labels 0", "attribute_labels"),
        (f"{DATA} --attribute_labels 40", "this data has none"),
        (f"{DATA} attribute=blank", "missing_attribute=keep"),
        (f"{DATA} attribute=blank missing_attribute=keep", "empty in every row"),
        (f"{DATA} attribute_words=no", "text"),
        ("--val_metric flip_rate --attribute_labels none", "true attribute"),
    ],
)
def test_mistakes(flags, phrase, frame, refused):
    frame.assign(blank="").to_csv("rows.csv", index=False)
    refused(f"run_expt.py --algorithm ERM {flags}", phrase)
    assert not Path("logs/run.json").exists()


@pytest.mark.parametrize(("budget", "least"), [(40, 0.87), ("none", 0.80)])
def test_waterbirds_with_few_labels(budget, least, real_data):
    """One seed of the five on the results page."""
    columns = {"features": "embedding", "label": "bird", "attribute": "background", "split": "split"}
    run = cdplugin.fit(
        real_data / "waterbirds_dinov2_small.parquet", **columns, attribute_labels=budget, log_dir="logs"
    )
    assert run.results["splits"]["test"]["acc_wg"] >= least
