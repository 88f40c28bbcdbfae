"""What a user's model returned, in any of the usual forms, as labels and probabilities."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError
from cdplugin.data.records import class_name

RULE = (
    "It is given a list of inputs. For each it must return a label, a probability, a row of probabilities, a dict "
    "with label and score, a list of such dicts, or a dict from each class to its probability."
)
_ROUNDING = 0.02  # by which a row of probabilities may miss a sum of 1
_NO_CHOICE = (
    "its scores are not one choice among classes, so it may give several labels at once, or a number. Wrap it in a "
    "function that returns the one probability that matters to you, or the probabilities of all its classes"
)


class Unreadable(UserError):
    """What is wrong with a model's answers, as a clause."""


class Answers(NamedTuple):
    """A class name for each input. `probabilities` has a column for each class, or is None if the model gave none."""

    labels: list[str]
    probabilities: pd.DataFrame | None


class LabelWithRow(NamedTuple):
    """From `predict` and `predict_proba`, which need not agree where a model has its own threshold."""

    label: Any
    row: Any


def are_distributions(matrix: np.ndarray) -> bool:
    """Whether each row holds the probabilities of two or more classes, and of all that there are."""
    if matrix.ndim != 2 or matrix.shape[1] < 2:
        return False
    return bool((matrix >= 0).all() and (np.abs(matrix.sum(axis=1) - 1) <= _ROUNDING).all())


def answers_in(outputs: Sequence[Any], classes: Sequence[str] | None, binary: Callable[[], Sequence[str]]) -> Answers:
    """`classes` name the places of a row. A lone probability is that of the second name that `binary` gives."""
    forms = set(map(_form_of, outputs))
    if len(forms) > 1 and forms != {"name", "number"}:
        raise Unreadable(f"its answers are of several forms ({', '.join(sorted(forms))})")
    if forms == {"number"} and not all(float(output).is_integer() for output in outputs):
        scores = np.array([float(output) for output in outputs])
        return _of_rows(np.column_stack([1 - scores, scores]), binary())
    if forms <= {"name", "number"}:
        return Answers(_names(outputs), None)
    if forms == {"row"}:
        return _of_rows(outputs, classes)
    if forms == {"label with row"}:
        labels, rows = zip(*outputs, strict=True)
        return Answers(_names(labels), _of_rows(rows, classes).probabilities)
    if forms == {"best class"} and not all("score" in output for output in outputs):
        return Answers(_names([output["label"] for output in outputs]), None)
    return _of_scores_by_class([_scores_by_class(output) for output in outputs])


def _form_of(output: Any) -> str:
    if isinstance(output, LabelWithRow):
        return "label with row"
    if isinstance(output, Mapping):
        return "best class" if "label" in output else "dict of classes"
    if isinstance(output, list | tuple) or getattr(output, "ndim", 0) > 0:
        return "list of classes" if len(output) and isinstance(output[0], Mapping) else "row"
    number = output.item() if hasattr(output, "item") else output
    return "number" if isinstance(number, Real) and not isinstance(number, bool) else "name"


def _names(labels: Sequence[Any]) -> list[str]:
    names = [class_name(label.item() if hasattr(label, "item") else label) for label in labels]
    if "" in names:
        raise Unreadable(f"{names.count('')} of its answers are empty")
    return names


def _probabilities(given: Any) -> np.ndarray:
    try:
        return np.array(given, float)
    except (TypeError, ValueError):
        raise Unreadable("its scores are not numbers, or not equally many for each input") from None


def _of_rows(rows: Any, classes: Sequence[str] | None) -> Answers:
    matrix = _probabilities(rows)
    if not are_distributions(matrix):
        raise Unreadable("its scores are not probabilities from 0 to 1 that add up to 1 over the classes")
    names = list(classes or map(str, range(matrix.shape[1])))
    if len(names) != matrix.shape[1]:
        raise Unreadable(f"it gave {matrix.shape[1]} scores for {len(names)} classes")
    return Answers([names[k] for k in matrix.argmax(axis=1)], pd.DataFrame(matrix, columns=names))


def _scores_by_class(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping) and "label" not in output:
        return dict(zip(_names(list(output)), output.values(), strict=True))
    entries = [output] if isinstance(output, Mapping) else output
    if not all(isinstance(entry, Mapping) and {"label", "score"} <= entry.keys() for entry in entries):
        raise Unreadable("a dict in its list lacks the key label or score")
    return dict(zip(_names([entry["label"] for entry in entries]), (e["score"] for e in entries), strict=True))


def _of_scores_by_class(scores: list[dict[str, Any]]) -> Answers:
    """A model may name only its best classes. Of two classes, one tells the other; of more, the rest stay unknown."""
    given = pd.DataFrame(scores)
    frame = pd.DataFrame(_probabilities(given), columns=given.columns)
    if frame.isna().all(axis=1).any() or ((frame < 0) | (frame > 1)).any(axis=None):
        raise Unreadable("its scores are not probabilities from 0 to 1")
    best, unnamed = frame.max(axis=1), 1 - frame.sum(axis=1)
    # A model that names the same classes every time has no others to hide a larger share in.
    hides_a_winner = frame.notna().all(axis=None) and (unnamed > best + 1e-6).any()
    if hides_a_winner or (unnamed < -_ROUNDING).any() or (best * frame.shape[1] < 0.1).any():
        raise Unreadable(_NO_CHOICE)
    labels = frame.idxmax(axis=1).tolist()
    if frame.shape[1] == 2 and (best >= 0.5).all():
        first, second = frame.columns
        frame = frame.fillna({first: 1 - frame[second], second: 1 - frame[first]})
    return Answers(labels, None if frame.isna().any(axis=None) else frame)
