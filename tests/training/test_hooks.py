"""Each hook of an algorithm, in each host."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import load_run
from cdplugin.training.requirements import AttributeUse
from tests import support
from tests.support import METHODS, ROOT, TABLE, any_host, assert_same_run, checkouts, results, train, train_in

EXAMPLES = ROOT / "examples"
EVERYTHING = f"{TABLE} --algorithm {METHODS}:Everything --algorithm_kwargs first_epochs=2 --n_epochs 3 --batch_size 16 --scheduler StepLR"


@pytest.fixture(autouse=True)
def reviews(in_a_scratch_folder):
    support.write_csv(support.review_rows())


def own_state(log_dir="logs"):
    saved = torch.load(f"{log_dir}/resume.pt", weights_only=True)
    return saved["algorithm"] if "algorithm" in saved else saved["algorithm_by_epoch"][max(saved["algorithm_by_epoch"])]


def centred_logits(log_dir, ids):
    texts = [support.review_rows()[i]["body"] for i in ids]
    return centred(np.log(load_run(log_dir).predict_proba(texts, calibrated=False)))


def centred(logits):
    return np.asarray(logits) - np.mean(logits, axis=1, keepdims=True)


@any_host
def test_the_adversarys_weights_move_and_stay_out_of_the_model(host):
    flags = f"{TABLE} --algorithm {EXAMPLES}/adversary.py:Adversary --resume --scheduler StepLR --weight_decay 0"
    found = train_in(host, f"{flags} --n_epochs 1")
    before = own_state()
    train_in(host, f"{flags} --n_epochs 2")
    after = own_state()
    assert len(before) == 4 and all((before[name] - after[name]).abs().max() > 1e-5 for name in before)
    assert not any("adversary" in name for name in support.weights("logs"))
    assert found["needs"] == ["attribute labels"] and found["config"]["uniform_over_groups"]


@any_host
@pytest.mark.slow
def test_coral_brings_the_attribute_values_together(host):
    def distance(strength):
        flags = f"--algorithm {EXAMPLES}/coral.py:CORAL --algorithm_kwargs strength={strength} --n_epochs 2 --frac 0.5"
        train_in(host, flags, strength)
        test = pd.read_csv(f"{strength}/predictions/test.csv")
        means = (test.logit_1 - test.logit_0).groupby(test.z).mean()
        return abs(means[0] - means[1])

    assert distance(100) < distance(0) / 2


@pytest.mark.slow
def test_pairing_two_views_lowers_the_flip_rate():
    flags = f"--algorithm {METHODS}:Paired --n_epochs 3 --val_metric acc_avg --algorithm_kwargs strength="
    unpaired, paired = (train(f"{flags}{s}", s)["splits"]["test_flipped"]["flip_rate"] for s in (0, 10))
    assert paired < unpaired / 2 and results(10)["needs"] == ["an editor", "attribute labels"]  # its edits read z


@checkouts
@pytest.mark.parametrize("algorithm", [f"{METHODS}:Paired", f"{METHODS}:Twice"], ids=["views", "a stage"])
def test_both_hosts_compute_the_same_objective(checkout, algorithm, shared_run):
    flags = "--n_epochs 1 --batch_size 2000"  # one batch; the seed gives the same weights
    train_in(checkout, f"{flags} --algorithm {algorithm}", "theirs")
    shared_run(f"{flags} --algorithm {algorithm}", "ours"), shared_run(f"{flags} --algorithm ERM", "erm")
    theirs, ours, erm = (pd.read_csv(f"{name}/train_algo.csv").objective[0] for name in ("theirs", "ours", "erm"))
    assert theirs == pytest.approx(ours, rel=1e-4) and ours > erm * 1.001


@pytest.mark.parametrize(
    "host", [None, pytest.param(support.REAL, marks=pytest.mark.checkout)], ids=["built-in", "real"]
)
@pytest.mark.parametrize(("clip", "step"), [(0, 1.0), (2, 0.002)])
def test_own_parameters_are_zeroed_clipped_and_stepped(host, clip, step):
    train_in(host, f"{TABLE} --algorithm {METHODS}:Sliding --n_epochs 2 --max_grad_norm {clip}")
    assert own_state()["position"].item() == pytest.approx(-6 * step, rel=1e-4)  # 210 rows make three batches


@any_host
@pytest.mark.slow
def test_a_stage_is_an_ordinary_run(host):
    found = train_in(host, f"{TABLE} --algorithm {METHODS}:Twice --n_epochs 2 --batch_size 16")
    train_in(host, f"{TABLE} --algorithm ERM --n_epochs 1 --batch_size 16", "alone")
    assert_same_run("alone", "logs/stages/0")
    given = json.loads(Path("first_stage.json").read_text())
    np.testing.assert_allclose(centred(given["logits"]), centred_logits("alone", given["id"]), atol=1e-5)
    assert found["train_seconds"] > results("logs/stages/0")["train_seconds"] and len(found["history"]) == 2
    assert results("logs/stages/0")["config"]["is_stage"]


def test_a_stage_is_passed_over_by_reports_and_replaced_with_its_run_but_never_at_a_users_cost(refused):
    flags = f"{TABLE} --algorithm {METHODS}:Twice --n_epochs 1"
    train(flags)
    assert support.shell("cdplugin report logs --out report") == 0
    assert len(pd.read_csv("report/leaderboard.csv")) == 1
    Path("logs/stages/0/notes.txt").write_text("mine")
    train(f"{flags} --overwrite --algorithm_kwargs first_epochs=2")
    assert len(results("logs/stages/0")["history"]) == 2
    train(f"{flags} --overwrite --algorithm ERM")
    assert [path.name for path in support.snapshot("logs/stages")] == ["notes.txt"]

    train(f"{flags} --algorithm ERM", "other/stages/0")
    before = support.snapshot("other/stages")
    refused(f"run_expt.py {flags} --log_dir other --overwrite", "holds a run of yours")
    assert support.snapshot("other/stages") == before


@any_host
def test_a_refitted_head_is_scored_and_saved_but_not_trained_on(host):
    flags = f"{TABLE} --n_epochs 2 --batch_size 16"
    found = train_in(host, f"{flags} --algorithm {METHODS}:Reversed")
    train_in(host, f"{flags} --algorithm ERM --val_metric log_loss", "erm")
    refitted, plain = support.weights("logs"), support.weights("erm")
    head = list(plain)[-2:]
    assert all(torch.equal(refitted[name], plain[name].flip(0) if name in head else plain[name]) for name in plain)
    given, scored = json.loads(Path("held_out.json").read_text()), pd.read_csv("logs/predictions/val.csv").id
    assert sorted([*given["id"], *scored]) == sorted(pd.read_csv("erm/predictions/val.csv").id)
    assert results("erm")["best_epoch"] == 1 and found["fits_on_validation"]
    np.testing.assert_allclose(centred(given["logits"]), centred_logits("erm", given["id"]), atol=1e-5)
    assert found["history"][1]["splits"]["test"]["acc_avg"] == pytest.approx(
        1 - results("erm")["splits"]["test"]["acc_avg"]
    )


@pytest.mark.slow
def test_dfr_beats_erm_on_the_worst_group():
    dfr, erm = (train(f"--algorithm {name} --n_epochs 4", name) for name in ("DFR", "ERM"))
    assert dfr["splits"]["test"]["acc_wg"] > erm["splits"]["test"]["acc_wg"] + 0.1
    assert dfr["needs"] == ["attribute labels", "validation data"]


def test_dfr_refits_a_head_that_has_no_bias():
    decoder = support.save_tiny_encoder("decoder", "gpt2")
    flags = f"{TABLE} --model {decoder} --n_epochs 1"
    train(f"{flags} --algorithm DFR"), train(f"{flags} --algorithm ERM", "erm")
    refitted, plain = support.weights("logs"), support.weights("erm")
    assert [name for name in plain if not torch.equal(refitted[name], plain[name])] == ["model.score.weight"]


# The stage has 28 steps, and the run 42 more.
@pytest.mark.parametrize("step", [17, 28, 29, 47], ids=["in the stage", "at its end", "just after", "after a refit"])
def test_every_hook_resumes_exactly(step, monkeypatch, shared_run):
    flags = f"{EVERYTHING} --checkpoint_every 4 --resume"
    shared_run(flags, "unbroken")
    steps = support.counted_steps(monkeypatch, interrupt_at=step)
    assert support.shell(f"run_expt.py {flags}") == 130
    train(flags)
    assert len(steps) <= 28 + 42 + 4  # nothing but the steps since the last checkpoint is repeated
    assert_same_run("unbroken", "logs")
    torch.testing.assert_close(own_state("unbroken"), own_state(), rtol=0, atol=0)


@checkouts
def test_a_resume_in_a_checkout_keeps_the_stage_and_the_trained_head(checkout):
    train_in(checkout, f"{EVERYTHING} --n_epochs 1 --resume")
    stage, before = support.snapshot("logs/stages"), own_state()
    note = """
import torch
from cdplugin.hosts.wilds.algorithm import ScoredAlgorithm, head_of
train_epoch = ScoredAlgorithm.train_epoch
def noting(self, one_pass):
    torch.save({**self._run.algorithm.state_dict(), "trained head": head_of(self.model)}, "at_the_start.pt")
    return train_epoch(self, one_pass)
ScoredAlgorithm.train_epoch = noting
"""
    train_in(checkout, f"{EVERYTHING} --n_epochs 2 --resume", prepare=note)
    torch.testing.assert_close(torch.load("at_the_start.pt"), before, rtol=0, atol=0)
    assert support.snapshot("logs/stages") == stage


def test_a_watched_summary_tells_of_its_attribute_alone_and_reaches_a_spawned_worker():
    summary = dataclasses.replace(support.summary_of([0, 0, 1, 1], [0, 1, 0, 1]), get_input=str)
    use = AttributeUse(summary)
    watched = use.record(summary)
    assert pickle.loads(pickle.dumps(watched)).z.tolist() == [0, 1, 0, 1] and watched.y.tolist() == [0, 0, 1, 1]
    example = next(watched.examples())
    assert not use.requires
    assert example.z == 0 and use.requires == {"train_attribute"}


@checkouts
@pytest.mark.long
def test_every_hook_in_a_fork(checkout):
    shutil.copytree(checkout, "fork", ignore=shutil.ignore_patterns(".git"))
    script = Path("fork/examples/run_expt.py")
    script.write_text("import cdplugin; cdplugin.register()\n" + script.read_text())
    subprocess.run([sys.executable, script, "--root_dir=data", *EVERYTHING.split()], check=True, capture_output=True)
    train_in(checkout, EVERYTHING, "flagged")
    assert_same_run("flagged", "logs")


@pytest.mark.checkout
def test_the_log_says_whose_algorithm_runs_when_both_have_the_name():
    train_in(support.REAL, f"{TABLE} --algorithm groupDRO --n_epochs 1")
    assert "WILDS's own runs" in Path("logs/log.txt").read_text()
