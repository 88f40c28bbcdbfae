"""A test figure over seeds, with an interval that allows for seeds and test rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from cdplugin.evaluation.summary import Summary, intervals_of, single_value

BySeed = Mapping[int, Summary]  # one split of a method's runs
_WITH_INTERVALS = ("acc_avg", "acc_wg", "flip_rate", "corr_within_y", "corr_within_y_debiased")  # over test rows


class Estimate(NamedTuple):
    """A figure over seeds, with the ends of its 95% interval. What is unknown is NaN."""

    mean: float = np.nan
    spread: float = np.nan  # the standard deviation over seeds
    low: float = np.nan
    high: float = np.nan

    @classmethod
    def over_seeds(cls, values: Sequence[float | None], n_tries: float = 1) -> "Estimate":
        """With Student's 95% interval for the mean, which holds for `n_tries` such means at once.

        NaN in any seed makes it NaN, never a mean of the rest.
        """
        seeds = np.array(values, float)
        if len(seeds) < 2:
            return cls(*seeds.tolist())
        mean, spread = float(seeds.mean()), float(seeds.std(ddof=1))
        half = float(stdtrit(len(seeds) - 1, 1 - 0.025 / n_tries)) * spread / len(seeds) ** 0.5
        return cls(mean, spread, mean - half, mean + half)

    @property
    def with_interval(self) -> tuple[float, float, float]:
        return self.mean, self.low, self.high

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def between(self, low: float, high: float, least: float = 0) -> "Estimate":
        """With these ends, as far as a share, or a difference of shares, can reach them."""
        return Estimate(self.mean, self.spread, *np.clip([low, high], least, 1).tolist())


def estimate_of(summaries: BySeed, name: str) -> Estimate:
    """The seeds' interval and that of the test rows add up as independent errors do."""
    estimate = Estimate.over_seeds([single_value(summary, name) for summary in summaries.values()])
    if np.isnan(estimate.mean) or any("n" not in summary for summary in summaries.values()):
        return Estimate(estimate.mean, estimate.spread)
    if name not in _WITH_INTERVALS:
        return estimate.between(estimate.low, estimate.high)
    centre, low, high = np.mean([_over_rows(summary, name) for summary in summaries.values()], axis=0)
    over_seeds = np.nan_to_num(estimate.high - estimate.mean)
    return estimate.between(centre - np.hypot(centre - low, over_seeds), centre + np.hypot(high - centre, over_seeds))


def differences(base: BySeed, other: BySeed, name: str) -> list[float]:
    """In a metric, for each seed that both have."""
    return [single_value(other[seed], name) - single_value(base[seed], name) for seed in sorted({*base} & {*other})]


def _over_rows(summary: Summary, name: str) -> np.ndarray:
    """One run's figure, and the two ends of its interval. NaN where the run has none."""
    centre, intervals = single_value(summary, name), dict(intervals_of(summary))
    if name.startswith("corr_within_y"):  # the interval lies around the figure without its bias
        name, debiased = "corr_within_y_largest", single_value(summary, "corr_within_y_debiased")
        centre = centre if np.isnan(debiased) else debiased
    return np.append(centre, np.array(intervals.get(name, [None, None]), float))
