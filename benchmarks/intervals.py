"""How often the 95% intervals hold the truth, by simulation: python benchmarks/intervals.py [--samples N]"""

import argparse
from typing import Any

import numpy as np

from cdplugin.core.rows import Column, Rows
from cdplugin.data.writing import aligned
from cdplugin.evaluation.intervals import intervals
from cdplugin.evaluation.predictions import Predictions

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    n_samples = parser.parse_args().samples
    found = {name: coverage(*design, n_samples) for name, design in DESIGNS.items()}
    header = ["", *next(iter(found.values()))]
    print(aligned([header, *([name, *(f"{share:.3f}" for share in own.values())] for name, own in found.items())]))


if __name__ == "__main__":
    main()
