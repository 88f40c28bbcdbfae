import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from cdplugin import FlippedTest, get_dataset
from cdplugin.causal.editors import ColorEditor
from tests import support
from tests.support import train, weights

SMALL_IMAGES = "--target_resolution 32 32 --resize_scale 0.15 --n_epochs 1"


def schema():
    return json.loads(Path("logs/predictions/schema.json").read_text())


def test_the_real_waterbirds_table(real_data):
    support.write_waterbirds(pd.read_csv(real_data / "waterbirds_metadata.csv.gz"))
    dataset = get_dataset("waterbirds")
    assert type(dataset).__name__ == "WaterbirdsDataset"
    assert dataset.rows.take(dataset.get_subset("train").indices).counts().tolist() == [[3498, 184], [56, 1057]]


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


def test_civilcomments_has_wildss_own_groups_and_a_learned_prior():
    support.write_civilcomments()
    test = train(
        "-d civilcomments --algorithm PriorCorrectedERM --model bag_of_words --n_epochs 1 --dataset_kwargs min_group_size=2"
    )["splits"]["test"]
    assert len(test["acc_by_group"]) == 16 and test["acc_wg"] == pytest.approx(test["wilds_acc_wg"])
    assert "chose learned" in Path("logs/log.txt").read_text()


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
