"""Whether a sheet's rewrites read like the texts of their target context."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from cdplugin.causal.attribute_probe import best_probed
from cdplugin.data.kinds import TEXT, text_key
from cdplugin.data.records import folded
from cdplugin.worksheets.sheet import Line

FEWEST_TEXTS = 10  # of each context
_MOST_TEXTS, _N_FOLDS = 1000, 5


class Placement(NamedTuple):
    """Counts among the rewrites. `n_before` is what the probe gives their texts as they were."""

    n_rewrites: int
    n_in_target: int
    n_before: int
    accuracy: float  # on original texts that it was not fitted on, as a mean over contexts


def placement(lines: list[Line]) -> Placement | None:
    """None where some context has too few texts. No rewrite is judged by a probe that was fitted on its original."""
    lines = [line for line in lines if line.state != "unknown"]
    rewritten = [line for line in lines if line.state == "rewritten"]
    contexts = sorted({folded(name) for line in lines for name in (line.assumed, line.target)})
    known = _texts_of_one_context(lines)
    if not rewritten or min(Counter(known.values())[context] for context in contexts) < FEWEST_TEXTS:
        return None

    texts = list(dict.fromkeys([*known, *(text_key(line.text) for line in rewritten)]))
    place = {text: i for i, text in enumerate(texts)}
    originals = np.array([place[text_key(line.text)] for line in rewritten])
    z = np.array([contexts.index(context) for context in known.values()])
    features = TEXT.scaled_features([*texts, *(line.rewrite for line in rewritten)], np.arange(len(texts)))
    fold = np.arange(len(texts)) % _N_FOLDS
    fold = np.concatenate([fold, fold[originals]])
    placed = np.empty(len(fold), np.int64)
    for k in range(_N_FOLDS):
        rest = np.flatnonzero(fold[: len(z)] != k)
        placed[fold == k] = best_probed({"words": features}, rest, np.zeros_like(rest), z[rest])[0][fold == k]

    targets = np.array([contexts.index(folded(line.target)) for line in rewritten])
    accuracy = float((np.bincount(z, placed[: len(z)] == z) / np.bincount(z)).mean())
    n_in_target, n_before = (int((codes == targets).sum()) for codes in (placed[len(texts) :], placed[originals]))
    return Placement(len(rewritten), n_in_target, n_before, accuracy)


def _texts_of_one_context(lines: list[Line]) -> dict[str, str]:
    """A sheet tells a text's context only where it assumes a single one."""
    assumed = defaultdict(set)
    for line in sorted(
        lines, key=lambda line: line.id
    ):  # ids are hashes, so this shuffles, however the sheet is sorted
        assumed[text_key(line.text)].add(folded(line.assumed))
    by_context = defaultdict(list)
    for text, contexts in assumed.items():
        if len(contexts) == 1:
            by_context[contexts.pop()].append(text)
    return {text: context for context, texts in by_context.items() for text in texts[:_MOST_TEXTS]}
