"""The training split and its groups, as an algorithm sees them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cdplugin.algorithms.arguments import TrainingSummary
from cdplugin.core.errors import UserError, unknown
from cdplugin.datasets.inferred import InferredDataset
from cdplugin.datasets.interface import Dataset
from cdplugin.runs.config import RunConfig


def groupby_fields(dataset: Dataset, fields: Sequence[str]) -> list[str]:
    """In metadata order: in any other, WILDS's grouper swaps the groups' names."""
    if isinstance(dataset, InferredDataset):  # a field that is hidden gives way to the attribute that the run has
        hidden = set(dataset.given.metadata_fields) - set(dataset.metadata_fields)
        fields = ["z" if field in hidden else field for field in fields]
    for field in fields:
        if field not in dataset.metadata_fields:
            raise unknown("--groupby_fields entry", field, dataset.metadata_fields)
    return [field for field in dataset.metadata_fields if field in fields]


def training_summary(dataset: Dataset, rows: np.ndarray, grouper: Any, config: RunConfig) -> TrainingSummary:
    group = grouper.metadata_to_group(dataset.metadata_array[rows]).numpy()
    sizes, weight = np.bincount(group), np.ones(len(rows))
    if config.uniform_over_groups:
        weight = len(rows) / np.count_nonzero(sizes) / sizes[group]
    elif config.train_loader == "group" and config.distinct_groups and config.algorithm != "ERM":
        raise UserError(
            f"{config.algorithm} must know how often each group is drawn, which distinct groups drawn by size "
            "obscure. Add --uniform_over_groups, or --distinct_groups false."
        )
    return TrainingSummary(
        dataset.rows.take(rows),
        rows,
        group,
        grouper.n_groups,
        weight,
        dataset.get_input,
        dataset.editor,
        dataset.context_model,
    )
