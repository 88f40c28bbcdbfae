"""Helpers for the tests of reports."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats

from tests.support import shell

HOSTILE = "<script>alert(1)</script>"


def report(flags=""):
    assert shell(f"cdplugin report runs --out out {flags}") == 0
    return pd.read_csv("out/leaderboard.csv")


@contextmanager
def edited(folder):
    """A run's results, which are then saved."""
    results = json.loads((folder / "results.json").read_text())
    yield results
    (folder / "results.json").write_text(json.dumps(results))


def markdown():
    return Path("out/leaderboard.md").read_text().replace("\\", "")


def with_test_groups(folder, worst, n):
    """Gives a run one group of `n` test rows with the accuracy `worst`, and its intervals from SciPy."""
    results, bounds = json.loads((folder / "results.json").read_text()), exact(worst, n)
    test = results["splits"]["test"]
    test |= {"acc_by_group": {"g": worst}, "count_by_group": {"g": n}}
    test["intervals"] |= {"acc_wg": bounds, "acc_by_group": {"g": bounds}}
    (folder / "results.json").write_text(json.dumps(results))


def wilson_margins(accuracy, n):
    """Below and above, found as the shares that a score test just fails to reject."""

    def excess(share):
        return abs(accuracy - share) - stats.norm.ppf(0.975) * (share * (1 - share) / n) ** 0.5

    return np.abs([optimize.brentq(excess, accuracy, end) - accuracy for end in (0, 1)])


def exact(accuracy, n):
    return list(stats.binomtest(round(accuracy * n), n).proportion_ci())
