"""A dataset and a model: run_expt.py -d examples/shapes.py:Shapes --model examples/shapes.py:small --algorithm ERM"""

import numpy as np
import torch
from torch import nn

from cdplugin import AttributeDataset, Classifier


class Shapes(AttributeDataset):
    """One number tells the shape, with noise. In training, another that tells the colour nearly does too."""

    defaults = {"model": "mlp"}

    def __init__(self, *, correlation: float = 0.9, n: int = 3000):
        rng = np.random.default_rng(0)
        shape, split = rng.integers(2, size=n), np.resize(["train", "train", "val", "test"], n)
        colour = np.where(rng.random(n) < np.where(split == "train", correlation, 0.5), shape, 1 - shape)
        inputs = np.c_[shape + rng.normal(0, 0.5, n), colour + rng.normal(0, 0.1, n)]
        super().__init__(inputs, shape, {"colour": colour}, split)


def small(spec, *, width: int = 8):
    layers = nn.Linear(spec.n_features, width), nn.Tanh(), nn.Linear(width, spec.n_classes)
    return Classifier(nn.Sequential(*layers), as_tensor)


def as_tensor(numbers):
    return torch.tensor(numbers, dtype=torch.float32)
