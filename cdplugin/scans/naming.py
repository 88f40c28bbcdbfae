"""The words that set a cluster, or a class's mistakes, apart from other rows of the same class.

The idea is that of Domino (Eyuboglu et al., 2022) and of Bias-to-Text (Kim et al., 2024).
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from scipy import sparse

from cdplugin.core.errors import UserError
from cdplugin.data.kinds import IMAGE
from cdplugin.data.prompts import BETWEEN, check_prompts, stems_of
from cdplugin.data.splits import even_sample
from cdplugin.data.words import words_of
from cdplugin.models.phrases import IMAGE_TEXT_MODEL, ImageTextModel
from cdplugin.scans.candidates import Suggestion
from cdplugin.scans.cues import Matrix, word_cues
from cdplugin.scans.rows import ScannedRows
from cdplugin.training.prompted import assigned, check_meaning

_ALWAYS_FIRST, _MOST_WORDS, _N_SHUFFLES, _FALSE_ALARM_RATE = 3, 8, 199, 0.05
_MOST_TEXTS = 20_000
_FEWEST_WORDS_A_TEXT, _CELLS_TRIED = 3, 200
_NEARLY = 0.8


class Mistakes(TypedDict):
    """What the `n` described mistakes in one class show more than its other rows, and what they show less."""

    label: str
    n: int
    words: list[str]
    words_outside: list[str]


class Telling(NamedTuple):
    """The words for some rows and for the rest, the most telling first."""

    words: list[str]
    outside: list[str]


class Describer(NamedTuple):
    """`fits` is the `sample` of rows × `vocabulary`, and says how well each word fits each."""

    sample: np.ndarray
    vocabulary: list[str]
    fits: Matrix
    y: np.ndarray  # of the sample
    own_words: Sequence[str] = ()  # the user's, which need not be among the very best to be listed

    def telling(self, is_in: np.ndarray, among: np.ndarray | None = None) -> Telling:
        """Both arguments mark scanned rows. A word must beat the best of all words in 95% of shuffles."""
        kept = np.arange(len(self.sample)) if among is None else np.flatnonzero(among[self.sample])
        kept = kept[np.argsort(self.y[kept], kind="stable")]
        fits, (_, y, sizes) = self.fits[kept], np.unique(self.y[kept], return_inverse=True, return_counts=True)
        member = _within_classes(is_in[self.sample[kept]], y)
        if not member.any() or not self.vocabulary:
            return Telling([], [])
        rng, of_class = np.random.default_rng(0), sparse.csr_array((np.ones(len(y)), (y, np.arange(len(y)))))
        shuffles = [member[np.lexsort((rng.random(len(y)), y))] for _ in range(_N_SHUFFLES)]
        excess = np.asarray(np.array([member, *shuffles]) @ fits)
        totals, squares = (sparse.csr_array(of_class @ one).toarray() for one in (fits, fits * fits))
        variance = (np.bincount(y, member**2) / sizes) @ (squares - totals**2 / sizes[:, None])
        z = excess / np.sqrt(variance.clip(min=1e-9))
        least = np.quantile(np.abs(z[1:]).max(axis=1), 1 - _FALSE_ALARM_RATE, method="higher")
        # A text's rare word can differ by little, so there the z-score ranks. For images it favours vague words.
        order = np.argsort(-(z[0] if sparse.issparse(fits) else excess[0]), kind="stable").tolist()
        sides = [i for i in order if z[0, i] > least], [i for i in reversed(order) if z[0, i] < -least]
        return Telling(*(self._listed([self.vocabulary[i] for i in side]) for side in sides))

    def _listed(self, ranked: list[str]) -> list[str]:
        later = sorted(ranked[_ALWAYS_FIRST:], key=lambda word: word not in self.own_words)
        return [*ranked[:_ALWAYS_FIRST], *later][:_MOST_WORDS]

    def mistakes(self, rows: ScannedRows, is_wrong: np.ndarray) -> list[Mistakes]:
        found: list[Mistakes] = []
        for code, label in enumerate(rows.classes):
            words, outside = self.telling(is_wrong, rows.y == code)
            if words:
                n = int(is_wrong[self.sample[self.y == code]].sum())
                found.append({"label": label, "n": n, "words": words, "words_outside": outside})
        return found


def of_images(rows: ScannedRows, is_wrong: np.ndarray, model: ImageTextModel, own_words: Sequence[str]) -> Describer:
    """The model is slow, so it sees a sample. Up to half of each class's are mistakes, where a cue misleads."""
    sample = rows.used[even_sample((2 * rows.y + is_wrong)[rows.used], model.sample_size(len(rows.classes)))]
    candidates = list(dict.fromkeys([*own_words, *model.vocabulary()]))
    vocabulary = [candidates[i] for i in _not_of_a_class(candidates, rows)]
    fits = model.scores(vocabulary, sample, rows.examples.input_at, rows.examples.images[1])
    return Describer(sample, vocabulary, fits.astype(float), rows.y[sample], own_words)


def options_in_words(
    found: Telling, cue: Suggestion, is_wrong: np.ndarray, sample: np.ndarray, rows: ScannedRows, model: ImageTextModel
) -> dict[str, str] | None:
    """Those of `table` that give a cluster by its first words, if these go with the mistakes nearly as well as it does.

    A cluster mixes the cue with whatever else its images share, and words leave that out.
    """
    if not found.words or not found.outside:
        return None
    phrases, y = [found.outside[0], found.words[0]], rows.y[sample]
    scores = model.scores(phrases, sample, rows.examples.input_at, rows.examples.images[1])
    try:
        check_prompts(BETWEEN.join(phrases), None, IMAGE, rows.classes)
        check_meaning(phrases, model, rows.classes)
        z = assigned(phrases, scores, y, len(rows.classes))
    except UserError:
        return None
    misled = _within_classes(is_wrong[sample] * np.where(y == cue.tied_class, -1, 1), y)
    own, theirs = _within_classes(z, y), _within_classes(cue.rows[sample], y)
    if misled @ own * np.linalg.norm(theirs) <= _NEARLY * max(misled @ theirs, 0) * np.linalg.norm(own):
        return None
    scorer = {} if model.name == IMAGE_TEXT_MODEL else {"prompt_model": model.name}
    return {"attribute_prompts": BETWEEN.join(phrases), **scorer}


def _within_classes(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Less their class's mean, so that what merely tells the classes apart counts for nothing."""
    return values - (np.bincount(y, values) / np.bincount(y).clip(min=1))[y]


def of_texts(rows: ScannedRows) -> Describer | None:
    """By the rows' own words. Beside embeddings those may be in any column that holds prose."""
    sample = rows.used[even_sample(rows.y[rows.used], _MOST_TEXTS)]
    sides = [[words[row] for row in sample] for words in rows.words.values()]
    for name in () if sides else rows.examples.other_columns:
        texts = [] if rows.table.holds_objects(name) or name in rows.inputs.columns else rows.table.texts(name)
        if texts and np.mean([len(text.split()) for text in texts[:_CELLS_TRIED]]) >= _FEWEST_WORDS_A_TEXT:
            sides.append([words_of(texts[row]) for row in sample])
    if not sides:
        return None
    cues = word_cues([[word for side in own for word in side] for own in zip(*sides, strict=True)], "")
    names = [cue.name for cue in cues.cues]
    kept = [i for i in _not_of_a_class(names, rows) if cues.cues[i].kind == "word"]
    fits = sparse.csr_array(sparse.csc_array(cues.matrix)[:, kept], dtype=float)
    return Describer(sample, [names[i] for i in kept], fits, rows.y[sample])


def _not_of_a_class(words: Sequence[str], rows: ScannedRows) -> list[int]:
    """The places of those that are more than a class's name, or a part of one."""
    taken = set().union(*map(stems_of, rows.classes))
    return [i for i, word in enumerate(words) if not stems_of(word) <= taken]
