"""Near copies. Those from one template tell less than as many unrelated rows, and across splits they are a leak."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtrit

from cdplugin.data.words import words_of

_FEWEST_SHARED_WORDS, _LEAST_OVERLAP = 3, 0.6
_LONGEST_FRAME = 24  # words. Longer texts that differ in one word overlap enough to be found as a family.
_N_BANDS, _HASHES_A_BAND = 24, 3
_CHANGED_SHARE = 0.1  # of a near copy's words, or of its contrast
_BITS_A_BAND = 28
_UNSEEN = 0.5  # how many families, none of them in the sample, are taken to go against the rest


@dataclass(frozen=True)
class Copies:
    """Which rows are alike. `text` numbers each row's text among the distinct ones, which index the other fields."""

    text: np.ndarray
    family: np.ndarray  # texts that share most of their words with a first one
    frames: csr_array  # texts × frames. A frame is a text with one word left open, and frames may cross.

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Copies":
        """The time grows in step with the number of words."""
        text, distinct = pd.factorize(np.array(texts, object))
        words, n_words = _numbered(words_of(one) or [one] for one in distinct)
        return cls(text, _families(words, n_words), _frames(words))

    def effective_size(self, rows: np.ndarray, outcome: np.ndarray) -> float:
        """How many independent rows would pin the share of `outcome` down as well as these do.

        Alike texts cost as much as their outcomes are seen to agree, so a chance likeness costs next to nothing.
        """
        if not len(rows):
            return 0.0
        texts, place = np.unique(self.text[rows], return_inverse=True)
        residuals = outcome - outcome.mean()
        sizes, totals = np.bincount(place), np.bincount(place, residuals)
        framed, effects = self.frames[texts].tocoo(), [1.0]
        for member, sets in ((np.arange(len(texts)), self.family[texts]), (framed.row, framed.col)):
            sets = np.unique(sets, return_inverse=True)[1]
            is_part = (np.bincount(sets, sizes[member]) < len(rows))[sets]  # what all rows share sets none apart
            member, sets = member[is_part], sets[is_part]
            typical = _over_alike_pairs(sizes, member, sets) / len(rows)  # Kish's effect, if alike rows always agreed
            seen = max(_over_alike_pairs(totals, member, sets), 0.0)
            effect = (seen + _UNSEEN * typical**2) / (residuals @ residuals + _UNSEEN * typical)
            doubt = (stdtrit(max(len(rows) / typical, 2), 0.975) / ndtri(0.975)) ** 2  # a few families tell it poorly
            effects.append(1 + (min(effect, typical) - 1) * doubt)
        return len(rows) / max(effects)


def near_texts(earlier: Sequence[list[str]], later: Sequence[list[str]]) -> np.ndarray:
    """For the words of each later text, the place of an earlier one that has nearly the same, or -1."""
    texts, n_words = _numbered(words or [""] for words in (*earlier, *later))
    framed, n_earlier = _frames(texts).tocoo(), len(earlier)
    first_with = np.full(framed.shape[1], len(texts))
    np.minimum.at(first_with, framed.col, framed.row)
    by_frame = np.full(len(texts), len(texts))
    np.minimum.at(by_frame, framed.row, first_with[framed.col])
    place = {words: i for i, words in reversed(list(enumerate(texts)))}  # of equal texts only the first has frames
    candidates = np.column_stack([by_frame[[place[words] for words in texts]], _earlier_candidates(texts, n_words)])

    found = [
        next((j for j in dict.fromkeys(own) if j < n_earlier and _are_near(words, texts[j])), -1)
        for words, own in zip(texts[n_earlier:], candidates[n_earlier:].tolist(), strict=True)
    ]
    return np.array(found, np.int64)


def _are_near(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """They differ in one word, or in a tenth of many."""
    longest, shortest = max(len(one), len(other)), min(len(one), len(other))
    n_changed = max(1, int(_CHANGED_SHARE * longest))
    if shortest < max(longest - n_changed, _FEWEST_SHARED_WORDS) or len(set(one).difference(other)) > n_changed:
        return False
    if n_changed > 1:
        return (Counter(one) & Counter(other)).total() >= longest - n_changed
    n_at_ends = sum(len(list(takewhile(bool, map(eq, one[::way], other[::way])))) for way in (1, -1))
    return n_at_ends >= max(longest - 1, _FEWEST_SHARED_WORDS)


def near_thumbnails(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """The same for rows of pixels from 0 to 255. Only those on the same side of some random planes are compared."""
    pixels, found = np.concatenate([earlier, later]).astype(np.float32), np.full(len(later), -1)
    centred, rng = pixels - pixels.mean(axis=1, keepdims=True), np.random.default_rng(0)
    tolerance = _CHANGED_SHARE * centred[len(earlier) :].std(axis=1)
    centred -= centred.mean(axis=0)  # what all images share, such as a frame, would put them on one side
    for _ in range(_N_BANDS):
        sides = centred @ rng.standard_normal((pixels.shape[1], _BITS_A_BAND), np.float32) > 0
        _, first, place = np.unique(sides @ 2 ** np.arange(_BITS_A_BAND), return_index=True, return_inverse=True)
        candidate = first[place[len(earlier) :]]
        asked = np.flatnonzero((found < 0) & (candidate < len(earlier)))
        gaps = np.sqrt(np.square(pixels[len(earlier) + asked] - pixels[candidate[asked]]).mean(axis=1))
        near = asked[gaps <= tolerance[asked]]
        found[near] = candidate[near]
    return found


def _numbered(texts: Iterable[list[str]]) -> tuple[list[tuple[int, ...]], int]:
    """With a number for each word, and how many there are."""
    numbers: dict[str, int] = {}
    return [tuple(numbers.setdefault(word, len(numbers)) for word in words) for words in texts], len(numbers)


def _over_alike_pairs(values: np.ndarray, member: np.ndarray, sets: np.ndarray) -> float:
    """The sum of products over each text with itself, and with every other that shares a set with it."""
    return float((values**2).sum() + (np.bincount(sets, values[member]) ** 2).sum() - (values[member] ** 2).sum())


def _families(texts: list[tuple[int, ...]], n_words: int) -> np.ndarray:
    """Each text joins the earlier head that it is most like, or becomes one. So no chain of likenesses grows."""
    heads, candidates = list(range(len(texts))), _earlier_candidates(texts, n_words)
    sizes = [len(set(words)) for words in texts]
    for i in np.flatnonzero(candidates.min(axis=1) < np.arange(len(texts))).tolist():
        own, best = set(texts[i]), _LEAST_OVERLAP
        for head in {heads[j] for j in candidates[i].tolist() if j != i}:
            shared = len(own.intersection(texts[head]))
            overlap = shared / max(sizes[i], sizes[head])
            if shared >= _FEWEST_SHARED_WORDS and overlap >= best:
                heads[i], best = head, overlap
    return np.array(heads)


def _earlier_candidates(texts: list[tuple[int, ...]], n_words: int) -> np.ndarray:
    """Texts × bands: the first text that has the same MinHash values, which is likely to be a similar one."""
    lengths = np.array([len(words) for words in texts])
    words = np.fromiter((word for text in texts for word in text), np.int32, lengths.sum())
    starts, rng, bands = lengths.cumsum() - lengths, np.random.default_rng(0), []
    for _ in range(_N_BANDS):
        hashes = rng.integers(2**62, size=(_HASHES_A_BAND, n_words))
        key = np.bitwise_xor.reduce([np.minimum.reduceat(one[words], starts) for one in hashes])
        _, first, place = np.unique(key, return_index=True, return_inverse=True)
        bands.append(first[place])
    return np.column_stack(bands)


def _frames(texts: list[tuple[int, ...]]) -> csr_array:
    first_with = {words: i for i, words in reversed(list(enumerate(texts)))}  # or a twin would share every frame
    members, keys = [], []
    for words, i in first_with.items():
        if _FEWEST_SHARED_WORDS < len(words) <= _LONGEST_FRAME:
            members += [i] * len(words)
            keys += [hash((words[:slot], words[slot + 1 :])) for slot in range(len(words))]
    frames = np.unique(keys, return_inverse=True)[1]
    return csr_array((np.ones(len(keys), bool), (members, frames)), shape=(len(texts), len(keys) + 1))
