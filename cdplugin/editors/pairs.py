"""A table's rows that are counterfactuals of one another, as an editor."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cdplugin.data.kinds import InputKind
from cdplugin.editors.base import Editor
from cdplugin.editors.simple import RewriteTable

LARGEST_LISTED_SET = 32


def pair_editor(inputs: list[Any], pairs: np.ndarray, z: np.ndarray, kind: InputKind, largest_listed: int) -> Editor:
    """Rewrites a row as a row of its set that has the target context. `pairs` numbers the sets."""
    keys = [kind.lookup_key(cell) for cell in inputs]
    if np.bincount(pairs).max() > largest_listed:
        return _SetEditor(inputs, keys, pairs.tolist(), z.tolist(), kind)
    members = defaultdict(list)
    for row, first in enumerate(pairs.tolist()):
        members[first].append(row)
    entries = (
        (keys[row], None, int(z[mate]), inputs[mate])
        for row, first in enumerate(pairs.tolist())
        for mate in members[first]
        if mate == row or z[mate] != z[row]
    )
    return RewriteTable(entries, kind)


class _SetEditor:
    """For large sets, where listing every row's rewrites would take the square of their size."""

    ignores_assumed = True

    def __init__(
        self, inputs: Sequence[str], keys: Sequence[str], sets: list[int], z: list[int], kind: InputKind
    ) -> None:
        self._kind = kind
        self._members: dict[tuple[int, int], list[str]] = defaultdict(list)
        self._places: dict[str, list[tuple[int, int]]] = defaultdict(list)  # an input may have copies
        for x, identity, place in zip(inputs, keys, zip(sets, z, strict=True), strict=True):
            self._members[place].append(x)
            self._places[identity].append(place)
        content = None if kind.is_in_files else inputs  # files may move
        self.digest = hashlib.sha256(ascii((sets, z, content)).encode()).hexdigest()

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any:
        places = self._places.get(self._kind.lookup_key(x))
        if not places:
            return None
        own_set, own_context = places[rng.integers(len(places))]
        if own_context == target:
            return x
        mates = self._members.get((own_set, target))
        return self._kind.load(mates[rng.integers(len(mates))]) if mates else None

    def every_outcome(self) -> Iterator[Any]:
        return map(self._kind.load, dict.fromkeys(x for members in self._members.values() for x in members))
