"""Batches that are a pure function of (seed, epoch), which is what makes resuming exact."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cdplugin.algorithms.base import Algorithm, TrainingSummary
from cdplugin.causal.protocols import Example
from cdplugin.core.errors import UserError, unknown
from cdplugin.datasets.edited_rows import EditedGroups
from cdplugin.hosts.builtin.processes import Processes
from cdplugin.hosts.builtin.signals import ignore_signals
from cdplugin.models.base import Preprocess
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.tokens import TextPreprocess, batches_by_length
from cdplugin.training.training_set import visit

_MOST_REMEMBERED_BYTES = 16_384  # a row: features and tiny images, but not photographs
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "multiprocessing_context",
    "persistent_workers",
    "timeout",
)


def epoch_batches(train: TrainingSummary, config: Namespace, epoch: int) -> list[np.ndarray]:
    """Positions in the training split, drawn by the same rules as WILDS's loaders."""
    rng, n = np.random.default_rng([config.seed, epoch]), len(train.id)
    if config.train_loader == "standard":
        order = (
            rng.choice(n, n, p=train.weight / train.weight.sum()) if config.uniform_over_groups else rng.permutation(n)
        )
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

    def __init__(self, dataset: Any, preprocess: Preprocess) -> None:
        self.dataset, self.preprocess = dataset, preprocess
        self._known: dict[int, Tensor] = {}

    def __getitem__(self, row: int) -> Tensor:
        if (item := self._known.get(row)) is None:
            item = self.preprocess(self.dataset.get_input(row))
            if item.nbytes <= _MOST_REMEMBERED_BYTES:
                self._known[row] = item
        return item

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known": {}}


class Step(NamedTuple):
    x: Any  # this process's share of the batch
    labels: Tensor  # id, y, z and group for the whole batch; zero in other processes' columns


class TrainingSteps(Dataset[Step]):
    def __init__(
        self,
        inputs: Inputs,
        train: TrainingSummary,
        algorithm: Algorithm,
        batches: list[np.ndarray],
        config: Namespace,
        epoch: int,
        processes: Processes,
        groups: EditedGroups,
    ) -> None:
        self.inputs, self.batches, self.groups = inputs, batches, groups
        self.augment = algorithm.augment if algorithm.augments else None
        self.labels = np.stack([train.id, train.y, train.z, train.group])
        self.stream, self.batch_size = (config.seed, epoch), config.batch_size
        self.is_random = config.additional_train_transform is not None
        self.rank, self.n_processes = processes.rank, processes.count

    def __getitem__(self, index: int) -> Step:
        positions = self.batches[index]
        mine = range(self.rank, len(positions), self.n_processes)
        labels = np.zeros((4, len(positions)), np.int64)
        labels[:, mine] = self.labels[:, positions[mine]]
        if self.augment is None and not self.is_random:
            items = [self.inputs[id] for id in labels[0, mine].tolist()]
        else:
            transform, get_input = self.inputs.preprocess.for_training, self.inputs.dataset.get_input
            visits = []
            for slot, (id, y, z) in zip(mine, labels[:3, mine].T.tolist(), strict=True):
                when = (*self.stream, index * self.batch_size + slot)
                visits.append(visit(Example(id, get_input(id), y, z), self.augment, transform, self.is_random, when))
            labels[1:3, mine] = np.array([(e.y, e.z) for e in visits]).reshape(-1, 2).T
            if self.augment is not None and visits:
                labels[3, mine] = self.groups(*labels[:3, mine])
            items = [example.x for example in visits]
        # A process with no share of the last batch still has to take part in the backward pass.
        items = items or [self.inputs[int(self.labels[0, positions[0]])]]
        return Step(self.inputs.preprocess.collate(items), torch.from_numpy(labels))


class EvaluationBatches(Dataset[Any]):
    """Each distinct input once, in large batches of similar length."""

    def __init__(self, inputs: Inputs, rows: np.ndarray, batch_size: int, on_gpu: bool) -> None:
        self.inputs, self.rows, self.distinct_of_row = inputs, rows, np.arange(len(rows))
        if isinstance(inputs.preprocess, TextPreprocess):
            first: dict[str, int] = {}
            alike = [first.setdefault(inputs.dataset.get_input(row), row) for row in rows.tolist()]
            self.rows, self.distinct_of_row = np.unique(alike, return_inverse=True)
            lengths = [len(inputs[row]) for row in self.rows.tolist()]
            self.batches = batches_by_length(lengths, 32_768 if on_gpu else 2048)
        else:
            is_small = inputs[int(rows[0])].nbytes <= _MOST_REMEMBERED_BYTES
            size = 1024 if is_small else 4 * batch_size if on_gpu else min(batch_size, 8)  # small fits a CPU's cache
            self.batches = np.split(np.arange(len(rows)), range(size, len(rows), size))

    def __getitem__(self, index: int) -> Any:
        return self.inputs.preprocess.collate([self.inputs[row] for row in self.rows[self.batches[index]].tolist()])


class Loader:
    def __init__(self, config: Namespace, preprocess: Preprocess, on_cuda: bool) -> None:
        for name in config.loader_kwargs:
            if name not in _LOADER_OPTIONS:
                raise unknown("--loader_kwargs option", name, _LOADER_OPTIONS)
        is_frozen, is_text = isinstance(preprocess, FrozenFeatures), isinstance(preprocess, TextPreprocess)
        self.options = {
            "num_workers": 4 if on_cuda and not is_text else 0,
            "pin_memory": on_cuda,
            **config.loader_kwargs,
        }
        self.options["pin_memory"] = bool(self.options["pin_memory"]) and on_cuda
        self.options.pop("persistent_workers", None)  # each epoch has a loader of its own
        if is_frozen:  # features are already in memory, and a worker could not run the encoder on a GPU
            self.options = {"pin_memory": self.options["pin_memory"]}
        try:
            self._loader(Dataset(), range(0))
        except (ValueError, TypeError) as error:
            raise UserError(f"--loader_kwargs: {error}") from None

    def __call__(self, items: Dataset[Any], indices: range) -> Iterator[Any]:
        if not self.options.get("num_workers") and not self.options["pin_memory"]:
            yield from map(items.__getitem__, indices)
            return
        batches = iter(self._loader(items, indices))
        try:
            yield from batches
        finally:  # workers ignore SIGTERM, so after an error Python would wait for them at exit for ever
            getattr(batches, "_shutdown_workers", lambda: None)()

    def _loader(self, items: Dataset[Any], indices: range) -> DataLoader[Any]:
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
