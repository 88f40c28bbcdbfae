import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdplugin.core.labels import group_words
from cdplugin.core.rows import Column, Rows
from tests import support
from tests.reports.boards import edited, markdown, report, with_test_groups

TRAINS = ["train_attribute"]


@pytest.fixture
def add_method(add_run):
    """Two seeds that agree, on a worst group of `n` test rows."""

    def add(name, val, worst, average=0.9, n=1000, seeds=(0, 1), **more):
        folders = [add_run(name, seed, (val, 0), (worst, 0.1), **more) for seed in seeds]
        for folder in folders:
            with_test_groups(folder, worst, n)
            with edited(folder) as results:
                results["splits"]["test"]["acc_avg"] = average
                results["splits"]["test_flipped"]["flip_rate"] = 1 - val
        return folders

    return add


def verdict():
    report()
    return markdown().split("\n\n")[3]


@pytest.mark.parametrize("rule", ["val_metric", "worst_group", "average", "last_epoch"])
def test_test_scores_move_neither_the_choice_nor_the_order(add_run, rule):
    validation = {"A": 0.6, "B": 0.8, "C": 0.8, "ERM": 0.5, "D": 0.7}
    rng, seen = np.random.default_rng(0), []
    for _ in range(2):
        shutil.rmtree("runs", ignore_errors=True)
        for name, score in validation.items():
            test = rng.choice([0, 0.2, 0.5, 0.9, 1], 2).tolist()  # 0 also marks the model as constant
            with edited(add_run(name, 0, (score, score), test, requires=TRAINS if name < "D" else [])) as results:
                for entry in results["history"]:
                    entry["splits"]["val"]["acc_avg"] = score
                    entry["splits"]["test"]["acc_avg"] = results["splits"]["test"]["acc_avg"] = rng.random()
        board = report(f"--rule {rule}")
        assert board.method.tolist() == ["B", "C", "A", "D", "ERM"] and board.is_picked.tolist() == [1, 0, 0, 0, 0]
        assert board.val_score.tolist() == [0.8, 0.8, 0.6, 0.7, 0.5]
        page = Path("out/leaderboard.html").read_text()
        assert "Validation picks B:" in page and "Validation picks B:" in markdown()
        assert re.findall(r'<td data-title="Method".*?</i>(\w+)', page)[:5] == board.method.tolist()
        seen.append(tuple(board.acc_wg))
    assert len(set(seen)) == 2


def test_the_verdict_gives_gain_and_cost_and_says_who_is_level_or_ahead(add_method):
    add_method("ERM", 0.5, 0.4, average=0.95)
    add_method("Picked", 0.9, 0.7, average=0.93, requires=TRAINS)
    add_method("Level", 0.8, 0.71), add_method("Ahead", 0.7, 0.9), add_method("Behind", 0.6, 0.5)
    assert verdict() == (
        "Validation picks Picked: its worst-group accuracy is 0.900 there. On the test rows it scores 0.700 in the "
        "worst group: against ERM it gains 30.0 points there and costs 2.0 points on average, with a flip rate of "
        "0.100 against 0.500. Level cannot be told from it in the worst group; "
        "Ahead is clearly ahead of it, but to switch for that would select on test."
    )
    assert markdown().index("Validation picks") < markdown().index("| Method") < markdown().index("A group is a label")


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ({"val": 0.4, "worst": 0.3}, "Nothing beats ERM on validation"),
        ({"val": 0.5, "worst": 0.9}, "Nothing beats ERM on validation"),  # a tie
        (
            {"val": 0.6, "worst": 0.41},
            "gains 1.0 points there and costs 0.0 points on average, with a flip rate of 0.400 against 0.500; given the noise, noth",
        ),
        ({"val": 0.6, "worst": 0.2}, "loses 20.0 points there"),
        ({"val": 0.6, "worst": 0.9, "seeds": [0]}, "one seed cannot show that anything beats ERM"),
        ({"val": 0.6, "worst": 0.9, "seeds": [1, 7]}, "against ERM, on the seeds that they share, it gains 50.0"),
        ({"val": 0.6, "worst": 0.9, "seeds": [7]}, "run plain ERM with the same seeds"),
    ],
)
def test_it_says_when_nothing_beats_erm(add_method, other, phrase):
    add_method("ERM", 0.5, 0.4), add_method("Another", **other)
    assert phrase in verdict()


def test_scores_on_inferred_groups_or_on_fitted_rows_never_win_and_budgets_stay_apart(add_method):
    add_method("ERM", 0.5, 0.4), add_method("All", 0.7, 0.7, requires=TRAINS)
    for folder in add_method("Fitted", 1.0, 0.7, requires=["val_attribute"]):
        with edited(folder) as results:
            results["is_validation_held_out"] = False
    for budget, n_labels in (("none", 0), (10, 10), (20, 20)):
        for folder in add_method("All", 0.99, 0.6, requires=TRAINS, attribute_labels=budget):
            with edited(folder) as results:
                results["inference"] = {"method": "probe", "labels": {"train": 0, "val": n_labels}}
                results["splits"]["val"]["n_inferred"] = 5
    board = report()
    assert list(zip(board.method, board.budget, board.is_picked, strict=True)) == [
        ("All", "attribute labels for training", 1),
        ("ERM", "attribute labels for validation only", 0),
        ("Fitted", "attribute labels for validation only", 0),
        ("All (labels=20)", "20 attribute labels", 0),
        ("All (labels=10)", "10 attribute labels", 0),
        ("All (labels=none)", "no attribute labels", 0),
    ]
    assert "Validation picks All, of the methods whose scores can be compared" in markdown()
    assert "| Fitted | not held out |" in markdown() and "| *With 20 attribute labels* |" in markdown()
    assert "Worst group against attribute labels" in Path("out/leaderboard.html").read_text()


def test_with_no_group_large_enough_it_gives_the_average(add_method):
    for folder in (*add_method("ERM", 0.5, 0.4), *add_method("Other", 0.4, 0.4)):
        with edited(folder) as results:
            results["splits"]["test"] |= {"acc_wg": None, "acc_by_group": {}, "count_by_group": {}}
    assert verdict().endswith("No test group is large enough to score. On average it scores 0.900.")


def test_a_tie_goes_to_the_method_with_fewer_labels(add_method):
    add_method("Costly", 0.8, 0.9, requires=TRAINS), add_method("Frugal", 0.8, 0.5)
    assert verdict().startswith("Validation picks Frugal:")


def test_a_lower_score_wins_where_lower_is_better_unless_the_model_is_constant(add_run):
    for name, score in (("ERM", 0.3), ("Steady", 0.1), ("Constant", 0.0)):
        folder = add_run(name, val=(score, 0.9), val_metric="flip_rate", val_metric_decreasing=True)
        with edited(folder) as results:
            results["best_epoch"] = 0
            results["history"][0]["splits"]["val"]["is_constant"] = name == "Constant"
    board = report()
    assert board.method.tolist() == ["Steady", "ERM", "Constant"] and board.val_score.tolist() == [0.1, 0.3, 0.0]
    assert "its flip rate is 0.100" in markdown()


@pytest.mark.slow
def test_the_commands_of_a_verdict_run(capsys):
    support.write_csv(support.review_rows())
    support.train(f"{support.TABLE} editor=gender --algorithm ERM --n_epochs 2 --lr 0.1")
    shutil.move("logs", "-my run's $(folder)")
    capsys.readouterr()
    assert support.shell("cdplugin report . --out out") == 0
    export, audit = re.findall(r"^  (cdplugin .*)", capsys.readouterr().out.replace("\\\n", ""), re.MULTILINE)
    assert support.shell(export) == 0 and Path("model/model.onnx").exists()
    assert support.shell(audit) == 0 and "flip rate" in capsys.readouterr().out


def test_no_export_is_offered_for_a_model_that_was_not_kept(add_run):
    add_run()
    report()
    assert "was not kept" in markdown() and "cdplugin export" not in markdown() and "cdplugin audit" in markdown()
    report("--rule last_epoch")
    assert "kept another epoch" in markdown() and "cdplugin audit" not in markdown()


def test_groups_are_named_in_a_readers_words():
    birds = support.rows_of([0, 1], {"background": ["land", "water"]})
    named = Rows.build(Column.of("y", ["landbird", "waterbird"]), birds.attributes)
    assert group_words(named)["y:waterbird_background:land"] == "waterbird on land"
    assert group_words(birds)["y:1_background:land"] == "label = 1, background = land"
    two = support.rows_of([0, 1], {"a_b": ["x:y", "z"], "c": ["u_v", "w"]})
    assert group_words(two)["y:0_c:w_a_b:x:y"] == "label = 0, a_b = x:y, c = w"
    many = support.rows_of([0, 1], {name: [0, 1] for name in "abcd"})
    assert group_words(many) == {f"y:{y}_{name}:1": f"label = {y}, {name} = 1" for name in "abcd" for y in (0, 1)}


def test_a_board_names_the_file_and_its_groups_and_the_csv_keeps_its_keys(add_run):
    with edited(add_run()) as results:
        assert "y:good_topic:books" in results["splits"]["test"]["acc_by_group"]
    board = report()
    page = Path("out/leaderboard.html").read_text()
    assert "rating = good, topic = books" in page and "y:good" not in page and "table ·" not in page
    assert (board.board[0], board.title[0]) == ("table · bag_of_words", "'=a|b_%<i>.csv · bag_of_words")


def test_a_chosen_default_is_shown_as_its_value(add_run):
    for val, options in ((0.9, {}), (0.5, {"tau": 2.0})):
        with edited(add_run("PriorCorrectedERM", val=(val, 0), algorithm_kwargs=options)) as results:
            results["format"] = 1  # which stored no defaults
    assert report().chosen[0] == "algorithm.tau=1.0" and "PriorCorrectedERM (prior=paper): tau=1, chosen" in markdown()


def test_the_mistakes_are_the_most_confident_of_the_worst_group(real_run):
    stored = json.loads((real_run / "predictions/mistakes.json").read_text())
    rows = pd.read_csv(real_run / "predictions/test.csv")
    rows["is_right"], rows["margin"] = rows.y == rows.pred, (rows.logit_0 - rows.logit_1).abs()
    groups = rows.groupby(["y_name", "value:topic"])
    y, topic = groups.is_right.mean().idxmin()
    wrong = groups.get_group((y, topic)).query("not is_right").sort_values("margin", ascending=False)[:6]
    assert stored["group"] == f"y:{y}_topic:{topic}" and len(wrong)
    assert [one["id"] for one in stored["mistakes"]] == wrong.id.tolist()
    assert [one["confidence"] for one in stored["mistakes"]] == pytest.approx(1 / (1 + np.exp(-wrong.margin)))
    assert all(one["text"].endswith(f" n{one['id']}") for one in stored["mistakes"])
    assert support.shell(f"cdplugin report {real_run} --out out") == 0
    page = Path("out/leaderboard.html").read_text()
    assert f"rating = {y}, topic = {topic}”" in page and f" n{wrong.id.iloc[0]}</p>" in page


def test_warnings_that_differ_in_their_numbers_stand_once(add_run):
    for seed in range(3):
        with edited(add_run(seed=seed)) as results:
            results["warnings"] = [f"The probe is right on 0.{seed}1 of rows."]
            if seed:
                results["warnings"].append("Rare.")
    report()
    assert markdown().count("The probe is right") == 1 and "other numbers" in markdown()
    assert "Warning: The probe" in markdown() and "Warning, in some seeds: Rare." in markdown()


def test_versions_of_a_users_class_get_a_row_each_and_spellings_of_its_name_do_not(add_run):
    add_run("mine.py:Mine", 0, val=(0.9, 0), test=(0.8, 0.1), algorithm_code="old")
    for seed, name in enumerate(["mine.py:Mine", "mine:Mine", "./mine.py:Mine"]):
        add_run(name, seed, val=(0.5, 0), test=(0.2, 0.1), algorithm_code="new")
    assert report()[["method", "seeds", "acc_wg"]].round(3).values.tolist() == [
        ["Mine [old]", 1, 0.8],
        ["Mine [new]", 3, 0.2],
    ]
    assert "Mine has a row for each of its 2 versions." in markdown()
    shutil.rmtree("runs/0")
    assert report().method.tolist() == ["Mine"]


def test_of_two_versions_of_our_own_method_only_the_earlier_is_marked(add_run):
    add_run("AFR", algorithm_code="format 1")
    add_run("AFR")
    assert set(report().method) == {"AFR", "AFR [format 1]"}


def test_a_method_with_one_seed_is_not_called_level_with_the_pick(add_method):
    add_method("A", 0.9, 0.8)
    add_method("ERM", 0.5, 0.4)
    add_method("B", 0.1, 0.1, seeds=[0])
    assert verdict().endswith("B cannot be compared with it without more seeds.") and "told from" not in verdict()


def test_a_sweeps_report_leaves_out_the_version_that_it_has_replaced(add_run):
    add_run("mine:Mine", val=(0.9, 0), algorithm_code="old")
    current = [add_run("mine:Mine", algorithm_code="new", uniform_over_groups=True), add_run("ERM", val=(0.6, 0))]
    manifest = {"format": 1, "title": "t", "runs": {folder.name: {} for folder in current}}
    Path("runs/sweep.json").write_text(json.dumps(manifest))
    assert report().method.tolist() == ["Mine", "ERM"] and "Left out: 1 run(s) of a method's file" in markdown()
    assert "differ in uniform_over_groups: False for ERM; True for Mine" in markdown()
