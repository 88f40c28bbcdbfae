"""A run replaces or deletes only what a run wrote, and never loads a damaged file."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from cdplugin import UserError, load_run
from cdplugin.data import stored as names
from tests.support import NO_COLONS, TABLE, review_rows, run_in_subprocess, shell, snapshot, train, write_csv

QUICK = f"{TABLE} --algorithm ERM --n_epochs 2 --scheduler none --model_kwargs n_buckets=512"


@pytest.fixture(autouse=True)
def reviews(in_a_scratch_folder):
    write_csv(review_rows())


def put(files):
    for name, content in files.items():
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("logs", name).write_text(content)


def test_overwrite_leaves_all_that_no_run_wrote_even_the_input():
    mine = {
        "human_eval.csv": "epoch,score\n1,2\n",
        "old_val_eval.csv": "epoch,acc_avg\n0,0.5\n",
        "my_algo.csv": "a\n",
        "predictions/input.csv": Path("reviews.csv").read_text(),
        "predictions/deep/notes.txt": "mine",
        "predictions/ensemble_pred.csv": "0\n1\n",
        "predictions/distilled_model.pth": "mine",
        "table_split:test_seed:0_epoch:99_pred.csv": "0\n1\n",
        "best_epoch:3_model.pth": "mine",
        "other_seed:0_epoch:best_model.pth": "another run's",
        ".video.partial": "mine",
    }
    put(mine)
    for seed in (0, 1):  # first where there was never a run, then over one
        train(f"{QUICK} --dataset_kwargs path=logs/predictions/input.csv --overwrite --seed {seed}")
        assert {name: Path("logs", name).read_text() for name in mine} == mine
    assert not list(Path("logs").glob("table*seed:0_epoch:[!9]*"))


@pytest.mark.parametrize(
    "name",
    [
        "predictions/test.csv",
        "predictions/schema.json",
        "predictions",
        "results.json",
        "run.json",
        "log.txt",
        "val_eval.csv",
        "resume.pt",
        "failure.txt",
    ],
)
def test_a_users_file_in_the_way_is_named_before_training(name, refused):
    put({name: '{"format": 1, "accuracy": 0.9}'})
    before = snapshot()
    for flag in ("", "--overwrite", "--resume"):
        refused(f"run_expt.py {QUICK} {flag}", name)
    assert snapshot() == before


def test_a_runs_file_that_the_user_replaced_is_theirs(refused, shared_run):
    shared_run(QUICK)
    refused(
        f"run_expt.py {QUICK} --overwrite --dataset_kwargs path=logs/predictions/test.csv text=id label=y attribute=z",
        "its own input",
    )
    put({"predictions/test.csv": "my,own\n"})
    for flag in ("--overwrite", "--eval_only", "--resume"):
        refused(f"run_expt.py {QUICK} {flag}", "predictions/test.csv")
    assert Path("logs/predictions/test.csv").read_text() == "my,own\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", '{"format": "mine"}'),
        ("predictions/schema.json", '{"format": 1, "columns": []}'),
        ("predictions/test.csv", "id,y,z,group,pred,comment\n1,0,0,0,0,fine\n"),
    ],
)
def test_a_replacement_that_resembles_the_runs_file_is_the_users(name, content, refused, shared_run):
    shared_run(QUICK)
    put({name: content})
    refused(f"run_expt.py {QUICK} --overwrite", name)
    assert Path("logs", name).read_text() == content


def test_whole_results_vouch_for_settings_that_were_cut_short(shared_run):
    shared_run(QUICK)
    os.truncate("logs/run.json", 100)
    assert train(f"{QUICK} --overwrite --seed 1")["seed"] == 1 and not list(Path("logs").glob("*seed:0*"))


def test_a_copy_under_the_name_of_an_epoch_that_the_run_never_saved_is_the_users(refused):
    train(f"{QUICK} --save_step 2")
    mine = {"table_seed:0_epoch:0_model.pth": "a copy", "table_split:test_seed:0_epoch:0_pred.csv": "notes"}
    put(mine)
    refused(f"run_expt.py {QUICK} --eval_only", "epoch:0_pred.csv")
    refused(f"run_expt.py {QUICK} --overwrite --save_step 1", "epoch:0_model.pth")
    train(f"{QUICK} --overwrite")
    assert {path.name: path.read_text() for path in Path("logs").glob("*epoch:[01]*")} == mine


def test_a_run_of_wilds_alone_can_be_evaluated_but_is_never_deleted(refused, shared_run):
    scores = shared_run(QUICK)["splits"]
    shutil.rmtree("logs/predictions")
    for name in ("run.json", "results.json", "resume.pt", "groups.pt"):
        Path("logs", name).unlink()
    before = snapshot()
    for flag in ("", "--overwrite"):
        refused(f"run_expt.py {QUICK} {flag}", "log.txt")
    assert snapshot() == before
    for _ in range(2):  # the second finds results.json, and no run.json
        assert train(f"{QUICK} --eval_only")["splits"] == scores


def test_a_damaged_record_vouches_for_nothing_and_a_whole_one_for_damaged_files(refused, shared_run):
    shared_run(QUICK)
    put({"results.json": "", "val_eval.csv": "\0" * 50})
    assert len(train(f"{QUICK} --overwrite")["history"]) == 2
    put({"run.json": "\0" * 50, "results.json": "\0" * 50})
    before = snapshot()
    for flag in ("--resume", "--eval_only", "--overwrite"):
        refused(f"run_expt.py {QUICK} {flag}", "run.json")
    assert snapshot() == before


@pytest.mark.parametrize("damage", ["zeroed", "zeroed start", "one bit", "cut", "empty"])
def test_damaged_tensors_are_refused_by_name(damage, refused, shared_run):
    shared_run(QUICK)
    for path, flags in (
        (Path("logs/resume.pt"), "--resume"),
        (Path("logs/table_seed:0_epoch:best_model.pth"), "--eval_only"),
    ):
        content = bytearray(path.read_bytes())
        middle = len(content) // 2
        if damage == "one bit":
            content[middle] ^= 1
        elif damage.startswith("zeroed"):
            start = middle if damage == "zeroed" else 0
            content[start : start + 2000] = bytes(2000)
        path.write_bytes({"cut": content[:middle], "empty": b""}.get(damage, content))
        refused(f"run_expt.py {QUICK} {flags}", f"{path} is damaged")
    with pytest.raises(UserError, match=r"best_model\.pth is damaged"):
        load_run("logs")


@pytest.mark.slow
def test_a_disk_without_colons_gets_other_names_and_the_same_run():
    train(f"{QUICK} --n_epochs 3", "usual")
    for flags in ("", "--resume --n_epochs 3", "--eval_only"):
        status, output = run_in_subprocess(f"run_expt.py {QUICK} {flags}", NO_COLONS)
        assert status == 0 and "cannot hold colons" in output, output
    assert run_in_subprocess("cdplugin report logs --export wilds", NO_COLONS)[0] == 0
    assert Path("logs/wilds/ERM/table/table_split-test_seed-0_epoch-best_pred.csv").exists()
    assert not [path for path in Path("logs").rglob("*") if ":" in path.name]
    texts = ["great fine", "awful poor"]
    assert (load_run("logs").predict_proba(texts) == load_run("usual").predict_proba(texts)).all()
    train(f"{QUICK} --overwrite --n_epochs 3")  # as after copying the folder to another disk
    assert not list(Path("logs").glob("*seed-0*"))


def test_a_colon_that_opens_a_hidden_stream_is_not_taken_for_a_name(monkeypatch):
    write = Path.write_bytes
    assert names.allows_colons(Path())
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: write(Path(str(path).partition(":")[0]), data))
    assert not names.allows_colons(Path()) and os.listdir() == ["reviews.csv"]


def test_a_report_passes_over_other_tools_files_and_replaces_none(refused):
    train(QUICK, "logs/ours")
    put({"a/results.json": '{"format": "coco"}', "b/results.json": '{"epoch": 0}\n{"epoch": 1}', "c/run.json": "[]"})
    put({"d/sweep.json": json.dumps({"format": 1, "method": "bayes"}), "sweep.json": "{"})
    for _ in range(2):
        assert shell("cdplugin report logs") == 0
    assert pd.read_csv("logs/leaderboard.csv").status.tolist() == ["ok"]
    refused("cdplugin sweep demo --out logs/d", "sweep.json")
    put({"e/leaderboard.csv": "team,points\n"})
    refused("cdplugin report logs --out logs/e", "leaderboard.csv")
    refused("cdplugin sweep demo --out logs/e", "leaderboard.csv")
    assert os.listdir("logs/e") == ["leaderboard.csv"]
