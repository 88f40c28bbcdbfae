"""Rows of numbers: a table's own columns, or the vectors of some encoder."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from cdplugin.inputs.base import InputKind

_NUMBERS_A_PREVIEW = 40


class FeaturesKind(InputKind):
    """An input is an array of one dimension, and a cell is its bytes in single precision."""

    name = "features"
    option = "features"
    own_flags = ()
    transform_prefixes = ()
    defaults = {"model": "linear"}
    recipe = {}  # there is no pretrained model to fine-tune
    is_in_files = False
    has_random_transforms = False
    coarse_name = "the features"
    rows_a_shard = 4096
    length_a_batch = 2**20  # numbers

    def holds(self, x: object) -> bool:
        return isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "fiub"

    def key(self, x: np.ndarray) -> bytes:
        return hashlib.blake2b(x.astype(np.float32).tobytes(), digest_size=16).digest()

    def preview(self, x: np.ndarray) -> dict[str, str]:
        shown = " ".join(f"{number:.3g}" for number in x[:_NUMBERS_A_PREVIEW].tolist())
        return {"text": shown if len(x) <= _NUMBERS_A_PREVIEW else f"{shown} …"}

    def coarse_features(self, inputs: Iterable[np.ndarray]) -> Any:
        from scipy import sparse

        return sparse.csr_matrix(np.array(list(inputs), float))

    def load(self, cell: bytes) -> np.ndarray:
        return np.frombuffer(cell, np.float32).copy()

    def lookup_key(self, cell_or_input: bytes | np.ndarray) -> str:
        return self.key(self.load(cell_or_input) if isinstance(cell_or_input, bytes) else cell_or_input).hex()


FEATURES = FeaturesKind()
