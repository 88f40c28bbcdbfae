import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from tests.reports.boards import edited, exact, report, wilson_margins, with_test_groups


@pytest.mark.parametrize("rule", ["val_metric", "worst_group", "last_epoch"])
def test_test_scores_do_not_move_the_selection(add_run, rule):
    for others in (0.01, 0.99):
        shutil.rmtree("runs", ignore_errors=True)
        add_run(lr=0.1, val=(0.8, 0.7), test=(others, 0.3) if rule == "last_epoch" else (0.3, others))
        add_run(lr=0.2, val=(0.6, 0.65), test=(others, others))
        (row,) = report(f"--rule {rule}").itertuples()
        assert (row.chosen, row.acc_wg) == ("lr=0.1", 0.3)


def test_intervals_and_gains_allow_for_both_seeds_and_test_rows(add_run):
    erm, ours, n = [0.3, 0.5, 0.4], [0.41, 0.62, 0.5], 1000
    for seed in (2, 0, 1):
        with_test_groups(add_run("ERM", seed, test=(erm[seed], 0.1)), erm[seed], n)
    for seed in range(3):
        with_test_groups(add_run("Reweighted", seed, test=(ours[seed], 0.1)), ours[seed], n)
    row = report().set_index("method").loc["Reweighted"]
    assert (row.acc_wg, row.acc_wg_std) == pytest.approx((0.51, np.std(ours, ddof=1)))
    ours_rows = np.mean([np.subtract(exact(a, n), a) for a in ours], axis=0)
    seeds = np.subtract(stats.ttest_1samp(ours, 0).confidence_interval(), 0.51)
    assert (row.acc_wg_low, row.acc_wg_high) == pytest.approx(0.51 + np.array([-1, 1]) * np.hypot(seeds, ours_rows))
    seeds = np.subtract(stats.ttest_rel(ours, erm).confidence_interval(), 0.11)
    margins = np.sqrt(seeds**2 + wilson_margins(0.51, n) ** 2 + wilson_margins(0.4, n)[::-1] ** 2)
    assert (row.gain_over_erm_low, row.gain_over_erm_high) == pytest.approx(0.11 + np.array([-1, 1]) * margins)
    assert "+0.110\\*" in Path("out/leaderboard.md").read_text()


@pytest.mark.parametrize(("n", "is_starred"), [(3, False), (300, True)])
def test_seeds_that_agree_do_not_make_a_gain_certain(add_run, n, is_starred):
    for seed in (0, 1):
        for name, worst in (("ERM", 1 / 3), ("Reweighted", 1.0)):
            with_test_groups(add_run(name, seed, test=(worst, 0.1)), worst, n)
    row = report().set_index("method").loc["Reweighted"]
    assert -1 <= row.gain_over_erm_low < row.gain_over_erm < row.gain_over_erm_high <= 1
    assert ("+0.667\\*" in Path("out/leaderboard.md").read_text()) == is_starred


def test_average_accuracy_breaks_a_tie_between_settings(add_run):
    for lr, average in ((0.1, 0.6), (0.2, 0.9), (0.3, 0.7)):
        path = add_run(lr=lr) / "results.json"
        results = json.loads(path.read_text())
        results["history"][0]["splits"]["val"]["acc_avg"] = average
        path.write_text(json.dumps(results))
    assert report().chosen[0] == "lr=0.2"


def test_a_run_that_lost_a_tie_is_shown_as_the_model_that_it_kept(add_run):
    path = add_run(val=(0.5, 0.5), test=(0.2, 0.9)) / "results.json"
    results = json.loads(path.read_text())
    results["history"][0]["splits"]["val"]["acc_avg"] = 0.01
    path.write_text(json.dumps(results))
    assert report().acc_wg[0] == 0.2
    assert report("--rule worst_group").acc_wg[0] == 0.9


def test_different_data_or_settings_are_never_averaged(add_run):
    differences = [
        {"fingerprint": "b"},
        {"frac": 0.5},
        {"model": "other"},
        {"lr": 9},
        {"algorithm_kwargs": {"prior": "balanced"}},
    ]
    for seed, difference in enumerate(differences, 1):
        add_run(seed=seed, **difference)
    add_run(), add_run()
    assert report().seeds.tolist() == [1] * 5
    assert "repeats the settings and seed" in Path("out/leaderboard.md").read_text()


def test_notes_name_unequal_budgets_and_equal_scores_and_the_csv_names_the_best_seed(add_run):
    add_run("ERM", 0, n_epochs=15), add_run("groupDRO", 0)
    better = add_run("ERM", 1, val=(0.9, 0.1), test=(0.1, 0.1), n_epochs=15)
    add_run("GuessCDA", 0)
    assert report().set_index("method").run["ERM"] == f"../{better}"
    page = Path("out/leaderboard.html").read_text()
    assert "differ in n_epochs: 15 for ERM; 2 for GuessCDA, groupDRO" in page
    assert "GuessCDA and groupDRO score the same" in page and "differ in lr" not in page


def test_failed_damaged_and_constant_runs_are_shown_as_such(add_run):
    add_run(test=(0, 0))
    failed, cut, damaged = (add_run(seed=seed) for seed in (1, 2, 3))
    (failed / "results.json").unlink(), (cut / "results.json").unlink()
    (failed / "failure.txt").write_text("=Training diverged")
    (damaged / "results.json").write_text("{")
    Path("runs/sweep.json").write_text('{"format": 2,')
    table = report()
    assert "damaged sweep.json" in Path("out/leaderboard.md").read_text()
    assert table.status[:3].tolist() == ["constant", "'=Training diverged", "Not finished: still running, or cut off."]
    assert "not a whole" in table.status[3] and table.acc_wg[1:].isna().all() and table.seeds[0] == 1


def test_users_text_is_escaped_in_each_format(add_run):
    add_run()
    report()
    assert r"=a\|b\_%\<i\>.csv" in Path("out/leaderboard.md").read_text()
    latex = Path("out/leaderboard.tex").read_text()
    assert r"=a\textbar{}b\_\%\textless{}i\textgreater{}.csv" in latex
    assert "=a|b_%&lt;i&gt;.csv" in Path("out/leaderboard.html").read_text()


def test_the_export_holds_one_file_a_split_and_seed(add_run, capsys):
    add_run()
    Path("out/wilds/ERM/table").mkdir(parents=True)
    (
        Path("out/wilds/ERM/table/my_pred.csv").touch(),
        Path("out/wilds/ERM/table/table_split:val_seed:7_epoch:best_pred.csv").touch(),
    )
    report("--export wilds")
    assert "evaluate.py will refuse table" in capsys.readouterr().out
    Path("out/wilds/ERM/table/my_pred.csv").unlink()
    names = sorted(path.name for path in Path("out/wilds/ERM/table").iterdir())
    assert names == [f"table_split:{split}_seed:0_epoch:best_pred.csv" for split in ("test_flipped", "test", "val")]


def test_a_run_with_no_whole_record_or_a_faulty_one_is_listed(add_run):
    add_run()
    cut, faulty = add_run(seed=1), add_run(seed=2)
    for name in ("run.json", "results.json"):
        (cut / name).write_text('{\n "format": 2,\n "da')
    with edited(faulty) as results:
        results["best_epoch"] = 9
    table = report()
    assert len(table) == 3 and table.seeds[0] == 1 and table.status.str.contains("best_epoch").sum() == 1
