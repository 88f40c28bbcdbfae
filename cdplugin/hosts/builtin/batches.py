"""Batches that are a pure function of (seed, epoch), which is what makes resuming exact."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from cdplugin.algorithms.base import TrainingSummary
from cdplugin.core.errors import UserError, unknown
from cdplugin.datasets.edited_rows import EditedGroups
from cdplugin.datasets.interface import Dataset
from cdplugin.editors.base import Example
from cdplugin.hosts.builtin.processes import Processes
from cdplugin.hosts.builtin.signals import ignore_signals
from cdplugin.models.base import Preprocess
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.tokens import batches_by_length
from cdplugin.runs.config import RunConfig
from cdplugin.training.step import Visitor

_MOST_REMEMBERED_BYTES = 16_384  # a row: features and tiny images, but not photographs
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "multiprocessing_context",
    "persistent_workers",
    "timeout",
)


def epoch_batches(train: TrainingSummary, config: RunConfig, epoch: int) -> list[np.ndarray]:
    """Positions in the training split, drawn by the same rules as WILDS's loaders."""
    rng, n = np.random.default_rng([config.seed, epoch]), len(train.id)
    if config.train_loader == "standard":
        share = train.weight / train.weight.sum()
        order = rng.choice(n, n, p=share) if config.uniform_over_groups else rng.permutation(n)
        return [order[start : start + config.batch_size] for start in range(0, n, config.batch_size)]
    from wilds.common.data_loaders import GroupSampler

    state = np.random.get_state()  # WILDS's sampler draws from the global stream
    np.random.seed(rng.integers(2**32))
    try:
        settings = (config.batch_size, config.n_groups_per_batch, config.uniform_over_groups, config.distinct_groups)
        return list(GroupSampler(torch.from_numpy(train.group), *settings))
    except ValueError as error:
        raise UserError(f"--train_loader group cannot fill a batch: {error}") from None
    finally:
        np.random.set_state(state)


class Inputs:
    """A dataset's rows as the tensors that one model reads."""

    def __init__(self, dataset: Dataset, preprocess: Preprocess) -> None:
        self.dataset, self.preprocess = dataset, preprocess
        self._known: dict[int, Tensor] = {}

    def __getitem__(self, row: int) -> Tensor:
        if (item := self._known.get(row)) is None:
            item = self.preprocess(self.dataset.get_input(row))
            if item.nbytes <= _MOST_REMEMBERED_BYTES:
                self._known[row] = item
        return item

    def batch(self, rows: np.ndarray) -> Any:
        return self.preprocess.collate([self[row] for row in rows.tolist()])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}


class FeatureInputs(Inputs):
    """The frozen features of `rows` as one matrix, from which batches are cut."""

    def __init__(self, dataset: Dataset, features: FrozenFeatures, rows: np.ndarray) -> None:
        super().__init__(dataset, features)
        self._matrix = features.of_rows(rows, dataset.get_input, dataset.stored_images)
        self._position = np.full(len(dataset), len(rows))
        self._position[rows] = np.arange(len(rows))

    def __getitem__(self, row: int) -> Tensor:
        return self._matrix[self._position[row]]

    def batch(self, rows: np.ndarray) -> Tensor:
        return self._matrix.index_select(0, torch.from_numpy(self._position[rows]))


class TrainingBatch(NamedTuple):
    """One batch as a loader delivers it."""

    x: Any  # this process's share of the rows, each followed by its further views
    labels: Tensor  # id, y, z and group for the whole batch; zero in other processes' columns


class TrainingBatches(TorchDataset[TrainingBatch]):
    """One epoch. `batches` holds each batch's positions in the training split."""

    def __init__(
        self,
        inputs: Inputs,
        train: TrainingSummary,
        visitor: Visitor,
        batches: list[np.ndarray],
        config: RunConfig,
        epoch: int,
        processes: Processes,
        groups: EditedGroups,
    ) -> None:
        self.inputs, self.visitor, self.batches, self.groups = inputs, visitor, batches, groups
        self.labels = np.stack([train.id, train.y, train.z, train.group])
        self.epoch, self.batch_size = epoch, config.batch_size
        self.is_random = config.additional_train_transform is not None
        self.rank, self.n_processes = processes.rank, processes.count

    def __getitem__(self, index: int) -> TrainingBatch:
        positions = self.batches[index]
        mine = range(self.rank, len(positions), self.n_processes)
        labels = np.zeros((4, len(positions)), np.int64)
        labels[:, mine] = self.labels[:, positions[mine]]
        if not mine:  # a process with no share of the last batch still has to take part in the backward pass
            x = self.inputs.batch(self.labels[0, positions[:1]].repeat(self.visitor.n_views))
        elif self.visitor.edits_inputs or self.is_random:
            transform, get_input = self.inputs.preprocess.for_training, self.inputs.dataset.get_input
            visits = []
            for slot, (id, y, z) in zip(mine, labels[:3, mine].T.tolist(), strict=True):
                example, position = Example(id, get_input(id), y, z), index * self.batch_size + slot
                visits.append(self.visitor.visit(example, self.epoch, position, transform, self.is_random))
            if self.visitor.edits_inputs:
                labels[1:3, mine] = np.array([(views[0].y, views[0].z) for views in visits]).T
                labels[3, mine] = self.groups(*labels[:3, mine])
            x = self.inputs.preprocess.collate([view.x for views in visits for view in views])
        else:
            x = self.inputs.batch(labels[0, mine])
        return TrainingBatch(x, torch.from_numpy(labels))


class EvaluationBatches(TorchDataset[Any]):
    """Each distinct input once, in large batches of similar length."""

    def __init__(self, inputs: Inputs, rows: np.ndarray, batch_size: int, on_gpu: bool) -> None:
        self.inputs, self.rows, self.distinct_of_row = inputs, rows, np.arange(len(rows))
        if inputs.preprocess.varies_in_length:
            first: dict[str, int] = {}
            alike = [first.setdefault(inputs.dataset.get_input(row), row) for row in rows.tolist()]
            self.rows, self.distinct_of_row = np.unique(alike, return_inverse=True)
            lengths = [len(inputs[row]) for row in self.rows.tolist()]
            self.batches = batches_by_length(lengths, 32_768 if on_gpu else 2048)
        else:
            if inputs[int(rows[0])].nbytes <= _MOST_REMEMBERED_BYTES:
                size = 1024
            elif on_gpu:
                size = 4 * batch_size
            else:
                size = min(batch_size, 8)  # which fits a CPU's cache
            self.batches = np.split(np.arange(len(rows)), range(size, len(rows), size))

    def __getitem__(self, index: int) -> Any:
        return self.inputs.batch(self.rows[self.batches[index]])


class Loader:
    """Delivers batches, through worker processes where those pay off or were asked for."""

    def __init__(self, config: RunConfig, preprocess: Preprocess, on_cuda: bool) -> None:
        for name in config.loader_kwargs:
            if name not in _LOADER_OPTIONS:
                raise unknown("--loader_kwargs option", name, _LOADER_OPTIONS)
        self.options = {
            "num_workers": preprocess.n_gpu_workers if on_cuda else 0,
            "pin_memory": on_cuda,
            **config.loader_kwargs,
        }
        self.options["pin_memory"] = bool(self.options["pin_memory"]) and on_cuda
        self.options.pop("persistent_workers", None)  # each epoch has a loader of its own
        if not preprocess.runs_in_workers:
            self.options = {"pin_memory": self.options["pin_memory"]}
        try:
            self._loader(TorchDataset(), range(0))
        except (ValueError, TypeError) as error:
            raise UserError(f"--loader_kwargs: {error}") from None

    def __call__(self, items: TorchDataset[Any], indices: range) -> Iterator[Any]:
        if not self.options.get("num_workers") and not self.options["pin_memory"]:
            yield from map(items.__getitem__, indices)
            return
        batches = iter(self._loader(items, indices))
        try:
            yield from batches
        finally:  # workers ignore SIGTERM, so after an error Python would wait for them at exit for ever
            getattr(batches, "_shutdown_workers", lambda: None)()

    def _loader(self, items: TorchDataset[Any], indices: range) -> DataLoader[Any]:
        # With its own generator, starting the loader does not shift dropout's random stream.
        return DataLoader(
            items,
            None,
            sampler=indices,
            collate_fn=_unchanged,
            generator=torch.Generator(),
            worker_init_fn=ignore_signals,
            **self.options,
        )


def _unchanged(item: Any) -> Any:
    return item
