import numpy as np
import pytest

from cdplugin import get_dataset
from cdplugin.datasets.review_tone import _SPECIFIC, _parts
from tests.support import train


def test_colour_follows_the_label_in_training_only():
    dataset = get_dataset("colored_digits", correlation=0.9)
    for split, share in (("train", 0.9), ("val", 0.5), ("test", 0.5)):
        subset = dataset.get_subset(split)
        is_green = np.array([np.asarray(subset[i][0])[..., 1].any() for i in range(len(subset))])
        assert (is_green == subset.y_array.numpy()).mean() == pytest.approx(share, abs=0.01)


def test_a_dataset_answers_wildss_eval():
    test = get_dataset("colored_digits").get_subset("test")
    by_colour = test.metadata_array[:, test.metadata_fields.index("color")]
    results, text = test.eval(by_colour, test.y_array, test.metadata_array)
    assert (results["acc_avg"], results["acc_wg"], results["count_y:0_color:red"]) == (
        0.5,
        0,
        90,
    ) and "worst-group" in text


def test_review_tone():
    dataset = get_dataset("review_tone")
    rows = {split: dataset.get_subset(split).indices for split in dataset.split_dict}
    assert dataset.rows.take(rows["test"]).groups.sizes().tolist() == [500] * 8
    training = dataset.rows.take(rows["train"])
    assert len(training) == 20_000 and (training.y == training.z.codes).mean() == pytest.approx(0.85, abs=0.01)
    by_content = [sum(map(dataset.get_input(i).count, _SPECIFIC)) > 2 for i in rows["train"]]
    assert 0.82 < (by_content == training.y).mean() < 0.86
    table_1 = {(0, 1): "positive", (0, 0): "negative", (1, 1): "neutral", (1, 0): "positive"}
    for i in np.r_[rows["test"], rows["test_flipped"]]:
        content, tone, _ = _parts(dataset.get_input(i))
        assert tone == table_1[dataset.rows.strata[0].codes[i], dataset.rows.z.codes[i]]
        assert content == _parts(dataset.get_input(dataset.rows.id[i]))[0]


@pytest.mark.slow
def test_the_main_job_beats_erm():
    ours, erm = (train(f"--algorithm {name}", name)["splits"]["test_flipped"] for name in ("PriorCorrectedERM", "ERM"))
    assert ours["acc_wg"] > erm["acc_wg"] + 0.15 and ours["flip_rate"] < erm["flip_rate"]
