"""Domain-independent training (Wang et al., 2020): run_expt.py --algorithm examples/heads.py:Heads"""

from typing import Literal

import torch
from torch import nn
from torch.nn import functional as F

from cdplugin import Algorithm


class Heads(Algorithm):
    """An ensemble with a head for each attribute value. A row trains its own head, and all heads predict it."""

    requires = {"features", "train_attribute"}

    def __init__(self, train, *, add: Literal["logits", "probabilities"] = "logits"):
        super().__init__(train)
        self.add, self.shape = add, (int(train.z.max()) + 1, int(train.y.max()) + 1)

    def build(self, n_features):
        self.heads = nn.Linear(n_features, self.shape[0] * self.shape[1])

    def by_head(self, features):
        return self.heads(features).reshape(-1, *self.shape)

    def objective(self, out, batch):
        own = self.by_head(out.features)[torch.arange(len(batch.z)), batch.z]
        return F.cross_entropy(own, batch.y)

    def test_logits(self, out):
        logits = self.by_head(out.features)
        return logits.sum(dim=1) if self.add == "logits" else logits.log_softmax(dim=2).logsumexp(dim=1)
