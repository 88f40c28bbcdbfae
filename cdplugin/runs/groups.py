"""A run's group model, and groups.pt, in which it is kept."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.utils._pytree import tree_map_only

from cdplugin.causal.group_model import Calibration
from cdplugin.core.errors import UserError
from cdplugin.data.stored import FORMAT, check_format
from cdplugin.evaluation.unlabelled import calibration_draws
from cdplugin.runs.weights import load_tensors, save_tensors

MOST_CLASSES = 64
Parts = Iterable[tuple[np.ndarray, Any]]  # some rows' logits at a time, with their dense or sparse features


@dataclass(frozen=True, eq=False)
class Probe:
    """Reads a model's features: the logits of the contexts, and then where they lie along their main axes."""

    weight: np.ndarray  # features × outputs
    bias: np.ndarray  # of the contexts
    centre: np.ndarray  # from which the axes start. It is 0 for sparse features

    def readings(self, logits: np.ndarray, features: Any) -> np.ndarray:
        """For each row: the logits, the probe's outputs, and the distance from the axes."""
        is_sparse = sparse.issparse(features)
        centred = features if is_sparse else features - self.centre
        outputs = np.asarray(centred @ self.weight, float)
        squares = centred.multiply(centred).sum(axis=1) if is_sparse else np.square(centred, dtype=float).sum(axis=1)
        off_the_axes = np.ravel(squares) - np.square(outputs[:, len(self.bias) :]).sum(axis=1)
        outputs[:, : len(self.bias)] += self.bias
        # Where the axes hold all there is, rounding alone would be left, and would differ between devices.
        off_the_axes[off_the_axes < 1e-4 * np.ravel(squares)] = 0
        return np.column_stack([logits, outputs, np.sqrt(off_the_axes)])


@dataclass(frozen=True, eq=False)
class GroupModel:
    """All that takes a model's logits and features to P(label, attribute | input), and to figures without labels."""

    keys: list[str]  # of the groups, as a mix has them row by row
    names: list[str]  # the same in a reader's words
    train_mix: np.ndarray
    probe: Probe
    calibration: Calibration
    readings: np.ndarray  # of the validation rows that calibrated it
    group: np.ndarray  # of the same rows

    def read(self, parts: Parts) -> np.ndarray:
        return np.vstack([self.readings[:0], *(self.probe.readings(*part) for part in parts)])

    def heads(self, readings: np.ndarray) -> np.ndarray:
        return readings[:, : sum(self.train_mix.shape)]

    def flat_logits(self, readings: np.ndarray) -> np.ndarray:
        return self.calibration.flat_logits(self.heads(readings))

    @cached_property
    def other_calibrations(self) -> list[Calibration]:
        return calibration_draws(self.heads(self.readings), self.group, self.train_mix.shape)

    def save(self, path: Path) -> None:
        content = {field.name: getattr(self, field.name) for field in fields(self)} | {
            "probe": vars(self.probe),
            "calibration": vars(self.calibration),
        }
        save_tensors(path, {"format": FORMAT, **tree_map_only(np.ndarray, torch.tensor, content)})

    @classmethod
    def load(cls, path: Path) -> "GroupModel":
        stored: dict[str, Any] = tree_map_only(torch.Tensor, torch.Tensor.numpy, load_tensors(path))
        if not isinstance(stored, dict) or "calibration" not in stored:
            raise UserError(f"{path} is not a run's model of its groups.")
        check_format(path, stored.get("format"))
        stored |= {"probe": Probe(**stored["probe"]), "calibration": Calibration(**stored["calibration"])}
        return cls(**{field.name: stored[field.name] for field in fields(cls)})
