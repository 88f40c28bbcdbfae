"""Labels and predictions that an audit is given, as one table."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column
from cdplugin.data.arrays import as_array, named_columns, one_column
from cdplugin.data.examples import column_names, text_columns
from cdplugin.data.formats.source import Reading
from cdplugin.data.layouts import Part, parts_of
from cdplugin.data.recoding import with_class_names
from cdplugin.data.records import cell_text, value_key
from cdplugin.data.tables import Table
from cdplugin.predictors.classes import matched, positive_code

_SCORE_WORDS = """
p pr prob probs proba probability probabilities score scores pred predicted prediction predict conf confidence
likelihood class label model y is of
"""
_OF_ANY_SCORE = frozenset(_SCORE_WORDS.split())
_NEGATIONS = frozenset(["no", "non", "not"])
_TRUTH = {"0": "false", "1": "true"}
_SHORTEST_SURE = 3  # letters. The 0 of score_0 may number a model, and the a of score_a too.


class Whose(NamedTuple):
    """The class that a score is about, and whether the user or the name has left no doubt of it."""

    code: int
    is_sure: bool


def whose_score(column: str, classes: Sequence[str], positive: Any) -> Whose:
    """Of two classes. A name that hints at the other class than the one presumed gets a question."""
    named = class_named(column, classes)
    is_sure = named is not None and len(named) >= _SHORTEST_SURE
    if positive is not None:
        code = positive_code(classes, positive)
        if is_sure and named != classes[code]:
            raise UserError(
                f"--positive says that the score is the probability of {classes[code]!r}, but its name, {column!r}, "
                f"says {named!r}. Drop --positive, or rename the column."
            )
        return Whose(code, True)
    if named is not None:
        return Whose(classes.index(named), is_sure)
    words = _telling_words(column)
    hinted = [any(_hints_at(word, name) for word in words) for name in classes]
    if hinted[0] or words == ["0"] or (hinted[1] and not _NEGATIONS.isdisjoint(words)):
        raise UserError(
            f"The score {column!r} is ambiguous: it may be the probability of {classes[0]!r} or of {classes[1]!r}. "
            "Say which with --positive."
        )
    return Whose(positive_code(classes, None), False)


def class_named(column: str, classes: Sequence[str]) -> str | None:
    """The class in a name that says nothing else, as p_ham, P(ham), hamScore and proba_0 do."""
    words, found = _words(column), []
    for name in classes:
        for own in map(_words, {name, value_key(name), _TRUTH.get(value_key(name), name)}):
            rests = (words[:i] + words[i + len(own) :] for i in range(len(words)) if words[i : i + len(own)] == own)
            if own and any(_OF_ANY_SCORE.issuperset(rest) for rest in rests):
                found.append(name)
                break
    return found[0] if len(found) == 1 else None


def says_nothing(column: str) -> bool:
    return not _telling_words(column)


def _telling_words(column: str) -> list[str]:
    return [word for word in _words(column) if word not in _OF_ANY_SCORE]


def _hints_at(word: str, name: str) -> bool:
    """As neg does at negative, and toxicity at toxic. The toxic of non-toxic is no hint of that class."""
    own = _words(name)
    if own and own[0] in _NEGATIONS and len(own) > 1:
        own = own[:1]
    return any(
        min(len(word), len(one)) >= _SHORTEST_SURE and (one.startswith(word) or word.startswith(one)) for one in own
    )


def _words(name: str) -> list[str]:
    """A sign stays with its number or letter, so that -1 is not 1 and A+ is not A."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[^\W_])-(?=[^\W_])", " ", name)
    return [word for word in re.split(r"[\s_:=()\[\]]+|(?<!\d)\.", spaced.casefold()) if word]


_NAME_THE_COLUMNS = "Say which is which, with pd.DataFrame(scores, columns=model.classes_)."
log = logging.getLogger(__name__)


class Matrix(NamedTuple):
    """The probabilities of all classes, for every row that was given."""

    probabilities: np.ndarray
    classes: list[str]  # those of its columns
    is_named: bool  # otherwise their order is presumed


class Audited(NamedTuple):
    """`roles` names the table's column for each of label, score, pred and pair that was given."""

    table: Table
    roles: dict[str, str]
    attributes: list[str]
    texts: list[str]
    positive: Any
    score_name: str = ""
    matrix: Matrix | None = None


def audited_parts(data: Any) -> list[Part]:
    parts = parts_of(data)
    if len(splits := {part.split for part in parts}) > 1:
        log.warning("These files hold the splits %s, which are scored together.", listing(sorted(map(str, splits))))
    return parts


def from_columns(
    data: Any, roles: Mapping[str, Any], attribute: Any, text: Any, positive: Any, reading: Reading
) -> Audited:
    several = {"attribute": attribute, "text": text}
    firsts = {role: x[0] if isinstance(x, list | tuple) and x else x for role, x in several.items() if x is not None}
    for role, name in {**roles, **firsts}.items():
        if not isinstance(name, str | int):
            raise UserError(f"With data, {role} must name one of its columns. Without data, all may be arrays.")
    columns, parts = {role: str(name) for role, name in roles.items()}, audited_parts(data)

    def names(given: Any, split: Any) -> list[str]:
        if given is None or isinstance(given, list | tuple):
            return list(map(str, given or ()))
        return split(str(given), parts[0], reading)

    patterns, texts = names(attribute, column_names), names(text, text_columns)
    table = Table.of_parts(parts, [*columns.values(), *patterns, *texts], reading=reading)
    named, classes = dict(table.class_names), table.class_names.get(columns["label"], ())
    if classes and "pred" in columns and columns["pred"] not in named and _are_codes(table, columns["pred"], classes):
        named[columns["pred"]] = classes
    if str(positive).isdecimal() and str(positive) not in classes and int(positive) < len(classes):
        positive = classes[int(positive)]
    table = with_class_names(table, named)
    return Audited(table, columns, table.expand(patterns), texts, positive, columns.get("score", ""))


def _are_codes(table: Table, column: str, classes: Sequence[str]) -> bool:
    """Classes may be named by numbers, as stars are, and then a predicted 1 may be a name or a code."""
    names, codes = list(map(value_key, classes)), list(map(str, range(len(classes))))
    given = set(map(value_key, table.cells[column][~table.is_missing(column)].unique()))
    if names != codes and given <= set(names) & set(codes):
        raise UserError(
            f"{column!r} is ambiguous: its numbers may be the names of the classes ({listing(classes, 5)}), or their "
            "codes from 0. Save it as a ClassLabel, or save the labels as plain values."
        )
    return not given <= set(names)


def from_arrays(roles: Mapping[str, Any], attribute: Any, text: Any, positive: Any) -> Audited:
    arrays, score, probabilities = dict(roles), roles.get("score"), None
    if score is not None and (given := as_array(score)).shape[1:] not in ((), (1,)):
        probabilities = _probabilities(given)
        arrays["score"] = probabilities.max(axis=1)  # so that a row without scores is found
    attributes = {} if attribute is None else named_columns("z", attribute)
    texts = {} if text is None else {f"<{name}>": cells for name, cells in named_columns("text", text).items()}
    table = Table.of_arrays(attributes | texts | {f"<{role}>": values for role, values in arrays.items()})
    audited = Audited(table, {role: f"<{role}>" for role in arrays}, list(attributes), list(texts), positive)
    names = _column_names(score)
    if probabilities is None:
        return audited._replace(score_name=names[0] if names else "")
    labelled = table.only(~table.is_missing("<label>"))
    labels = labelled.categories("<label>")
    if names is not None:
        return audited._replace(matrix=_named(probabilities, names, labels.values))
    classes = _presumed_classes(probabilities[labelled.positions], labels, one_column("label", roles["label"]))
    return audited._replace(matrix=Matrix(probabilities, classes, False))


def _probabilities(matrix: np.ndarray) -> np.ndarray:
    try:
        numbers = matrix.astype(np.float64)
    except (TypeError, ValueError):
        raise UserError("The scores must be numbers.") from None
    if numbers.ndim != 2 or (numbers < 0).any() or (np.abs(numbers.sum(axis=1) - 1) > 0.02).any():
        raise UserError("A matrix of scores must have a row of probabilities for each label, as predict_proba gives.")
    return numbers


def _column_names(score: Any) -> list[str] | None:
    """Those of pandas, or the classes that come with a run's `predict_proba`."""
    if isinstance(score, pd.DataFrame):
        return None if isinstance(score.columns, pd.RangeIndex) else list(map(cell_text, score.columns))
    if isinstance(score, pd.Series):
        return [score.name] if isinstance(score.name, str) else None
    return list(getattr(score, "class_names", None) or ()) or None


def _named(probabilities: np.ndarray, names: list[str], labels: Sequence[str]) -> Matrix:
    spelt = matched(names, labels, "The matrix of scores")
    classes = [spelt[name] if spelt[name] in labels else class_named(name, labels) or name for name in names]
    if set(labels) <= set(classes) and len(set(classes)) == len(classes):
        return Matrix(probabilities, classes, True)
    if set(labels).isdisjoint(classes) and (numbered := _numbered(len(names), labels)):  # the labels are their codes
        return Matrix(probabilities, numbered, False)
    raise UserError(
        f"The scores are those of {listing(names, 5)}, but the labels are {listing(labels, 5)}. Spell them alike."
    )


def _presumed_classes(probabilities: np.ndarray, column: Column, given: list[Any]) -> list[str]:
    """In scikit-learn's order. Where a run has another, the scores themselves must rule that out."""
    n_columns, labels = probabilities.shape[1], column.values
    if len(labels) != n_columns:
        if numbered := _numbered(n_columns, labels):
            return numbered
        raise UserError(f"There are {n_columns} columns of scores for {len(labels)} labels. {_NAME_THE_COLUMNS}")
    label_of = {value_key(label): label for label in labels}
    distinct = [value for value in set(given) if value_key(cell_text(value)) in label_of]
    in_order = sorted(distinct, key=str if any(isinstance(value, str) for value in distinct) else None)
    theirs = list(dict.fromkeys(label_of[value_key(cell_text(value))] for value in in_order))
    if theirs == list(labels):
        return theirs
    rows, their_codes = np.arange(len(probabilities)), np.array(list(map(theirs.index, labels)))[column.codes]
    votes = np.sign(np.nan_to_num(probabilities[rows, their_codes] - probabilities[rows, column.codes]))
    if votes.sum() <= 3 * np.abs(votes).sum() ** 0.5:  # a sign test
        raise UserError(
            f"The order of the scores' columns is ambiguous: a run has {listing(labels, 5)}, and scikit-learn has "
            f"{listing(theirs, 5)}. {_NAME_THE_COLUMNS}"
        )
    log.warning("The scores' columns fit scikit-learn's order, and are read so: %s.", listing(theirs, 5))
    return theirs


def _numbered(n_columns: int, labels: Sequence[str]) -> list[str] | None:
    """The columns' numbers as their classes, if every label is one."""
    classes = list(matched(list(map(str, range(n_columns))), labels, "The matrix of scores").values())
    return classes if set(labels) <= set(classes) else None
