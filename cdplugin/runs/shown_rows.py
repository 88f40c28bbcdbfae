"""The rows that a report shows of a model: its most confident flips, and its mistakes in the worst group."""

import os
from typing import Any

import numpy as np

from cdplugin.data.kinds import FEATURES
from cdplugin.datasets.base import FLIPPED
from cdplugin.datasets.flipped import FlippedTest
from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import find_input_kind, input_kind
from cdplugin.evaluation.metrics import group_accuracies
from cdplugin.runs.scoring import Logits, Scorer

N_FLIPPED_PAIRS = 8


def most_confident_flips(scorer: Scorer, logits: Logits) -> list[dict[str, Any]]:
    """The flipped pairs in which the less confident member is most confident, at most one for each id."""
    pairs = scorer.pairs("test" + FLIPPED, logits)
    dataset = as_given(scorer.dataset)
    assert isinstance(dataset, FlippedTest) and pairs is not None and pairs.log_probabilities is not None
    rows = np.concatenate([scorer.splits[split] for split in scorer.paired_splits("test")])
    confidence = np.exp(pairs.log_probabilities.max(axis=1))
    sources = np.array([dataset.source_of(row) for row in rows.tolist()])
    is_original = dataset.rows.z.codes[rows] == dataset.rows.z.codes[sources]
    original_of = {sources[i]: i for i in np.flatnonzero(is_original).tolist()}
    twins = [(original_of[sources[i]], i) for i in np.flatnonzero(~is_original).tolist() if sources[i] in original_of]
    flips = [(original, edited) for original, edited in twins if pairs.pred[original] != pairs.pred[edited]]
    best_of_each: dict[int, tuple[int, int]] = {}
    for original, edited in sorted(flips, key=lambda pair: -confidence[list(pair)].min()):
        best_of_each.setdefault(int(pairs.id[original]), (original, edited))
    kind = input_kind(scorer.dataset)

    def member(i: int) -> dict[str, Any]:
        return {
            "context": pairs.rows.z.values[pairs.z[i]],
            "pred": pairs.rows.classes[pairs.pred[i]],
            "confidence": float(confidence[i]),
            **kind.preview(dataset.get_input(int(rows[i]))),
        }

    return [
        {"id": id, "label": pairs.rows.classes[pairs.y[a]], "original": member(a), "edited": member(b)}
        for id, (a, b) in list(best_of_each.items())[:N_FLIPPED_PAIRS]
    ]


N_MISTAKES = 6


def worst_group_mistakes(scorer: Scorer, logits: Logits) -> dict[str, Any]:
    """The worst test group, and the rows of it that the model gets wrong with most confidence."""
    predictions = scorer.predictions("test", logits)
    assert predictions.log_probabilities is not None
    groups, accuracies = predictions.rows.groups, group_accuracies(predictions)
    if np.isnan(accuracies).all():
        return {"group": None, "mistakes": []}
    worst = int(np.nanargmin(accuracies))
    members = groups.row[groups.group == worst]
    wrong = members[predictions.pred[members] != predictions.y[members]]
    log_confidence = predictions.log_probabilities.max(axis=1)
    classes = predictions.rows.classes
    mistakes = [
        {
            "id": int(predictions.id[i]),
            "label": classes[predictions.y[i]],
            "pred": classes[predictions.pred[i]],
            "confidence": float(np.exp(log_confidence[i])),
            **_shown(scorer, int(scorer.splits["test"][i])),
        }
        for i in wrong[np.argsort(-log_confidence[wrong], kind="stable")][:N_MISTAKES]
    ]
    return {"group": groups.names[worst], "mistakes": mistakes}


def _shown(scorer: Scorer, row: int) -> dict[str, str]:
    dataset = as_given(scorer.dataset)
    if scorer.config.freeze_featurizer and dataset.stored_images:  # a run on cached features opens no image
        return {"file": os.path.abspath(dataset.stored_images.paths[row])}
    kind = find_input_kind(dataset)
    if kind is None or kind is FEATURES:  # scaled numbers would tell a reader nothing
        return {}
    return kind.preview(dataset.get_input(row))
