"""Guess and Full counterfactual data augmentation (Mouli, Zhou and Ribeiro, 2022).

At each visit a row is replaced by one counterfactual: X(target) given X=x and Z=assumed, with the
target drawn uniformly. The two methods differ only in the context that they assume.
"""

import numpy as np

from cdplugin.algorithms.base import TrainingSummary
from cdplugin.algorithms.counterfactuals import Counterfactuals
from cdplugin.causal.contexts import likely, most_likely
from cdplugin.core.errors import UserError
from cdplugin.core.options import Contexts, ContextSource, Probability
from cdplugin.editors.base import Example


class _Augmentation(Counterfactuals):
    """What Guess and Full share: a visit sees one counterfactual in place of the row."""

    def __init__(
        self, train: TrainingSummary, source: ContextSource, condition_on_label: bool, keep_original: float
    ) -> None:
        super().__init__(train, source, condition_on_label)
        self.keep_original = keep_original

    def augment(self, example: Example, rng: np.random.Generator) -> Example:
        if self.keep_original and rng.random() < self.keep_original:
            return example
        assumed, target = self.draw_contexts(example, rng)
        x = self.editor(example.x, assumed=assumed, target=target, rng=rng)
        return example if x is None else Example(example.id, x, example.y, target)


class GuessCDA(_Augmentation):
    """Counterfactuals that assume the most likely context."""

    def __init__(
        self,
        train: TrainingSummary,
        *,
        condition_on_label: bool = False,
        keep_original: Probability = 0.0,
        context_model: ContextSource = "auto",
    ) -> None:
        super().__init__(train, context_model, condition_on_label, keep_original)

    def assume(self, posterior: np.ndarray) -> np.ndarray:
        return most_likely(posterior)


class FullCDA(_Augmentation):
    """Counterfactuals that assume a context drawn from the posterior, or any likely one."""

    def __init__(
        self,
        train: TrainingSummary,
        *,
        contexts: Contexts = "sample",
        threshold: Probability = 0.01,
        condition_on_label: bool = True,
        keep_original: Probability = 0.0,
        context_model: ContextSource = "auto",
    ) -> None:
        if contexts == "sample" and threshold != 0.01:
            raise UserError("threshold applies only with contexts=likely. Add that, or drop it.")
        self._threshold = threshold if contexts == "likely" else None
        super().__init__(train, context_model, condition_on_label, keep_original)

    def assume(self, posterior: np.ndarray) -> np.ndarray:
        return posterior if self._threshold is None else likely(posterior, self._threshold)
