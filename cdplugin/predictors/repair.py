"""The base of a repair: a model that the user has already, or its scores, as logits of the run's classes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.examples import Inputs
from cdplugin.data.features import values_in
from cdplugin.data.kinds import FEATURES
from cdplugin.data.tables import UNTYPED, Table
from cdplugin.predictors.base import Answers, Predictor, are_distributions
from cdplugin.predictors.classes import matched_answers
from cdplugin.predictors.function import Function
from cdplugin.predictors.run import Run
from cdplugin.runs.record import Repair

_EMPTY = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None", "<NA>", "#N/A")
Opener = Callable[[Any], Predictor]  # from what a user gives as a model


class Base:
    """`model` is what the user gave, or None for columns of scores. `inputs` and `classes` are the run's."""

    def __init__(
        self, facts: Repair, model: object, inputs: Inputs, classes: Sequence[str], label_map: Any, opener: Opener
    ) -> None:
        self.facts, self._inputs, self._label_map = facts, inputs, label_map
        self._labels = Column.without_rows("y", classes)
        self.predictor = None if facts["kind"] == "scores" else _predictor(model, inputs, opener)

    @property
    def reads_table(self) -> bool:
        return self.predictor is None or self._inputs.kind is FEATURES or bool(self.facts["columns"])

    @classmethod
    def of_run(cls, run: Run, given: object, opener: Opener) -> "Base":
        """A run names its base, but what a file names is never imported."""
        facts, label_map = run.record.repair, run.config.dataset_kwargs.get("label_map")
        assert facts is not None
        if facts["kind"] == "scores" and given is not None:
            raise UserError(f"{run.name} reads its base's scores from {listing(facts['columns'])}. Drop base.")
        if given is None and (facts["kind"] == "code" or (facts["kind"] == "folder" and Function.takes(facts["name"]))):
            raise UserError(
                f"{run.name} repairs {facts['name']}, which is your own code and is not kept with the run. Give it "
                "again, as load_run(FOLDER, base=model), or to predict and monitor as --base FILE.py:NAME."
            )
        base = cls(facts, facts["name"] if given is None else given, run.inputs, run.class_names, label_map, opener)
        if base.predictor and facts["identity"] not in (None, base.predictor.identity()):
            raise UserError(f"{run.name} repairs another model than {given or facts['name']} now is. Repair it again.")
        return base

    def logits_of(self, inputs: Iterable[Any], table: Table | None) -> np.ndarray:
        return self.as_logits(self.probabilities_of(inputs, table))

    def as_logits(self, probabilities: np.ndarray) -> np.ndarray:
        return log_softmax(np.log(probabilities.clip(self.facts["floor"])), axis=1)

    def probabilities_of(self, inputs: Iterable[Any], table: Table | None, labels: Column | None = None) -> np.ndarray:
        """`table` has the inputs' rows, if `reads_table`. `labels` let a score that is turned round be found."""
        classes, predictor = self._labels.values, self.predictor
        if predictor is None:
            assert table is not None
            return _scores_in(table, self.facts, classes)
        if table is not None and isinstance(predictor, OfColumns):
            inputs = predictor.rows_of(table, self._inputs, self.facts["numbers"])
        elif table is not None and predictor.inputs and predictor.inputs.kind is FEATURES:
            inputs = predictor.inputs.cells(table)
        found = matched_answers(predictor.for_rows(lambda: table), inputs, labels or self._labels, self._label_map)
        scores = found.probabilities
        if scores is not None and scores.shape[1] == 2:  # it may have named only the class that won in all these rows
            scores = np.where(np.isnan(scores), 1 - scores[:, ::-1], scores)
        if scores is None or not are_distributions(scores):
            raise UserError(
                f"{predictor.name} gives no probability for each class, and a repair is made from those. Give a model "
                "with predict_proba, or a function that returns them."
            )
        return scores[:, : len(classes)]


class OfColumns(Function):
    """A model of a table's columns is given them as the user has them, and not as a run tidies and scales them."""

    argument = "a matrix, or a DataFrame if it names its columns or some hold words"

    def __init__(self, given: Any) -> None:
        super().__init__(given)
        self.own_columns = list(map(str, getattr(self.owner, "feature_names_in_", ())))

    def expect(self, kind: object) -> None:
        pass

    def rows_of(self, table: Table, inputs: Inputs, numbers: Sequence[str]) -> range:
        """What to ask about. `numbers` are further columns whose texts are read as such."""
        encoded = inputs.encoding.columns if inputs.encoding else ()
        numeric = {column["name"]: column for column in encoded if column["kind"] in ("number", "vector")}
        if not self.own_columns and len(numeric) == len(encoded):
            self._rows: Any = np.hstack([values_in(table, column) for column in encoded])
            return range(len(table))
        cells = {}
        for name in self.own_columns or inputs.columns:
            own = table.untouched[name].reset_index(drop=True)
            if own.name != UNTYPED:
                cells[name] = own
            elif name in numeric:
                values = values_in(table, numeric[name])
                cells[name] = pd.Series(values[:, 0] if numeric[name]["kind"] == "number" else list(values))
            else:  # as pandas reads a file
                cells[name] = pd.Series(table.numbers_or_nan(name)) if name in numbers else own.mask(own.isin(_EMPTY))
        self._rows = pd.DataFrame(cells).iloc
        return range(len(table))

    def answers(self, inputs: Iterable[Any]) -> Answers:
        return self.ask(iter(inputs))

    def _argument(self, inputs: list[Any]) -> Any:
        return self._rows[inputs]


def _predictor(model: object, inputs: Inputs, opener: Opener) -> Predictor:
    predictor = opener(model)
    if isinstance(predictor, Function):
        if inputs.kind is FEATURES or hasattr(predictor.owner, "feature_names_in_"):
            predictor = OfColumns(model)
        predictor.is_a_base = True
    predictor.expect(inputs.kind)
    return predictor


def _scores_in(table: Table, facts: Repair, classes: Sequence[str]) -> np.ndarray:
    scores = np.column_stack([table.numbers(name) for name in facts["columns"]])
    if len(odd := np.argwhere((scores < 0) | (scores > 1))):
        raise UserError(f"{table.where(odd[0, 0])}: the base's score {scores[*odd[0]]:g} is not a probability.")
    if scores.shape[1] == 1:
        return np.hstack([1 - scores, scores] if facts["classes"] == [classes[1]] else [scores, 1 - scores])
    if not are_distributions(scores):
        raise UserError(f"The scores in {listing(facts['columns'])} do not add up to 1 in every row.")
    return scores[:, list(map(facts["classes"].index, classes))]
