"""What an editor is, and the one list of a row's edits that runs and audits test."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.kinds import TEXT, InputKind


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


ContextModel = Callable[[Example], np.ndarray]  # P(Z | x, y), or P(Z | x) where `example.y` is None
EditorLike = Callable[..., Any]  # an `Editor`, or a user's function that is called like one


class Editor:
    """Puts an input into another context. A new one defines `outcomes`, and gets an entry in `EDITORS`."""

    inputs: InputKind = TEXT
    argument = ""  # what follows a colon in its name, such as FILE
    n_contexts = 2  # its own, between which it edits where no attribute names them
    digest = ""  # of the data that it was built from
    follows_attribute = False  # its contexts were made for the attribute's values
    ignores_assumed = False
    ignores_target = False  # every other context gets the same rewrites
    has_variants = False  # a flip test tries each of its `outcomes`, and not one draw
    reveals_context = False  # it defines `context_of`
    edits_own_context = False  # it leaves traces, such as seams, so edits are compared with one into the own context
    reads_attribute_labels = False  # those of other rows
    keeps_attribute = False  # its contexts are never the attribute's values, and every row starts in the first
    may_change_label = False  # the true one, so that a flip need not be a fault

    @classmethod
    def build(cls, argument: str, z: Column | None) -> "Editor":
        """The editor that its name stands for. Without an attribute `z`, it has its own contexts."""
        if z is not None and len(z.values) > cls.n_contexts:
            raise UserError(
                f"This editor needs at most {cls.n_contexts} attribute values, but the data has {listing(z.values)}."
            )
        return cls()

    @property
    def name(self) -> str:
        """For a report, where the user gave the editor itself and no name."""
        return type(self).__name__

    def outcomes(self, x: Any, *, assumed: int, target: int) -> list[Any]:
        """All that X(target) may be, given X=x and Z=assumed. It is empty where the editor has no sure rewrite."""
        raise NotImplementedError

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any:
        """Draws one of the outcomes, or returns None."""
        outcomes = self.outcomes(x, assumed=assumed, target=target)
        if len(outcomes) > 1:
            return outcomes[rng.integers(len(outcomes))]
        return outcomes[0] if outcomes else None

    def every_outcome(self, inputs: Iterable[Any], n_contexts: int) -> Iterator[Any]:
        """The counterfactuals that training may meet, as far as they can be listed."""
        assumptions = range(1 if self.ignores_assumed else n_contexts)
        for x in inputs:
            for assumed, target in product(assumptions, range(n_contexts)):
                yield from self.outcomes(x, assumed=assumed, target=target)

    def context_of(self, x: Any) -> int | None:
        """The context that the input gives away, if it does."""
        return None

    def input_of(self, row: int, get_input: Callable[[int], Any]) -> Any:
        """The row's input, in the form that this editor takes."""
        return get_input(row)

    def changes_attribute(self, z: Column, examples: Iterable[tuple[Any, int]]) -> bool:
        """Whether an edit moves a row to the target's value of `z`. `examples` are inputs with their codes.

        A built-in editor can be given with any attribute, as gender with topic.
        """
        if not self.reveals_context:
            return True
        told = ((self.context_of(x), code) for x, code in examples)
        return {context == code for context, code in told if context is not None} == {True}


class OneOutcomeEditor(Editor):
    """An editor whose rewrite depends on the input and the target alone. A new one defines `edit`."""

    ignores_assumed = True

    def edit(self, x: Any, target: int) -> Any:
        raise NotImplementedError

    def outcomes(self, x: Any, *, assumed: int, target: int) -> list[Any]:
        edited = self.edit(x, target)
        return [] if edited is None else [edited]


class _UsersEditor(Editor):
    """A function, or a callable object that may have some of an editor's members."""

    follows_attribute = True

    def __init__(self, given: Any) -> None:
        self._given, self.reveals_context = given, hasattr(given, "context_of")
        for member in ("digest", "ignores_assumed", "edits_own_context", "context_of", "outcomes"):
            if hasattr(given, member):
                setattr(self, member, getattr(given, member))

    @property
    def name(self) -> str:
        return getattr(self._given, "__name__", type(self._given).__name__)

    def __call__(self, x: Any, *, assumed: int, target: int, rng: np.random.Generator) -> Any:
        return self._given(x, assumed=assumed, target=target, rng=rng)

    def every_outcome(self, inputs: Iterable[Any], n_contexts: int) -> Iterator[Any]:
        return super().every_outcome(inputs if hasattr(self._given, "outcomes") else (), n_contexts)


def as_editor(given: object) -> Editor:
    if not callable(given):
        raise UserError(f"editor must be an editor's name or a function, not {given!r}.")
    return given if isinstance(given, Editor) else _UsersEditor(given)


class Edit(NamedTuple):
    """`x` is a row's input in the context `target`, and `key` identifies its content."""

    target: int
    x: Any
    key: bytes


class Edits(NamedTuple):
    """A row's `edits`, of which there are none where the editor has no sure rewrite."""

    base: Any  # what they are compared with: the row's own input, unless the editor leaves traces
    edits: list[Edit]
    changed: dict[bytes, Any]  # the distinct ones that differ from `base`, by their key

    @property
    def variants(self) -> list[Any]:
        return list(self.changed.values())


def edits_of(
    editor: Editor,
    get_input: Callable[[int], Any],
    row: int,
    z: Column | None,
    kind: InputKind,
    where: str,
    tries_all: bool = True,
) -> Edits:
    """A row in every other context. Without `z`, it is taken for each of the editor's own contexts in turn.

    `where` names the row in a refusal. Without `tries_all`, an editor that has variants draws one of them.
    """
    x, lists = editor.input_of(row, get_input), tries_all and editor.has_variants and not kind.is_in_files
    if editor.keeps_attribute:
        moves = [(0, target) for target in range(1, editor.n_contexts)]
    elif z is None:
        moves = list(permutations(range(editor.n_contexts), 2)) or [(0, 0)]  # a table of rewrites may name one target
    else:
        own = int(z.codes[row])
        moves = [(own, target) for target in range(len(z.values)) if editor.edits_own_context or target != own]
    edits = []
    for assumed, target in moves[:1] if lists and editor.ignores_target else moves:
        if lists:
            outcomes = list(dict.fromkeys(editor.outcomes(x, assumed=assumed, target=target)))
        else:
            outcomes = [checked_edit(editor, x, row, assumed, target, kind, where)]
        edits += [Edit(target, new, kind.key(new)) for new in outcomes if new is not None]
    if z is not None and editor.edits_own_context:
        x = next((edit.x for edit in edits if edit.target == own), None)
        edits = edits if len(edits) > 1 else []
    if x is None or not edits:
        return Edits(x, edits, {})
    unchanged = kind.key(x)
    return Edits(x, edits, {edit.key: edit.x for edit in edits if edit.key != unchanged})


def checked_edit(editor: Editor, x: Any, row: int, assumed: int, target: int, kind: InputKind, where: str) -> Any:
    """A row's edit for a flip test, which is the same draw every time. The editor may be a user's code."""
    try:
        edited = editor(x, assumed=assumed, target=target, rng=np.random.default_rng([row, target]))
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


def digest_of(content: object) -> str:
    """Stored runs' fingerprints hold it, so the content's order and types must stay as they are."""
    return hashlib.sha256(ascii(content).encode()).hexdigest()


def draw(probabilities: Iterable[float], rng: np.random.Generator) -> int:
    """An index drawn with these weights. Several times quicker than `rng.choice`."""
    weights = list(probabilities)
    remaining = rng.random() * sum(weights)
    for index, weight in enumerate(weights):
        remaining -= weight
        if remaining < 0:
            return index
    return int(np.argmax(weights))
