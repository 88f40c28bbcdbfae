"""The ratio of two contenders' times, with an interval."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def ratio_and_interval(theirs: Sequence[float], ours: Sequence[float]) -> tuple[float, float, float]:
    """Their total time over ours, and the ends of its 95% interval. The times are paired by turn."""
    their_times, our_times = np.array(theirs), np.array(ours)
    ratio, n_turns = their_times.sum() / our_times.sum(), len(ours)
    if n_turns < 2:
        return ratio, np.nan, np.nan
    # The delta method, on the logarithm of the ratio.
    error = stats.sem(their_times / their_times.mean() - our_times / our_times.mean())
    factor = np.exp(stats.t.ppf(0.975, n_turns - 1) * error)
    return ratio, ratio / factor, ratio * factor


def ratio_as_text(theirs: Sequence[float], ours: Sequence[float]) -> str:
    return "{:.2f} [{:.2f}, {:.2f}]".format(*ratio_and_interval(theirs, ours))
