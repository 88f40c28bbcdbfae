"""Seeded splits, and planted shortcuts."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from cdplugin.errors import UserError

# Dealt out in this order, 70/10/20 holds within a row or two for every stratum, however small.
SEVENTY_TEN_TWENTY = ("train", "test", "val", "train", "train", "train", "test", "train", "train", "train")


def stratified_splits(
    strata: np.ndarray,
    rng: np.random.Generator,
    units: np.ndarray | None = None,
    pattern: Sequence[str] = SEVENTY_TEN_TWENTY,
) -> np.ndarray:
    """A split name for each row. Rows that share a unit stay together."""
    _, first, unit_of_row = np.unique(np.arange(len(strata)) if units is None else units, True, True)
    order = np.lexsort((rng.permutation(len(first)), strata[first]))
    splits = np.empty(len(first), "U7")
    splits[order] = np.resize(pattern, len(first))
    return splits[unit_of_row]


def first_alike(keys: Sequence[Hashable]) -> np.ndarray:
    """For each row, the first row with the same key."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def linked_units(*links: np.ndarray) -> np.ndarray:
    """Joins each row to the row that each array points it to, and numbers the resulting sets."""
    n = len(links[0])
    edges = np.tile(np.arange(n), len(links)), np.concatenate(links)
    return connected_components(sparse.coo_array((np.ones(len(edges[0])), edges), (n, n)), directed=False)[1]


def is_usual(cells: np.ndarray, share: float | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """True for a random `share` of each cell's rows. The count is exact, so no group is empty by chance."""
    usual, shares = np.zeros(len(cells), bool), np.broadcast_to(share, len(cells))
    for cell in np.unique(cells):
        rows = rng.permutation(np.flatnonzero(cells == cell))
        usual[rows[: round(shares[rows[0]] * len(rows))]] = True
    return usual


def plant_shortcut(
    y: np.ndarray, z: np.ndarray, classes: Sequence[str], correlation: float, rng: np.random.Generator
) -> np.ndarray:
    """The most rows in which each label has a usual attribute value with probability `correlation`.

    Labels and the attribute values that occur are matched in sorted order, the shorter list repeating.
    """
    values, z = np.unique(z, return_inverse=True)
    period, kept = min(len(values), len(classes)), []
    for label, name in enumerate(classes):
        matches = z % period == label % period
        usual, other = (rng.permutation(np.flatnonzero((y == label) & mask)) for mask in (matches, ~matches))
        total = min(len(rows) / share for rows, share in ((usual, correlation), (other, 1 - correlation)) if share)
        if total < 1:
            raise UserError(
                f"correlation={correlation:g} cannot be planted: the label {name!r} has {len(usual)} training "
                f"rows with its usual attribute value and {len(other)} with another."
            )
        kept += [usual[: round(total * correlation)], other[: round(total * (1 - correlation))]]
    return np.sort(np.concatenate(kept))
