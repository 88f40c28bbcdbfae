"""Matches a model's classes to a table's labels, by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cdplugin.audits.rows import AuditedRows
from cdplugin.core.errors import UserError
from cdplugin.core.rows import Column
from cdplugin.data.recoding import is_at_least
from cdplugin.predictors.answers import Answers, are_distributions
from cdplugin.predictors.classes import (
    are_zero_and_one,
    check_direction,
    check_overlap,
    matched,
    positive_code,
    with_both_classes,
    with_predicted,
)
from cdplugin.predictors.user_models import UserModel


class Classes:
    """Reads a model's outputs in the table's own words. It refuses a model whose known classes do not fit."""

    def __init__(self, model: UserModel, rows: AuditedRows, positive: Any, threshold: float | None) -> None:
        self._model, self._rows, self._threshold = model, rows, threshold
        self._positive = None if positive is None else str(positive)
        self._labels = () if rows.labels is None else rows.labels.values
        self._names: dict[str, str] = {}  # the table's word for each of the model's
        self._presumed: str | None = None  # the class of a lone probability, if nothing said which it is
        if model.classes is not None:
            self._learn(model.classes)
            if not set(self._labels) <= set(self._names.values()):
                raise model.mismatch(model.classes, self._labels)

    def answers(self, outputs: Sequence[Any]) -> Answers:
        labels, probabilities = self._model.answers(outputs, self._binary)
        own = sorted({*labels, *(() if probabilities is None else probabilities.columns)})
        self._learn(own)
        names = self._names
        if self._labels and self._model.classes is None:
            check_overlap([names[name] for name in own], self._labels, self._model.mismatch(own, self._labels))
        if probabilities is not None:  # label_map may merge classes
            probabilities = probabilities.rename(columns=names).T.groupby(level=0, sort=False).sum().T
        answers = Answers([names[label] for label in labels], probabilities)
        return answers if self._threshold is None else self._cut(answers, self._threshold)

    def scored(self, answers: Answers, numbers: list[int]) -> tuple[Column, np.ndarray | None, np.ndarray]:
        """The labels with all classes, and the probabilities and predictions of the rows in that order."""
        assert self._rows.labels is not None
        scores = answers.probabilities
        others = [*answers.labels, *([] if scores is None else scores)]
        labels, predicted = with_predicted(self._rows.labels, [answers.labels[n] for n in numbers], others)
        if scores is not None and self._presumed in self._labels:
            code = self._labels.index(self._presumed)
            check_direction(
                scores[self._presumed].to_numpy()[numbers], labels, code, not are_zero_and_one(self._labels)
            )
        # A model that names only its best classes may never have named the rest, so its calibration is unknown.
        if scores is None or set(scores) != set(labels.values) or not are_distributions(scores.to_numpy()):
            return labels, None, predicted
        return labels, scores[list(labels.values)].to_numpy()[numbers], predicted

    def _learn(self, own: Sequence[str]) -> None:
        """A name that is no label may be one from before label_map."""
        if self._names.keys() >= set(own):
            return
        label_map = self._rows.label_map
        known = [*self._labels, *(label_map.classes if label_map else ())]
        self._names = matched([*self._names, *own], known, self._model.name)
        if label_map is not None:
            classes = matched(label_map.classes, known, "label_map")
            for name, found in self._names.items():
                if found not in known:
                    self._names[name] = classes.get(label_map.class_of(name), found)

    def _binary(self) -> tuple[str, ...]:
        """The two classes that a lone probability is about, the positive one last."""
        names = self._model.classes or self._labels
        if len(names) == 1 and self._rows.labels is not None:
            if self._positive is None and not are_zero_and_one(names):
                return "0", "1"
            names = with_both_classes(self._rows.labels, self._positive).values
        if len(names) != 2:
            return ("0", "1") if self._positive is None else (f"not {self._positive}", self._positive)
        code = 1 if self._model.classes and self._positive is None else positive_code(names, self._positive)
        if self._model.classes is None and self._positive is None:
            self._presumed = names[code]
        return names[1 - code], names[code]

    def _cut(self, answers: Answers, threshold: float) -> Answers:
        scores = answers.probabilities
        if scores is None or scores.shape[1] != 2:
            if self._rows.cut:
                return answers
            raise UserError("threshold does nothing here: it cuts the probability of one of two classes, or shares.")
        names = list(self._labels) if set(self._labels) == set(scores) else sorted(scores, key=str.casefold)
        code = positive_code(names, self._positive)
        is_positive = is_at_least(scores[names[code]].to_numpy(), threshold)
        return Answers([names[code if one else 1 - code] for one in is_positive], scores)
