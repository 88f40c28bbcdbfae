"""One method's gain over another in the worst group, paired by test row and by seed, and which gains are clear.

The gain is max over h of min over g of (ours in group g - theirs in group h). A lower bound is therefore the best, over
the groups h that may be their worst, of the lowest bound over all g. Only that choice of h needs a correction.
Each bound is Newcombe's for two paired shares, with Student's margin for the seeds added in quadrature, as by Banerjee.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.special import ndtr, stdtrit

from cdplugin.core.rows import Groups
from cdplugin.evaluation.intervals import TAIL, wilson_bounds
from cdplugin.evaluation.summary import single_value
from cdplugin.reports.estimates import BySeed, Estimate

Key = TypeVar("Key", bound=Hashable)
_SHARE_OF_ERM = 0.8  # of the chance of a mistake, since the gains over it are what a board is for
_SURELY_NOT_WORST = 3.0  # standard errors above the lowest group
_STEADYING_ROWS = 2.0  # so that seeds which disagree on a few rows do not pass for certainty


class Answers(NamedTuple):
    """Which test rows each seed of a method gets right."""

    id: np.ndarray
    groups: Groups
    is_right: Mapping[int, np.ndarray]

    def has_rows_of(self, other: "Answers") -> bool:
        pairs = zip([self.id, *self.groups[1:]], [other.id, *other.groups[1:]], strict=True)
        return self.groups.names == other.groups.names and all(np.array_equal(*pair) for pair in pairs)


class _Rival(NamedTuple):
    """A group that the other method must beat, with how far above its scores the truth may lie."""

    group: int | None
    by_seed: np.ndarray
    margin: float


@dataclass
class _Side:
    """One method on the shared seeds. `shared` is the part of a group's variance over rows that its seeds repeat."""

    worst: np.ndarray  # by seed
    by_seed: np.ndarray  # seeds × groups
    n: np.ndarray
    shared: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.by_seed.mean(axis=0)

    def margins(self, tail: float) -> tuple[np.ndarray, np.ndarray]:
        """How far below and above its measured accuracy each group's may lie."""
        low, high = wilson_bounds(self.mean, self.n, tail)
        return self.mean - low, high - self.mean

    def rivals(self, tail: float) -> tuple[list[_Rival], float]:
        """What may be its worst group, and the tail that is left for each."""
        if len(set(self.by_seed.argmin(axis=1))) > 1:  # no one group would bound it closely, so each seed has its own
            n_groups = len(self.n)
            plain, joint = (wilson_bounds(self.by_seed, self.n, one)[1].min(axis=1) for one in (tail, tail / n_groups))
            bias = (joint - plain).mean()  # the lowest of several scores runs low, and unlike noise that never cancels
            return [_Rival(None, self.worst + bias, (plain - self.worst).mean())], tail
        (below, above), lowest = self.margins(float(1 - ndtr(_SURELY_NOT_WORST))), self.mean.argmin()
        groups = np.flatnonzero(self.mean - self.mean[lowest] <= np.hypot(below, above[lowest])).tolist()
        above = self.margins(tail / len(groups))[1]
        return [_Rival(group, self.by_seed[:, group], above[group]) for group in groups], tail / len(groups)


class Gain:
    """Of `other` over `base`. Without both `answers`, their errors on the test rows count as independent."""

    def __init__(self, base: BySeed, other: BySeed, answers: tuple[Answers | None, Answers | None] = (None, None)):
        seeds = sorted({*base} & {*other})
        tests = [[one[seed] for seed in seeds] for one in (base, other)]
        worst = np.array([[single_value(test, "acc_wg") for test in own] for own in tests])
        self._differences, self._sides = worst[1] - worst[0], list[_Side]()
        if len(seeds) < 2:
            return
        every = [*tests[0], *tests[1]]
        names = [name for name in every[0]["acc_by_group"] if all(_scores(test, name) for test in every)]
        for own, own_worst in zip(tests, worst, strict=True) if names else ():
            by_seed = np.array([[test["acc_by_group"][name] for name in names] for test in own])
            n = np.min([[test["count_by_group"][name] for name in names] for test in own], axis=0).astype(float)
            self._sides.append(_Side(own_worst, by_seed, n, np.ones(len(names))))
        self._correlation = np.zeros(len(names))
        if self._sides and answers[0] and answers[1] and answers[0].has_rows_of(answers[1]):
            is_right = [np.array([one.is_right[seed] for seed in seeds], float) for one in answers if one]
            self._pair_rows(answers[0], names, *is_right)

    def estimate(self, n_tests: float = 1) -> Estimate:
        """Its interval holds for `n_tests` such gains at once. One seed gets none, and nor do uncounted rows."""
        gain = Estimate.over_seeds(self._differences.tolist(), n_tests)
        if np.isnan(gain.low) or not self._sides:
            return Estimate(gain.mean, gain.spread)
        (base, other), tail = self._sides, TAIL / n_tests
        low, high = self._lower_bound(base, other, tail), -self._lower_bound(other, base, tail)
        return gain.between(min(low, gain.mean), max(high, gain.mean), least=-1)

    def _pair_rows(self, rows: Answers, names: list[str], base: np.ndarray, other: np.ndarray) -> None:
        """What differs from seed to seed is in the seeds' margin already, so only what two seeds share counts here."""
        groups, n_seeds = rows.groups, len(base)
        place = {name: number for number, name in enumerate(groups.names)}
        kept, sizes = [place[name] for name in names], groups.sizes()

        def sums(values: np.ndarray) -> np.ndarray:
            return np.bincount(groups.group, values[groups.row], len(sizes))[kept]

        def products(one: np.ndarray, two: np.ndarray) -> np.ndarray:
            """Of their deviations, summed over each group's rows."""
            return sums(one * two) - sums(one) * sums(two) / sizes[kept]

        def within_and_across(one: np.ndarray, two: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The mean over the same seed, and over two different seeds."""
            same = np.sum(list(map(products, one, two)), axis=0)
            return same / n_seeds, (products(one.sum(axis=0), two.sum(axis=0)) - same) / (n_seeds * (n_seeds - 1))

        ids = np.unique(rows.id, return_inverse=True)[1]
        cells, repeats = np.unique(groups.group * len(ids) + ids[groups.row], return_counts=True)
        n = sizes[kept] ** 2 / np.bincount(cells // len(ids), repeats**2, len(sizes))[kept]  # an id counts once
        variances = []
        for side, is_right in zip(self._sides, (base, other), strict=True):
            within, across = within_and_across(is_right, is_right)
            side.n, side.shared = n, ((across.clip(0) + _STEADYING_ROWS) / (within + _STEADYING_ROWS)).clip(max=1)
            variances.append(within + _STEADYING_ROWS)
        covariance, most = within_and_across(base, other)[1], np.sqrt(self._sides[0].shared * self._sides[1].shared)
        self._correlation = (covariance / np.sqrt(variances[0] * variances[1])).clip(-most, most)

    def _lower_bound(self, base: _Side, other: _Side, tail: float) -> float:
        rivals, tail = base.rivals(tail)
        ours, n_seeds, bounds = other.margins(tail)[0], len(other.worst), []
        # A method whose worst group changes with the seed does worse than the worst of its means.
        centres = other.mean - (other.mean.min() - other.worst.mean())
        for group, by_seed, theirs in rivals:
            variance = other.shared * ours**2 + (1 if group is None else base.shared[group]) * theirs**2
            if group is not None:
                variance[group] -= 2 * self._correlation[group] * ours[group] * theirs
            variance += stdtrit(n_seeds - 1, tail) ** 2 * np.var(other.worst - by_seed, ddof=1) / n_seeds
            bounds.append((centres - by_seed.mean() - np.sqrt(variance.clip(0))).min())
        return float(max(bounds))


def _scores(test: Mapping[str, Any], group: str) -> bool:
    accuracy = test["acc_by_group"].get(group)
    return bool(test["count_by_group"].get(group)) and accuracy is not None and not np.isnan(accuracy)


def clear_gains(over_erm: Mapping[Key, Gain], others: Mapping[Key, Gain]) -> set[Key]:
    """Those that differ from 0 by Holm's rule, within one 5% chance of any mistake."""
    families = [
        {key: one for key, one in own.items() if not np.isnan(one.estimate().low)} for own in (over_erm, others)
    ]
    clear = set[Key]()
    for left, share in zip(families, (_SHARE_OF_ERM, 1 - _SHARE_OF_ERM) if all(families) else (1, 1), strict=True):
        while found := {key for key, gain in left.items() if gain.estimate(len(left) / share).excludes_zero}:
            clear, left = clear | found, {key: gain for key, gain in left.items() if key not in found}
    return clear
