"""Editors for the suffix and colour shortcuts, and for tables of rewrites."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from cdplugin.data.kinds import TEXT, InputKind


class OneOutcomeEditor:
    """An editor whose rewrite depends on the input and the target alone."""

    ignores_assumed = True

    def edit(self, x: Any, target: int) -> Any:
        raise NotImplementedError

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any:
        return self.edit(x, target)

    def outcomes(self, x: Any, *, assumed: int, target: int) -> list[Any]:
        edited = self.edit(x, target)
        return [] if edited is None else [edited]


class SuffixEditor(OneOutcomeEditor):
    """Ends the whole words "and" and "the" in yyyy (context 0) or xxxx (context 1)."""

    SUFFIXES = ("yyyy", "xxxx")
    _WORD = re.compile(r"\b((?i:and|the))(xxxx|yyyy)?\b")

    def edit(self, x: str, target: int) -> str:
        return self._WORD.sub(rf"\1{self.SUFFIXES[target]}", x)

    def context_of(self, x: str) -> int | None:
        return next((self.SUFFIXES.index(suffix) for _, suffix in self._WORD.findall(x) if suffix), None)


class ColorEditor(OneOutcomeEditor):
    """Draws an image in the red (context 0), green (1) or blue (2) channel alone."""

    def edit(self, x: Image.Image, target: int) -> Image.Image:
        brightness = np.asarray(x if x.mode == "RGB" else x.convert("RGB")).max(axis=2)
        pixels = np.zeros((*brightness.shape, 3), np.uint8)
        pixels[..., target] = brightness
        return Image.fromarray(pixels)

    def context_of(self, x: Image.Image) -> int | None:
        totals = np.asarray(x.convert("RGB")).sum(axis=(0, 1))
        return int(totals.argmax()) if np.count_nonzero(totals) == 1 else None


class RewriteTable:
    """Looks rewrites up. Entries are (key, assumed, target, rewrite), where None assumes any context.

    A rewrite is a table's cell, which `kind` turns into an input, and a key is that kind's `lookup_key`.
    """

    def __init__(self, entries: Iterable[tuple[Hashable, int | None, int, Any]], kind: InputKind = TEXT) -> None:
        self._kind = kind
        distinct: dict[tuple[Hashable, int | None, int], dict[Any, None]] = defaultdict(dict)
        for source, assumed, target, rewrite in entries:
            distinct[source, assumed, target][rewrite] = None
        # Stored fingerprints hold the digest, which spells this type out.
        self._rewrites = defaultdict(list, {place: list(rewrites) for place, rewrites in distinct.items()})
        self.ignores_assumed = all(assumed is None for _, assumed, _ in self._rewrites)
        content = list(self._rewrites) if kind.is_in_files else self._rewrites  # files may move
        self.digest = hashlib.sha256(ascii(content).encode()).hexdigest()

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any:
        rewrites = self._stored(x, assumed, target)
        if rewrites:
            return self._kind.load(rewrites[rng.integers(len(rewrites))])
        return x if assumed == target and not self.ignores_assumed else None

    def outcomes(self, x: Any, *, assumed: int, target: int) -> list[Any]:
        return [self._kind.load(rewrite) for rewrite in self._stored(x, assumed, target)]

    def _stored(self, x: Any, assumed: int, target: int) -> list[Any]:
        key = self._kind.lookup_key(x)
        return self._rewrites.get((key, assumed, target)) or self._rewrites.get((key, None, target), [])
