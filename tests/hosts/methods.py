"""Algorithms that use each hook and check what it is given. Tests load this as a user's loose file."""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from cdplugin import Algorithm


class Paired(Algorithm):
    """Logit pairing, on a row and its other context."""

    requires = {"editor"}

    def __init__(self, train, *, strength: float = 10.0):
        super().__init__(train)
        self.editor, self.strength = train.editor, strength

    def views(self, example, rng):
        other = 1 - example.z
        return [example, example._replace(x=self.editor(example.x, assumed=example.z, target=other, rng=rng), z=other)]

    def objective(self, out, batch):
        own, edited = out.views
        assert own.logits is out.logits and len(edited.features) == len(edited.logits) == len(batch.y)
        return self.loss(out.logits, batch) + self.strength * (own.logits - edited.logits).square().mean()


class Twice(Algorithm):
    """Just train twice: the rows that a first stage gets wrong count more."""

    def __init__(self, train, *, first_epochs: int = 1):
        super().__init__(train)
        self.train_set, self.first_epochs = train, first_epochs

    def prepare(self, run_stage):
        first = run_stage(n_epochs=self.first_epochs)
        assert np.array_equal(first.id, self.train_set.id)
        Path("first_stage.json").write_text(json.dumps({"id": first.id.tolist(), "logits": first.logits.tolist()}))
        self.register_buffer("weight", torch.from_numpy(self.train_set.by_id(1 + 4 * (first.pred != first.y))))

    def loss(self, logits, batch):
        return (self.weight[batch.id] * F.cross_entropy(logits, batch.y, reduction="none")).mean()


class Sliding(Algorithm):
    """Its one parameter always has the gradient 1000, so each step's size is known."""

    defaults = {"optimizer": "SGD", "lr": 0.001, "weight_decay": 0.0, "scheduler": "none", "batch_size": 100}

    def build(self, n_features):
        self.position = torch.nn.Parameter(torch.zeros(()))

    def objective(self, out, batch):
        assert self.position.grad is None or self.position.grad == 0
        return self.loss(out.logits, batch) + 1000 * self.position


class Reversed(Algorithm):
    """Its refitted head swaps the classes, and its features must give the trained head's logits."""

    def refit(self, held_out):
        logits = held_out.features @ held_out.weight.T + held_out.bias
        Path("held_out.json").write_text(json.dumps({"id": held_out.id.tolist(), "logits": logits.tolist()}))
        return held_out.weight[::-1].copy(), held_out.bias[::-1].copy()


class Everything(Twice):
    """All the hooks at once."""

    def views(self, example, rng):
        return [example, example._replace(x=" ".join(word for word in example.x.split() if rng.random() < 0.8))]

    def build(self, n_features):
        self.probe = torch.nn.Linear(n_features, 2)

    def objective(self, out, batch):
        gap = (out.features.mean(0) - out.views[1].features.mean(0)).square().sum()  # no sum over rows gives this
        return self.loss(out.logits, batch) + gap + F.cross_entropy(self.probe(out.features), batch.z)

    def refit(self, held_out):
        return 2 * held_out.weight, held_out.bias + 0.01 * held_out.features.mean()
