"""How likely each context is for a row: by an exact model, by columns of votes, or by a learned probe."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.core.options import ContextSource
from cdplugin.core.rows import Rows
from cdplugin.data.kinds import kind_of
from cdplugin.editors.base import ContextModel, Editor, Example


class ColumnContexts:
    """Probabilities or votes for each row, from people or a model that did not see the label.

    Given a label they are multiplied by P(y|z), which is exact when they were judged from the part
    of the input that the context shapes.
    """

    def __init__(self, votes: np.ndarray, train_counts: np.ndarray) -> None:
        self._votes = votes / votes.sum(axis=1, keepdims=True)
        smoothed = train_counts + 0.5
        self._label_given_context = smoothed / smoothed.sum(axis=0)
        self.digest = hashlib.sha256(self._votes.round(9).tobytes()).hexdigest()

    def __call__(self, example: Example) -> np.ndarray:
        weights = self._votes[example.id]
        if example.y is not None:
            weights = weights * self._label_given_context[example.y]
        return weights / weights.sum()


def most_likely(posterior: np.ndarray) -> np.ndarray:
    """All weight on the argmax. Ties, up to rounding, go to the lowest index."""
    return np.eye(posterior.shape[1])[posterior.round(12).argmax(axis=1)]


def likely(posterior: np.ndarray, threshold: float) -> np.ndarray:
    """Equal weight on every context above the threshold, and always on the most likely."""
    chosen = np.maximum(posterior > threshold, most_likely(posterior))
    return chosen / chosen.sum(axis=1, keepdims=True)


def posteriors(
    source: ContextSource,
    own: ContextModel | None,
    editor: Editor | None,
    rows: Rows,
    examples: Iterable[Example],
    condition_on_label: bool,
) -> tuple[str, np.ndarray]:
    """The source used, and P(Z | x) or P(Z | x, y) for each training row. `own` is the dataset's model."""
    one_hot = np.eye(n_contexts := len(rows.z.values))
    if source == "recorded":
        return source, one_hot[rows.z.codes]
    available: dict[str, ContextModel] = {}
    if own is not None:
        available["columns" if isinstance(own, ColumnContexts) else "exact"] = own
    if editor is not None and editor.reveals_context:  # where an input gives nothing away, any context will do
        available.setdefault("exact", lambda example: one_hot[editor.context_of(example.x) or 0])
    name = next(iter(available), "learned") if source == "auto" else source
    if name == "learned":
        return name, learned_posteriors((example.x for example in examples), rows, condition_on_label)
    if name not in available:
        raise UserError(
            f"This dataset has no context_model={name}. Use {', '.join([*available, 'learned'])} or recorded; "
            "a table names its columns of votes with contexts=A,B."
        )
    hidden = (e._replace(y=e.y if condition_on_label else None, z=None) for e in examples)
    table = np.array([available[name](example) for example in hidden], dtype=float)
    if table.shape != (len(rows), n_contexts) or not (table >= 0).all() or not np.allclose(table.sum(axis=1), 1):
        raise UserError(f"The context model must return {n_contexts} probabilities that sum to 1 for each row.")
    return name, table


def learned_posteriors(inputs: Iterable[Any], rows: Rows, condition_on_label: bool) -> np.ndarray:
    """Cross-fitted logistic regression on words or coarse pixels, calibrated by one temperature."""
    from scipy import sparse
    from scipy.special import softmax

    from cdplugin.causal.crossfit import CrossFit
    from cdplugin.causal.temperature import fit_temperature

    stream = iter(inputs)
    first = next(stream)
    features = kind_of(first).coarse_features(chain([first], stream))
    if condition_on_label:
        features = sparse.hstack([features, sparse.csr_matrix(np.eye(len(rows.classes)))[rows.y]], format="csr")
    logits = CrossFit(features, rows.z.codes, len(rows.z.values), rows.id, np.ones(len(rows))).held_out
    return softmax(logits / fit_temperature(logits, rows.z.codes), axis=1)
