"""Gradient reversal (Ganin et al., 2016): run_expt.py --algorithm examples/adversary.py:Adversary"""

from torch import nn
from torch.nn import functional as F

from cdplugin import Algorithm


class Adversary(Algorithm):
    """A small network learns the attribute from the features, and the model learns to hide it."""

    requires = {"features", "train_attribute"}
    defaults = {"uniform_over_groups": True}  # or hiding the attribute would hide the label

    def __init__(self, train, *, strength: float = 1.0):
        super().__init__(train)
        self.strength, self.n_values = strength, int(train.z.max()) + 1

    def build(self, n_features):
        self.adversary = nn.Sequential(nn.Linear(n_features, 32), nn.ReLU(), nn.Linear(32, self.n_values))

    def objective(self, out, batch):
        constant = out.features.detach()
        features = constant - self.strength * (out.features - constant)  # the same values, with the gradient reversed
        return self.loss(out.logits, batch) + F.cross_entropy(self.adversary(features), batch.z)
