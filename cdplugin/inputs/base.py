"""What the rest of the code may ask of a kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cdplugin.core.choices import Modality
from cdplugin.inputs.scaling import tf_idf, unit_scaled


class InputKind(ABC):
    """An input is what a model's preprocessing takes. A cell is what stands for it in a dataset, and is hashable."""

    name: Modality
    option: str  # the option of `table` that names its columns
    own_flags: tuple[str, ...]  # the flags that do nothing for any other kind
    transform_prefixes: tuple[str, ...]  # how the values of --transform that fit it begin
    defaults: Mapping[str, Any]  # the model and transform for a user's own table
    recipe: Mapping[str, Any]  # the flags that fine-tune a pretrained model
    is_in_files: bool  # whether a cell names a file, so that the input is large and is read when it is needed
    has_random_transforms: bool
    coarse_name: str  # what its `coarse_features` are
    rows_a_shard: int  # of frozen features, which are saved shard by shard
    length_a_batch: int  # for a frozen encoder on a CPU: the most that its inputs' first dimensions may add up to

    @abstractmethod
    def holds(self, x: object) -> bool:
        """Whether `x` is an input of this kind."""

    @abstractmethod
    def key(self, x: Any) -> bytes:
        """Sixteen bytes that identify its content. Fingerprints and feature caches store them."""

    @abstractmethod
    def preview(self, x: Any) -> dict[str, str]:
        """What a page shows of it, ready for JSON."""

    @abstractmethod
    def coarse_features(self, inputs: Iterable[Any]) -> Any:
        """A sparse matrix that is quick to compute and needs no pretrained model."""

    def scaled_features(self, inputs: Iterable[Any], train: np.ndarray) -> Any:
        """The same with rows of a length of about 1, on the scale of the inputs at the positions `train`."""
        coarse = self.coarse_features(inputs)
        return tf_idf(coarse, train) if self.coarse_name == "words" else unit_scaled(coarse.toarray(), train)

    @abstractmethod
    def load(self, cell: Any) -> Any:
        """The input that a cell stands for."""

    @abstractmethod
    def lookup_key(self, cell_or_input: Any) -> str:
        """What a table of rewrites files an input under. It is the same for a cell and for its loaded input."""
