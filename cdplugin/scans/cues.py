"""The cues that a scan tries, and those that the first half of the rows suggests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import sparse

from cdplugin.core.errors import listing
from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.data.words import joined, length_of, words_of
from cdplugin.scans.evidence import Counts
from cdplugin.scans.rows import ScannedRows

FEWEST_ROWS = 10
_MOST_WORDS = 50_000  # and phrases, in one column
_CLUSTER_COUNTS = (2, 4, 8)
_N_COMPONENTS = 32


class Cue(NamedTuple):
    """Something that a row has or lacks."""

    kind: Literal["word", "phrase", "length", "column", "cluster"]
    name: str
    field: str | None = None  # the column that it lies in
    options: dict[str, str] | None = None  # those of `table` that make it the attribute, if no file is needed for that
    family: str | None = None  # of the cues in one family, only the strongest is shown
    typical: tuple[int, ...] = ()  # the rows that are nearest to a cluster's centre


class Cues(NamedTuple):
    """Cues, with a sparse matrix of rows × cues that says which rows have them."""

    cues: list[Cue]
    matrix: Any

    @classmethod
    def of(cls, masks: Iterator[tuple[Cue, np.ndarray]], n_rows: int) -> "Cues":
        found = [(cue, sparse.csc_array(mask[:, None])) for cue, mask in masks if _divides(mask)]
        empty = sparse.csc_array((n_rows, 0), dtype=bool)
        return cls([cue for cue, _ in found], sparse.hstack([empty, *(column for _, column in found)], format="csc"))

    @classmethod
    def joined(cls, parts: Sequence["Cues"]) -> "Cues":
        matrix = sparse.hstack([part.matrix for part in parts], format="csc", dtype=np.float32)
        return cls([cue for part in parts for cue in part.cues], matrix)

    def rows_with(self, index: int) -> np.ndarray:
        return self.matrix[:, [index]].toarray().ravel() > 0


def text_cues(rows: ScannedRows) -> Iterator[Cues]:
    """The words, phrases and lengths of each text column."""
    for column in rows.inputs.columns:
        texts = rows.table.texts(column)
        yield _words(list(map(words_of, texts)), column, prefix=f"{column}:" if len(rows.inputs.columns) > 1 else "")
        yield Cues.of(_cuts("length", column, np.array(list(map(length_of, texts))), rows), len(rows))


def column_cues(rows: ScannedRows) -> Cues:
    cues = Cues.of((found for name in rows.other_columns for found in _of_column(name, rows)), len(rows))
    used = {cue.field for cue in cues.cues}
    if unused := [name for name in rows.other_columns if name not in used]:
        rows.notes.append(
            f"No cue is taken from {listing(unused, 5)}, where no value sets {FEWEST_ROWS} rows apart from the rest."
        )
    return cues


def cluster_cues(rows: ScannedRows, features: np.ndarray) -> Cues:
    """k-means on the leading principal components, both fitted on the suggesting rows."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    fitted = features[rows.suggesting]
    components = PCA(min(_N_COMPONENTS, *fitted.shape), random_state=0).fit(fitted).transform(features)
    n_distinct = len(np.unique(fitted, axis=0))

    def masks() -> Iterator[tuple[Cue, np.ndarray]]:
        for k in [k for k in _CLUSTER_COUNTS if k <= n_distinct]:
            distances = KMeans(k, n_init=3, random_state=0).fit(components[rows.suggesting]).transform(components)
            for cluster in range(k):
                members = distances.argmin(axis=1) == cluster
                shown = rows.suggesting[members[rows.suggesting]]
                typical = tuple(shown[np.argsort(distances[shown, cluster])[:6]].tolist())
                yield Cue("cluster", f"cluster {cluster + 1} of {k}", typical=typical), members

    return Cues.of(masks(), len(rows))


def _words(words: list[list[str]], field: str, prefix: str) -> Cues:
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(
        analyzer=lambda own: [*own, *map(" ".join, pairwise(own))],
        binary=True,
        min_df=FEWEST_ROWS,
        max_features=_MOST_WORDS,
    )
    try:
        matrix = counter.fit_transform(words)
    except ValueError:  # no word is common enough
        return Cues.of(iter([]), len(words))
    cues = []
    for spaced in counter.get_feature_names_out().tolist():
        name = joined(*spaced.split(" "))
        cues.append(Cue("phrase" if " " in spaced else "word", name, field, {"attribute_words": prefix + name}))
    return Cues(cues, matrix)


def _cuts(kind: Any, field: str, numbers: np.ndarray, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    """Above each quartile. A row without a number is above none."""
    known = numbers[rows.suggesting][np.isfinite(numbers[rows.suggesting])]
    for edge in np.unique(np.quantile(known, [0.25, 0.5, 0.75], method="lower")) if len(known) else ():
        name = f"over {edge:.0f} words" if kind == "length" else f"{field} above {edge:g}"
        yield Cue(kind, name, field, family=f"{kind} {field}"), numbers > edge


def _of_column(name: str, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    table = rows.table
    if name in table.objects and not all(isinstance(cell, str) for cell in table.objects[name]):
        return  # vectors or images
    is_empty = table.is_missing(name)
    yield Cue("column", f"{name} is empty", name), is_empty
    numbers = np.where(is_empty, np.nan, table.as_numbers(table.cells[name]))
    n_values = table.cells[name].nunique()
    if n_values > MOST_JOINT_VALUES and np.isfinite(numbers[~is_empty]).all():
        yield from _cuts("column", name, numbers, rows)
        return
    if table.cells[name].value_counts().max() < FEWEST_ROWS:  # such as ids and further texts
        return
    column = table.categories(name)
    sizes = np.bincount(column.codes)
    n_cells = len(np.unique(column.codes * len(rows.classes) + rows.y))
    if n_cells == len(sizes) and len(sizes) <= MOST_JOINT_VALUES:
        rows.notes.append(f"The column {name} gives the label away, so no row could show a model failing without it.")
        return
    is_plain = not is_empty.any() and len(sizes) <= MOST_JOINT_VALUES and not {",", "*"} & set(name)
    for code in np.flatnonzero(sizes >= FEWEST_ROWS):
        cue = Cue("column", f"{name} = {column.values[code]}", name, {"attribute": name} if is_plain else None)
        yield cue, (column.codes == code) & ~is_empty


def _divides(mask: np.ndarray) -> bool:
    return FEWEST_ROWS <= mask.sum() <= len(mask) - FEWEST_ROWS


MOST_SUGGESTED = 20
_MOST_CONSIDERED = 200
_LEAST_Z = 2.0
_ALIKE = 0.6  # the absolute correlation of two cues' rows from which they are one
_CLEARLY_STRONGER = 1.1


@dataclass
class Suggestion:
    """A cue, the class that it points to, and the cues that were merged into it."""

    index: int
    cue: Cue
    tied_class: int
    rows: np.ndarray  # whether each row has it
    alike: list[Cue] = field(default_factory=list)


def suggestions(cues: Cues, counts: Counts) -> list[Suggestion]:
    ties = counts.ties()
    tied_class, kept = ties.argmax(axis=1), list[Suggestion]()
    strength = np.where(ties.max(axis=1) > _LEAST_Z, counts.leanings(tied_class), 0)
    of_word = {(cue.field, cue.name): i for i, cue in enumerate(cues.cues) if cue.kind == "word"}

    def adds_nothing(index: int) -> bool:
        """True of a phrase that is no stronger than one of its words."""
        cue = cues.cues[index]
        words = [of_word.get((cue.field, word)) for word in words_of(cue.name)] if cue.kind == "phrase" else []
        alike = [word for word in words if word is not None and tied_class[word] == tied_class[index]]
        return any(strength[index] < _CLEARLY_STRONGER * strength[word] for word in alike)

    ranked = [
        i for i in np.argsort(-strength, kind="stable").tolist() if strength[i] > _LEAST_Z and not adds_nothing(i)
    ]
    for index in ranked[:_MOST_CONSIDERED]:
        new = Suggestion(index, cues.cues[index], int(tied_class[index]), cues.rows_with(index))
        position = next((i for i, old in enumerate(kept) if _are_alike(old, new)), None)
        if position is None:
            kept += [new] if len(kept) < MOST_SUGGESTED else []
        elif kept[position].cue.kind == "cluster" and new.cue.kind == "column":  # a name says more than examples
            new.alike, kept[position] = [kept[position].cue, *kept[position].alike], new
        else:
            kept[position].alike.append(new.cue)
    return kept


def _are_alike(one: Suggestion, other: Suggestion) -> bool:
    if one.cue.family is not None and one.cue.family == other.cue.family:
        return True
    a, b, both = one.rows.mean(), other.rows.mean(), (one.rows & other.rows).mean()
    return bool((both - a * b) ** 2 >= _ALIKE**2 * a * (1 - a) * b * (1 - b))


def widen_to_whole_phrase(one: Suggestion, rows: ScannedRows) -> None:
    """Makes "from my" into "sent from my phone", if the same rows have that and its ends were merged into the cue."""
    cue = one.cue
    if cue.kind not in ("word", "phrase") or cue.field is None or cue.options is None:
        return
    unspaced = [other for other in one.alike if other.kind in ("word", "phrase") and " " not in other.name]
    merged = {other.name for other in unspaced if other.field == cue.field}
    if not merged:
        return
    texts = list(map(_spaced, rows.table.cells[cue.field][one.rows].tolist()))
    words, own = min(texts, key=len).split(), words_of(cue.name)
    starts = [i for i in range(len(words)) if words[i : i + len(own)] == own]
    name = max((_shared_phrase(words, start, start + len(own), texts, merged) for start in starts), key=len)
    if name != cue.name:
        column = cue.options["attribute_words"].removesuffix(cue.name)
        one.cue = cue._replace(kind="phrase", name=name, options={"attribute_words": column + name})
        one.alike = [other for other in one.alike if _spaced(other.name) not in _spaced(name)]


def _spaced(text: str) -> str:
    return f" {' '.join(words_of(text))} "


def _shared_phrase(words: list[str], start: int, end: int, texts: list[str], merged: set[str]) -> str:
    """The longest stretch of `words` around start:end that all `texts` have, and whose new ends are `merged`.

    In a script without spaces, an end may be a pair of characters.
    """

    def is_shared(first: int, last: int) -> bool:
        phrase = f" {' '.join(words[first:last])} "
        return all(phrase in text for text in texts)

    for first in reversed(range(start)):
        if not is_shared(first, end):
            break
        if merged & {words[first], joined(*words[first : first + 2])}:
            start = first
    for last in range(end + 1, len(words) + 1):
        if not is_shared(start, last):
            break
        if merged & {words[last - 1], joined(*words[last - 2 : last])}:
            end = last
    return joined(*words[start:end])
