"""Quick, seeded versions of benchmarks/intervals.py's simulations, and intervals worked out by hand."""

import runpy

import numpy as np
import pytest
from scipy import stats

from cdplugin import audit
from cdplugin.evaluation.intervals import intervals
from cdplugin.evaluation.readable import readable
from tests.support import ROOT, predicted, scored

SIMULATION = runpy.run_path(ROOT / "benchmarks/intervals.py")


@pytest.mark.parametrize("design", SIMULATION["DESIGNS"])
@pytest.mark.slow
def test_each_interval_holds_the_truth(design):
    found = SIMULATION["coverage"](*SIMULATION["DESIGNS"][design], n_samples=300)
    width = found.pop("width of the worst group's")
    assert min(found.values()) >= 0.95 - 3 * (0.95 * 0.05 / 300) ** 0.5, found  # three errors of so short a simulation
    assert width <= 0.05 or design != "Waterbirds' sizes at 90%"


def test_the_worst_group_from_scipys_exact_bounds():
    right, sizes = [45, 160, 5, 90], [50, 200, 5, 100]
    group = np.repeat(range(4), sizes)
    is_right = np.concatenate([np.arange(n) < k for k, n in zip(right, sizes, strict=True)])
    found = intervals(predicted(group // 2, group % 2, np.where(is_right, group // 2, 1 - group // 2)))
    tests = list(map(stats.binomtest, right, sizes))
    low, high = min(t.proportion_ci(0.95).low for t in tests), min(t.proportion_ci(1 - 0.05 / 4).high for t in tests)
    assert found["acc_wg"] == pytest.approx([low, high])
    assert found["acc_by_group"]["y:1_z:0"] == pytest.approx([0.025 ** (1 / 5), 1])


def test_groups_that_are_exactly_alike():
    index = np.arange(3000)
    y, site = index % 2, index // 2 % 15
    found = audit(label=y, attribute=site, pred=np.where(index // 30 % 10 < 7, y, 1 - y))
    low, high = found["intervals"]["acc_wg"]
    assert low < found["acc_wg"] == 0.7 < high
    assert all(low == 0 < high < 0.15 for low, high in found["intervals"]["corr_within_y"].values())


def test_many_values_get_a_figure_without_the_bias_beside_the_plain_one():
    rng = np.random.default_rng(0)
    y, z, p = np.arange(2000) % 2, rng.integers(30, size=2000), rng.random(2000)
    found = audit(label=y, attribute=z, score=p)
    f = stats.f_oneway(*(p[(y == 1) & (z == value)] for value in range(30))).statistic
    assert found["corr_within_y"]["1"] == pytest.approx(np.sqrt(29 * f / (29 * f + 970)))
    assert found["corr_within_y_debiased"]["1"] == pytest.approx(np.sqrt(max(0, 29 * (f - 1) / (29 * f + 970))))
    assert found["intervals"]["corr_within_y_debiased"]["1"][0] == 0 and "without its bias" in readable({"": found})
    assert "corr_within_y_debiased" not in audit(label=y, attribute=z % 2, score=p)


def test_two_values_get_fishers_interval_folded():
    rng = np.random.default_rng(0)
    z = np.arange(4000) % 2
    for shift in (0, -0.03):
        p = 0.5 + shift * z + rng.normal(0, 0.05, 4000)
        low, high = stats.pearsonr(p, z).confidence_interval()
        expected = [0, max(-low, high)] if low < 0 < high else [-high, -low]
        assert intervals(scored([1] * 4000, z, p))["corr_within_y"]["1"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_no_interval_leaves_the_possible_range_or_its_estimate(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(4, 40))
    y, z = np.arange(n) % 2, rng.integers(rng.integers(1, 6), size=n)
    p = rng.choice([0, 0.3, 1], n) if seed % 2 else z / 5
    found = audit(label=y, attribute=z, score=p, pair=np.arange(n) % (2 * rng.integers(1, n)))
    estimates = found | {"corr_within_y": found.get("corr_within_y_debiased", found["corr_within_y"])}
    for name in ("acc_avg", "acc_wg", "acc_by_group", "corr_within_y", "flip_rate"):
        bounds = found["intervals"][name]
        for key, (low, high) in bounds.items() if isinstance(bounds, dict) else [(None, bounds)]:
            estimate = estimates[name] if key is None else estimates[name][key]
            assert np.isnan([low, estimate]).all() or (0 <= low <= high <= 1 and low - 1e-9 <= estimate <= high + 1e-9)
