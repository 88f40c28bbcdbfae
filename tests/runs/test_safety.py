"""What hurts WILDS's users, and must not hurt ours. CDPLUGIN_KILLS=20 runs the long version."""

import os
import random
import signal
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import load_run
from cdplugin.hosts.builtin import loop
from cdplugin.runs.config import RunConfig
from cdplugin.runs.scoring import History
from tests.support import (
    REAL,
    TABLE,
    assert_same_run,
    results,
    review_rows,
    run_in_subprocess,
    saved_probabilities,
    shell,
    snapshot,
    start,
    train,
    train_in,
    wait_for,
    write_amazon,
    write_csv,
)

N_KILLS = int(os.environ.get("CDPLUGIN_KILLS", 3))
QUICK = f"{TABLE} --algorithm ERM --n_epochs 2"


@pytest.fixture(autouse=True)
def reviews(in_a_scratch_folder):
    write_csv(review_rows())


def stamp():
    return Path("logs/resume.pt").stat().st_mtime_ns if Path("logs/resume.pt").exists() else 0


@pytest.mark.slow
def test_sigkill_at_random_moments_changes_nothing(tiny_bert):
    flags = f"-d suffix_amazon --algorithm FullCDA --model {tiny_bert} --lr 0.01 --n_epochs {3 + 3 * N_KILLS} --dataset_kwargs path={write_amazon()} n_per_class=150"
    train(flags, "unbroken")
    command, rng, n_in_a_save = f"run_expt.py {flags} --checkpoint_every 3 --resume", random.Random(0), 0
    for kill in range(N_KILLS):
        before, process = stamp(), start(command)
        wait_for(lambda: stamp() != before)  # noqa: B023
        time.sleep(rng.uniform(0, 0.2))
        if kill % 2:
            wait_for(lambda: any(Path("logs").glob(".*.partial")))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        n_in_a_save += any(Path("logs").glob(".*.partial"))
    print(f"{n_in_a_save} of {N_KILLS} kills came during a save")
    assert shell(command) == 0
    assert_same_run("unbroken", "logs")
    assert not list(Path("logs").glob(".*.partial"))


@pytest.mark.parametrize(
    ("number", "flags"),
    [
        (signal.SIGTERM, "--algorithm groupDRO"),
        (signal.SIGINT, "--algorithm DFR --scheduler StepLR --loader_kwargs num_workers=1"),
        (signal.SIGUSR1, "--algorithm PriorCorrectedERM"),
    ],
)
@pytest.mark.slow
def test_signals_save_mid_epoch(number, flags):
    flags = f"{TABLE} {flags} --n_epochs 2 --batch_size 16"
    train(flags, "unbroken")
    signal_at_step_17 = f"""
import itertools, os
from cdplugin.hosts.builtin.learner import Learner
learn, count = Learner.learn, itertools.count(1)
Learner.learn = lambda *a: (next(count) == 17 and os.kill(os.getpid(), {int(number)}), learn(*a))[1]
"""
    status, output = run_in_subprocess(f"run_expt.py {flags}", signal_at_step_17)
    assert "Saved at epoch 1, batch 3" in output and status == (0 if number == signal.SIGUSR1 else 128 + number)
    assert {"model", "optimizer", "schedule", "algorithm", "random", "progress"} <= set(
        torch.load("logs/resume.pt", weights_only=True)
    )
    train(f"{flags} --resume")
    assert_same_run("unbroken", "logs")


def test_a_kill_between_the_checkpoint_and_its_files(monkeypatch, shared_run):
    shared_run(QUICK, "unbroken")
    write_epoch = loop.write_epoch

    def die_in_the_last_epoch(folder, history, *content):
        if len(history.epochs) == 2:
            raise KeyboardInterrupt
        write_epoch(folder, history, *content)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "write_epoch", die_in_the_last_epoch)
        assert shell(f"run_expt.py {QUICK}") == 130
    train(f"{QUICK} --resume")
    assert_same_run("unbroken", "logs")


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_whole():
    train(f"{QUICK} --scheduler none")
    before = Path("logs/resume.pt").read_bytes()
    longer = f"{QUICK} --scheduler none --n_epochs 3"
    status, output = run_in_subprocess(
        f"run_expt.py {longer} --resume",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))",
    )
    assert status == 1 and "last checkpoint is whole" in output and "Traceback" not in output
    assert Path("logs/resume.pt").read_bytes() == before
    train(f"{longer} --resume"), train(longer, "unbroken")
    assert_same_run("unbroken", "logs")


def test_a_used_folder_is_never_damaged(refused, shared_run):
    shared_run(QUICK)
    Path("logs/notes.txt").write_text("mine")
    before, command = snapshot(), f"run_expt.py {QUICK}"
    refused(command, "--resume", "--overwrite")
    refused(f"{command} --resume --lr 0.5", "--lr was 0.01, now 0.5")
    refused(f"{command} --resume --algorithm Reweighted", "--algorithm was ERM, now Reweighted")
    refused(f"{command} --resume --n_epochs 3", "--n_epochs was 2")
    refused(f"{command} --overwrite --val_metric nonsense", "acc_wg")
    write_csv([{**row, "body": row["body"] + "!" * (i == 5)} for i, row in enumerate(review_rows())])
    refused(f"{command} --resume", "data has changed")
    assert snapshot() == before
    train(f"{QUICK} --overwrite --seed 1")
    assert Path("logs/notes.txt").exists() and not list(Path("logs").glob("*seed:0*"))


@pytest.mark.slow
def test_two_runs_cannot_share_a_folder(refused):
    process = start(f"run_expt.py {QUICK} --n_epochs 9999")
    try:
        wait_for(stamp)
        refused(f"run_expt.py {QUICK} --overwrite", "Another run is using")
    finally:
        process.kill()


@pytest.mark.parametrize("host", [None, pytest.param(REAL, marks=pytest.mark.checkout)], ids=["built-in", "real"])
def test_a_resume_that_asks_to_save_nothing_leaves_no_file_of_an_earlier_epoch(host):
    flags = f"{TABLE} --algorithm ERM --val_metric log_loss --lr 0.01 --resume"
    flags += " --scheduler StepLR --scheduler_kwargs step_size=9"
    train_in(host, f"{flags} --n_epochs 1")
    last = "" if host else "--save_last false"  # WILDS resumes from that model
    assert train_in(host, f"{flags} --n_epochs 3 --save_best false --save_pred false {last}")["best_epoch"] == 2
    assert [torch.load(path, weights_only=True)["epoch"] for path in Path("logs").glob("*_model.pth")] == [2, 2]
    rows, scored = saved_probabilities("logs")
    served = load_run("logs").predict_proba(list(pd.read_csv("reviews.csv").body[rows]))
    np.testing.assert_allclose(served, scored, atol=1e-4)
    assert np.loadtxt("logs/table_split:test_seed:0_epoch:best_pred.csv").tolist() == scored.argmax(1).tolist()


def test_a_run_that_saved_no_models_resumes_without_them():
    flags = f"{QUICK} --scheduler none --save_best false --save_last false --resume"
    train(flags)
    assert len(train(f"{flags} --n_epochs 3")["history"]) == 3
    assert not list(Path("logs").glob("*_epoch:*"))


def test_resuming_nothing_starts_afresh_and_says_so(capsys):
    assert len(train(f"{QUICK} --resume")["history"]) == 2
    assert "nothing to resume" in capsys.readouterr().out


def test_eval_only_reproduces_the_run_and_another_epoch_leaves_it_alone():
    flags = f"{QUICK} --save_step 1 --val_metric log_loss"
    trained, before = train(flags), snapshot()
    assert trained["best_epoch"] == 1
    for extra in ("--eval_epoch 0", ""):
        assert train(f"{flags} --eval_only {extra}") == trained
        assert {p: c for p, c in snapshot().items() if p.name != "log.txt"} == {
            p: c for p, c in before.items() if p.name != "log.txt"
        }


def test_eval_only_adds_a_split_that_training_skipped(shared_run):
    assert list(train(f"{QUICK} --evaluate_all_splits false")["splits"]) == ["val"]
    assert train(f"{QUICK} --eval_only")["splits"]["test"] == shared_run(QUICK, "unbroken")["splits"]["test"]


def test_an_empty_group_is_null_with_a_warning():
    write_csv([row for row in review_rows() if (row["rating"], row["topic"]) != ("bad", "tools")])
    found = train(QUICK)
    assert (
        found["splits"]["test"]["acc_by_group"]["y:bad_topic:tools"] is None and found["splits"]["test"]["acc_wg"] > 0
    )
    assert (
        "Empty groups in test" in str(found["warnings"])
        and pd.read_csv("logs/test_eval.csv")["acc_y:bad_topic:tools"].isna().all()
    )


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--val_metric acc_gw", ["Did you mean 'acc_wg'", "acc_avg"]),
        ("--eval_splits tset", ["Did you mean 'test'"]),
        ("--frac 10", ["at most 1"]),
        ("--frac 0.001", ["is empty"]),
        ("--n_epochs 0", ["at least 1"]),
        ("--lr nan", ["must be a number"]),
        ("--algorithm_kwargs tau=1", ["Unknown ERM option 'tau'"]),
        ("--group_dro_step_size 0.1", ["option of groupDRO"]),
        ("--irm_lambda 1", ["--irm_lambda", "--wilds_dir"]),
        ("--algorithm IRM", ["--wilds_dir"]),
        ("--algorithm PriorCorectedERM", ["Did you mean 'PriorCorrectedERM'"]),
        ("--algorithm PriorCorrectedERM --algorithm_kwargs prior=flat", ["paper, balanced"]),
        ("--algorithm FullCDA", ["needs an editor"]),
        ("-d colored_digit", ["Did you mean 'colored_digits'"]),
        ("--dataset_kwargs corelation=0.9", ["Did you mean 'correlation'"]),
        ("--dataset_kwargs oops", ["key=value"]),
        ("--n_epoch 3", ["Did you mean --n_epochs"]),
        ("--groupby_fields topics", ["Did you mean 'topic'"]),
        ("--optimizer_kwargs momentum=0.9", ["momentum"]),
        ("--freeze_featurizer", ["pretrained weights"]),
        ("--eval_only", ["does not exist"]),
        ("--target_resolution 64 64", ["--target_resolution does nothing here", "holds text"]),
        ("--resize_scale 1.1", ["--resize_scale does nothing here"]),
        ("--additional_train_transform weak", ["--additional_train_transform does nothing here"]),
        ("--scheduler_metric_split train", ["ReduceLROnPlateau"]),
        ("--device 99", ["--device"]),
        ("--wilds_dir nowhere", ["not a WILDS checkout"]),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(flags, phrases, refused):
    refused(f"run_expt.py {QUICK} {flags}", *phrases)
    assert not snapshot()


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(capsys):
    flags = f"{QUICK} --optimizer SGD --lr 0.1 --scheduler StepLR --scheduler_kwargs gamma=1e30"
    assert shell(f"run_expt.py {flags}") == 1
    assert "diverged in epoch 1" in capsys.readouterr().err and "diverged" in Path("logs/failure.txt").read_text()
    checkpoint = torch.load("logs/resume.pt", weights_only=True)
    assert len(checkpoint["history"]["epochs"]) == 1 and all(t.isfinite().all() for t in checkpoint["model"].values())


def test_a_model_that_predicts_one_class_is_flagged(capsys):
    train(f"{QUICK} --lr 1e-9 --dataset_kwargs editor=gender")
    assert (
        results()["splits"]["test_flipped"]["flip_rate"] == 0 and "predicts one class only" in capsys.readouterr().out
    )


def test_a_nan_score_does_not_stay_best():
    history, config = History(), RunConfig(val_metric="ece", val_metric_decreasing=True)
    for score in (np.nan, 0.2, np.nan, 0.3):
        history.add({"val": {"acc_avg": 0, "acc_by_group": {}, "ece": score}}, {}, config)
    assert history.best_epoch == 1


def test_a_checkpoint_that_holds_code_is_not_loaded(refused, shared_run):
    shared_run(QUICK)
    torch.save({"format": 1, "progress": Namespace()}, "logs/resume.pt")
    refused(f"run_expt.py {QUICK} --resume", "more than tensors")


@pytest.mark.slow
def test_an_error_in_a_loader_worker_does_not_hang_the_run():
    Path("faulty.py").write_text(
        "import torch\ndef edit(x, **_):\n    assert not torch.utils.data.get_worker_info()\n    return x\n"
    )
    process = start(
        f"run_expt.py {QUICK} --algorithm FullCDA --dataset_kwargs editor=faulty:edit --loader_kwargs num_workers=1"
    )
    process.join(120)
    process.kill()
    assert process.exitcode == 1


def test_an_editors_file_may_move_but_not_change(refused):
    write_csv(review_rows())
    for name, words in (("a.csv", "books,tools"), ("b.csv", "books,tools"), ("c.csv", "he,she")):
        Path(name).write_text(f"books,tools\n{words}\n")
    flags = f"--algorithm FullCDA --n_epochs 1 --resume {TABLE}"
    assert train(f"{flags} editor=words:a.csv")["splits"] == train(f"{flags} editor=words:b.csv")["splits"]
    refused(f"run_expt.py {flags} editor=words:c.csv", "The data has changed")
    refused(f"run_expt.py {flags} editor=words:a.csv data_seed=1", "settings: --dataset_kwargs data_seed was 0, now 1.")
    Path("a.csv").write_text("books,toys\nhe,she\n")
    refused(f"run_expt.py {flags} editor=words:a.csv", "a column for each attribute value (books, tools)")


@pytest.mark.parametrize("flag", ["--max_token_length 9", "--resize_scale 1.1"])
def test_a_flag_that_does_nothing_to_these_images_is_refused(flag, refused):
    refused(f"run_expt.py --algorithm ERM {flag}", "does nothing here")
    refused(f"cdplugin sweep demo {flag}", "does nothing here")


def test_a_users_text_cannot_steer_the_terminal(capsys):
    escape = "\x1b]0;title\x07\x9b2J"
    rows = [{**row, "rating": row["rating"] + escape, f"to{escape}pic": row["topic"] + escape} for row in review_rows()]
    write_csv([{**row, "pred": row["rating"] + "?" * (i == 0)} for i, row in enumerate(rows)])
    audit = "cdplugin audit reviews.csv --label rating --attribute to*c --pred pred"
    train(f"{QUICK} --dataset_kwargs attribute=to*c min_group_size=12 --val_metric acc_avg")
    assert [shell(command) for command in ("cdplugin report logs", audit, f"{audit} --json", f"{audit}s")] == [
        0,
        0,
        0,
        2,
    ]
    printed = "".join(capsys.readouterr()) + Path("logs/log.txt").read_text()
    assert "title" in printed and not set(printed) & set("\x1b\x07\x9b")
    assert results()["classes"][0] == f"bad{escape}"
