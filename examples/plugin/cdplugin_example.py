"""A dataset, an algorithm and a metric in a package of their own."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from cdplugin import Algorithm, AttributeDataset, Batch, Predictions, TrainingSummary


def set_volume(x: str, *, assumed: int, target: int, rng: np.random.Generator) -> str:
    return x.rstrip("!") + "!" * target


class Shouted(AttributeDataset):
    """Praise or complaint. In training, most praise ends in an exclamation mark."""

    defaults = {"model": "bag_of_words"}

    def __init__(self, *, n: int = 2000, correlation: float = 0.9) -> None:
        rng = np.random.default_rng(0)
        splits = rng.choice(["train", "val", "test"], n, p=[0.6, 0.2, 0.2])
        y = rng.integers(2, size=n)
        z = np.where(rng.random(n) < np.where(splits == "train", correlation, 0.5), y, 1 - y)
        words = np.array(["poor", "fine"])[np.where(rng.random(n) < 0.8, y, 1 - y)]
        texts = [f"a {word} kettle" + "!" * loud for word, loud in zip(words, z, strict=True)]
        labels = np.array(["complaint", "praise"])[y]
        super().__init__(texts, labels, {"loud": z}, splits, editor=set_volume)


class Focal(Algorithm):
    """Focal loss (Lin et al., 2017): rows that are already right count for less."""

    def __init__(self, train: TrainingSummary, *, gamma: float = 2.0) -> None:
        super().__init__(train)
        self.gamma = gamma

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = F.cross_entropy(logits, batch.y, reduction="none")
        return ((1 - (-losses).exp()) ** self.gamma * losses).mean()


def positive_rate(predictions: Predictions) -> float:
    """Share of rows predicted as class 1."""
    return float((predictions.pred == 1).mean())
