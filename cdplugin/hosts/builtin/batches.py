"""Batches that are a pure function of (seed, epoch), which is what makes resuming exact."""

import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from cdplugin.algorithms.base import TrainingSummary
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.global_state import seeded
from cdplugin.datasets.flipped import EditedGroups
from cdplugin.datasets.interface import Dataset
from cdplugin.editors.base import Example
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.preprocessing import Preprocess, Vectors, batches_by_length
from cdplugin.runs.config import RunConfig
from cdplugin.training.run import TrainingRun

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_MOST_REMEMBERED_BYTES = 16_384  # a row: features and tiny images, but not photographs
_WORKER_OPTIONS = ("num_workers", "prefetch_factor", "multiprocessing_context", "timeout")
_LOADER_OPTIONS = (*_WORKER_OPTIONS, "pin_memory", "persistent_workers")  # each epoch has new workers all the same


def epoch_batches(train: TrainingSummary, config: RunConfig, epoch: int) -> list[np.ndarray]:
    """Positions in the training split, drawn by the same rules as WILDS's loaders."""
    from wilds.common.data_loaders import GroupSampler  # only now, since our datasets package patches wilds first

    rng, n = np.random.default_rng([config.seed, epoch]), len(train.id)
    if config.train_loader == "standard":
        share = train.weight / train.weight.sum()
        order = rng.choice(n, n, p=share) if config.uniform_over_groups else rng.permutation(n)
        return np.split(order, range(config.batch_size, n, config.batch_size))
    settings = config.batch_size, config.n_groups_per_batch, config.uniform_over_groups, config.distinct_groups
    try:
        with seeded(int(rng.integers(2**32)), torch.device("cpu")):  # WILDS's sampler draws from the global stream
            return list(GroupSampler(torch.from_numpy(train.group), *settings))
    except ValueError as error:
        raise UserError(f"--train_loader group cannot fill a batch: {error}") from None


class Inputs:
    """A dataset's rows as the tensors that one model reads."""

    def __init__(self, dataset: Dataset, preprocess: Preprocess) -> None:
        self.dataset, self.preprocess = dataset, preprocess
        self._known: dict[int, Tensor] = {}
        self._vectors = getattr(dataset, "input_matrix", None) if isinstance(preprocess, Vectors) else None

    def __getitem__(self, row: int) -> Tensor:
        if (item := self._known.get(row)) is None:
            item = self.preprocess(self.dataset.get_input(row))
            if item.nbytes <= _MOST_REMEMBERED_BYTES:
                self._known[row] = item
        return item

    def batch(self, rows: np.ndarray) -> Any:
        if self._vectors is not None:
            return torch.from_numpy(self._vectors.take(rows, axis=0))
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


class TrainingBatches:
    """Makes a batch of one epoch from its number and its positions in the training split. Workers get a copy."""

    def __init__(self, run: TrainingRun, inputs: Inputs, groups: EditedGroups, epoch: int) -> None:
        assert run.visitor is not None
        self.inputs, self.groups, self.epoch, self.visitor = inputs, groups, epoch, run.visitor
        self.labels = np.stack([run.train.id, run.train.y, run.train.z, run.train.group])
        self.batch_size, self.is_random = run.config.batch_size, run.config.additional_train_transform is not None
        self.rank, self.n_processes = run.processes.rank, run.processes.count

    def __call__(self, numbered: tuple[int, np.ndarray]) -> TrainingBatch:
        number, positions = numbered
        mine = range(self.rank, len(positions), self.n_processes)
        labels = np.zeros((4, len(positions)), np.int64)
        labels[:, mine] = self.labels[:, positions[mine]]
        if not mine:  # a process with no share of the last batch still has to take part in the backward pass
            x = self.inputs.batch(self.labels[0, positions[:1]].repeat(self.visitor.n_views))
        elif self.visitor.edits_inputs or self.is_random:
            transform, get_input = self.inputs.preprocess.for_training, self.inputs.dataset.get_input
            visits = []
            for slot, (id, y, z) in zip(mine, labels[:3, mine].T.tolist(), strict=True):
                example, position = Example(id, get_input(id), y, z), number * self.batch_size + slot
                visits.append(self.visitor.visit(example, self.epoch, position, transform, self.is_random))
            labels[1:3, mine] = np.array([(views[0].y, views[0].z) for views in visits]).T
            labels[3, mine] = self.groups(*labels[:3, mine])
            x = self.inputs.preprocess.collate([view.x for views in visits for view in views])
        else:
            x = self.inputs.batch(labels[0, mine])
        return TrainingBatch(x, torch.from_numpy(labels))


class EvaluationBatches(NamedTuple):
    """Each distinct input once, in large batches of similar length."""

    batches: list[np.ndarray]  # of row numbers
    positions: np.ndarray  # of each row that was asked for, among those of all batches

    @classmethod
    def of(cls, inputs: Inputs, rows: np.ndarray, batch_size: int, on_gpu: bool) -> "EvaluationBatches":
        if not inputs.preprocess.varies_in_length:
            size = 4 * batch_size if on_gpu else min(batch_size, 8)  # which fits a CPU's cache
            if inputs[int(rows[0])].nbytes <= _MOST_REMEMBERED_BYTES:
                size = 1024
            return cls(np.split(rows, range(size, len(rows), size)), np.arange(len(rows)))
        first: dict[str, int] = {}
        alike = [first.setdefault(inputs.dataset.get_input(row), row) for row in rows.tolist()]
        distinct, of_row = np.unique(alike, return_inverse=True)
        batches = batches_by_length([len(inputs[row]) for row in distinct.tolist()], 32_768 if on_gpu else 2048)
        return cls([distinct[batch] for batch in batches], np.concatenate(batches).argsort()[of_row])


class Loader:
    """Delivers batches, through worker processes where those pay off or were asked for."""

    def __init__(self, given: Mapping[str, Any], preprocess: Preprocess, on_cuda: bool) -> None:
        for name in given:
            if name not in _LOADER_OPTIONS:
                raise unknown("--loader_kwargs option", name, _LOADER_OPTIONS)
        self.options: dict[str, Any] = {"pin_memory": on_cuda and given.get("pin_memory", True)}
        if preprocess.runs_in_workers:
            self.options["num_workers"] = preprocess.n_gpu_workers if on_cuda else 0
            self.options |= {name: given[name] for name in _WORKER_OPTIONS if name in given}
        try:
            DataLoader(range(0), **self.options)  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise UserError(f"--loader_kwargs: {error}") from None

    def __call__(self, make_batch: Callable[[Any], Any], items: Any) -> Iterator[Any]:
        own_stream = torch.Generator()  # or starting the loader would shift dropout's
        batches = iter(
            DataLoader(
                items, None, collate_fn=make_batch, generator=own_stream, worker_init_fn=_ignore_signals, **self.options
            )
        )
        try:
            yield from batches
        finally:  # workers ignore SIGTERM, so after an error Python would wait for them at exit for ever
            getattr(batches, "_shutdown_workers", lambda: None)()


def _ignore_signals(worker: int) -> None:
    """Ctrl-C and Slurm signal every process. Loader workers must outlive that, so that the run can save."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
