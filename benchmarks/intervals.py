"""How often the 95% intervals hold the truth, by simulation: python benchmarks/intervals.py [--samples N]"""

import argparse
from typing import Any

import numpy as np

from cdplugin.core.rows import Column, Rows
from cdplugin.core.selection import Selection, mean_scores
from cdplugin.data.writing import aligned
from cdplugin.evaluation.intervals import intervals
from cdplugin.evaluation.predictions import Predictions
from cdplugin.reports.estimates import gain_over

WATERBIRDS = [[2255, 2255], [642, 642]]
# Rows and true accuracy of each group, as [label][attribute value]. Equal accuracies mean no dependence.
DESIGNS: dict[str, tuple[Any, Any]] = {
    "4 equal groups": (np.full((2, 2), 100), 0.8),
    "16 equal groups": (np.full((2, 8), 100), 0.8),
    "40 equal groups": (np.full((2, 20), 100), 0.8),
    "one group of 5 rows": ([[300, 300], [300, 5]], 0.9),
    "one group of 5 rows, the worst": ([[300, 300], [300, 5]], [[0.9, 0.9], [0.9, 0.6]]),
    "2 values, no dependence": (np.full((2, 2), 500), 0.7),
    "10 values, no dependence": (np.full((2, 10), 100), 0.7),
    "30 values, no dependence": (np.full((2, 30), 33), 0.7),
    "10 values that matter": (np.full((2, 10), 100), np.linspace(0.6, 0.95, 10)),
    "Waterbirds' sizes at 90%": (WATERBIRDS, 0.9),
    "Waterbirds' sizes with a shortcut": (WATERBIRDS, [[0.99, 0.8], [0.6, 0.95]]),
}
# Group sizes, ERM's and the other method's accuracies, the seeds, and the chance that a seed redraws a row's outcome.
COMPARISONS: dict[str, tuple[Any, ...]] = {
    "equal methods, seeds that agree": ([200] * 4, 0.8, 0.8, 2, 0.0),
    "equal methods, seeds that differ": ([200] * 4, 0.8, 0.8, 5, 0.5),
    "equal methods, a group of 3 rows": ([200, 200, 200, 3], 0.7, 0.7, 2, 0.0),
    "equal worst groups, 40 against 1": ([100] * 40, 0.8, [0.8] + [0.99] * 39, 3, 0.0),
    "a gain of 0.06 at Waterbirds' sizes": (
        np.ravel(WATERBIRDS),
        [0.95, 0.9, 0.82, 0.95],
        [0.92, 0.92, 0.88, 0.92],
        3,
        0.2,
    ),
}


def coverage(sizes: Any, accuracy: Any, n_samples: int) -> dict[str, float]:
    """Each sample gives every row a score, which is above a half as often as its group's accuracy says."""
    rng, sizes = np.random.default_rng(0), np.array(sizes)
    accuracy, shares = np.broadcast_to(accuracy, sizes.shape), sizes / sizes.sum(axis=1, keepdims=True)
    y, z = (np.repeat(index.ravel(), sizes.ravel()) for index in np.indices(sizes.shape))
    rows = Rows.build(Column.of("y", y), [Column.of("z", z)], min_group_size=1)
    # A right row's score is uniform from 0.5 to 1, and a wrong one's from 0 to 0.5.
    by_class = (shares * accuracy).sum(axis=1)
    between = (shares * (accuracy - by_class[:, None]) ** 2).sum(axis=1) / 4
    correlation = np.sqrt(between / (by_class * (1 - by_class) / 4 + 1 / 48)).round(9)
    truths = {
        "average": [(sizes * accuracy).sum() / sizes.sum()],
        "worst group": [accuracy.min()],
        "each group": accuracy.ravel(),
        "correlation": correlation,
        "largest correlation": [correlation.max()],
    }
    hits: dict[str, list[np.ndarray]] = {name: [] for name in truths}
    widths = []
    for _ in range(n_samples):
        score = ((rng.random(len(y)) < accuracy[y, z]) + rng.random(len(y))) / 2
        found = intervals(
            Predictions.of(rows, np.log(np.where(y[:, None] == [0, 1], score[:, None], 1 - score[:, None])))
        )
        bounds = {
            "average": [found["acc_avg"]],
            "worst group": [found["acc_wg"]],
            "each group": [found["acc_by_group"][f"y:{a}_z:{b}"] for a, b in np.ndindex(sizes.shape)],
            "correlation": list(found["corr_within_y"].values()),
            "largest correlation": [found["corr_within_y_largest"]],
        }
        for name, truth in truths.items():
            low, high = np.transpose(bounds[name])
            hits[name].append((low <= truth) & (truth <= high))
        widths.append(found["acc_wg"][1] - found["acc_wg"][0])
    return {name: float(np.mean(own)) for name, own in hits.items()} | {"width of the worst group's": np.mean(widths)}


def gains(sizes: Any, erm: Any, other: Any, n_seeds: int, redrawn: float, n_samples: int) -> tuple[float, float]:
    """How often a board's interval holds the true gain, and how often the gain gets a star."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)

    def method(accuracy: Any) -> dict[int, Any]:
        chance, by_seed = np.broadcast_to(accuracy, len(sizes))[group], {}
        usual = rng.random(len(group)) < chance
        for seed in range(n_seeds):
            is_right = np.where(rng.random(len(group)) < redrawn, rng.random(len(group)) < chance, usual)
            by_group = np.bincount(group, is_right) / sizes
            test = {"n": len(group), "acc_avg": is_right.mean(), "acc_wg": by_group.min()}
            test |= {"acc_by_group": dict(enumerate(by_group)), "count_by_group": dict(enumerate(sizes))}
            by_seed[seed] = test
        return by_seed

    truth, found = np.min(other) - np.min(erm), []
    for _ in range(n_samples):
        gain = gain_over(method(erm), method(other))
        found.append((gain.low <= truth <= gain.high, gain.excludes_zero))
    covered, starred = np.mean(found, axis=0)
    return covered, starred


def false_wins(has_counts: bool, n_samples: int) -> float:
    """How often a verdict says that its choice beats ERM, among seven equal methods with three seeds each.

    A seed's luck shows on validation and on test alike. Without counts, as in DomainBed, there is one test group.
    """
    rng, sizes = np.random.default_rng(0), np.ravel(WATERBIRDS) if has_counts else np.array([2000])

    def run() -> tuple[float, Any]:
        accuracy = rng.normal(0.8, 0.03)
        by_group = rng.binomial(sizes, accuracy) / sizes
        test = {"acc_avg": by_group.mean(), "acc_wg": by_group.min(), "acc_by_group": dict(enumerate(by_group))}
        if has_counts:
            test |= {"n": sizes.sum(), "count_by_group": dict(enumerate(sizes))}
        on_validation = (rng.binomial(sizes // 5, accuracy) / (sizes // 5)).min()
        return on_validation, test

    n_wins = 0
    for _ in range(n_samples):
        methods = [[run() for _ in range(3)] for _ in range(7)]
        best = Selection().best(methods, lambda runs: mean_scores((score, 0) for score, _ in runs))
        erm, chosen = ({seed: test for seed, (_, test) in enumerate(runs)} for runs in (methods[0], best))
        n_wins += gain_over(erm, chosen, len(methods) - 1).low > 0
    return n_wins / n_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    n_samples = parser.parse_args().samples
    found = {name: coverage(*design, n_samples) for name, design in DESIGNS.items()}
    header = ["", *next(iter(found.values()))]
    print(aligned([header, *([name, *(f"{share:.3f}" for share in own.values())] for name, own in found.items())]))
    lines = [[name, *(f"{share:.3f}" for share in gains(*design, n_samples))] for name, design in COMPARISONS.items()]
    print(aligned([["", "gain", "starred"], *lines]))
    for name, has_counts in (("with counts of the test rows", True), ("with trials alone", False)):
        print(f"A verdict's false wins over ERM, {name}: {false_wins(has_counts, n_samples):.3f}")


if __name__ == "__main__":
    main()
