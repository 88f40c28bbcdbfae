"""Random search, and the solver that a sweep gives each run."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdplugin.core.options import Range
from cdplugin.sweeps.plan import Plan
from tests import support
from tests.support import review_rows, shell, write_csv

SWEEP = """
seeds = [0, 1]
search = 4
algorithms = ["ERM", "PriorCorrectedERM"]
[[datasets]]
name = "table"
model = "bag_of_words"
dataset_kwargs = {path = "reviews.csv", text = "body", label = "rating", attribute = "topic", split = "split"}
n_epochs = 2
"""


@pytest.fixture(autouse=True)
def rows(in_a_scratch_folder):
    rows = [{**row, "split": ["train", "train", "train", "val", "test"][i % 5]} for i, row in enumerate(review_rows())]
    write_csv(rows)
    Path("s.toml").write_text(SWEEP)
    return rows


def planned(text=SWEEP, n_draws=None, algorithms=None, **overrides):
    Path("s.toml").write_text(text)
    return Plan("s.toml", overrides, None, algorithms, n_draws)


def values(sweep, flag, algorithm="PriorCorrectedERM"):
    jobs = [job for job in sweep.jobs if job.flags["algorithm"] == algorithm]
    return [{**job.flags, **job.flags.get("algorithm_kwargs", {})}.get(flag) for job in jobs]


@given(st.floats(1e-9, 1e3), st.floats(1.01, 1e6), st.floats(0, 1, exclude_max=True))
def test_a_share_of_a_range_lies_where_its_scale_puts_it(low, factor, share):
    high = low * factor
    on_a_line, on_logs = (Range(kind, [low, high]).at(share, is_whole=False) for kind in ("uniform", "loguniform"))
    assert on_a_line == pytest.approx(np.interp(share, [0, 1], [low, high]), rel=0.006)
    assert np.log(on_logs) == pytest.approx(np.interp(share, [0, 1], np.log([low, high])), abs=0.006)
    assert low <= min(on_a_line, on_logs) and max(on_a_line, on_logs) <= high


def test_every_method_gets_as_many_draws_and_the_first_is_the_run_without_a_search():
    sweep, plain = planned(n_draws=9), planned(SWEEP.replace("search = 4", ""))
    assert Counter((job.flags["algorithm"], job.flags["seed"]) for job in sweep.jobs) == {
        ("ERM", 0): 9,
        ("PriorCorrectedERM", 0): 9,
    }
    assert [job.name for search in sweep.searches for job in search[0]] == [job.name for job in plain.jobs]
    assert values(sweep, "lr") == values(sweep, "lr", "ERM")
    # Eight draws put one into each eighth of a range: a tenth to ten times the model's 0.01, and tau's 1 to 2.
    for shares in ((np.log10(values(sweep, "lr")[1:]) + 3) / 2, np.array(values(sweep, "tau")[1:]) - 1):
        assert sorted((8 * shares).astype(int)) == list(range(8))


def test_draws_never_change_and_a_longer_search_keeps_the_shorter_ones_runs():
    short, long = planned(), planned(n_draws=20)
    assert {job.name for job in short.jobs} < {job.name for job in long.jobs}
    assert values(short, "tau") == [None, 1.21, 1.71, 1.46]  # stored searches rest on these


def test_a_file_gives_its_own_ranges_and_what_it_sets_is_not_searched():
    own = "lr = {loguniform = [1, 2]}\nbatch_size = {uniform = [7, 9]}\nweight_decay = 0\nmax_grad_norm = [0.5, 2]\n"
    tau = '{name = "PriorCorrectedERM", algorithm_kwargs = {prior = ["paper", "balanced"], tau = {choices = [3, 4]}}}'
    sweep = planned(SWEEP.replace('"PriorCorrectedERM"', tau) + own, 9)
    assert Counter(values(sweep, "prior")) == {"paper": 9, "balanced": 9}
    assert all(1 <= lr <= 2 for lr in values(sweep, "lr")[1:9]) and set(values(sweep, "weight_decay")) == {0}
    drawn = [set(values(sweep, flag)) for flag in ("batch_size", "max_grad_norm", "tau")]
    assert drawn == [{None, 7, 8, 9}, {None, 0.5, 2}, {None, 3, 4}]
    assert set(values(planned(SWEEP + own, lr=0.5), "lr")) == {0.5}


def test_no_setting_is_drawn_twice_and_a_shortfall_is_told():
    sweep = planned(SWEEP + "lr = [0.01, 0.1]\nweight_decay = 0")  # 0.01 is the default
    assert values(sweep, "lr", "ERM") == [None, 0.1] and len(values(sweep, "lr")) == 4
    assert len(sweep.notes) == 2 and "default lr" in sweep.notes[0] and "ERM gets 2 of 4" in sweep.notes[1]


def test_a_method_of_ones_own_declares_its_ranges():
    source = "from cdplugin import Algorithm\nclass Mine(Algorithm):\n    search_space = SPACE\n"
    source += "    def __init__(self, train, *, k: int = 1):\n        super().__init__(train)\n"
    Path("ranged.py").write_text(
        source.replace("SPACE", '{"k": {"loguniform": [2, 99]}, "lr": [5, 6], "n_epochs": [9]}')
    )
    sweep = planned(algorithms=["ranged:Mine"])
    assert all(type(k) is int and 2 <= k <= 99 for k in values(sweep, "k", "ranged:Mine")[1:])
    assert [set(values(sweep, flag, "ranged:Mine")) for flag in ("lr", "n_epochs")] == [{None, 5, 6}, {2}]


def test_a_search_of_frozen_heads_is_exact_where_it_can_be(tiny_bert):
    frozen = {"algorithms": ["PriorCorrectedERM", "groupDRO"], "model": tiny_bert, "freeze_featurizer": True}
    text = SWEEP.replace("n_epochs = 2", "")
    sweep = planned(text, **frozen)
    assert [values(sweep, flag) for flag in ("solver", "tau", "lr")] == [["exact"] * 4, [None] * 4, [None] * 4]
    assert values(sweep, "solver", "groupDRO") == [None] * 4 and len(set(values(sweep, "step_size", "groupDRO"))) == 4
    assert not sweep.notes
    assert values(planned(text.replace("search = 4", ""), **frozen), "solver") == ["exact"] * 2
    for steered in (planned(SWEEP, **frozen), planned(text + "lr = [0.1, 0.2]", **frozen)):
        assert set(values(steered, "solver")) == {"sgd"} and "linear heads train by SGD" in " ".join(steered.notes)
    asked = planned(SWEEP, solver="exact", **frozen)
    assert [values(asked, "n_epochs", name)[0] for name in frozen["algorithms"]] == [None, 2]
    assert asked.notes[0].startswith("n_epochs applies only to the runs that train by SGD")
    assert asked.notes[1].startswith("groupDRO trains by SGD")


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (SWEEP.replace("search = 4", "search = 0"), "search: "),
        (SWEEP.replace("search = 4", "") + "lr = {uniform = [1, 2]}", "Add search = N"),
        (SWEEP + "lr = {log_uniform = [1, 2]}", "must be one of {loguniform"),
        (SWEEP + "lr = {uniform = [2, 1]}", "the lower first"),
        (SWEEP + "lr = {uniform = ['1', 2]}", "two numbers"),
        (SWEEP + "lr = {uniform = 3}", "must be a list"),
        (SWEEP + "lr = {choices = []}", "not empty"),
        (SWEEP + "lr = {loguniform = [0, 1]}", "above 0"),
        (SWEEP + "lr = {uniform = [-2, -1]}", "must be above 0"),
        (SWEEP + "lr = {uniform = [1, 2], only = 'tuning'}", 'only = "fine-tuning"'),
        (SWEEP + "search = 2", "top of the file"),
        (SWEEP + "lr = 'fast'", "must be a number"),
        (SWEEP + "frac = {uniform = [0.5, 1]}", "cannot be searched"),
        (SWEEP + "algorithm_kwargs = {tua = {uniform = [1, 2]}}", "option 'tua'"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_search_is_refused_before_any_run(text, phrase, refused):
    Path("s.toml").write_text(text)
    refused("cdplugin sweep s.toml", phrase)
    assert not Path("runs").exists()


def winners(folder):
    """By method: the flags of the run on the second seed, and the scores of every draw."""
    runs = json.loads(Path(folder, "sweep.json").read_text())["runs"]
    scores = {name: support.results(f"{folder}/{name}")["splits"] for name in runs}
    found = {}
    for flags in (flags for flags in runs.values() if flags["seed"] == 1):
        draws = [name for name, one in runs.items() if (one["algorithm"], one["seed"]) == (flags["algorithm"], 0)]
        best = max(draws, key=lambda name: (scores[name]["val"]["acc_wg"], scores[name]["val"]["acc_avg"]))
        assert len(draws) == 4 and runs[best] == {**flags, "seed": 0}
        found[flags["algorithm"]] = flags
    return found, [split["test"]["acc_avg"] for split in scores.values()]


@pytest.mark.slow
@pytest.mark.usefixtures("in_this_process")
def test_validation_alone_picks_the_winner_and_a_search_resumes(rows, capsys):
    assert shell("cdplugin sweep s.toml") == 0
    report = capsys.readouterr().out
    chosen, test_scores = winners("runs/s")
    board = pd.read_csv("runs/s/leaderboard.csv")
    assert len(chosen) == 2 and board.seeds.tolist() == [2, 2] and any("lr" in flags for flags in chosen.values())
    assert report.count("chosen on validation from 4 settings") == 2 and "fewer seeds" not in report

    lost = [next(Path("runs/s").glob(pattern)) for pattern in ("*_ERM_seed0_*", "*_ERM_seed1_*")]
    for run in lost:
        shutil.rmtree(run)
    kept = {path: path.stat().st_mtime_ns for path in Path("runs/s").glob("*/results.json")}
    assert shell("cdplugin sweep s.toml") == 0 and "7 finished, 1 to go" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in kept} == kept and winners("runs/s") == (chosen, test_scores)

    other = {"bad": "good", "good": "bad"}
    write_csv([{**row, "rating": other[row["rating"]]} if row["split"] == "test" else row for row in rows])
    assert shell("cdplugin sweep s.toml --out flipped") == 0
    assert winners("flipped") == (chosen, pytest.approx([1 - score for score in test_scores]))
    assert sorted(pd.read_csv("flipped/leaderboard.csv").chosen) == sorted(board.chosen)


@pytest.mark.usefixtures("in_this_process")
def test_a_draw_that_fails_is_listed_and_the_search_goes_on(capsys):
    Path("s.toml").write_text(SWEEP + "lr = [1e38]\nweight_decay = 0")
    assert shell("cdplugin sweep s.toml --algorithms ERM") == 1 and "diverged" in capsys.readouterr().err
    board = pd.read_csv("runs/s/leaderboard.csv")
    assert board.seeds[0] == 2 and ["diverged" in status for status in board.status] == [False, True]


def test_one_seeds_few_labels_do_not_choose_another_seeds_strength():
    frozen = SWEEP.replace('"bag_of_words"', '"encoder"').replace("n_epochs = 2", "freeze_featurizer = true")
    Path("s.toml").write_text(frozen + 'attribute_labels = ["val", 40]')
    sweep = Plan("s.toml", {}, algorithms=["ERM"])
    assert Counter(job.flags["attribute_labels"] for job in sweep.jobs) == {"val": 4, 40: 2}
    assert not any("weight_decay" in job.flags for job in sweep.jobs if job.flags["attribute_labels"] == 40)
    stepped = Plan("s.toml", {"attribute_labels": 40}, algorithms=["groupDRO"])
    assert Counter(job.flags["seed"] for job in stepped.jobs) == {0: 4, 1: 4} and not stepped.searches


@pytest.mark.slow
def test_the_installed_waterbirds_sweep(tiny_resnet, capsys):
    assert shell("cdplugin sweep waterbirds --dry_run") == 0 and "263 runs" in capsys.readouterr().out  # 16 × 16 + 7
    support.write_distinct_waterbirds()
    smaller = (
        f"--model {tiny_resnet} --target_resolution 32 32 --search 2 --seeds 0 --algorithms ERM groupDRO DFR Reweighted"
    )
    assert shell(f"cdplugin sweep waterbirds {smaller}") == 0
    assert "groupDRO trains by SGD" in capsys.readouterr().out
    page = Path("runs/waterbirds/leaderboard.md").read_text()
    assert "except for groupDRO, trained by SGD" in page and page.count("from 2 settings") == 6
    assert "=default" not in page and "=None" not in page
    assert page.count("| DPE | 0.941 | fine-tuned ResNet-50 | fits the head |") == 1  # though there are two boards
    ours = [line for line in page.splitlines() if line.endswith("this sweep |")]
    assert len(ours) == 7 and ["fits the head" in line for line in ours] == ["| DFR" in line for line in ours]
    assert sum(len(np.load(shard)["keys"]) for shard in Path("data/feature_cache").rglob("*.npz")) == 48
