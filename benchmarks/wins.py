"""False wins and power of a board's comparisons, by simulation: python benchmarks/wins.py [--samples N]"""

import argparse
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.rows import Groups
from cdplugin.data.writing import aligned
from cdplugin.reports.gains import Answers, Gain, clear_gains

WATERBIRDS = [2255, 2255, 642, 642]
HOSTS = {"rows": "built-in and WILDS", "counts": "DomainBed and SubpopBench"}  # by what each stores


class Design(NamedTuple):
    """Group sizes, and the true accuracies of each method's groups. ERM comes first."""

    sizes: list[int]
    methods: list[Any]
    n_seeds: int = 3
    redrawn: float = 0.2  # the chance that a seed draws a row's outcome anew
    alike: float = 0.0  # the chance that a row is as hard for a method as for the others
    luck: float = 0.0  # the standard deviation of a seed's accuracy
    swing: float = 0.0  # the same in the last method, for one group against the next


EQUAL = {
    "Equal methods and groups, seeds that agree": Design([200] * 4, [0.8] * 2, 2, redrawn=0),
    "The same, seeds that differ": Design([200] * 4, [0.8] * 2, 5, redrawn=0.5),
    "The same, mostly the same errors": Design([200] * 4, [0.8] * 2, redrawn=0.02, alike=0.97),
    "The same, lucky seeds": Design(WATERBIRDS, [0.8] * 2, luck=0.02, alike=0.8),
    "Equal methods, one worst group": Design(WATERBIRDS, [[0.95, 0.9, 0.82, 0.95]] * 2, alike=0.8),
    "The same, seeds that agree": Design(WATERBIRDS, [[0.95, 0.9, 0.82, 0.95]] * 2, redrawn=0, alike=0.8),
    "The same, lucky seeds, one group": Design([2000], [0.8] * 2, luck=0.03),
    "The same, seeds about as uncertain as rows": Design([2000], [0.8] * 2, luck=0.01, alike=0.8),
    "One small domain": Design([100], [0.8] * 2),
    "A group of 3 rows": Design([200, 200, 200, 3], [0.7] * 2, 2),
    "20 groups of 10 rows": Design([10] * 20, [0.8] * 2),
    "Equal worst groups, 40 against 1": Design([100] * 40, [0.8, [0.8] + [0.99] * 39], redrawn=0),
    "The same, seeds that differ, 40 against 1": Design([100] * 40, [0.8, [0.8] + [0.99] * 39], 5, redrawn=0.5),
    "A worst group that changes with the seed": Design([600] * 2, [0.72, 0.8], 10, swing=0.1),
    "The same, 40 groups against 1": Design([100] * 40, [[0.776] + [0.99] * 39, 0.8], swing=0.03),
    "7 equal methods, seeds that agree": Design([200] * 4, [[0.7, 0.9, 0.9, 0.9]] * 7, redrawn=0, alike=0.8),
    "7 equal methods, lucky seeds": Design([2000], [0.8] * 7, luck=0.03),
    "The same, where the seeds are all that matters": Design([2000], [0.7] * 7, redrawn=0, alike=1, luck=0.08),
}
_GAIN = [[0.95, 0.9, 0.82, 0.95], [0.92, 0.92, 0.88, 0.92]]
UNEQUAL = {
    "A gain of 0.06 at Waterbirds' sizes": Design(WATERBIRDS, _GAIN),
    "The same, errors that overlap": Design(WATERBIRDS, _GAIN, alike=0.8),
    "A gain of 0.2 over a worst group that changes": Design([600] * 2, [0.92, 0.75], swing=0.04),
}


def sample(design: Design, rng: np.random.Generator) -> list[tuple[dict[int, Any], Answers]]:
    """Each method's test scores by seed, and its answers."""
    group, names = np.repeat(np.arange(len(design.sizes)), design.sizes), list(map(str, range(len(design.sizes))))
    rows, hardness, methods = np.arange(len(group)), rng.random(len(group)), []

    def partly_anew(numbers: np.ndarray, chance: float) -> np.ndarray:
        return np.where(rng.random(len(group)) < chance, rng.random(len(group)), numbers)

    for number, accuracy in enumerate(design.methods, 1):
        usual, tests, is_right = partly_anew(hardness, 1 - design.alike), {}, {}
        for seed in range(design.n_seeds):
            swing = rng.normal(0, design.swing * (number == len(design.methods))) * np.resize([1, -1], len(names))
            chance = np.add(accuracy, swing) + rng.normal(0, design.luck)
            is_right[seed] = partly_anew(usual, design.redrawn) < chance[group]
            by_group = np.bincount(group, is_right[seed]) / design.sizes
            tests[seed] = {"n": len(group), "acc_wg": by_group.min()}
            tests[seed]["acc_by_group"] = dict(zip(names, by_group, strict=True))
            tests[seed]["count_by_group"] = dict(zip(names, design.sizes, strict=True))
        methods.append((tests, Answers(rows, Groups(names, rows, group), is_right)))
    return methods


def share_with_a_winner(design: Design, host: str, n_samples: int) -> float:
    """How often a board says of any two methods that one is ahead."""
    rng, n_boards = np.random.default_rng(0), 0
    for _ in range(n_samples):
        methods = sample(design, rng)
        families: list[dict[object, Gain]] = [{}, {}]
        for (i, one), (j, other) in combinations(enumerate(methods), 2):
            answers = (one[1], other[1]) if host == "rows" else (None, None)
            families[i > 0][i, j] = Gain(one[0], other[0], answers)
        n_boards += bool(clear_gains(*families))
    return n_boards / n_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2000)
    n_samples = parser.parse_args().samples
    for title, designs in (("False wins", EQUAL), ("Power", UNEQUAL)):
        lines = [[title, *HOSTS.values()]]
        for name, design in designs.items():
            lines.append([name, *(f"{share_with_a_winner(design, host, n_samples):.3f}" for host in HOSTS)])
        print(aligned(lines), flush=True)


if __name__ == "__main__":
    main()
