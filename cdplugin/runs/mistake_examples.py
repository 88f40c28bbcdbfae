"""The examples that a report shows of a model failing in its worst group."""

from typing import Any

import numpy as np

from cdplugin.datasets.inferred import as_given
from cdplugin.datasets.interface import find_input_kind
from cdplugin.evaluation.metrics import group_accuracies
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
    dataset, classes = as_given(scorer.dataset), predictions.rows.classes
    kind = find_input_kind(dataset)
    mistakes = [
        {
            "id": int(predictions.id[i]),
            "label": classes[predictions.y[i]],
            "pred": classes[predictions.pred[i]],
            "confidence": float(np.exp(log_confidence[i])),
            **({} if kind is None else kind.preview(dataset.get_input(int(scorer.splits["test"][i])))),
        }
        for i in wrong[np.argsort(-log_confidence[wrong], kind="stable")][:N_MISTAKES]
    ]
    return {"group": groups.names[worst], "mistakes": mistakes}
