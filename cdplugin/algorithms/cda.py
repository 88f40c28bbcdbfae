"""Guess and Full counterfactual data augmentation (Mouli, Zhou and Ribeiro, 2022).

At each visit a row is replaced by one counterfactual: X(target) given X=x and Z=assumed, with the
target drawn uniformly. The two methods differ only in the context that they assume.
"""

import logging
from math import ceil
from typing import Any

import numpy as np

from cdplugin.algorithms.arguments import TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.causal.contexts import likely, most_likely, posteriors
from cdplugin.causal.protocols import Example, draw
from cdplugin.core.choices import Contexts, ContextSource
from cdplugin.core.errors import UserError
from cdplugin.core.options import Probability

_TRIAL_ROWS = 5000  # the trial pass is bounded, since a user's editor may be slow
_NOTABLE_ASSOCIATION = 0.1
log = logging.getLogger(__name__)


class _Augmentation(Algorithm):
    """What Guess and Full share. Each says in `assume` which context it takes a row to be in."""

    requires = frozenset({"train_attribute", "editor"})

    def __init__(
        self, train: TrainingSummary, source: ContextSource, condition_on_label: bool, keep_original: float
    ) -> None:
        super().__init__(train)
        assert train.editor is not None
        if not np.allclose(train.weight, 1):
            raise UserError(
                "A group-balanced sampler changes which contexts are likely, and would reverse the bias. "
                "Run counterfactual augmentation with --train_loader standard --uniform_over_groups false."
            )
        self.editor, self.keep_original, self.n_contexts = train.editor, keep_original, len(train.rows.z.values)
        name, posterior = posteriors(
            source, train.context_model, train.editor, train.rows, train.examples(), condition_on_label
        )
        self._assumptions = train.by_id(self.assume(posterior))
        self._log_ambiguity(name, posterior, condition_on_label)
        self._log_trial(train, is_exact=name == "exact")

    def assume(self, posterior: np.ndarray) -> np.ndarray:
        """Turns each row's posterior into the distribution that its assumed context is drawn from."""
        raise NotImplementedError

    def augment(self, example: Example, rng: np.random.Generator) -> Example:
        if self.keep_original and rng.random() < self.keep_original:
            return example
        assumed, target = self._draw_contexts(example, rng)
        x = self.editor(example.x, assumed=assumed, target=target, rng=rng)
        return example if x is None else Example(example.id, x, example.y, target)

    def _draw_contexts(self, example: Example, rng: np.random.Generator) -> tuple[int, int]:
        target = int(rng.random() * self.n_contexts)
        return draw(self._assumptions[example.id].tolist(), rng), target

    def _log_ambiguity(self, source: str, posterior: np.ndarray, condition_on_label: bool) -> None:
        doubt = 1 - posterior.max(axis=1)
        log.info(
            "Contexts (%s, given %s): %.1f%% of rows are ambiguous; the best guess is wrong for %.1f%%.",
            source,
            "x and y" if condition_on_label else "x",
            100 * (doubt > 0.01).mean(),
            100 * doubt.mean(),
        )
        if getattr(self.editor, "ignores_assumed", False):
            log.info("Guess and Full coincide here: this editor does not use the assumed context.")
        elif doubt.max() < 1e-9:
            log.info("Guess and Full coincide here: no row's context is in doubt.")

    def _log_trial(self, train: TrainingSummary, is_exact: bool) -> None:
        """An unchanged input keeps its context, unless an exact model says that it belongs to both."""
        rng, after = np.random.default_rng(0), np.zeros_like(train.rows.counts())
        n_asked = n_kept = 0
        for example in train.examples(step=ceil(len(train.id) / _TRIAL_ROWS)):
            assumed, target = self._draw_contexts(example, rng)
            x = self.editor(example.x, assumed=assumed, target=target, rng=rng)
            wants_change = target not in (assumed, example.z)
            is_kept = x is None or (wants_change and not is_exact and _are_equal(x, example.x))
            if wants_change or is_kept:
                n_asked += 1
            if is_kept:
                n_kept += 1
            after[example.y, example.z if is_kept else target] += 1
        log.info("In a trial pass, %d of the %d rows that needed a rewrite had none, and were kept.", n_kept, n_asked)
        if n_kept and _cramers_v(after) > max(_NOTABLE_ASSOCIATION, 2 / np.sqrt(after.sum())):
            log.warning(
                "Missing rewrites leave label and attribute correlated: Cramér's V is %.2f after "
                "augmentation and %.2f before. Add rewrites, or use PriorCorrectedERM.",
                _cramers_v(after),
                _cramers_v(train.rows.counts()),
            )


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


def _are_equal(one: Any, other: Any) -> bool:
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other


def _cramers_v(counts: np.ndarray) -> float:
    from scipy.stats.contingency import association

    counts = counts[counts.sum(axis=1) > 0][:, counts.sum(axis=0) > 0]
    return float(association(counts, method="cramer")) if min(counts.shape) > 1 else 0.0
