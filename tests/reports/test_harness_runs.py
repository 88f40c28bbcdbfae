"""Reports on folders that are laid out as DomainBed and SubpopBench write them."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.reports.boards import markdown, report, wilson_margins


def write(records, name):
    folder = Path("runs") / str(len(list(Path("runs").glob("*"))))
    folder.mkdir(parents=True)
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "done").write_text("done")
    return folder


def domainbed(algorithm="ERM", trial=0, lr=0.1, val=(0.6, 0.5), test=(0.3, 0.9), held_out=(0,), oracle=0.5, **hparams):
    args = {"algorithm": algorithm, "dataset": "PACS", "data_dir": "d", "trial_seed": trial, "steps": 101}
    records = []
    for step, on_val, on_test in zip((0, 100), val, test, strict=True):
        record = {"args": {**args, "test_envs": held_out}, "hparams": {"lr": lr, **hparams}, "step": step}
        for domain in range(3):
            scores = (on_test, oracle) if domain in held_out else (1.0, on_val + (domain - 1.5) / 10)
            record |= dict(zip((f"env{domain}_in_acc", f"env{domain}_out_acc"), scores, strict=True))
        records.append({**record, "step_time": 0.5})
    return write(records, "results.jsonl")


def subpopbench(algorithm="ERM", seed=0, val=(0.6, 0.5), test=(0.3, 0.9), train_attr="yes", **hparams):
    dataset, aurocs = hparams.pop("dataset", "Waterbirds"), dict(zip(val, hparams.pop("auroc", val), strict=True))

    def split(worst):
        groups = {f"y={y},a={a}": {"accuracy": worst if y > a else 1, "n_samples": 100} for y in (0, 1) for a in (0, 1)}
        return {
            "overall": {"accuracy": (3 + worst) / 4, "n_samples": 400, "AUROC": aurocs.get(worst)},
            "min_group": {"accuracy": worst},
            "per_group": groups,
            "per_attribute": {"0": {}, "1": {}},
            "per_class": {"0": {"recall": 1}, "1": {"recall": (1 + worst) / 2}},
        }

    args = {"algorithm": algorithm, "dataset": dataset, "data_dir": "d", "seed": seed, "steps": None}
    shared = {
        "args": {**args, "train_attr": train_attr, "image_arch": "resnet", "text_arch": "bert"},
        "hparams": {"lr": 0.1, "batch_size": 10, "group_balanced": False, "steps": 101, **hparams},
        "step_time": 0.5,
    }
    records = [
        {
            **shared,
            "step": step,
            "epoch": step / 50,
            "va": split(on_val),
            "te": split(on_test),
            "zs": split(on_test / 2),
        }
        for step, on_val, on_test in zip((0, 100), val, test, strict=True)
    ]
    return write(records, "results.json")


def ours(defaulted=(), warnings=(), **options):
    """The hparams that a run of one of our algorithms adds."""
    record = {"format": 2, "options": options, "defaulted": defaulted, "warnings": warnings}
    return {**options, "cdplugin": {**record, "requires": ["train_attribute"]}}


@pytest.mark.parametrize("oracle", [0.0, 1.0])
def test_each_trial_of_domainbed_chooses_by_its_training_domains(oracle):
    for trial, (erm, ours) in enumerate([(0.3, 0.5), (0.4, 0.65), (0.35, 0.54)]):
        domainbed("ERM", trial, test=(erm, 0.99))
        domainbed("Ours", trial, val=(0.1, 0.1), test=(oracle, oracle), oracle=oracle)
        domainbed("Ours", trial, lr=trial + 1, val=(0.2, 0.8), test=(oracle, ours))
    domainbed(held_out=(0, 1))
    board = report()
    assert board.method.tolist() == ["Ours", "ERM"] and board.seeds.tolist() == [3, 3]
    assert board.val_score.tolist() == pytest.approx([0.8, 0.6]) and board.train_seconds[0] == 50.5
    assert board.acc_wg.tolist() == pytest.approx([(0.5 + 0.65 + 0.54) / 3, 0.35])
    assert board.gain_over_erm[0] == pytest.approx(0.64 / 3)
    assert "PACS without domain 0" in markdown() and "gains 21.3 points there" in markdown()
    assert "The gain there is in the held-out domain" in markdown() and "Flip rate" not in markdown()
    assert "Left out: 1 run(s) of DomainBed" in markdown() and "cdplugin export" not in markdown()


@pytest.mark.parametrize(("n", "is_clear"), [(53, False), (1637, True)])
def test_the_rows_of_a_domain_are_counted_from_its_accuracies_and_widen_a_gain(n, is_clear):
    erm, ours = ([(round(share * n) + i) / n for i in (0, 0, 1)] for share in (0.3, 0.4))
    for trial in range(3):
        (
            domainbed("ERM", trial, test=(erm[trial], 1.0)),
            domainbed("Ours", trial, val=(0.9, 0.1), test=(ours[trial], 0.0)),
        )
    row = report().iloc[0]
    margins = np.hypot(wilson_margins(np.mean(ours), n), wilson_margins(np.mean(erm), n)[::-1])
    assert (row.gain_over_erm_low, row.gain_over_erm_high) == pytest.approx(row.gain_over_erm + [-1, 1] * margins)
    assert row.gain_is_clear == is_clear


def test_accuracies_that_are_no_fractions_of_rows_get_no_interval():
    for trial in (0, 1):
        (
            domainbed("ERM", trial, test=(0.1**0.5, 1)),
            domainbed("Ours", trial, val=(0.9, 0.1), test=(0.9**0.5 + trial / 99, 1)),
        )
    assert report().gain_over_erm_low.isna().all() and "do not tell how many rows" in markdown()


def test_other_models_domains_and_options_are_kept_apart():
    domainbed(), domainbed(resnet18=True), domainbed(held_out=(1,))
    domainbed("Ours", **ours(["prior", "mode"], prior="balanced", mode="plain", tau=1.0))
    domainbed("Ours", **ours(["mode"], ["The prior is flat."], prior="paper", mode="plain", tau=1.0))
    domainbed("Ours", **ours(prior="paper", mode="odd", tau=1.0))
    board = report()
    names = {"ERM", "Ours (prior=balanced)", "Ours (prior=paper)", "Ours (mode=odd, prior=paper)"}
    assert board.title.nunique() == 3 and set(board.method) == names
    assert "Warning for Ours (prior=paper): The prior is flat." in markdown()


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [("Living17", (3 + 0.3 / 2) / 4), ("Entity13", 0.3), ("MIMICNotes", 0.9), ("CXRMultisite", 0.9)],
)
def test_each_dataset_of_subpopbench_is_selected_and_scored_as_its_tables_have_it(dataset, expected):
    subpopbench(dataset=dataset, val=(0.6, 0.5), auroc=(0.7, 0.8), test=(0.3, 0.9))
    board = report()
    assert board.acc_wg[0] == pytest.approx(expected) and board.val_score[0] == (0.8 if expected == 0.9 else 0.6)
    if dataset == "Living17":
        assert board.acc_wg_low[0] == pytest.approx(stats.binomtest(315, 400).proportion_ci().low)


def test_a_run_of_cmnist_that_was_given_the_attribute_counts_as_having_it():
    subpopbench("ReWeight", dataset="CMNIST", train_attr="no")
    subpopbench("ReWeight", dataset="CMNIST", train_attr="no", cmnist_hides_attribute=True)
    labels = report().set_index("method").train_labels
    assert labels.to_dict() == {"ReWeight": 500, "ReWeight (labels=val)": 0} and "--train_attr no" in markdown()


def test_subpopbench_is_ranked_by_its_worst_validation_group_within_each_budget():
    for seed in (0, 1):
        subpopbench("ERM", seed), subpopbench("DFR", seed, val=(1, 1)), subpopbench("ReWeight", seed, val=(0.7, 0.1))
        subpopbench("ReWeight", seed, val=(0.65, 0.1), train_attr="no")
        subpopbench("Ours", seed, val=(0.1, 0.8), test=(0.99, 0.7), **ours(tau=1.5))
        subpopbench("Ours", seed, val=(0.1, 0.7), test=(0.99, 0.99), **ours(["tau"], tau=1.0))
    board = report()
    assert board.method.tolist() == ["Ours", "ReWeight", "ReWeight (labels=val)", "ERM", "DFR"]
    assert board.train_labels.tolist() == [500, 500, 0, 0, 0] and board.val_labels.tolist() == [400] * 5
    assert (board.acc_wg[0], board.chosen[0]) == (0.7, "algorithm.tau=1.5")
    assert board.acc_wg_low[0] == pytest.approx(stats.binomtest(70, 100).proportion_ci().low)
    assert "waterbird on land (100)" in Path("out/leaderboard.html").read_text()
    assert "gains 40.0 points there and gains 10.0 points on average." in markdown()


def test_unfinished_failed_damaged_and_reused_folders_are_shown_as_such(refused):
    reused, running, failed, damaged, restarted = (domainbed(trial=trial) for trial in range(5))
    lines = (reused / "results.jsonl").read_text()
    (reused / "results.jsonl").write_text(lines.replace("0.3", "0.123") + lines)
    (running / "done").unlink()
    shutil.rmtree(failed), failed.mkdir()
    (failed / "out.txt").write_text("Environment:\n")
    (failed / "err.txt").write_text("Traceback (most recent call last):\nRuntimeError: out of memory\n")
    (damaged / "results.jsonl").write_text(lines[:-9])
    (restarted / "results.jsonl").write_text(lines + lines.splitlines()[0])
    board = report()
    assert (board.acc_wg[0], board.seeds[0]) == (0.3, 1) and "only the last one counts" in markdown()
    assert [status[:12] for status in board.status[[1, 2, 4]]] == ["Not finished", "RuntimeError", "Not finished"]
    assert "not a whole file" in board.status[3]
    refused("cdplugin report runs --export wilds", "DomainBed stores no predictions")


@pytest.mark.skipif(not os.environ.get("DOMAINBED_CHECKOUT"), reason="set DOMAINBED_CHECKOUT to a clone of DomainBed")
def test_domainbeds_own_sample_sweep_gives_its_own_figures():
    misc = Path(os.environ["DOMAINBED_CHECKOUT"], "domainbed/misc")
    shutil.copytree(misc / "test_sweep_data", "runs")
    theirs = re.findall(r"([\d.]+) \+/-", (misc / "test_sweep_results.txt").read_text())[:4]
    assert [f"{100 * score:.1f}" for score in report().acc_wg] == theirs
