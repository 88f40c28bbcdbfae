"""The training split: its groups as an algorithm sees them, the rows that it keeps, and what the log says of it."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.causal.priors import count_table
from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.core.labels import group_words
from cdplugin.core.rows import Rows
from cdplugin.datasets.base import FLIPPED
from cdplugin.datasets.inferred import InferredDataset, is_test, tested_dataset
from cdplugin.datasets.interface import Dataset, Splits
from cdplugin.runs.config import RunConfig
from cdplugin.training.hooks import own_hook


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


log = logging.getLogger(__name__)


class Subsample:
    """`kept` holds positions in the training split: all of them, unless the algorithm has `rows_to_train_on`."""

    def __init__(self, algorithm: Algorithm, train: TrainingSummary, config: RunConfig) -> None:
        self._n_rows, self.kept = len(train.id), np.arange(len(train.id))
        choose = own_hook(algorithm, "rows_to_train_on")
        if choose is not None:
            if config.uniform_over_groups or config.train_loader == "group":
                raise UserError(
                    f"{config.algorithm} chooses its own training rows, so they cannot also be drawn by group. "
                    "Use --train_loader standard --uniform_over_groups false."
                )
            rng = np.random.default_rng([config.seed, 2**32])  # no epoch has this stream
            ids = np.asarray(choose(rng))
            if ids.dtype.kind not in "iu" or not ids.size or not np.isin(ids, train.id).all():
                raise UserError(
                    "rows_to_train_on must return the ids of some training rows, such as train.id[is_kept]."
                )
            self.kept = rng.permutation(np.flatnonzero(np.isin(train.id, ids)))
            log.info("%s trains on %d of the %d training rows.", config.algorithm, len(self.kept), self._n_rows)
        self.left_out = np.delete(train.id, self.kept)

    def in_place_of(self, drawn: np.ndarray, epoch: int) -> np.ndarray:
        """The kept rows for the positions that a sampler drew. Each epoch goes on where the last ended."""
        return self.kept[(drawn + epoch * self._n_rows) % len(self.kept)]


THIN_GROUP = 20


def describe(dataset: Dataset, splits: Splits) -> None:
    for split, index in splits.items():
        if split.endswith(FLIPPED):  # its groups follow from those of its originals
            continue
        if not len(index):
            raise UserError(f"The {split} split is empty at this size. Raise --frac, or use more data.")
    log.info("Rows: %s", ", ".join(f"{split} {len(index):,}" for split, index in splits.items()))
    train = dataset.rows.take(splits["train"])
    if train.has_few_contexts and len(train.z.values) > 1:
        attribute = "attribute" if train.is_known is None or train.is_known.all() else "inferred attribute"
        log.info("Training rows by label and %s:\n%s", attribute, count_table(train, train.counts()))
    for split, index in splits.items():
        rows = (tested_dataset(dataset, splits) if is_test(split) else dataset).rows.take(index)
        _warn_of_absent_labels(split, rows)
        name = split if rows.is_known is None or rows.is_known.all() else f"{split} (inferred groups)"
        if rows.min_group_size > 1:
            _log_groups_left_out(name, rows)
        else:
            _warn_of_small_groups(name, rows)


def _warn_of_absent_labels(split: str, rows: Rows) -> None:
    sizes = np.bincount(rows.y, minlength=len(rows.classes))
    if absent := [rows.classes[y] for y in np.flatnonzero(sizes == 0)]:
        log.warning(
            "No row of %s has the label %s, so its scores say nothing of it. The label may be too rare, or lie in "
            "a few large sets of duplicates or pairs, which a split keeps whole.",
            *(split, listing(absent, 6)),
        )


def _log_groups_left_out(split: str, rows: Rows) -> None:
    names, sizes = _quoted_groups(rows), rows.groups.sizes()
    small = [f"{names[g]} ({sizes[g]})" for g in sorted(rows.small_groups(), key=lambda g: -sizes[g])]
    counted = f"{(sizes >= rows.min_group_size).sum():,} groups have {rows.min_group_size} rows or more"
    left_out = f"left out are {len(small):,} smaller: {listing(small, 4)}" if small else "none is left out"
    log.info("%s: %s; %s.", split, counted, left_out)


def _warn_of_small_groups(split: str, rows: Rows) -> None:
    names, sizes = _quoted_groups(rows), rows.groups.sizes()
    if empty := [names[g] for g in np.flatnonzero(sizes == 0)]:
        log.warning("Empty groups in %s, left out of its worst group: %s.", split, listing(empty, 6))
    if thin := [f"{names[g]} ({sizes[g]})" for g in np.flatnonzero((sizes > 0) & (sizes < THIN_GROUP))]:
        log.warning("Thin groups in %s, with under %d rows: %s.", split, THIN_GROUP, listing(thin, 6))


def _quoted_groups(rows: Rows) -> list[str]:
    """The quotation marks keep apart names that hold commas."""
    words = group_words(rows)
    return [f'"{words[key]}"' for key in rows.groups.names]
