"""The interval that the benchmarks give a ratio of speeds."""

import runpy

import numpy as np
import pytest

from tests.support import ROOT

ratio_and_interval = runpy.run_path(str(ROOT / "benchmarks/ratios.py"))["ratio_and_interval"]


def test_a_ratio_is_of_the_total_times():
    assert ratio_and_interval([3, 9], [1, 3]) == pytest.approx((3, 3, 3))
    assert ratio_and_interval([4, 8], [1, 3])[0] == 3


@pytest.mark.parametrize("n_turns", [3, 5, 15, 50])
def test_its_interval_holds_the_truth_on_a_machine_whose_speed_drifts(n_turns):
    rng, n_held = np.random.default_rng(0), 0
    for _ in range(500):
        drift = rng.lognormal(0, 0.2, n_turns)
        theirs, ours = (seconds * drift * rng.gamma(30, 1 / 30, n_turns) for seconds in (3, 1))
        _, low, high = ratio_and_interval(theirs, ours)
        n_held += low <= 3 <= high
    assert 0.92 <= n_held / 500 <= 0.98
