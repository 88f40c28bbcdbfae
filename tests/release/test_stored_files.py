"""Files written by released versions must open in every later one. Add to tests/fixtures; never regenerate."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from cdplugin import load_run
from tests.support import ROOT, TABLE, results, shell, train

FLAGS = f"{TABLE} editor=gender --algorithm PriorCorrectedERM --model_kwargs n_buckets=128 --n_epochs 2 --lr 0.1"


@pytest.fixture(autouse=True)
def format_1(in_a_scratch_folder):
    shutil.copytree(ROOT / "tests/fixtures/format_1", ".", dirs_exist_ok=True)
    with tarfile.open("runs.tar.gz") as tar:  # packed, since WILDS's file names hold colons, which Windows forbids
        tar.extractall(filter="data")


def test_a_finished_run(capsys):
    stored = results("finished")["splits"]
    assert shell("cdplugin audit finished/predictions/test.csv finished/predictions/test_flipped.csv --json") == 0
    audited = json.loads(capsys.readouterr().out)
    assert all(
        audited[key] == pytest.approx(stored["test_flipped"][key]) for key in ("acc_wg", "flip_rate", "ece_corrected")
    )
    assert shell("cdplugin report finished") == 0
    assert pd.read_csv("finished/leaderboard.csv").acc_avg[0] == pytest.approx(stored["test"]["acc_avg"])
    test = pd.read_csv("finished/predictions/test.csv")
    assert load_run("finished").predict(pd.read_csv("reviews.csv").body[test.id]) == test.pred_name.tolist()


def test_a_checkpoint_from_the_middle_of_an_epoch():
    resumed = train(f"{FLAGS} --resume", "interrupted")
    assert "Resuming at epoch 1, batch 1" in Path("interrupted/log.txt").read_text()
    assert resumed["splits"]["test"]["log_loss"] == pytest.approx(
        results("finished")["splits"]["test"]["log_loss"], abs=1e-4
    )


def test_a_sweep_file_and_its_folder(capsys):
    assert shell("cdplugin sweep sweep.toml --out swept") == 0
    assert "2 finished, 0 to go" in capsys.readouterr().out


def test_a_worksheet(capsys):
    assert shell("cdplugin worksheet import sheet.csv") == 0
    assert "3 rewritten, 1 blank, 0 unchanged, 0 unknown" in capsys.readouterr().out
