"""Sweep folders of a43dcd7 and 6363c04. log_losses.json is what 6363c04 went on to give. Never regenerate them."""

import json
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from tests.support import ROOT, results, shell, train


@pytest.fixture(autouse=True)
def stored(in_a_scratch_folder):
    for name in ("6363c04/sweeps", "format_1/input_rules_1"):
        with tarfile.open(ROOT / f"tests/fixtures/{name}.tar.gz") as tar:
            tar.extractall(filter="data")
    yield
    for module in ("stored_method", "stored_factor"):
        sys.modules.pop(module, None)


def plan(capsys, name, more="", out=None):
    """The lines of a dry run, for the finished runs and for the others."""
    capsys.readouterr()
    assert shell(f"cdplugin sweep {name}.toml --out {out or name} --dry_run {more}") == 0
    lines = capsys.readouterr().out.splitlines()
    return [[line for line in lines if line.startswith(state)] for state in ("finished", "to run")]


def log_losses(folder):
    found = {}
    for run in (results(path.parent) for path in Path(folder).glob("*/results.json")):
        prior = [run["config"]["algorithm_kwargs"].get("prior", "paper")] if "Prior" in run["algorithm"] else []
        found[" ".join([run["algorithm"], *prior, str(run["seed"])])] = run["splits"]["test"]["log_loss"]
    return found


def board(folder):
    return pd.read_csv(f"{folder}/leaderboard.csv")


@pytest.mark.parametrize(
    ("name", "out", "n_runs"),
    [
        *(("frozen", "frozen", 3), ("bare", "bare", 1), ("loose", "loose", 1), ("drawn", "drawn", 2)),
        *(("copies", "copies_swept", 1), ("birds", "birds_swept", 1)),
    ],
)
def test_finished_runs_are_finished(name, out, n_runs, capsys):
    finished, left = plan(capsys, name, out=out)
    assert len(set(finished)) == n_runs and not left


def test_a_longer_search_draws_from_the_range_that_it_began_with(capsys):
    def first_epochs(out):
        return {int(n) for n in re.findall(r"first_epochs=(\d+)", str(plan(capsys, "drawn", "--search 12", out)))}

    assert first_epochs("drawn") == {1, 2, 3, 4} and first_epochs("new") == {1, 2}


def test_each_prior_finds_its_own_run_whatever_the_manifest_lists(capsys):
    for _ in range(2):
        for prior in ("paper", "balanced"):
            more = f"--algorithms PriorCorrectedERM --algorithm_kwargs prior={prior} --solver sgd"
            ((line,), left) = plan(capsys, "frozen", more)
            config = results(line.partition("--log_dir=")[2].split()[0])["config"]
            assert config["algorithm_kwargs"].get("prior", "paper") == prior and not left
        manifest = json.loads(Path("frozen/sweep.json").read_text())
        manifest["runs"] = {name: flags for name, flags in manifest["runs"].items() if flags["algorithm"] == "ERM"}
        Path("frozen/sweep.json").write_text(json.dumps(manifest))
    assert [len(lines) for lines in plan(capsys, "frozen")] == [3, 0]


def test_what_is_typed_outranks_the_kept_defaults_and_a_new_folder_has_todays(capsys):
    assert [len(lines) for lines in plan(capsys, "frozen", "--solver exact")] == [0, 3]
    _, left = plan(capsys, "frozen", out="new")
    assert len(left) == 2 and all("--solver=exact" in line and "prior=paper" not in line for line in left)


def test_a_sweep_keeps_the_steps_that_a_precision_once_asked_for(capsys):
    """The manifest is as 6363c04 writes it for this command."""
    pd.DataFrame({"x": range(200), "y": [0, 1] * 100, "z": [0, 0, 1, 1] * 50}).to_csv("numbers.csv", index=False)
    Path("s.toml").write_text('datasets = ["table"]\nalgorithms = ["ERM"]\nseeds = [0]')
    typed = {"dataset_kwargs": {"path": "numbers.csv", "features": "x", "label": "y", "attribute": "z"}}
    typed["precision"] = "fp32"
    flags = {"dataset": "table", "algorithm": "ERM", "seed": 0, **typed, "solver": "sgd"}
    manifest = {"format": 1, "title": "s", "changes": typed, "published": None, "runs": {"table_ERM_seed0_0": flags}}
    Path("s").mkdir()
    Path("s/sweep.json").write_text(json.dumps(manifest))
    more = "--dataset_kwargs path=numbers.csv features=x label=y attribute=z --precision fp32"
    assert "--solver=sgd" in plan(capsys, "s", more)[1][0] and "sgd" not in plan(capsys, "s", more, out="new")[1][0]


def test_an_old_folder_reports_and_its_old_report_is_kept():
    before = Path("frozen/leaderboard.md").read_text()
    for _ in range(2):
        assert shell("cdplugin report frozen") == 0
    assert Path("frozen/leaderboard.earlier.md").read_text() == before
    names = ["ERM", "PriorCorrectedERM (prior=balanced)", "PriorCorrectedERM (prior=paper)"]
    assert sorted(board("frozen").method) == names
    for suffix in ("html", "md", "tex"):
        assert "prior=paper" in Path(f"frozen/leaderboard.{suffix}").read_text().replace(r"\allowbreak{}", "")


def test_a_run_of_a_loose_file_goes_on_under_another_spelling_and_refuses_an_edit(refused):
    (run,) = Path("loose").glob("table_*")
    flags = "-d table --dataset_kwargs path=reviews.csv text=body label=rating attribute=topic --model bag_of_words "
    flags += "--model_kwargs n_buckets=64 --algorithm stored_method:Scaled --resume"
    assert results(run) == train(flags, run)
    Path("stored_method.py").write_text(Path("stored_method.py").read_text() + "# edited\n")
    refused(f"run_expt.py {flags} --log_dir {run}", "The file of stored_method:Scaled has changed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more", "seeds"),
    [
        ("cut", "", [3]),
        ("frozen", "--seeds 0 1 --algorithms PriorCorrectedERM Reweighted", [2, 2, 2]),
        ("bare", "--seeds 0 1", [2]),
    ],
)
def test_interrupted_waiting_and_added_runs_end_as_they_would_have(name, more, seeds, capsys):
    assert shell(f"cdplugin sweep {name}.toml --out {name} --parallel 1 {more}") == 0
    printed, expected = capsys.readouterr(), json.loads(Path("log_losses.json").read_text())[name]
    assert "began under other defaults, and keeps them" in printed.out and "get the same splits" in printed.err
    assert {key: log_losses(name)[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert board(name).seeds.tolist() == seeds and board(name).data.nunique() == 1
    assert not plan(capsys, name, more)[1] and not plan(capsys, name)[1]


@pytest.mark.slow
def test_a_new_method_in_the_first_releases_sweep_joins_its_board(capsys):
    assert shell("cdplugin sweep copies.toml --out copies_swept --algorithms ERM Reweighted --parallel 1") == 0
    printed, table = capsys.readouterr(), board("copies_swept")
    assert "1 finished, 1 to go" in printed.out and "get the same splits" in printed.err
    assert len(table) == 2 and table.data.nunique() == 1 and "30 test rows" in table.data[0]


def test_what_a_stored_run_has_no_digest_of_is_watched_from_the_first_sweep_on(capsys):
    for name in ("loose", "frozen"):
        assert shell(f"cdplugin sweep {name}.toml --out {name}") == 0
    Path("stored_factor.py").write_text("FACTOR = 3.0\n")
    shutil.copy("dino/model.safetensors", "encoder")
    assert not plan(capsys, "loose")[0] and not plan(capsys, "frozen")[0]
