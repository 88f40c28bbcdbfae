"""CORAL (Sun and Saenko, 2016): run_expt.py --algorithm examples/coral.py:CORAL"""

from itertools import combinations

from cdplugin import Algorithm


class CORAL(Algorithm):
    """Gives the features the same mean and covariance under every attribute value."""

    requires = {"features", "train_attribute"}
    defaults = {"uniform_over_groups": True}  # or aligning the attribute values would align the classes

    def __init__(self, train, *, strength: float = 1.0):
        super().__init__(train)
        self.strength = strength

    def objective(self, out, batch):
        by_value = [out.features[batch.z == z] for z in batch.z.unique()]
        pairs = list(combinations([rows for rows in by_value if len(rows) > 1], 2))
        penalty = sum(distance(one, other) for one, other in pairs) / max(len(pairs), 1)
        return self.loss(out.logits, batch) + self.strength * penalty


def distance(one, other):
    return (one.mean(0) - other.mean(0)).square().mean() + (one.T.cov() - other.T.cov()).square().mean()
