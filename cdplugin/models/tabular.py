"""Models for rows of numbers."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor, nn

from cdplugin.core.options import Count, Probability
from cdplugin.models.base import Classifier, ModelSpec, Preprocess

_RECIPE = {"optimizer": "AdamW", "weight_decay": 0.01, "scheduler": "linear_schedule_with_warmup", "batch_size": 64}


class Vectors(Preprocess):
    """The dataset has scaled them already."""

    n_gpu_workers = 0

    def __call__(self, x: np.ndarray) -> Tensor:
        return torch.tensor(x, dtype=torch.float32)


def linear(spec: ModelSpec) -> Classifier:
    """Logistic regression on features. It is fitted exactly wherever the algorithm allows."""
    head = nn.Linear(_width(spec), spec.n_classes)
    nn.init.zeros_(head.weight)
    return Classifier(nn.Sequential(OrderedDict(head=head)), Vectors())


def mlp(spec: ModelSpec, *, width: Count = 128, dropout: Probability = 0.1) -> Classifier:
    """Two hidden layers on features."""
    first, second = nn.Linear(_width(spec), width), nn.Linear(width, width)
    body = nn.Sequential(first, nn.ReLU(), nn.Dropout(dropout), second, nn.ReLU())
    return Classifier(nn.Sequential(OrderedDict(body=body, head=nn.Linear(width, spec.n_classes))), Vectors())


def _width(spec: ModelSpec) -> int:
    spec.require("features")
    assert spec.n_features is not None
    return spec.n_features


vars(linear)["defaults"] = {**_RECIPE, "lr": 0.003, "n_epochs": 30}
vars(mlp)["defaults"] = {**_RECIPE, "lr": 0.001, "n_epochs": 30}
