"""Finds the lines and points of a plot that would hide one another."""

from typing import NamedTuple

import numpy as np

_NEAR = 0.012  # as a share of the plot's extent: about the width of a line


class Series(NamedTuple):
    """A line, or a single point, with `x` in rising order."""

    name: str
    x: np.ndarray
    y: np.ndarray


def overlapping(series: list[Series]) -> list[list[str]]:
    """The names of those that lie on one another, in sets of two or more and in the order given."""
    if not series:
        return []
    near_x = _NEAR * _extent(np.concatenate([one.x for one in series]))
    near_y = _NEAR * _extent(np.concatenate([one.y for one in series]))

    def hides(upper: Series, lower: Series) -> bool:
        """At least half of the lower one."""
        if not len(upper.x) or not len(lower.x):
            return False
        is_within = (lower.x >= upper.x[0] - near_x) & (lower.x <= upper.x[-1] + near_x)
        is_near = np.abs(np.interp(lower.x, upper.x, upper.y) - lower.y) <= near_y
        return bool((is_within & is_near).mean() >= 0.5)

    piles: list[list[Series]] = []
    for one in series:
        pile = next((pile for pile in piles if any(hides(one, lower) for lower in pile)), None)
        if pile is None:
            piles.append([one])
        else:
            pile.append(one)
    return [[one.name for one in pile] for pile in piles if len(pile) > 1]


def _extent(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(np.ptp(known)) if len(known) else 0.0
