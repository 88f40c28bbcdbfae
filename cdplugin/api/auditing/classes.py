"""Matches a model's classes to a table's labels, by name."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from cdplugin.api.auditing.rows import AuditedRows
from cdplugin.api.auditing.scoring import among, are_spelt_otherwise, with_both_classes
from cdplugin.api.model_answers import Answers, are_distributions
from cdplugin.api.user_models import UserModel
from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.files.recoding import is_at_least
from cdplugin.files.records import class_name, value_key
from cdplugin.files.tables import code_of

log = logging.getLogger(__name__)


class Classes:
    """Reads a model's outputs in the table's own words. It refuses a model whose known classes do not fit."""

    def __init__(self, model: UserModel, rows: AuditedRows, positive: Any, threshold: float | None) -> None:
        self._model, self._rows, self._threshold = model, rows, threshold
        self._positive = None if positive is None else str(positive)
        self._labels = () if rows.labels is None else rows.labels.values
        known = (*self._labels, *(rows.label_map.classes if rows.label_map else ()))
        self._by_key = {value_key(class_name(name)): name for name in reversed(known)}
        if model.classes is not None:
            self._require_every_label(model.classes)

    def answers(self, outputs: Sequence[Any]) -> Answers:
        labels, probabilities = self._model.answers(outputs, self._binary())
        own = sorted({*labels, *(() if probabilities is None else probabilities.columns)})
        names = {name: self._in_tables_words(name) for name in own}
        if self._labels and self._model.classes is None:
            new = set(names.values()) - set(self._labels)
            if new and are_spelt_otherwise(len(self._labels), len(set(names.values()) - new), len(new)):
                raise self._model.mismatch(own, self._labels)
        if probabilities is not None:  # label_map may merge classes
            probabilities = probabilities.rename(columns=names).T.groupby(level=0, sort=False).sum().T
        answers = Answers([names[label] for label in labels], probabilities)
        return answers if self._threshold is None else self._cut(answers, self._threshold)

    def scored(self, answers: Answers, numbers: list[int]) -> tuple[Column, np.ndarray | None, np.ndarray]:
        """The labels with all classes, and the probabilities and predictions of the rows in that order."""
        assert self._rows.labels is not None
        scores = answers.probabilities
        labels = among(self._rows.labels, list(dict.fromkeys([*answers.labels, *([] if scores is None else scores)])))
        code = {name: i for i, name in enumerate(labels.values)}
        predicted = np.array([code[answers.labels[number]] for number in numbers])
        if len(self._labels) > 1 and len(unlabelled := np.unique(predicted[predicted >= len(self._labels)])):
            log.warning(
                "Predicted but never a label, so always wrong: %s.", listing([labels.values[k] for k in unlabelled])
            )
        # A model that names only its best classes may never have named the rest, so its calibration is unknown.
        if scores is None or set(scores) != set(labels.values) or not are_distributions(scores.to_numpy()):
            return labels, None, predicted
        return labels, scores[list(labels.values)].to_numpy()[numbers], predicted

    def _in_tables_words(self, name: str) -> str:
        if (key := value_key(class_name(name))) in self._by_key:
            return self._by_key[key]
        mapped = self._rows.label_map.class_of(name) if self._rows.label_map else ""
        return self._by_key.setdefault(value_key(class_name(mapped or name)), name)

    def _require_every_label(self, classes: Sequence[str]) -> None:
        if not set(self._labels) <= set(map(self._in_tables_words, classes)):
            raise self._model.mismatch(classes, self._labels)

    def _binary(self) -> tuple[str, ...]:
        """The two classes that a lone probability is about, the positive one last."""
        names = self._model.classes or self._labels
        if len(names) == 1 and self._rows.labels is not None:
            if self._positive is None and value_key(names[0]) not in ("0", "1"):
                return "0", "1"
            names = with_both_classes(self._rows.labels, self._positive).values
        if len(names) != 2:
            return ("0", "1") if self._positive is None else (f"not {self._positive}", self._positive)
        is_first = self._positive is not None and code_of(self._positive, names, "positive label") == 0
        return tuple(reversed(names) if is_first else names)

    def _cut(self, answers: Answers, threshold: float) -> Answers:
        scores = answers.probabilities
        if scores is None or scores.shape[1] != 2:
            if self._rows.cut:
                return answers
            raise UserError("threshold does nothing here: it cuts the probability of one of two classes, or shares.")
        names = sorted(scores, key=str.casefold)
        code = 1 if self._positive is None else code_of(self._positive, names, "positive label")
        is_positive = is_at_least(scores[names[code]].to_numpy(), threshold)
        return Answers([names[code if one else 1 - code] for one in is_positive], scores)
