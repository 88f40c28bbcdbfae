"""The training split: its groups as an algorithm sees them, the rows that it keeps, and what the log says of it."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice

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
from cdplugin.training.requirements import own_hook

# isort: split
from wilds.common.grouper import CombinatorialGrouper as Grouper  # only now, since our datasets package patches wilds

_THIN_GROUP = 20
log = logging.getLogger(__name__)


def groupby_fields(dataset: Dataset, fields: Sequence[str]) -> list[str]:
    """In metadata order: in any other, WILDS's grouper swaps the groups' names."""
    if isinstance(dataset, InferredDataset):  # a field that is hidden gives way to the attribute that the run has
        hidden = set(dataset.given.metadata_fields) - set(dataset.metadata_fields)
        fields = ["z" if field in hidden else field for field in fields]
    for field in fields:
        if field not in dataset.metadata_fields:
            raise unknown("--groupby_fields entry", field, dataset.metadata_fields)
    return [field for field in dataset.metadata_fields if field in fields]


def training_summary(dataset: Dataset, index: np.ndarray, grouper: Grouper, config: RunConfig) -> TrainingSummary:
    group = grouper.metadata_to_group(dataset.metadata_array[index]).numpy()
    sizes, weight = np.bincount(group), np.ones(len(index))
    if config.uniform_over_groups:
        weight = len(index) / np.count_nonzero(sizes) / sizes[group]
    elif config.train_loader == "group" and config.distinct_groups and config.algorithm != "ERM":
        raise UserError(
            f"{config.algorithm} must know how often each group is drawn, which distinct groups drawn by size "
            "obscure. Add --uniform_over_groups, or --distinct_groups false."
        )
    rows, n_groups = dataset.rows.take(index), grouper.n_groups
    return TrainingSummary(
        rows, index, group, n_groups, weight, dataset.get_input, dataset.editor, dataset.context_model
    )


class Subsample:
    """`kept` holds positions in the training split: all of them, unless the algorithm has `rows_to_train_on`."""

    def __init__(self, algorithm: Algorithm, train: TrainingSummary, config: RunConfig) -> None:
        self._n_rows, self.kept = len(train.id), np.arange(len(train.id))
        self._ids, self._seed, self._size = train.id, config.seed, config.batch_size
        choose, self.choose_batches = own_hook(algorithm, "rows_to_train_on"), own_hook(algorithm, "choose_batches")
        if (choose or self.choose_batches) and (config.uniform_over_groups or config.train_loader == "group"):
            raise UserError(
                f"{config.algorithm} chooses its own training rows, so they cannot also be drawn by group. "
                "Use --train_loader standard --uniform_over_groups false."
            )
        if choose:
            rng = np.random.default_rng([config.seed, 2**32])  # no epoch has this stream
            ids = np.asarray(choose(rng))
            if ids.dtype.kind not in "iu" or not ids.size or not np.isin(ids, train.id).all():
                raise UserError("rows_to_train_on must return the ids of some training rows, as train.id[is_kept] is.")
            self.kept = rng.permutation(np.flatnonzero(np.isin(train.id, ids)))
            log.info("%s trains on %d of the %d training rows.", config.algorithm, len(self.kept), self._n_rows)
        self.left_out = np.delete(train.id, self.kept)

    def in_place_of(self, drawn: np.ndarray, epoch: int) -> np.ndarray:
        """The kept rows for the positions that a sampler drew. Each epoch goes on where the last ended."""
        return self.kept[(drawn + epoch * self._n_rows) % len(self.kept)]

    def chosen_batches(self, epoch: int, n_batches: int) -> list[np.ndarray]:
        """Positions in the training split, for an algorithm that has `choose_batches`."""
        assert self.choose_batches is not None
        rng, batches = np.random.default_rng([self._seed, epoch, 2**32]), list[np.ndarray]()
        position = np.full(self._ids.max() + 2, -1)  # the last entry is for every id out of range
        position[self._ids[self.kept]] = self.kept
        while n_lacking := n_batches - len(batches):
            drawn = self.choose_batches(epoch, self._size, rng)
            more = [np.array(ids) for ids in islice(drawn, n_lacking)] if isinstance(drawn, Iterable) else []
            are_ids = more and all(ids.dtype.kind in "iu" and ids.ndim == 1 and ids.size for ids in more)
            more = [position[ids.astype(int).clip(-1, len(position) - 1)] for ids in more] if are_ids else []
            if not more or min(map(np.min, more)) < 0:
                raise UserError("choose_batches must give arrays of the ids of training rows, as train.id[:size] is.")
            batches += more
        return batches


def describe(dataset: Dataset, splits: Splits) -> None:
    for split, index in splits.items():
        if not len(index) and not split.endswith(FLIPPED):
            raise UserError(f"The {split} split is empty at this size. Raise --frac, or use more data.")
    log.info("Rows: %s", ", ".join(f"{split} {len(index):,}" for split, index in splits.items()))
    train = dataset.rows.take(splits["train"])
    if train.has_few_contexts and len(train.z.values) > 1:
        attribute = "inferred attribute" if _is_inferred(train) else "attribute"
        log.info("Training rows by label and %s:\n%s", attribute, count_table(train, train.counts()))
    for split, index in splits.items():
        rows = (tested_dataset(dataset, splits) if is_test(split) else dataset).rows.take(index)
        if absent := [rows.classes[y] for y in np.setdiff1d(range(len(rows.classes)), rows.y)]:
            log.warning(
                "No row of %s has the label %s, so its scores say nothing of it. The label may be too rare, or lie in "
                "a few large sets of duplicates or pairs, which a split keeps whole.",
                *(split, listing(absent, 6)),
            )
        _describe_small_groups(f"{split} (inferred groups)" if _is_inferred(rows) else split, rows)


def _is_inferred(rows: Rows) -> bool:
    return rows.is_known is not None and not rows.is_known.all()


def _describe_small_groups(split: str, rows: Rows) -> None:
    words, sizes = group_words(rows), rows.groups.sizes()
    names = [f'"{words[key]}"' for key in rows.groups.names]  # the quotation marks keep apart names that hold commas
    if rows.min_group_size > 1:
        small = [f"{names[g]} ({sizes[g]})" for g in sorted(rows.small_groups(), key=lambda g: -sizes[g])]
        counted = f"{(sizes >= rows.min_group_size).sum():,} groups have {rows.min_group_size} rows or more"
        left_out = f"left out are {len(small):,} smaller: {listing(small, 4)}" if small else "none is left out"
        return log.info("%s: %s; %s.", split, counted, left_out)
    if empty := [names[g] for g in np.flatnonzero(sizes == 0)]:
        log.warning("Empty groups in %s, left out of its worst group: %s.", split, listing(empty, 6))
    if thin := [f"{names[g]} ({sizes[g]})" for g in np.flatnonzero((sizes > 0) & (sizes < _THIN_GROUP))]:
        log.warning("Thin groups in %s, with under %d rows: %s.", split, _THIN_GROUP, listing(thin, 6))
