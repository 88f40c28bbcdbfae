"""Labels and predictions that an audit is given, as one table."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.files.arrays import as_array, named_columns, one_column
from cdplugin.files.layouts import Part, is_several_files, parts_of
from cdplugin.files.recoding import with_class_names
from cdplugin.files.records import cell_text, value_key
from cdplugin.files.source import Reading
from cdplugin.files.tables import Table, split_names

log = logging.getLogger(__name__)


class Audited(NamedTuple):
    """`roles` names the table's column for each of label, score, pred and pair that was given."""

    table: Table
    roles: dict[str, str]
    attributes: list[str]
    positive: Any
    probabilities: np.ndarray | None = None  # in place of a score, for more than two classes
    classes: list[str] = []  # those of a matrix of scores, in its order


def audited_parts(data: Any) -> list[Part]:
    parts = parts_of(data)
    if len(splits := {part.split for part in parts}) > 1:
        log.warning("These files hold the splits %s, which are scored together.", listing(sorted(map(str, splits))))
    return parts


def from_columns(data: Any, roles: Mapping[str, Any], attribute: Any, positive: Any, reading: Reading) -> Audited:
    first = attribute[0] if isinstance(attribute, list | tuple) and attribute else attribute
    for role, name in (roles if first is None else {**roles, "attribute": first}).items():
        if not isinstance(name, str | int):
            raise UserError(f"With data, {role} must name one of its columns. Without data, all may be arrays.")
    columns, patterns = {role: str(name) for role, name in roles.items()}, _names(attribute)
    parts = audited_parts(data)
    table = Table.of_parts(parts, [*columns.values(), *patterns], reading=reading)
    if _uses_class_names(data, table, columns, positive):
        named, classes = dict(table.class_names), table.class_names.get(columns["label"], ())
        if classes and "pred" in columns:
            named.setdefault(columns["pred"], classes)
        if str(positive).isdecimal() and str(positive) not in classes and int(positive) < len(classes):
            positive = classes[int(positive)]
        table = with_class_names(table, named)
    return Audited(table, columns, table.expand(patterns), positive)


def from_arrays(roles: Mapping[str, Any], attribute: Any, positive: Any) -> Audited:
    arrays, probabilities, classes = dict(roles), None, []
    if "score" in arrays and (matrix := as_array(arrays["score"])).shape[1:] not in ((), (1,)):
        probabilities, classes = _probabilities(matrix), _classes_of(arrays["score"], arrays["label"])
        if len(classes) == 2:
            is_first = positive is not None and value_key(str(positive)) == value_key(classes[0])
            arrays["score"] = probabilities[:, 0 if is_first else 1]
            probabilities, positive = None, classes[1] if positive is None else positive
        else:
            arrays["score"] = probabilities.max(axis=1)  # so that a row without scores is found
    attributes = {} if attribute is None else named_columns("z", attribute)
    table = Table.of_arrays(attributes | {f"<{role}>": values for role, values in arrays.items()})
    return Audited(table, {role: f"<{role}>" for role in arrays}, list(attributes), positive, probabilities, classes)


def _names(attribute: Any) -> list[str]:
    if attribute is None:
        return []
    return split_names(list(map(str, attribute)) if isinstance(attribute, list | tuple) else str(attribute))


def _uses_class_names(data: Any, table: Table, roles: Mapping[str, str], positive: Any) -> bool:
    """Programs look a single file's groups up by their numbers, so those stay unless a class is named."""
    if not isinstance(data, str | Path) or is_several_files(str(data)):
        return True
    spoken = [str(positive), *(table.cells[roles["pred"]].unique() if "pred" in roles else ())]
    names = {value_key(name) for name in table.class_names.get(roles["label"], ()) if not name.isdecimal()}
    return not names.isdisjoint(map(value_key, spoken))


def _probabilities(matrix: np.ndarray) -> np.ndarray:
    try:
        numbers = matrix.astype(np.float64)
    except (TypeError, ValueError):
        raise UserError("The scores must be numbers.") from None
    if numbers.ndim != 2 or (numbers < 0).any() or (np.abs(numbers.sum(axis=1) - 1) > 0.02).any():
        raise UserError("A matrix of scores must have a row of probabilities for each label, as predict_proba gives.")
    return numbers


def _classes_of(score: Any, label: Any) -> list[str]:
    """The names of a DataFrame's columns, or else the labels in scikit-learn's order."""
    n_classes = as_array(score).shape[1]
    distinct = {value for value in one_column("label", label) if cell_text(value)}
    keys = {value_key(cell_text(value)) for value in distinct}
    candidates = [list(map(str, range(n_classes)))]
    if len(distinct) == n_classes and len({isinstance(value, str) for value in distinct}) == 1:
        candidates.insert(0, list(map(cell_text, sorted(distinct))))
    if isinstance(score, pd.DataFrame) and not isinstance(score.columns, pd.RangeIndex):
        candidates.insert(0, list(map(cell_text, score.columns)))
    for classes in candidates:
        if keys <= set(map(value_key, classes)):
            return classes
    raise UserError(
        f"There are {n_classes} columns of scores for {len(keys)} labels. Say which is which, with "
        "pd.DataFrame(scores, columns=model.classes_)."
    )
