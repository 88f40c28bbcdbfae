import json
import os
import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import FlippedTest, get_dataset
from cdplugin.editors.simple import ColorEditor
from cdplugin.runs.settings import resolve
from tests import support
from tests.support import shell, train, weights

SMALL_IMAGES = "--target_resolution 32 32 --resize_scale 0.15 --n_epochs 1"


def schema():
    return json.loads(Path("logs/predictions/schema.json").read_text())


def test_the_real_waterbirds_table(real_data):
    support.write_waterbirds(pd.read_csv(real_data / "waterbirds_metadata.csv.gz"))
    dataset = get_dataset("waterbirds")
    assert type(dataset).__name__ == "WaterbirdsDataset"
    assert dataset.rows.take(dataset.get_subset("train").indices).counts().tolist() == [[3498, 184], [56, 1057]]


@pytest.mark.slow
def test_the_paper_preset_leaves_batch_norm_statistics_alone_and_groupby_leaves_z_alone():
    support.write_waterbirds()
    results = train(
        f"-d waterbirds --preset paper --algorithm PriorCorrectedERM --groupby_fields y {SMALL_IMAGES} --model_kwargs pretrained=false"
    )
    config, saved = results["config"], weights("logs")
    assert (config["model"], config["optimizer"], config["lr"], config["optimizer_kwargs"]) == (
        "resnet50",
        "Adam",
        3e-5,
        {},
    )
    assert all(not t.any() for name, t in saved.items() if name.endswith(("running_mean", "num_batches_tracked")))
    assert not torch.equal(saved["model.bn1.weight"], torch.ones(64))
    assert schema()["z"] == ["land", "water"]
    assert {"adj_acc_avg", "acc_y:landbird_background:land"} <= set(pd.read_csv("logs/test_eval.csv"))


def test_celeba():
    support.write_celeba()
    results = train("-d celebA --algorithm PriorCorrectedERM --model small_cnn --n_epochs 1")
    assert results["splits"]["test"]["count_by_group"]["y:blond_male:1"] == 2


def test_civilcomments_has_wildss_own_groups_and_a_learned_prior(capsys):
    support.write_civilcomments()
    test = train(
        "-d civilcomments --algorithm PriorCorrectedERM --model bag_of_words --n_epochs 1 --dataset_kwargs min_group_size=2"
    )["splits"]["test"]
    assert len(test["acc_by_group"]) == 16 and test["acc_wg"] == pytest.approx(test["wilds_acc_wg"])
    assert "chose learned" in Path("logs/log.txt").read_text()
    assert [get_dataset("civilcomments").get_input(i) for i in range(3)] == ["", "None", "NA"]
    assert shell("cdplugin report logs --export wilds") == 0
    assert "it needs the seeds 0 to 4, and there is no run for 1, 2, 3, 4" in capsys.readouterr().out


@pytest.mark.parametrize(("attribute", "estimator"), [("user", "learned"), ("category", "counts")])
def test_amazon_by_reviewer_or_category(attribute, estimator):
    support.write_wilds_amazon()
    results = train(
        f"-d amazon --algorithm PriorCorrectedERM --algorithm_kwargs prior=balanced --model bag_of_words --n_epochs 1 --dataset_kwargs attribute={attribute}"
    )
    assert (
        "10th_percentile_acc" in results["splits"]["id_test"]
        and f"chose {estimator}" in Path("logs/log.txt").read_text()
    )


def test_any_wilds_dataset_can_be_flipped():
    from wilds.datasets.waterbirds_dataset import WaterbirdsDataset

    (support.write_waterbirds() / "RELEASE_v1.0.txt").touch()
    dataset = FlippedTest(WaterbirdsDataset(), ColorEditor(), attribute="background")
    test, flipped = (dataset.get_subset(split) for split in ("test", "test_flipped"))
    assert torch.equal(flipped.metadata_array[:, 0], 1 - test.metadata_array[:, 0]) and torch.equal(
        flipped.y_array, test.y_array
    )
    assert ColorEditor().context_of(flipped[0][0]) == 1


@pytest.mark.parametrize("root_dir", ["data", "data/waterbird_complete95_forest2water2"])
def test_waterbirds_as_its_archive_unpacks_shows_its_official_figure(root_dir, capsys):
    folder = support.write_waterbirds().rename("data/waterbird_complete95_forest2water2")
    before = sorted(Path("data").rglob("*"))
    test = train(f"-d waterbirds --algorithm ERM --model small_cnn --n_epochs 1 --root_dir {root_dir}")["splits"][
        "test"
    ]
    expected = sum(a * n for a, n in zip(test["acc_by_group"].values(), (3498, 184, 56, 1057), strict=True)) / 4795
    assert re.search(rf"WILDS's adj_acc_avg +\S+ +{expected:.3f}", capsys.readouterr().out)
    assert shell("cdplugin report logs") == 0 and "Average, training mix" in capsys.readouterr().out
    assert pd.read_csv("logs/leaderboard.csv").adj_acc_avg[0] == pytest.approx(expected)
    assert folder.exists() and sorted(Path("data").rglob("*")) == before


@pytest.mark.parametrize(
    ("dataset", "scheme", "fields", "n"),
    [
        ("amazon", "official", ["user"], 2),
        ("amazon", "time", ["year"], 2),
        ("amazon", "time_baseline", ["year"], 2),
        ("amazon", "books_generalization", ["category"], 2),
        ("amazon", "category_subpopulation", ["category"], 2),
        ("amazon", "A1CNQTCRQ35IMM_baseline", ["user"], 2),
        ("civilcomments", "official", ["black", "y"], 1),
        ("waterbirds", "official", ["background", "y"], 4),
    ],
)
def test_groups_follow_the_split_scheme(dataset, scheme, fields, n):
    config = resolve({"dataset": dataset, "split_scheme": scheme, "algorithm": "groupDRO", "train_loader": "group"})
    assert (list(config.groupby_fields), config.n_groups_per_batch) == (fields, n)


def test_amazon_selects_by_the_tenth_percentile_of_its_reviewers():
    reviews = pd.read_csv(support.write_wilds_amazon() / "reviews.csv")
    results = train("-d amazon --algorithm ERM --model bag_of_words --n_epochs 1")
    val = pd.read_csv("logs/predictions/val.csv")
    by_reviewer = (val.pred == val.y).groupby(reviews.reviewerID[val.id].to_numpy()).mean()
    assert results["history"][0]["val_score"] == pytest.approx(np.percentile(by_reviewer, 10))
    assert np.percentile(by_reviewer, 10) < results["splits"]["val"]["acc_avg"]


@pytest.mark.checkout
@pytest.mark.parametrize("dataset", ["amazon", "civilcomments", "celebA", "waterbirds"])
def test_a_benchmarks_defaults_are_the_checkouts_in_every_split_scheme(dataset):
    configs = Path(os.environ["WILDS_CHECKOUT"], "examples/configs")
    tables, models = (runpy.run_path(str(configs / name)) for name in ("datasets.py", "model.py"))
    own = tables["dataset_defaults"][dataset]
    for scheme, of_scheme in tables["split_defaults"].get(dataset, {"official": {}}).items():
        theirs = models["model_defaults"][own["model"]] | own | of_scheme
        ours = resolve({"dataset": dataset, "split_scheme": scheme, "algorithm": "ERM"}).as_stored()
        compared = [
            *("val_metric", "val_metric_decreasing", "groupby_fields", "model", "transform", "optimizer"),
            *("lr", "weight_decay", "batch_size", "n_epochs", "max_token_length", "max_grad_norm", "resize_scale"),
        ]
        assert {key: ours[key] for key in compared if key in theirs} == {k: theirs[k] for k in compared if k in theirs}
