import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame
from scipy import stats
from sklearn.metrics import accuracy_score, log_loss

from cdplugin import UserError, audit, get_dataset, load_run
from tests.support import TABLE, review_rows, shell, train, without_parity, write_csv


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    columns = {
        "label": np.repeat(rng.choice(["cat", "dog"], 200), 2),
        "place": ["in", "out"] * 200,
        "score": rng.random(400),
    }
    return pd.DataFrame({**columns, "pair": np.arange(400) // 2}).assign(
        pred=lambda f: np.where(f.score > 0.5, "dog", "cat")
    )


def printed(command, capsys):
    capsys.readouterr()
    assert shell(f"cdplugin audit {command} --json") == 0
    return json.loads(capsys.readouterr().out)


def test_it_agrees_with_fairlearn_and_scipy(frame, capsys):
    frame.to_csv("scores.csv")
    found = printed("scores.csv --label label --attribute place --score score --pair pair", capsys)
    theirs = MetricFrame(
        metrics=accuracy_score, y_true=frame.label, y_pred=frame.pred, sensitive_features=frame[["label", "place"]]
    )
    assert found["acc_by_group"] == pytest.approx(
        {f"y:{y}_place:{z}": value for (y, z), value in theirs.by_group.items()}
    )
    assert (found["acc_avg"], found["acc_wg"]) == pytest.approx((theirs.overall, theirs.group_min()))
    assert found["corr_within_y"] == pytest.approx(
        {y: abs(stats.pearsonr(f.score, f.place == "in")[0]) for y, f in frame.groupby("label")}
    )
    assert found["log_loss"] == pytest.approx(log_loss(frame.label, frame.score))
    assert found["flip_rate"] == (frame.groupby("pair").pred.nunique() > 1).mean()


def test_arrays_frames_labels_and_the_positive_class(frame):
    expected = audit(frame, label="label", attribute="place", score="score")["acc_by_group"]
    assert (
        audit(label=frame.label.to_numpy(), attribute={"place": frame.place}, score=1 - frame.score, positive="cat")[
            "acc_by_group"
        ]
        == expected
    )
    by_label = audit(frame, label="label", attribute="place", pred="pred")
    assert by_label["acc_by_group"] == expected and "ece" not in by_label


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"score": [0.5, 3.0]}, "not a probability"),
        ({"score": [0.5, np.nan]}, "position 1"),
        ({"pred": [0, 1]}, "the labels are a, b"),
        ({}, "--model"),
        ({"score": [0.5]}, "has 1 rows"),
        ({"score": [0, 1], "pair": [1, 1]}, "label changes"),
    ],
)
def test_refusals(change, phrase):
    with pytest.raises(UserError, match=phrase):
        audit(label=["a", "b"], attribute=[0, 1], **change)


def test_a_runs_files_give_its_results_again(capsys):
    for flags, files, split in [
        ("--n_epochs 2", "logs/predictions/test_flipped.csv logs/predictions/test.csv", "test_flipped"),
        (f"{TABLE} attribute=topic,Age,n min_group_size=5 --n_epochs 1", "logs/predictions/test.csv", "test"),
    ]:
        write_csv([{**row, "Age": i / 7, "n": f"={i % 9}"} for i, row in enumerate(review_rows())])
        expected = train(f"{flags} --algorithm PriorCorrectedERM --overwrite")["splits"][split]
        assert without_parity(printed(f"{files} --calibrate", capsys)) == expected


@pytest.mark.slow
def test_correction_after_training(capsys, refused):
    erm = train("--algorithm ERM --n_epochs 10")["splits"]["test"]
    corrected = printed("logs/predictions/test.csv --correct balanced", capsys)
    assert corrected["acc_wg"] > erm["acc_wg"] + 0.15
    test, digits = pd.read_csv("logs/predictions/test.csv"), get_dataset("colored_digits")
    again = load_run("logs").predict([digits.get_input(i) for i in test.id], z=test["value:color"], prior="balanced")
    assert (again == test.y).mean() == corrected["acc_avg"]
    train("--algorithm PriorCorrectedERM --n_epochs 1 --overwrite")
    refused("cdplugin audit logs/predictions/test.csv --correct paper", "corrected twice")


def test_neither_audit_nor_help_imports_torch(frame):
    frame.to_csv("scores.csv")
    Path("check.py").write_text("""
import contextlib, sys
from cdplugin.cli import main, run_expt
with contextlib.suppress(SystemExit):
    run_expt.main(["--help"])
assert "numpy" not in sys.modules
assert main.main("audit scores.csv --label label --attribute place --score score".split()) == 0
assert main.main("audit scores.csv --label label --score score --min acc_avg=1 --junit a.xml --html a.html".split()) == 1
assert "torch" not in sys.modules
""")
    assert "worst-group accuracy" in subprocess.check_output([sys.executable, "check.py"], text=True)


@pytest.mark.parametrize(("positive", "warns"), [(None, True), ("bad", False)])
def test_a_score_that_runs_the_wrong_way_is_questioned(positive, warns, caplog):
    audit(label=["bad", "bad", "good", "good"], attribute=[0, 1, 0, 1], score=[0.9, 0.8, 0.2, 0.1], positive=positive)
    assert ("probability of 'good', yet is lower on those rows. If it is that of 'bad'" in caplog.text) == warns
