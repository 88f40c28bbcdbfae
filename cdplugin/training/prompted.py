"""An attribute from a few phrases: a model scores a sample of rows, and a probe spreads its answers to the rest."""

import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import normalize

from cdplugin.causal.attribute_probe import RELIABLE_ACCURACY, best_probed
from cdplugin.causal.crossfit import Features
from cdplugin.core.devices import best_device
from cdplugin.core.errors import UserError, printable
from cdplugin.core.rows import Column
from cdplugin.data.examples import Examples
from cdplugin.data.images import StoredImages
from cdplugin.data.kinds import IMAGE, kind_of, unit_scaled
from cdplugin.data.prompts import NOT_THE_LABEL, Prompting, catches_in_words, phrases_in
from cdplugin.data.splits import even_sample
from cdplugin.models.frozen import PROBE_ENCODER, default_features
from cdplugin.models.phrases import PhraseModel, phrase_model

PROMPTED = "looks_like"  # the attribute's name
_FEWEST_ROWS, _TYPICAL_ROWS, _LONGEST_SHOWN = 3, 3, 120
_MOST_GROWTH = 4
_LEAST_DISAGREEING, _SAME_MEANING = 0.005, 0.7
log = logging.getLogger(__name__)


class Source(NamedTuple):
    """The `rows` that need the attribute. The first of them have the labels `y`, and only those are sampled."""

    rows: np.ndarray
    y: np.ndarray
    classes: Sequence[str]
    get_input: Callable[[int], Any]
    images: StoredImages | None
    shown: Callable[[int], str]  # a row, for a reader
    features: Callable[[], Mapping[str, Features]]  # of `rows`, for the probe


def prompted(phrases: Sequence[str], model: PhraseModel, source: Source) -> tuple[np.ndarray, Prompting]:
    """For each of the source's rows, the number of its phrase."""
    check_meaning(phrases, model, source.classes)
    size = model.sample_size(len(source.classes))
    is_small = len(source.rows) <= size
    sample = np.arange(len(source.rows)) if is_small else even_sample(source.y, size)
    scores = model.scores(phrases, source.rows[sample], source.get_input, source.images)
    is_labelled, n_classes = sample < len(source.y), len(source.classes)
    y = source.y[sample[is_labelled]]
    codes = assigned(phrases, scores, y, n_classes)
    sample, z, scores = sample[is_labelled], codes[is_labelled], scores[is_labelled]

    others = np.where(z[:, None] == np.arange(len(phrases)), -np.inf, scores)
    margin = pd.Series(scores[np.arange(len(z)), z] - others.max(axis=1))
    clearest = np.argsort(-margin.to_numpy(), kind="stable")
    found: Prompting = {"model": model.name, "n_scored": len(sample), "phrases": []}
    counts = _counts(z, len(phrases), y, n_classes)
    for code, phrase in enumerate(phrases):
        typical = source.rows[sample[clearest[z[clearest] == code][:_TYPICAL_ROWS]]].tolist()
        by_class = dict(zip(source.classes, counts[code].tolist(), strict=True))
        found["phrases"].append({"phrase": phrase, "n_by_class": by_class, "typical": [*map(source.shown, typical)]})
    log.info("%s", "\n".join(map(printable, catches_in_words(found))))
    if is_small:
        return codes, found

    # A rare group is full of the common one's doubtful rows, so only the clearer half of each group teaches the probe.
    is_clear = (margin >= margin.groupby([y, z]).transform("median")).to_numpy()
    spread, features, quality = best_probed(source.features(), sample[is_clear], y[is_clear], z[is_clear])
    spread[sample[is_clear]] = z[is_clear]
    found["probe"] = {"features": features, **quality._asdict()}
    log.info(f"A probe on {features} spreads that to all rows. It agrees on {quality.mean:.0%} of a group on average.")
    if quality.mean < RELIABLE_ACCURACY:
        log.warning(
            f"The attribute from the phrases looks unreliable: a probe repeats it for only {quality.mean:.0%} of a "
            "group on average. Look at each phrase's typical rows, and try more concrete phrases."
        )
    return spread, found


def assigned(phrases: Sequence[str], scores: np.ndarray, y: np.ndarray, n_classes: int) -> np.ndarray:
    """The phrase of each scored row, of which the first have the labels `y`.

    Some phrases score higher on every row, so the highest score only starts a Gaussian mixture, which finds the gaps.
    """
    highest, n_phrases, n = scores.argmax(axis=1), len(phrases), len(y)  # test rows come later, and shape nothing
    _check_sizes(phrases, highest[:n])
    gaps = (scores - scores.mean(axis=1, keepdims=True)).astype(float)
    gaps /= gaps[:n].std()
    centres = [gaps[:n][highest[:n] == code].mean(axis=0) for code in range(n_phrases)]
    mixture = GaussianMixture(n_phrases, covariance_type="spherical", means_init=centres, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        z = mixture.fit(gaps[:n]).predict(gaps)
    sizes = np.bincount(z[:n], minlength=n_phrases)
    if sizes.min() < _FEWEST_ROWS or (sizes / np.bincount(highest[:n])).max() > _MOST_GROWTH:
        z = highest  # it has lost sight of the phrases, as when one that fits nothing takes all the vague rows
    _check_disagreement(_counts(z[:n], n_phrases, y, n_classes))
    return z


def prompted_column(examples: Examples) -> tuple[Column, Prompting]:
    """For an audit, which has no model of its own to lend the probe features, and keeps no cache."""
    spec, labels, device = examples.spec, examples.labels, best_device()
    assert examples.inputs is not None and labels is not None and spec.attribute_prompts is not None
    kind, rows, phrases = examples.inputs.kind, np.arange(len(examples)), phrases_in(spec.attribute_prompts)

    def features() -> dict[str, Features]:
        if kind is not IMAGE:
            return {"words": normalize(kind.coarse_features(examples.cells())).astype(np.float32)}
        matrix = default_features(PROBE_ENCODER, kind, device, None).of_rows(rows, examples.input_at, None)
        return {f"frozen {PROBE_ENCODER}": unit_scaled(matrix.numpy(), rows)}

    def shown(row: int) -> str:
        return f"{examples.table.where(row)}: {in_brief(examples.cells()[row])}"

    source = Source(rows, labels.codes, labels.values, examples.input_at, None, shown, features)
    codes, found = prompted(phrases, phrase_model(spec.prompt_model, kind, device, None), source)
    return Column(PROMPTED, tuple(phrases), codes, known=np.zeros(len(rows), bool)), found


def in_brief(x: object) -> str:
    """An input, or the path of one, on one line."""
    if isinstance(x, str) and os.path.isfile(x):
        return printable(x)
    text = None if isinstance(x, bytes) else kind_of(x).preview(x).get("text")
    return printable((text or "an image")[:_LONGEST_SHOWN])


def check_meaning(phrases: Sequence[str], model: PhraseModel, classes: Sequence[str]) -> None:
    """Two phrases restate the label if they differ from each other as the names of two classes do."""
    names = [name.replace("_", " ") for name in classes if any(map(str.isalpha, name))]
    if len(names) < 2 or (vectors := model.of_phrases([*phrases, *names])) is None:
        return
    own, theirs = vectors[: len(phrases)], vectors[len(phrases) :]
    for i, j in combinations(range(len(phrases)), 2):
        step = own[i] - own[j]
        first, second = int((theirs @ step).argmax()), int((theirs @ step).argmin())
        other = theirs[first] - theirs[second]
        if step @ other > _SAME_MEANING * np.linalg.norm(step) * np.linalg.norm(other):
            raise UserError(
                f"The phrases {phrases[i]!r} and {phrases[j]!r} mean much the same as the classes {names[first]!r} "
                f"and {names[second]!r}, so they restate the label. {NOT_THE_LABEL}"
            )


def _counts(z: np.ndarray, n_phrases: int, y: np.ndarray, n_classes: int) -> np.ndarray:
    """Phrases × classes."""
    return np.bincount(z * n_classes + y, minlength=n_phrases * n_classes).reshape(n_phrases, n_classes)


def _check_sizes(phrases: Sequence[str], z: np.ndarray) -> None:
    for phrase, n in zip(phrases, np.bincount(z, minlength=len(phrases)), strict=True):
        if n < _FEWEST_ROWS:
            raise UserError(
                f"The phrase {phrase!r} fits {n} of the {len(z):,} rows that were scored, too few to learn from. "
                "Reword it, or drop it."
            )


def _check_disagreement(counts: np.ndarray) -> None:
    n_disagreeing = counts.sum() - counts.max(axis=1).sum()
    if (counts.sum(axis=0) > 0).sum() > 1 and n_disagreeing < max(_FEWEST_ROWS, _LEAST_DISAGREEING * counts.sum()):
        raise UserError(
            f"The phrases restate the label: they give it away in all but {n_disagreeing} of the {counts.sum():,} "
            f"rows that were scored, so no row shows the one without the other. {NOT_THE_LABEL}"
        )
