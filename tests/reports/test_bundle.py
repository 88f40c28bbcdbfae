"""report --bundle, and a report on a bundle."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest

from tests import support
from tests.reports.boards import HOSTILE, report
from tests.reports.test_harness_runs import domainbed, subpopbench
from tests.support import ROOT, run_in_subprocess, shell

TABLES = ["leaderboard.csv", "leaderboard.pairs.csv", "leaderboard.tex"]


def assert_same_tables_elsewhere(flags=""):
    """Returns the archive's files."""
    report(f"--bundle paper.zip {flags}")
    before = {
        name: Path("out", name).read_bytes()
        for name in (*TABLES, *(f"figures/{one.name}" for one in Path("out/figures").glob("[!.]*")))
    }
    (
        shutil.rmtree("runs"),
        Path("far/away").mkdir(parents=True),
        shutil.move("paper.zip", "far/away"),
        os.chdir("far/away"),
    )
    assert shell("cdplugin report paper.zip") == 0
    assert {name: Path("paper_report", name).read_bytes() for name in before} == before
    with zipfile.ZipFile("paper.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
def test_a_sweeps_bundle_gives_its_tables_and_its_readme_runs_it_again():
    Path("lab").mkdir(), shutil.copy(ROOT / "examples/shapes.py", "lab")
    Path("s.toml").write_text(
        '# My sweep\ndatasets = [{ name = "lab/shapes.py:Shapes", dataset_kwargs = { n = 400 } }]\n'
        'algorithms = [{ name = "VSLoss", algorithm_kwargs = { gamma = [0.1, 0.5] } }]\n'
    )
    assert run_in_subprocess("cdplugin sweep s.toml --out runs --model linear --seeds 3")[0] == 0
    Path("lab/shapes.py").write_text("It was edited after the sweep.")
    files = assert_same_tables_elsewhere("--curve gamma")
    assert (
        files["code/lab/shapes.py"] == (ROOT / "examples/shapes.py").read_bytes()
        and b"# My sweep" in files["code/s.toml"]
    )
    assert b"torch==" in files["requirements.txt"] and not [
        name for name in files if name.endswith((".pt", ".pth", ".html"))
    ]
    board = pd.read_csv("paper_report/leaderboard.csv")
    assert board.data[0].rpartition("data ")[2][:8].encode() in files["README.md"]
    zipfile.ZipFile("paper.zip").extractall(), os.chdir("code")
    (again,) = (line for line in files["README.md"].decode().splitlines() if "cdplugin sweep" in line)
    assert run_in_subprocess(again)[0] == 0
    pd.testing.assert_frame_equal(
        *(one.drop(columns=["train_seconds", "run"]) for one in (board, pd.read_csv("runs/s/leaderboard.csv")))
    )
    assert run_in_subprocess(files["commands.txt"].decode().splitlines()[0])[0] == 0
    assert support.results("again/0")["splits"]["test"]["acc_wg"] in board.acc_wg.tolist()


def test_no_row_of_the_data_is_in_it_and_runs_without_a_result_stay_listed(add_run):
    add_run(), add_run(seed=1), (add_run(seed=2) / "results.json").unlink()
    assert HOSTILE in Path("runs/0/predictions/mistakes.json").read_text()
    files = assert_same_tables_elsewhere("--rule last_epoch")
    assert not [name for name, content in files.items() if b"alert(1)" in content]
    assert "runs/runs/0/predictions/test.csv" in files and b"Not finished" in files["report/leaderboard.csv"]
    assert json.loads(files["runs/runs/2/run.json"])["preparation"] == {}
    assert "holds no models" in Path("paper_report/leaderboard.md").read_text()
    assert shell("cdplugin report paper.zip --rule val_metric --out other") == 0
    assert "rule: val_metric" in Path("other/leaderboard.tex").read_text()


def test_the_runs_of_other_harnesses_can_be_bundled():
    domainbed(), domainbed(trial=1), domainbed(held_out=(0, 1)), subpopbench()
    assert b"Left out: 1 run(s)" in assert_same_tables_elsewhere()["report/leaderboard.tex"]


def test_code_that_a_run_did_not_keep_is_named(add_run, capsys):
    add_run("gone.py:Mine", algorithm_code="12345678")
    report("--bundle paper.zip")
    assert "The runs of Mine kept no copy of your code" in capsys.readouterr().out


def test_the_code_of_a_method_that_failed_is_in_it_or_is_named(add_run, capsys):
    add_run(), (add_run(seed=1) / "results.json").unlink()
    start = json.loads(Path("runs/1/run.json").read_text())
    Path("runs/1/run.json").write_text(json.dumps(start | {"sources": {"../lab/failed.py": "its text"}}))
    runs = {"0": {}, "1": {"algorithm": "lab/failed.py:A"}, "2": {"algorithm": "never.py:B", "dataset": "d"}}
    Path("runs/sweep.json").write_text(json.dumps({"format": 2, "title": "T", "runs": runs}))
    report("--bundle paper.zip")
    printed = capsys.readouterr().out
    assert zipfile.ZipFile("paper.zip").read("code/lab/failed.py") == b"its text"
    assert "a copy of never.py" in printed and "a copy of lab/failed.py" not in printed


def test_what_is_no_bundle_is_refused_and_no_file_is_replaced(add_run, refused):
    add_run()
    Path("mine.zip").write_text("My own work")
    refused("cdplugin report runs --bundle mine.zip", "may hold your work", "--bundle")
    refused("cdplugin report runs --bundle runs/leaderboard.csv", "named for two outputs")
    refused("cdplugin report mine.zip", "nor a whole bundle")
    report("--bundle paper.zip"), report("--bundle paper.zip")
    refused("cdplugin report paper.zip runs", "by itself")
    Path("cut.zip").write_bytes(Path("paper.zip").read_bytes()[:2000])
    refused("cdplugin report cut.zip", "nor a whole bundle")
    for change, phrase in (
        ({"roots": [str(Path.cwd())]}, "outside itself"),
        ({"format": 9}, "Upgrade"),
        ({"rule": "x"}, "whole bundle"),
    ):
        with zipfile.ZipFile("odd.zip", "w") as archive:
            archive.writestr("bundle.json", json.dumps({"roots": ["."], "out": ".", "rule": "average"} | change))
        refused("cdplugin report odd.zip", phrase)
    assert Path("mine.zip").read_text() == "My own work"
