"""Hands a dataset to an algorithm, and describes it in the log."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.causal.priors import count_table
from cdplugin.causal.protocols import Example
from cdplugin.core import registry
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.datasets.base import modality_of
from cdplugin.models.base import ModelSpec

THIN_GROUP = 20
log = logging.getLogger(__name__)


def groupby_fields(dataset: Any, fields: list[str]) -> list[str]:
    """In metadata order: in any other, WILDS's grouper swaps the groups' names."""
    for field in fields:
        if field not in dataset.metadata_fields:
            raise unknown("--groupby_fields entry", field, dataset.metadata_fields)
    return [field for field in dataset.metadata_fields if field in fields]


def training_summary(dataset: Any, rows: np.ndarray, grouper: Any, config: Namespace) -> TrainingSummary:
    group = grouper.metadata_to_group(dataset.metadata_array[rows]).numpy()
    sizes, weight = np.bincount(group), np.ones(len(rows))
    if config.uniform_over_groups:
        weight = len(rows) / np.count_nonzero(sizes) / sizes[group]
    elif config.train_loader == "group" and config.distinct_groups and config.algorithm != "ERM":
        raise UserError(
            f"{config.algorithm} must know how often each group is drawn, which distinct groups drawn by size "
            "obscure. Add --uniform_over_groups, or --distinct_groups false."
        )
    editor, contexts = getattr(dataset, "editor", None), getattr(dataset, "context_model", None)
    return TrainingSummary(
        dataset.rows.take(rows), rows, group, grouper.n_groups, weight, dataset.get_input, editor, contexts
    )


def build_algorithm(train: TrainingSummary, config: Namespace) -> Algorithm:
    return registry.algorithms.load(config.algorithm)(train, **config.algorithm_kwargs)


def visit(example: Example, augment: Any, transform: Any, is_random: bool, when: tuple[int, int, int]) -> Example:
    """Augments and transforms with a stream of its own for `when`, which is (seed, epoch, position).

    So results depend neither on the number of loader workers nor on resuming.
    """
    rng = np.random.Generator(np.random.PCG64([*when, 1]))
    id, x, y, z = example if augment is None else augment(example, rng)
    if not is_random:
        return Example(id, transform(x), y, z)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        return Example(id, transform(x), y, z)


def model_spec(dataset: Any, config: Namespace) -> ModelSpec:
    def pair(resolution: Any) -> tuple[int, ...] | None:
        return None if resolution is None else tuple(resolution)

    modality = modality_of(dataset)
    if config.transform is not None and (config.transform == "bert") != (modality == "text"):
        raise UserError(f"--transform {config.transform} does not fit this dataset, which holds {modality}.")
    return ModelSpec(
        config.model,
        dataset.n_classes,
        modality,
        config.max_token_length,
        config.transform,
        pair(config.target_resolution),
        pair(dataset.original_resolution),
        config.resize_scale,
        config.additional_train_transform == "weak",
        dataset.rows.classes if hasattr(dataset, "rows") else None,
        input_rules=config.input_rules,
    )


def describe(dataset: Any, splits: Mapping[str, np.ndarray]) -> None:
    for split, rows in splits.items():
        if not len(rows):
            raise UserError(f"The {split} split is empty at this size. Raise --frac, or use more data.")
    log.info("Rows: %s", ", ".join(f"{split} {len(rows):,}" for split, rows in splits.items()))
    train = dataset.rows.take(splits["train"])
    if train.has_few_contexts:
        log.info("Training rows by label and attribute:\n%s", count_table(train, train.counts()))
    for split, index in splits.items():
        rows = dataset.rows.take(index)
        names, sizes = rows.groups.names, rows.groups.sizes()
        if absent := [
            name for name, n in zip(rows.classes, np.bincount(rows.y, None, len(rows.classes)), strict=True) if not n
        ]:
            log.warning(
                "No row of %s has the label %s, so its scores say nothing of it. The label may be too rare, or lie in "
                "a few large sets of duplicates or pairs, which a split keeps whole.",
                *(split, listing(absent, 6)),
            )
        if rows.min_group_size > 1:
            small = [f"{names[g]} ({sizes[g]})" for g in sorted(rows.small_groups(), key=lambda g: -sizes[g])]
            counted = (
                f"{split}: {(sizes >= rows.min_group_size).sum():,} groups have {rows.min_group_size} rows or more"
            )
            log.info(
                "%s; %s.",
                counted,
                f"left out are {len(small):,} smaller: {listing(small, 4)}" if small else "none is left out",
            )
            continue
        if empty := [names[g] for g in np.flatnonzero(sizes == 0)]:
            log.warning("Empty groups in %s, left out of its worst group: %s.", split, listing(empty, 6))
        if thin := [f"{names[g]} ({sizes[g]})" for g in np.flatnonzero((sizes > 0) & (sizes < THIN_GROUP))]:
            log.warning("Thin groups in %s, with under %d rows: %s.", split, THIN_GROUP, listing(thin, 6))
