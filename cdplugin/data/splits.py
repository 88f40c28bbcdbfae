"""Seeded splits that keep repeated rows together, and planted shortcuts."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from cdplugin.core.errors import UserError
from cdplugin.data.features import holds_vectors, values_in
from cdplugin.data.tables import Table

# Dealt out in this order, 70/10/20 holds within a row or two for every stratum, however small.
SEVENTY_TEN_TWENTY = ("train", "test", "val", "train", "train", "train", "test", "train", "train", "train")
FORTY_FORTY_TWENTY = ("train", "test", "val", "train", "val", "val", "test", "train", "val", "train")
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}  # the earliest first
TOLERATED_SHARE = 0.005  # of all rows, by which dealing out whole units may miss a split's share


def stratified_splits(
    strata: np.ndarray,
    rng: np.random.Generator,
    units: np.ndarray | None = None,
    pattern: Sequence[str] = SEVENTY_TEN_TWENTY,
    tolerance: float = TOLERATED_SHARE,
) -> np.ndarray:
    """A split name for each row, in the shares of `pattern`. Rows that share a unit stay together."""
    if units is None:
        units = np.arange(len(strata))
    _, first, unit_of_row, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((rng.permutation(len(first)), strata[first]))
    place = np.empty(len(first), np.int64)  # in the pattern
    place[order] = np.arange(len(first)) % len(pattern)
    shares = {name: pattern.count(name) / len(pattern) for name in pattern}
    names, dealt = np.array(pattern, "U7"), np.bincount(place, sizes, len(pattern))
    error = max(abs(dealt[names == name].sum() - share * len(strata)) for name, share in shares.items())
    if error > max(tolerance * len(strata), 2 * sizes.min()):
        return _dealt_by_rows(strata, unit_of_row, order, shares)
    return names[place[unit_of_row]]


def _dealt_by_rows(
    strata: np.ndarray, unit_of_row: np.ndarray, order: np.ndarray, shares: dict[str, float]
) -> np.ndarray:
    """For units of unequal size. Each goes where its strata are furthest from full, so small ones fill the gaps."""
    strata = np.unique(strata, return_inverse=True)[1]
    content = sparse.coo_array((np.ones(len(strata)), (unit_of_row, strata))).tocsr()
    sizes, share = np.bincount(unit_of_row), np.array(list(shares.values()))
    stratum_sizes, placed = np.bincount(strata), np.zeros((len(share), strata.max() + 1))
    room, chosen = share * len(strata), np.zeros(len(sizes), np.int64)
    for unit in order[np.argsort(-sizes[order], kind="stable")].tolist():
        span = slice(content.indptr[unit], content.indptr[unit + 1])
        own, counts = content.indices[span], content.data[span]
        fullness = ((placed[:, own] + counts / 2) / stratum_sizes[own]) @ counts / share
        fits = room >= sizes[unit] - 0.5
        split = np.where(fits, fullness, np.inf).argmin() if fits.any() else room.argmax()
        chosen[unit] = split
        placed[split, own] += counts
        room[split] -= sizes[unit]
    return np.array(list(shares), "U7")[chosen[unit_of_row]]


def first_alike(keys: Sequence[Hashable] | np.ndarray) -> np.ndarray:
    """For each row, the first row with the same key."""
    if isinstance(keys, np.ndarray):
        _, firsts, codes = np.unique(keys, return_index=True, return_inverse=True)
        return firsts[codes]
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def linked_units(*links: np.ndarray) -> np.ndarray:
    """Joins each row to the row that each array points it to, and numbers the resulting sets."""
    n = len(links[0])
    edges = np.tile(np.arange(n), len(links)), np.concatenate(links)
    return connected_components(sparse.coo_array((np.ones(len(edges[0])), edges), (n, n)), directed=False)[1]


def planted_attribute(
    y: np.ndarray, splits: np.ndarray, share: float | np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Equals a label of 0 or 1 in a `share` of its rows in each split: exactly, so no group is empty by chance."""
    z, cells, shares = 1 - y, np.char.add(splits, y.astype(str)), np.broadcast_to(share, len(y))
    for cell in np.unique(cells):
        rows = rng.permutation(np.flatnonzero(cells == cell))
        usual = rows[: round(shares[rows[0]] * len(rows))]
        z[usual] = y[usual]
    return z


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


_ROWS_A_CATEGORY = 5  # with fewer on average, its values are ids
_MOST_COMPARED = 8


class _Feature(NamedTuple):
    """One number or category of every row."""

    codes: np.ndarray  # in the order of the values, from 1; an empty cell is 0
    is_category: bool


def first_repeated(table: Table, columns: Sequence[str]) -> np.ndarray:
    """For each row the first that equals it, or the row itself if chance explains that."""
    first = _first_equal(len(table), (values for name in columns for values in _comparable(table, name)[0].T))
    if not len(doubtful := np.flatnonzero(first != np.arange(len(table)))):
        return first
    by_chance = np.full(len(doubtful), float(len(table)))  # how many equal rows independent features would give
    features = _independent([_comparable(table, name) for name in columns])
    while len(doubtful) and (codes := next(features, None)) is not None:
        by_chance *= np.where(codes[doubtful], np.bincount(codes)[codes[doubtful]] / len(table), 1)
        doubtful, by_chance = doubtful[by_chance >= 1], by_chance[by_chance >= 1]
    first[doubtful] = doubtful
    return first


def _first_equal(n_rows: int, columns: Iterable[np.ndarray]) -> np.ndarray:
    """For each row, the first with the same bits in all columns. A row drops out as soon as it stands alone."""
    first, rows, codes = np.arange(n_rows), np.arange(n_rows), np.zeros(n_rows, np.int64)
    for values in columns:
        own = pd.factorize(values[rows].astype(float).view(np.int64))[0]
        codes = pd.factorize(codes * n_rows + own)[0] if codes.any() else own
        has_twin = np.bincount(codes)[codes] > 1
        rows, codes = rows[has_twin], codes[has_twin]
        if not len(rows):
            return first
    first[rows] = rows[first_alike(codes)]
    return first


def _comparable(table: Table, name: str) -> tuple[np.ndarray, bool]:
    """Rows × numbers, and whether they stand for categories."""
    if holds_vectors(table, name):
        return values_in(table, {"name": name, "kind": "vector"}), False
    is_missing, numbers = table.is_missing(name), table.numbers_or_nan(name)
    is_category = table.types.get(name) == "category" or not np.isfinite(numbers[~is_missing]).all()
    values = pd.factorize(table.columns[name])[0] if is_category else numbers
    return (np.where(is_missing, np.nan, values) if is_missing.any() else values)[:, None], is_category


def _independent(blocks: Sequence[tuple[np.ndarray, bool]]) -> Iterator[np.ndarray]:
    """The codes of each feature that does not follow from another, as a state does from a town. The finest is first."""
    columns = [(values, is_category) for block, is_category in blocks for values in block.T]
    columns.sort(key=lambda column: (-len(np.unique(column[0])), not column[1]))
    kept: list[_Feature] = []
    for values, is_category in columns:
        feature = _Feature(pd.factorize(values, sort=True)[0] + 1, is_category)
        if not any(_follows(feature, earlier) for earlier in kept[:_MOST_COMPARED]):
            kept.append(feature)
            yield feature.codes


def _follows(feature: _Feature, earlier: _Feature) -> bool:
    """Among repeats everything follows from any fine column, so from a number only what rises or falls with it."""
    implied = np.zeros(earlier.codes.max() + 1, np.int64)
    implied[earlier.codes] = feature.codes
    if (implied[earlier.codes] != feature.codes).any():
        return False
    if earlier.is_category:
        return len(earlier.codes) >= _ROWS_A_CATEGORY * earlier.codes.max()
    steps = np.diff(implied[1:])
    if feature.is_category:  # bands of the number
        return np.count_nonzero(steps) < feature.codes.max()
    return bool((steps >= 0).all() or (steps <= 0).all())


def even_sample(strata: np.ndarray, size: int) -> np.ndarray:
    """Positions, in order, with as many of each stratum as it can give. They are the same every time."""
    shuffled = np.random.default_rng(0).permutation(len(strata))
    turn = pd.Series(shuffled).groupby(strata[shuffled]).cumcount().to_numpy()
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:size]])
