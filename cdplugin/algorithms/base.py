"""The interface between a method and any host."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from cdplugin.causal.protocols import ContextModel, Editor, Example
from cdplugin.core.rows import Rows


class Batch(NamedTuple):
    id: Tensor  # row numbers in the dataset
    y: Tensor
    z: Tensor
    group: Tensor


@dataclass(frozen=True, eq=False)
class TrainingSummary:
    """The training split. Its arrays are parallel, with one entry a training row."""

    rows: Rows
    id: np.ndarray
    group: np.ndarray  # by --groupby_fields
    n_groups: int
    weight: np.ndarray  # how often the sampler delivers the row in an epoch, on average
    get_input: Callable[[int], Any]
    editor: Editor | None = None
    context_model: ContextModel | None = None

    @property
    def y(self) -> np.ndarray:
        return self.rows.y

    @property
    def z(self) -> np.ndarray:
        return self.rows.z.codes

    def examples(self, step: int = 1) -> Iterator[Example]:
        for id, y, z in zip(*(array[::step].tolist() for array in (self.id, self.y, self.z)), strict=True):
            yield Example(id, self.get_input(id), y, z)

    def by_id(self, values: np.ndarray) -> np.ndarray:
        """Values for the training rows, spread out so that `Batch.id` and `Example.id` index them."""
        spread = np.zeros((self.id.max() + 1, *values.shape[1:]), np.float32)
        spread[self.id] = values
        return spread


class Algorithm(nn.Module):
    """Empirical risk minimisation: the mean cross-entropy."""

    needs: tuple[str, ...] = ()  # shown on leaderboards
    defaults: ClassVar[dict[str, Any]] = {}  # run_expt.py flags
    fits_on_validation: ClassVar[bool] = False

    def __init__(self, train: TrainingSummary) -> None:
        super().__init__()

    def augment(self, example: Example, rng: np.random.Generator) -> Example:
        """May rewrite a training example's raw input. Runs in loader workers, so it must keep no state."""
        return example

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        """Called once a training batch, and never on other splits."""
        return F.cross_entropy(logits, batch.y)

    def offsets(self, rows: Rows) -> np.ndarray | None:
        """What `loss` would add to these held-out rows' logits, if anything."""
        return None

    def refit(self, features: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """With `fits_on_validation`: a new last layer (weight, bias) from half of the validation rows."""
        raise NotImplementedError

    def for_workers(self) -> "Algorithm":
        """A twin whose buffers stay on the CPU when this one moves to a GPU, which workers cannot use."""
        twin = copy.copy(self)
        twin._buffers = dict(self._buffers)
        return twin

    @property
    def augments(self) -> bool:
        return type(self).augment is not Algorithm.augment
