"""What counterfactual augmentation asks of a dataset."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.kinds import InputKind


class Example(NamedTuple):
    """A raw training example: its row number `id`, its text or image `x`, and the codes of its label and attribute.

    `y` and `z` are None where the reader may not see them. An edit makes a new one.

    Example:
        Example(example.id, example.x.lower(), example.y, example.z)
    """

    id: int
    x: Any
    y: int | None
    z: int | None


class Editor(Protocol):
    """Draws X(target) given X=x and Z=assumed, or returns None where it has no rewrite.

    An editor may also have `ignores_assumed = True`; `context_of(x)`, where the input gives its
    context away; `outcomes(x, assumed=, target=)`, which lists all that it can return, or
    `every_outcome()`, which does so for all inputs at once; and a `digest` of the data it was built from.
    One that leaves traces, such as seams, sets `edits_own_context = True`. A row is then compared with its
    counterfactuals only after it has gone through the editor too, with its own context as the target.
    """

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any: ...


class ContextModel(Protocol):
    """P(Z | x, y), or P(Z | x) where `example.y` is None."""

    def __call__(self, example: Example) -> np.ndarray: ...


def edits_own_context(editor: Editor | None) -> bool:
    return getattr(editor, "edits_own_context", False)


def checked_edit(
    editor: Editor, x: Any, assumed: int, target: int, rng: np.random.Generator, kind: InputKind, where: str
) -> Any:
    """Calls an editor that may be the user's own code. `where` names the row in a refusal."""
    try:
        edited = editor(x, assumed=assumed, target=target, rng=rng)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The editor failed on {where} ({type(error).__name__}: {error}). "
            "It is called as editor(x, assumed=int, target=int, rng=Generator)."
        ) from None
    if edited is not None and not kind.holds(edited):
        raise UserError(f"The editor turned a {type(x).__name__} into a {type(edited).__name__} on {where}.")
    return edited


def draw(probabilities: Any, rng: np.random.Generator) -> int:
    """An index drawn with these weights. Several times quicker than `rng.choice`."""
    weights = list(probabilities)
    remaining = rng.random() * sum(weights)
    for index, weight in enumerate(weights):
        remaining -= weight
        if remaining < 0:
            return index
    return int(np.argmax(weights))


def outcomes_of(editor: Editor, inputs: Iterable[Any], n_contexts: int) -> Iterator[Any]:
    """Every counterfactual of the inputs, if the editor can list them; otherwise none."""
    if hasattr(editor, "every_outcome"):
        yield from editor.every_outcome()
    elif hasattr(editor, "outcomes"):
        assumptions = range(1 if getattr(editor, "ignores_assumed", False) else n_contexts)
        for x in inputs:
            for assumed, target in product(assumptions, range(n_contexts)):
                yield from editor.outcomes(x, assumed=assumed, target=target)
