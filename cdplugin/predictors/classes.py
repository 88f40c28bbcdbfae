"""The one way in which a predictor's classes are matched to a table's labels: by name, and never by position."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cdplugin.core.errors import UserError, listing
from cdplugin.core.labels import class_type
from cdplugin.core.rows import Column
from cdplugin.data.recoding import LabelMap, is_at_least
from cdplugin.data.spec import BY_POSITION
from cdplugin.data.spellings import check_spellings, class_name, code_of, may_be_different_codes, tidy, value_key
from cdplugin.predictors.base import Predictor, are_distributions

NO_LABELS = Column.without_rows("y", ())
_SMALLEST_SCORE = 1e-15
_SCORE_WORDS = """
base p pr prob probs proba probability probabilities score scores pred predicted prediction predict conf confidence
likelihood class label model y is of
"""
_OF_ANY_SCORE = frozenset(_SCORE_WORDS.split())
_NEGATIONS = frozenset(["no", "non", "not"])
_TRUTH = {"0": "false", "1": "true"}
_SHORTEST_SURE = 3  # letters. The 0 of score_0 may number a model, and the a of score_a too.

log = logging.getLogger(__name__)


class Matched(NamedTuple):
    """Answers in the table's words. The values of `labels` go on with the classes that only the predictor names."""

    labels: Column
    pred: np.ndarray  # codes of those values
    probabilities: np.ndarray | None  # inputs × those values, with NaN for one that has no score
    is_cut: bool  # whether the threshold made the predictions

    def between(self, start: int, end: int) -> "Matched":
        scores = None if self.probabilities is None else self.probabilities[start:end]
        return self._replace(pred=self.pred[start:end], probabilities=scores)

    @property
    def logits(self) -> np.ndarray | None:
        """A model that names only its best classes may never have named the rest, and then has none."""
        if self.probabilities is None or not are_distributions(self.probabilities):
            return None
        return np.log(self.probabilities.clip(_SMALLEST_SCORE))


def matched_answers(
    predictor: Predictor,
    inputs: Iterable[Any],
    labels: Column = NO_LABELS,
    label_map: str | dict[object, object] | None = None,
    positive: str | None = None,
    threshold: float | None = None,
    may_lack_a_label: bool = False,
) -> Matched:
    """Asks the predictor about `inputs`, of which the first are the rows that have these `labels`."""
    word_for = {name: name for name in predictor.class_names}
    if word_for and labels.values:
        word_for = _labels_words(predictor.class_names, labels.values, label_map, predictor.name)
        words = set(word_for.values())
        if not (words >= set(labels.values) or (may_lack_a_label and _are_of_one_task(words, labels.values))):
            raise _mismatch(predictor.name, predictor.class_names, labels.values)
    pred, scores, are_labels_final = predictor.answers(inputs)

    both = None
    if isinstance(scores, pd.Series):
        if word_for:  # the model names its classes, and the score is that of the last
            labels = replace(labels, values=tuple(dict.fromkeys([*labels.values, *word_for.values()])))
            positive = positive or word_for[predictor.class_names[-1]]
        labels, both, positive = of_lone_score(scores, labels, positive)
        scores = None
    own = [*(() if pred is None else pred.categories), *(() if scores is None else scores)]
    if not word_for.keys() >= set(own):  # some classes show only in the answers
        word_for = _labels_words([*word_for, *own], labels.values, label_map, predictor.name)
        if not _are_of_one_task(set(word_for.values()), labels.values):
            raise _mismatch(predictor.name, sorted(word_for), labels.values)
    if scores is not None:
        pred, scores = _renamed(_best(scores) if pred is None else pred, word_for), _merged(scores, word_for)
    else:
        pred, scores = _best(both) if pred is None else _renamed(pred, word_for), both

    is_cut = False
    if positive is not None and scores is not None and scores.shape[1] > 1:
        _positive_code(list(scores), positive)  # it must be a class, though only a threshold may need it
    if threshold is not None and scores is not None and scores.shape[1] == 2 and not are_labels_final:
        pred, is_cut = _cut(scores, labels.values, positive, threshold), True
    classes = tuple(dict.fromkeys([*labels.values, *pred.categories, *(() if scores is None else scores)]))
    foreign = sorted(set(pred[: len(labels.codes)].unique()) - set(labels.values))
    if foreign and len(labels.values) > 1:
        log.warning("Predicted but never a label, so always wrong: %s.", listing(foreign))
    codes = pred.set_categories(classes).codes.astype(np.int64)
    probabilities = None if scores is None else scores.reindex(columns=classes).to_numpy()
    return Matched(replace(labels, values=classes), codes, probabilities, is_cut)


def _best(scores: pd.DataFrame) -> pd.Categorical:
    return pd.Categorical.from_codes(scores.to_numpy().argmax(axis=1), scores.columns)


def _renamed(pred: pd.Categorical, word_for: dict[str, str]) -> pd.Categorical:
    return pd.Categorical([word_for[name] for name in pred.categories])[pred.codes]


def _merged(scores: pd.DataFrame, word_for: dict[str, str]) -> pd.DataFrame:
    """label_map may make one class of several."""
    return scores.rename(columns=word_for).T.groupby(level=0, sort=False).sum().T


def _cut(scores: pd.DataFrame, labels: Sequence[str], positive: str | None, threshold: float) -> pd.Categorical:
    pair = labels if set(labels) == set(scores) else sorted(scores, key=str.casefold)
    code = _positive_code(pair, positive)
    is_positive = is_at_least(scores[pair[code]].to_numpy(), threshold)
    return pd.Categorical.from_codes(np.where(is_positive, code, 1 - code), pair)


def _labels_words(
    names: Sequence[str], labels: Sequence[str], label_map: str | dict[object, object] | None, source: str
) -> dict[str, str]:
    """As `spelt_as_labels`, where the names may also be those from before `label_map`."""
    if label_map is None:
        return spelt_as_labels(names, labels, source)
    mapping = LabelMap(label_map)
    known = [*labels, *mapping.classes]
    words, new = spelt_as_labels(names, known, source), spelt_as_labels(mapping.classes, known, "label_map")
    mapped = {name: new[found] for name in names if (found := mapping.class_of(name))}
    # Under 1-2:0,4-5:1 a 1 may be on either scale, which only the other names tell.
    as_new = {name: word for name, word in words.items() if word in known}
    is_old_scale = as_new.keys() < mapped.keys()
    return words | mapped if is_old_scale else words | mapped | as_new


def spelt_as_labels(names: Sequence[str], labels: Sequence[str], source: str) -> dict[str, str]:
    """Each of `source`'s names as the labels spell it. One that is no label keeps its first spelling."""
    own = {name: tidy(class_name(name)) for name in names}
    spellings = list(dict.fromkeys(own.values()))
    check_spellings("class", spellings, lambda _: source)
    label_of = {value_key(class_name(label)): label for label in reversed(labels)}
    for name in spellings:
        if (label := label_of.get(value_key(name))) and may_be_different_codes(name, label, label_of):
            # A program that drops zeros or changes case does so throughout. A name that stands out may be another code.
            if not set(spellings).isdisjoint(labels) and not all(one == value_key(one) for one in spellings):
                raise UserError(
                    f"{source} has {name!r}, which is ambiguous: it may be the label {label!r}, or another code. If "
                    f"they are one, spell them alike. If they are two, rename one, as in {name + '_2'!r}."
                )
            log.warning("%s spells the labels in its own way, so its %r is taken for %r.", source, name, label)
            break
    return {name: label_of.setdefault(value_key(spelling), name) for name, spelling in own.items()}


def _are_of_one_task(names: set[str], labels: Sequence[str]) -> bool:
    """False where many names are no label. In a test suite with one label, though, every mistake is such a name."""
    n_alike, n_new = len(names & set(labels)), len(names - set(labels))
    return n_alike >= len(labels) if len(labels) < 2 else n_new < n_alike and n_new <= len(labels)


def _mismatch(source: str, names: Sequence[str], labels: Sequence[str]) -> UserError:
    example = ",".join(f"{label}:NAME" for label in labels[:5]) + (",..." if len(labels) > 5 else "")
    return UserError(
        f"{source} predicts {listing(names, 5)}, but the labels are {listing(labels, 5)}. Spell them alike, or give "
        f"the labels those names, as in --label_map {example}. A column of probabilities is given as --score, and "
        "a function may return a dict from each class to its probability."
    )


def of_lone_score(scores: pd.Series, labels: Column, positive: str | None) -> tuple[Column, pd.DataFrame, str]:
    """The labels with both classes, the probability of each, and the class that the score is about."""
    name, values = str(scores.name), scores.to_numpy()
    labels = _with_both_classes(labels, class_named(name, labels.values) if positive is None else positive)
    if len(labels.values) > 2:
        raise UserError(
            f"One score describes two classes, but the labels are {listing(labels.values)}. Give the predicted labels."
        )
    code, is_sure = _whose_score(name, labels.values, positive)
    if not is_sure:
        # With the classes 0 and 1, everyone means the same by a plain score.
        is_usual = tuple(map(value_key, labels.values)) == ("0", "1") and not _telling_words(name.removesuffix("1"))
        check_direction(values[: len(labels.codes)], labels, code, may_refuse=not (is_usual and code == 1))
    both = np.column_stack([1 - values, values] if code == 1 else [values, 1 - values])
    return labels, pd.DataFrame(both, columns=labels.values), labels.values[code]


def _with_both_classes(labels: Column, positive: str | None) -> Column:
    """A score is about two classes, even where the rows have one label or none."""
    if len(labels.values) > 1:
        return labels
    only = labels.values[0] if labels.values else positive or "1"
    if value_key(only) in ("0", "1"):
        values = (only, "1") if value_key(only) == "0" else ("0", only)
    elif positive is None:
        raise UserError(f"Every label is {only!r}. Say which label the score is the probability of, with --positive.")
    else:
        values = (f"not {only}", only) if value_key(positive) == value_key(only) else (only, positive)
    return replace(labels, values=values, codes=np.full_like(labels.codes, values.index(only)))


def _positive_code(classes: Sequence[str], positive: str | None) -> int:
    """Of two classes. By default it is the last, if scikit-learn agrees."""
    if positive is not None:
        return code_of(positive, classes, "positive label")
    if sorted(classes) != sorted(classes, key=str.casefold):
        raise UserError(
            f"A lone probability is ambiguous here: {max(classes, key=str.casefold)!r} sorts last, but in scikit-learn "
            f"{max(classes)!r} does. Give each class's probability by name, or tell an audit with --positive."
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
            f"{doubt} So it is ambiguous, and may be that of {other}. Give each class's probability by name, as in "
            "pd.DataFrame(scores, columns=model.classes_), or in an audit say whose it is with --positive."
        )
    log.warning("%s If it is that of %s, say so with --positive.", doubt, other)


def _whose_score(column: str, classes: Sequence[str], positive: str | None) -> tuple[int, bool]:
    """The code of its class, and whether the user or its name leaves no doubt. A hint at the other gets a question."""
    named = class_named(column, classes)
    is_sure = named is not None and len(named) >= _SHORTEST_SURE
    if positive is not None:
        code = _positive_code(classes, positive)
        if is_sure and named != classes[code]:
            raise UserError(
                f"--positive says that the score is the probability of {classes[code]!r}, but its name, {column!r}, "
                f"says {named!r}. Drop --positive, or rename the column."
            )
        return code, True
    if named is not None:
        return classes.index(named), is_sure
    words = _telling_words(column)
    hinted = [any(_hints_at(word, name) for word in words) for name in classes]
    if hinted[0] or words == ["0"] or (hinted[1] and not _NEGATIONS.isdisjoint(words)):
        raise UserError(
            f"The score {column!r} is ambiguous: it may be the probability of {classes[0]!r} or of {classes[1]!r}. "
            "Say which with --positive."
        )
    return _positive_code(classes, None), False


def classes_of_scores(columns: Sequence[str], classes: Sequence[str]) -> list[str | None]:
    """The class of each column of a base's scores. A bare matrix has scikit-learn's order, if a run's is that."""
    if not all(name.startswith(BY_POSITION) for name in columns):
        return [class_named(name, classes) for name in columns]
    is_in_order = class_type(classes) != "text" or list(classes) == sorted(classes)
    return list(classes) if is_in_order and len(columns) == len(classes) else [None] * len(columns)


def class_named(column: str, classes: Sequence[str]) -> str | None:
    """The class in a name that says nothing else, as p_ham, P(ham), hamScore and proba_0 do."""
    words, found = _words(column), set()
    for name in classes:
        for own in map(_words, {name, value_key(name), _TRUTH.get(value_key(name), name)}):
            rests = (words[:i] + words[i + len(own) :] for i in range(len(words)) if words[i : i + len(own)] == own)
            if own and any(_OF_ANY_SCORE.issuperset(rest) for rest in rests):
                found.add(name)
    return found.pop() if len(found) == 1 else None


def _telling_words(column: str) -> list[str]:
    return [word for word in _words(column) if word not in _OF_ANY_SCORE]


def _hints_at(word: str, name: str) -> bool:
    """As neg does at negative, and toxicity at toxic. The toxic of non-toxic is no hint of that class."""
    own = _words(name)
    if len(own) > 1 and own[0] in _NEGATIONS:
        own = own[:1]
    return any(
        min(len(word), len(one)) >= _SHORTEST_SURE and (one.startswith(word) or word.startswith(one)) for one in own
    )


def _words(name: str) -> list[str]:
    """A sign stays with its number or letter, so that -1 is not 1 and A+ is not A."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[^\W_])-(?=[^\W_])", " ", name)
    return [word for word in re.split(r"[\s_:=()\[\]]+|(?<!\d)\.", spaced.casefold()) if word]
