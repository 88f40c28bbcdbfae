"""A metric is added in one place, and then works wherever ours do."""

import pandas as pd
import pytest

from cdplugin import audit, metric
from cdplugin.core import registry
from tests.support import feature_frame, shell, train


@metric(lower_is_better=True)
def acc_missed_in_group_of_all(predictions):
    """Named like one of our shares, and like a figure that needs an attribute, but it is neither."""
    return (predictions.pred != predictions.y).sum()


@metric(on_pairs=True)
def n_steady(predictions):
    return (~predictions.flips().is_flipped).sum()


MISSED = acc_missed_in_group_of_all.__name__


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for name in (MISSED, "n_steady"):
        monkeypatch.setitem(registry.metrics.targets, name, f"{__name__}:{name}")


def test_it_is_in_a_runs_results_and_selects_the_epoch(capsys):
    feature_frame().to_parquet("rows.parquet")
    data = "-d table --dataset_kwargs path=rows.parquet features=height,shade label=kind attribute=site"
    found = train(f"{data} --algorithm ERM --n_epochs 4 --lr 0.01 --val_metric {MISSED}")
    test, validation = found["splits"]["test"], pd.read_csv("logs/val_eval.csv")[MISSED]
    assert test[MISSED] == round(test["n"] * (1 - test["acc_avg"]))
    assert found["best_epoch"] == validation.idxmin() != validation.idxmax()
    assert f"\n{MISSED}  " in capsys.readouterr().out
    for limit, status in ((test[MISSED], 0), (test[MISSED] - 1, 1)):
        assert shell(f"cdplugin audit logs/predictions/test.csv --max {MISSED}={limit}") == status


@pytest.mark.parametrize("attribute", ["", "--attribute site"])
def test_it_is_a_limit_on_existing_predictions(attribute):
    pd.DataFrame({"y": [0, 0, 1, 1] * 3, "site": ["a", "b"] * 6, "pred": [0, 1, 1, 1] * 3}).to_csv("rows.csv")
    command = f"cdplugin audit rows.csv --label y --pred pred {attribute} --max {MISSED}="
    assert (shell(command + "3"), shell(command + "2")) == (0, 1)


def test_it_is_in_the_audit_of_a_model_and_of_its_edits():
    rows = pd.DataFrame({"body": ["he ran far", "she is good", "he is good", "it rains"], "y": [1, 1, 0, 0]})

    def model(texts):
        return [int("good" in text and "she" in text) for text in texts]

    found = audit(rows, text="body", label="y", model=model, editor="gender")
    assert found[MISSED] == 1 and found["editors"]["gender"]["n_steady"] == 1
