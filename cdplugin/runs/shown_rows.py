"""The rows that a report shows of a model: its most confident flips, and its mistakes in the worst group."""

import os

import numpy as np

from cdplugin.data.kinds import FEATURES
from cdplugin.datasets.base import FLIPPED
from cdplugin.datasets.flipped import FlippedTest
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import find_input_kind, input_kind
from cdplugin.evaluation.predictions import Predictions
from cdplugin.runs.scoring import Logits, Scorer

_N_FLIPS, _N_MISTAKES = 8, 6


def most_confident_flips(scorer: Scorer, logits: Logits) -> list[dict[str, object]]:
    """The flipped pairs in which the less confident member is most confident, at most one for each id."""
    pairs, dataset = scorer.pairs("test" + FLIPPED, logits), as_given(scorer.dataset)
    assert isinstance(dataset, FlippedTest) and pairs is not None
    rows = np.concatenate([scorer.splits[split] for split in scorer.paired_splits("test")])
    sources = np.array([dataset.source_of(row) for row in rows.tolist()])
    is_original = dataset.rows.z.codes[rows] == dataset.rows.z.codes[sources]
    original_of = {sources[i]: i for i in np.flatnonzero(is_original).tolist()}
    twins = [(original_of[sources[i]], i) for i in np.flatnonzero(~is_original).tolist() if sources[i] in original_of]
    best_of_each: dict[int, tuple[int, int]] = {}
    for original, edited in sorted(twins, key=lambda pair: -pairs.confidence[list(pair)].min()):
        if pairs.pred[original] != pairs.pred[edited]:
            best_of_each.setdefault(int(pairs.id[original]), (original, edited))

    def member(i: int) -> dict[str, object]:
        preview = input_kind(dataset).preview(dataset.get_input(int(rows[i])))
        return {"context": pairs.rows.z.values[pairs.z[i]], **_answer(pairs, i), **preview}

    best = list(best_of_each.values())[:_N_FLIPS]
    return [_row(pairs, a) | {"original": member(a), "edited": member(b)} for a, b in best]


def worst_group_mistakes(scorer: Scorer, logits: Logits) -> dict[str, object]:
    """The worst test group, and the rows of it that the model gets wrong with most confidence."""
    test = scorer.predictions("test", logits)
    if np.isnan(test.group_accuracies).all():
        return {"group": None, "mistakes": []}
    groups, worst = test.rows.groups, np.nanargmin(test.group_accuracies)
    wrong = groups.row[(groups.group == worst) & ~test.is_right[groups.row]]
    surest = wrong[np.argsort(-test.confidence[wrong], kind="stable")][:_N_MISTAKES]
    mistakes = [_row(test, i) | _answer(test, i) | _input(scorer, int(scorer.splits["test"][i])) for i in surest]
    return {"group": groups.names[worst], "mistakes": mistakes}


def _row(predictions: Predictions, i: int) -> dict[str, object]:
    return {"id": int(predictions.id[i]), "label": predictions.rows.classes[predictions.y[i]]}


def _answer(predictions: Predictions, i: int) -> dict[str, object]:
    return {"pred": predictions.rows.classes[predictions.pred[i]], "confidence": float(predictions.confidence[i])}


def _input(scorer: Scorer, row: int) -> dict[str, str]:
    dataset = as_given(scorer.dataset)
    if scorer.config.freeze_featurizer and dataset.stored_images:  # a run on cached features opens no image
        return {"file": os.path.abspath(dataset.stored_images.paths[row])}
    kind = find_input_kind(dataset)
    if kind is None or kind is FEATURES:  # scaled numbers would tell a reader nothing
        return {}
    return kind.preview(dataset.get_input(row))
