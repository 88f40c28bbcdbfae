"""Paired gains in the worst group, against known answers and by simulation."""

import runpy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cdplugin.core.rows import Groups
from cdplugin.reports.gains import Answers, Gain, clear_gains
from tests.reports.boards import report, wilson_margins, with_test_groups
from tests.support import ROOT, train

WINS = runpy.run_path(str(ROOT / "benchmarks/wins.py"))
Design = WINS["Design"]


def method(is_right, id=None):
    """Two seeds that agree, on one group."""
    rows, accuracy = np.arange(len(is_right)), np.mean(is_right)
    test = {"acc_wg": accuracy, "acc_by_group": {"g": accuracy}, "count_by_group": {"g": len(rows)}}
    answers = Answers(rows if id is None else id, Groups(["g"], rows, 0 * rows), dict.fromkeys((0, 1), is_right))
    return dict.fromkeys((0, 1), test), answers


def gain(base, other, is_paired=True):
    return Gain(base[0], other[0], (base[1], other[1]) if is_paired else (None, None))


def test_on_shared_rows_it_is_newcombes_interval_for_paired_shares():
    both, only_ours, only_theirs, neither = 7000, 600, 400, 2000
    ours, theirs = (np.repeat(right, [both, only_ours, only_theirs, neither]) for right in ([1, 1, 0, 0], [1, 0, 1, 0]))
    phi, one, other = np.corrcoef(ours, theirs)[0, 1], wilson_margins(0.76, 10**4), wilson_margins(0.74, 10**4)[::-1]
    found = gain(method(theirs), method(ours)).estimate()
    margins = np.sqrt(one**2 + other**2 - 2 * phi * one * other)
    assert (found.low, found.high) == pytest.approx(0.02 + margins * [-1, 1], abs=2e-5)
    apart = gain(method(theirs), method(ours), is_paired=False).estimate()
    assert (apart.low, apart.high) == pytest.approx(0.02 + np.hypot(one, other) * [-1, 1])


def test_rows_that_share_an_id_count_once_and_other_rows_are_not_paired():
    ours, theirs = np.arange(300) < 240, np.arange(300) < 225
    once = gain(method(theirs), method(ours)).estimate()
    ids = np.arange(300).repeat(4)
    repeated = gain(method(theirs.repeat(4), ids), method(ours.repeat(4), ids)).estimate()
    assert repeated == pytest.approx(once, abs=0.003) and once.low > 0
    elsewhere = gain(method(theirs, np.arange(300) + 1), method(ours))
    assert elsewhere.estimate() == gain(method(theirs), method(ours), is_paired=False).estimate()


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(2, 4), st.floats(0, 1), st.integers(0, 99))
def test_an_interval_holds_its_gain_turns_round_with_it_and_widens_with_the_comparisons(sizes, n_seeds, redrawn, seed):
    one, other = WINS["sample"](Design(sizes, [0.6, 0.9], n_seeds, redrawn, 0.5, 0.05), np.random.default_rng(seed))
    there, back, among_many = gain(one, other).estimate(), gain(other, one).estimate(), gain(one, other).estimate(9)
    assert -1 <= among_many.low <= there.low <= there.mean <= there.high <= among_many.high <= 1
    assert (there.low, there.high) == pytest.approx((-back.high, -back.low))
    assert not gain(one, one).estimate().excludes_zero


def test_holms_rule_tests_the_rest_less_strictly_once_some_are_clear():
    base = method(np.arange(1000) < 500)
    narrow, wide, none = (gain(base, method(np.arange(1000) < n), is_paired=False) for n in (547, 900, 500))  # z is 2.1
    assert clear_gains({"narrow": narrow, "wide": wide}, {}) == {"narrow", "wide"}
    assert clear_gains({"narrow": narrow, "none": none}, {}) == set()
    assert clear_gains({"wide": wide}, {"narrow": narrow}) == {"wide"}  # it has a fifth of the chance


@pytest.mark.parametrize("host", WINS["HOSTS"])
@pytest.mark.parametrize(
    "design",
    ["Equal methods and groups, seeds that agree", "One small domain", "A worst group that changes with the seed"],
)
def test_equal_methods_seldom_have_a_winner(design, host):
    assert WINS["share_with_a_winner"](WINS["EQUAL"][design], host, 200) <= 0.05


def test_a_true_gain_of_six_points_lies_in_its_interval_and_is_mostly_found():
    rng, design = np.random.default_rng(0), WINS["UNEQUAL"]["A gain of 0.06 at Waterbirds' sizes"]
    _, _, low, high = np.transpose([gain(*WINS["sample"](design, rng)).estimate() for _ in range(300)])
    assert np.mean((low <= 0.06) & (high >= 0.06)) >= 0.95 and np.mean(low > 0) > 0.75


def test_a_large_gain_is_clear_over_a_method_whose_worst_group_changes_with_the_seed():
    def seeds(*scores):
        counts = {"count_by_group": {"a": 600, "b": 600}}
        return {i: {"acc_wg": min(a, b), "acc_by_group": {"a": a, "b": b}, **counts} for i, (a, b) in enumerate(scores)}

    found = Gain(seeds((0.68, 0.9), (0.9, 0.69), (0.67, 0.8)), seeds(*[(0.92, 0.94)] * 3)).estimate()
    assert 0.17 < found.low < found.mean == pytest.approx(0.24)


def test_every_two_methods_are_compared_in_a_file(add_run):
    for name, score in (("ERM", 0.4), ("A", 0.7), ("B", 0.71)):
        for seed in (0, 1):
            with_test_groups(add_run(name, seed, val=(score, 0), test=(score, 0.1)), score, 1000)
    assert report().gain_is_clear.tolist() == [1, 1, 0]
    pairs = pd.read_csv("out/leaderboard.pairs.csv")
    assert pairs[["method", "over", "is_clear"]].values.tolist() == [["B", "ERM", 1], ["A", "ERM", 1], ["B", "A", 0]]
    assert pairs.gain.tolist() == pytest.approx([0.31, 0.3, 0.01]) and pairs.gain_low[2] < 0 < pairs.gain_high[2]


@pytest.mark.slow
def test_a_board_pairs_real_runs_by_their_predictions(tmp_path):
    shapes = f"-d {ROOT}/examples/shapes.py:Shapes --model linear"
    for seed in (0, 1):
        train(f"{shapes} --seed {seed} --algorithm ERM", f"runs/erm{seed}")
        train(f"{shapes} --seed {seed} --algorithm PriorCorrectedERM --algorithm_kwargs tau=0.2", f"runs/ours{seed}")
    paired = report().dropna(subset="gain_over_erm").iloc[0]
    (tmp_path / "runs/erm1/predictions/test.csv").unlink()
    apart = report().dropna(subset="gain_over_erm").iloc[0]
    assert apart.gain_over_erm == paired.gain_over_erm and apart.gain_over_erm_low < paired.gain_over_erm_low - 0.01
