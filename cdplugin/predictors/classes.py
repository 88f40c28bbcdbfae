"""Which label a predicted class is. Columns, matrices and models are all matched here, by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.records import class_name, tidy, value_key
from cdplugin.data.spellings import check_spellings, may_be_different_codes
from cdplugin.data.tables import code_of

log = logging.getLogger(__name__)


def matched(names: Sequence[str], labels: Sequence[str], source: str) -> dict[str, str]:
    """Each of `source`'s names as the labels spell it. One that is no label keeps its first spelling."""
    own = {name: tidy(class_name(name)) for name in names}
    check_spellings("class", list(dict.fromkeys(own.values())), lambda _: source)
    label_of = {value_key(class_name(label)): label for label in reversed(labels)}
    doubts = [
        (name, label_of[key])
        for name in own.values()
        if (key := value_key(name)) in label_of and may_be_different_codes(name, label_of[key], label_of)
    ]
    if doubts:
        _settle(*doubts[0], list(own.values()), labels, source)
    return {name: label_of.setdefault(value_key(spelling), name) for name, spelling in own.items()}


def _settle(name: str, label: str, names: list[str], labels: Sequence[str], source: str) -> None:
    """A program that drops zeros or changes case does so throughout. A name that stands out may be another code."""
    if not set(names).isdisjoint(labels) and not all(one == value_key(one) for one in names):
        raise UserError(
            f"{source} has {name!r}, which is ambiguous: it may be the label {label!r}, or another code. If they are "
            f"one, spell them alike. If they are two, rename one, as in {name + '_2'!r}."
        )
    log.warning("%s spells the labels in its own way, so its %r is taken for %r.", source, name, label)


def check_overlap(names: Sequence[str], labels: Sequence[str], mismatch: UserError) -> None:
    """`names` are matched already. Where many are no label, the two are not about the same classes."""
    n_new = len(set(names) - set(labels))
    n_alike = len(set(names)) - n_new
    # In a test suite with one label, every mistake is a value that is never a label.
    if n_new and (not n_alike if len(labels) == 1 else n_new >= n_alike or n_new > len(labels)):
        raise mismatch


def with_predicted(labels: Column, predicted: Sequence[str], others: Sequence[str] = ()) -> tuple[Column, np.ndarray]:
    """The labels with every class that is predicted or among `others`, and the predictions' codes. All are matched."""
    new = [name for name in dict.fromkeys(predicted) if name not in set(labels.values)]
    if new and len(labels.values) > 1:
        log.warning("Predicted but never a label, so always wrong: %s.", listing(new))
    code = {name: i for i, name in enumerate(dict.fromkeys([*labels.values, *new, *others]))}
    return replace(labels, values=tuple(code)), np.array([code[name] for name in predicted])


def with_both_classes(labels: Column, positive: Any) -> Column:
    """A score is about two classes, even where every row has the same label."""
    if len(labels.values) > 1:
        return labels
    (only,) = labels.values
    if value_key(only) in ("0", "1"):
        values = (only, "1") if value_key(only) == "0" else ("0", only)
    elif positive is None:
        raise UserError(f"Every label is {only!r}. Say which label the score is the probability of, with --positive.")
    else:
        values = (f"not {only}", only) if value_key(str(positive)) == value_key(only) else (only, str(positive))
    return replace(labels, values=values, codes=np.full_like(labels.codes, values.index(only)))


def positive_code(classes: Sequence[str], positive: Any) -> int:
    """Which of two classes a lone probability is about. By default it is the last, if scikit-learn agrees."""
    if positive is not None:
        return code_of(str(positive), classes, "positive label")
    if sorted(classes) != sorted(classes, key=str.casefold):
        raise UserError(
            f"A lone probability is ambiguous here: {max(classes, key=str.casefold)!r} sorts last, but in scikit-learn "
            f"{max(classes)!r} does. Say whose it is with --positive, or give each class's probability by name."
        )
    return 1


def check_direction(scores: np.ndarray, labels: Column, code: int, may_refuse: bool) -> None:
    """For scores that are only presumed to be those of class `code`. Another class's would turn every figure round."""
    is_own = labels.codes == code
    if is_own.all() or not is_own.any() or scores[is_own].mean() >= scores[~is_own].mean() - 1e-9:
        return
    other = repr(labels.values[1 - code]) if len(labels.values) == 2 else "another class"
    doubt = f"The score is read as the probability of {labels.values[code]!r}, yet is lower on those rows."
    if may_refuse and np.corrcoef(scores, is_own)[0, 1] * len(scores) ** 0.5 < -3:  # too far for chance
        raise UserError(
            f"{doubt} So it is ambiguous, and may be that of {other}. Say whose it is: with --positive for one score, "
            "or with pd.DataFrame(scores, columns=model.classes_) for several."
        )
    log.warning("%s If it is that of %s, say so with --positive.", doubt, other)


def are_zero_and_one(classes: Sequence[str]) -> bool:
    """For these, everyone means the same by a lone score."""
    return set(map(value_key, classes)) <= {"0", "1"}
