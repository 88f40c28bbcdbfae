from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdplugin import Algorithm, AttributeDataset, audit
from cdplugin.algorithms.cda import FullCDA
from cdplugin.datasets.flipped import EditedMetadata
from cdplugin.evaluation.readable import readable
from cdplugin.hosts.wilds.run import Steering
from tests import support
from tests.support import TABLE, review_rows, shell, train, write_csv


def test_average_accuracy_breaks_a_tie_and_the_board_says_so():
    found = train(f"{support.write_rare_label()} --algorithm PriorCorrectedERM")
    validation = pd.read_csv("logs/val_eval.csv")
    assert set(validation.acc_wg) == {0} and found["best_epoch"] == validation.acc_avg.idxmax() > 0
    assert found["splits"]["test"]["acc_avg"] > 0.9
    assert shell("cdplugin report logs --rule worst_group") == 0
    assert pd.read_csv("logs/leaderboard.csv").acc_avg[0] == pytest.approx(found["splits"]["test"]["acc_avg"])
    assert "The tie goes to the highest average" in Path("logs/leaderboard.md").read_text()


@pytest.mark.parametrize("sign", [1, -1])
def test_wilds_is_steered_to_the_same_epochs(sign):
    steering, best, kept = Steering(None, lower_is_better=sign < 0), None, []
    verdicts = [(np.nan, True), (0.5, True), (0.5, True), (0.5, False), (0.5, True), (0.4, False), (0.6, True)]
    for score, is_best in verdicts:
        given = steering.score_for_wilds(sign * score, is_best)
        kept.append(best is None or sign * given > sign * best)  # WILDS's rule
        best = given if kept[-1] else best
        assert np.isnan(score) or given == pytest.approx(sign * score)
    assert kept == [is_best for _, is_best in verdicts]


def test_groups_left_out_are_counted_and_the_worst_named():
    shop = np.repeat([f"shop{i}" for i in range(40)] + ["kiosk", "stall"], [100] * 40 + [80, 6])
    y = np.arange(len(shop)) % 2
    found = audit(label=y, attribute={"shop": shop}, pred=np.where((shop == "kiosk") & (y == 1), 0, y))
    assert found["acc_wg"] == 1 and found["groups_left_out"]["count"] == 4
    assert found["groups_left_out"]["worst"][0] == {"name": "y:1_shop:kiosk", "n": 40, "accuracy": 0}
    assert "4 group(s) with under 50 rows" in readable({"": found}) and "label = 1, shop = kiosk (0.000" in readable(
        {"": found}
    )


def test_a_run_and_its_board_name_them_too(capsys):
    write_csv(review_rows())
    train(f"{TABLE} min_group_size=12 --algorithm ERM --n_epochs 1 --val_metric acc_avg")
    printed = capsys.readouterr().out
    assert (
        printed.index('left out are 2 smaller: "rating = ')
        < printed.index("Epoch 0")
        < printed.index("The worst of those left out")
    )
    assert shell("cdplugin report logs") == 0 and "The worst of those left out: rating = " in capsys.readouterr().out


@pytest.mark.parametrize("groupby", ["", "--groupby_fields color y"])
def test_the_batchs_group_and_the_training_tables_follow_an_edit(groupby, monkeypatch):
    batches = []
    monkeypatch.setattr(
        FullCDA, "loss", lambda self, logits, batch: batches.append(batch) or Algorithm.loss(self, logits, batch)
    )
    train(f"--algorithm FullCDA --n_epochs 1 --frac 0.3 {groupby}")
    _, y, z, group = (np.concatenate(column) for column in zip(*batches, strict=True))
    assert (group == 2 * y + z).all() and 0.4 < (y == z).mean() < 0.6
    counts = np.bincount(group).tolist()
    assert pd.read_csv("logs/train_eval.csv").filter(like="count_y").iloc[0].tolist() == counts
    assert pd.read_csv("logs/train_algo.csv").filter(like="count_group").sum().tolist() == counts


@pytest.mark.parametrize("n_flags", [1, 5])
def test_an_edited_row_has_the_metadata_of_a_row_that_was_always_so(n_flags):
    rng, n = np.random.default_rng(0), 3000
    attributes = {f"a{i}": rng.random(n) < 0.2 + i / 10 for i in range(n_flags)}
    splits, strata = np.resize(["train", "val", "test"], n), {"kind": rng.integers(2, size=n)}
    dataset = AttributeDataset(["x"] * n, rng.integers(2, size=n), attributes, splits, strata=strata)
    rows, kind = dataset.rows, strata["kind"]
    ids, models = np.flatnonzero(kind == 1)[:200], np.flatnonzero(kind == 1)[200:400]
    edited = EditedMetadata(dataset)(ids, rows.y[models], rows.z.codes[models])
    assert (edited[:, :-1] == dataset.metadata_array[models, :-1]).all()  # the last says where a row came from
    assert (rows.edited(ids, rows.y[models], rows.z.codes[models]).group.codes == rows.group.codes[models]).all()
