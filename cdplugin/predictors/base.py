"""What a predictor is, and what it answers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError
from cdplugin.data.examples import Examples, Inputs
from cdplugin.data.kinds import FEATURES, InputKind, kind_of
from cdplugin.data.spellings import class_name
from cdplugin.data.tables import Table

ROUNDING = 0.02  # by which a row of probabilities may miss a sum of 1


class Answers(NamedTuple):
    """What a predictor says of some inputs, in its own words. Without `labels`, the highest score wins."""

    labels: pd.Categorical | None = None
    scores: pd.DataFrame | pd.Series | None = None  # by class, or a lone probability whose name may tell its class
    are_labels_final: bool = False  # so that no threshold on the scores replaces them

    def take(self, rows: np.ndarray) -> "Answers":
        labels, scores = self.labels, self.scores
        return self._replace(
            labels=None if labels is None else labels[rows], scores=None if scores is None else scores.iloc[rows]
        )


class Predictor:
    """A new kind sets `name` and `classes`, defines `takes` and `predict_proba`, and gets an entry in `PREDICTORS`."""

    name: str
    classes: Sequence[object] | None = None  # None where only its answers tell them
    inputs: Inputs | None = None  # the columns that it reads, if it knows them
    has_header = True  # one that knows its columns by their numbers expects files without
    flags: Mapping[str, object] = {}  # those with which run_expt.py trains a model like it

    def __init__(self, given: Any) -> None:
        """`given` is what the user gave as the model."""
        self.name = str(given)

    @staticmethod
    def takes(given: object) -> bool:
        """Whether what the user gave as the model is of this kind."""
        raise NotImplementedError

    def predict_proba(self, inputs: Iterable[Any]) -> np.ndarray:
        """Inputs × classes. The inputs are texts, pairs of them or PIL images, and may be too many to hold at once."""
        raise NotImplementedError

    @cached_property
    def class_names(self) -> list[str]:
        return list(map(class_name, self.classes or ()))

    def expect(self, kind: InputKind) -> None:
        """Gets ready for inputs of this kind, or refuses them."""
        if self.inputs is None and kind is FEATURES:
            raise UserError("For features, the model must be a finished run, which knows how it scaled them.")
        if self.inputs is not None and self.inputs.kind is not kind:
            raise UserError(f"{self.name} reads {self.inputs.kind.name}, but the file's inputs are {kind.name}.")

    def identity(self) -> str | None:
        """What tells a model that lies in files from any other. One that is code has none."""
        return None

    def for_rows(self, table: Callable[[], Table | None]) -> Self:
        """One that is about to be asked about the rows of this table, which is known once their inputs are read."""
        return self

    def answers(self, inputs: Iterable[Any]) -> Answers:
        """One for each input. The model is asked once about each, however often it comes."""
        number_of: dict[bytes, int] = {}
        numbers = []

        def distinct() -> Iterator[Any]:
            for x in inputs:
                n_known = len(number_of)
                numbers.append(number_of.setdefault(kind_of(x).key(x), n_known))
                if len(number_of) > n_known:
                    yield x

        return self.ask(distinct()).take(np.array(numbers, np.int64))

    def ask(self, inputs: Iterator[Any]) -> Answers:
        """A kind that may give something other than probabilities defines this instead of `predict_proba`."""
        return Answers(scores=pd.DataFrame(self.predict_proba(inputs), columns=self.class_names))

    def unseen(self, examples: Examples) -> Examples:
        """Without the rows that it knows it was trained on, where it errs too rarely."""
        return examples

    def warn_if_trained_on(self, data: object) -> None:
        """For a caller that keeps to its own choice of rows."""


def are_distributions(matrix: np.ndarray) -> bool:
    """Whether each row holds the probabilities of two or more classes, and of all that there are."""
    if matrix.ndim != 2 or matrix.shape[1] < 2:
        return False
    return bool((matrix >= 0).all() and (np.abs(matrix.sum(axis=1) - 1) <= ROUNDING).all())
