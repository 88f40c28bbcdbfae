"""What makes a row of its own, what a row shows, and which files a report replaces."""

from pathlib import Path

import pytest

from tests.reports.boards import edited, markdown, report, with_test_groups


def test_priors_and_solvers_are_never_averaged_or_tuned_across(add_run):
    for seed, prior in enumerate(["paper", "balanced"]):
        add_run("PriorCorrectedERM", seed, algorithm_kwargs={"prior": prior}, defaulted=["algorithm_kwargs.prior"])
    add_run("ERM", 0), add_run("ERM", 1, solver="exact")
    assert dict(report()[["method", "seeds"]].values) == {
        "PriorCorrectedERM (prior=paper)": 1,
        "PriorCorrectedERM (prior=balanced)": 1,
        "ERM (solver=sgd)": 1,
        "ERM (solver=exact)": 1,
    }


def test_a_seed_with_a_few_labels_chooses_by_its_own(add_run):
    for seed, lr, val, test in ((0, 0.1, 0.9, 0.8), (0, 0.2, 0.1, 0.1), (1, 0.1, 0.5, 0.7), (1, 0.2, 0.6, 0.2)):
        add_run(seed=seed, lr=lr, val=(val, 0), test=(test, 0.1), attribute_labels=40)
    assert report().acc_wg.tolist() == [pytest.approx((0.8 + 0.2) / 2)] and "each seed chooses its own" in markdown()


def test_the_calibration_error_is_that_of_the_probabilities_that_users_get(add_run):
    with edited(add_run()) as results:
        results["splits"]["test"] |= {"ece": 0.444, "ece_scaled": 0.011}
        results["history"][1]["splits"]["test"]["ece"] = 0.333
    row = report().iloc[0]
    assert (row.ece, row.ece_scaled) == (0.444, 0.011) and "| 0.011 |" in markdown() and "0.444" not in markdown()
    report("--rule last_epoch")
    assert "| 0.333 unscaled |" in markdown()


def test_a_report_replaces_its_own_files_and_no_other_whatever_they_say(add_run, refused):
    add_run()
    report(), report()
    mine = markdown() + "\nMy own remarks."
    for folder in ("out", "runs", "runs/0"):
        Path(folder, "leaderboard.md").write_text(mine)
        refused(f"cdplugin report runs --out {folder}", "leaderboard.md exists, and may hold your work")
        assert Path(folder, "leaderboard.md").read_text() == mine


def test_a_narrow_win_of_the_best_of_several_is_not_claimed(add_run):
    def add(name, val, scores):
        for seed, score in enumerate(scores):
            with_test_groups(add_run(name, seed, val=(val, 0), test=(score, 0.1)), score, 10**7)

    (
        add("ERM", 0.5, [0.5] * 3),
        add("Best", 0.9, [0.58, 0.6, 0.62]),
    )  # t is 8.66: above 4.30 for one, below 9.92 for four
    report()
    assert "may be luck" not in markdown() and "given the noise" not in markdown()
    for name in "ABC":
        add(name, 0.1, [0.5] * 3)
    report()
    assert "among 5 methods that may be luck" in markdown() and "cannot be told" not in markdown()
    assert "and C seem behind it, but among so many comparisons that may be luck" in markdown()
