"""The examples that a report shows of a model failing in its worst group."""

import os
from typing import Any

import numpy as np

from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import find_input_kind
from cdplugin.evaluation.metrics import group_accuracies
from cdplugin.inputs.features import FEATURES
from cdplugin.runs.scoring import Logits, Scorer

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
