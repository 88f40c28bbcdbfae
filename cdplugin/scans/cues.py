"""The cues that a scan tries."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer

from cdplugin.core.errors import listing
from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.data.properties import PROPERTIES, best_cut
from cdplugin.data.words import joined
from cdplugin.scans.rows import FEWEST_ROWS, ScannedRows

Matrix: TypeAlias = np.ndarray | sparse.sparray
CueKind = Literal["word", "phrase", "property", "column", "cluster"]
_MOST_WORDS = 50_000  # and phrases, in one column
_CLUSTER_COUNTS = (2, 4, 8)
_N_COMPONENTS = 32
_TYPICAL_ROWS, _ROWS_AN_END = 6, 3


class Cue(NamedTuple):
    """Something that a row has or lacks."""

    kind: CueKind
    name: str
    field: str | None = None  # the column that it lies in
    options: dict[str, str] | None = None  # those of `table` that make it the attribute, if no file is needed for that
    family: str | None = None  # of the cues in one family, only the strongest is shown
    typical: tuple[int, ...] = ()  # the rows that are nearest to a cluster's centre, or at a property's two ends


class Cues(NamedTuple):
    """Cues, with a sparse matrix of rows × cues that says which rows have them."""

    cues: list[Cue]
    matrix: sparse.csc_array

    @classmethod
    def of(cls, masks: Iterable[tuple[Cue, np.ndarray]], n_rows: int) -> "Cues":
        dividing = ((cue, mask) for cue, mask in masks if FEWEST_ROWS <= mask.sum() <= n_rows - FEWEST_ROWS)
        found = [(cue, sparse.csc_array(mask[:, None])) for cue, mask in dividing]
        empty = sparse.csc_array((n_rows, 0), dtype=bool)
        return cls([cue for cue, _ in found], sparse.hstack([empty, *(column for _, column in found)], format="csc"))

    @classmethod
    def joined(cls, parts: Sequence["Cues"]) -> "Cues":
        matrix = sparse.hstack([part.matrix for part in parts], format="csc", dtype=np.float32)
        return cls([cue for part in parts for cue in part.cues], matrix)

    def rows_with(self, index: int) -> np.ndarray:
        return self.matrix[:, [index]].toarray().ravel() > 0


def text_cues(rows: ScannedRows) -> Iterator[Cues]:
    """The words and phrases of each text column."""
    for column, words in rows.words.items():
        yield word_cues(words, column, prefix=f"{column}:" if len(rows.words) > 1 else "")


def property_cues(rows: ScannedRows) -> Cues:
    """Each property is cut where it is most tied to the label in the suggesting rows, as a run cuts it."""

    def masks() -> Iterator[tuple[Cue, np.ndarray]]:
        for option, numbers in rows.properties.items():
            (field, _, name), known = option.rpartition(":"), numbers[rows.suggesting]
            if (edge := best_cut(known, rows.y[rows.suggesting])) is not None:
                one, order = PROPERTIES[name], rows.suggesting[np.argsort(known, kind="stable")].tolist()
                title, ends = f"{name} above {edge:g}{one.unit}", (*order[:_ROWS_AN_END], *order[-_ROWS_AN_END:])
                column = field or (rows.inputs.columns[0] if len(rows.inputs.columns) == 1 else None)
                yield Cue("property", title, column, {"attribute_property": option}, typical=ends), numbers > edge

    return Cues.of(masks(), len(rows))


def column_cues(rows: ScannedRows, leaking: Collection[str]) -> Cues:
    """No row could show a model failing without a column that gives the label away."""
    names = [name for name in rows.examples.other_columns if name not in leaking]
    cues = Cues.of((found for name in names for found in _of_column(name, rows)), len(rows))
    used = {cue.field for cue in cues.cues}
    if unused := [name for name in names if name not in used]:
        rows.notes.append(
            f"No cue is taken from {listing(unused, 5)}, where no value sets {FEWEST_ROWS} rows apart from the rest."
        )
    return cues


def cluster_cues(rows: ScannedRows, features: np.ndarray) -> Cues:
    """k-means on the leading principal components, both fitted on the suggesting rows."""
    fitted = features[rows.suggesting]
    components = PCA(min(_N_COMPONENTS, *fitted.shape), random_state=0).fit(fitted).transform(features)
    n_distinct = len(np.unique(fitted, axis=0))

    def masks() -> Iterator[tuple[Cue, np.ndarray]]:
        for k in [k for k in _CLUSTER_COUNTS if k <= n_distinct]:
            distances = KMeans(k, n_init=3, random_state=0).fit(components[rows.suggesting]).transform(components)
            for cluster in range(k):
                members = distances.argmin(axis=1) == cluster
                shown = rows.suggesting[members[rows.suggesting]]
                typical = tuple(shown[np.argsort(distances[shown, cluster])[:_TYPICAL_ROWS]].tolist())
                yield Cue("cluster", f"cluster {cluster + 1} of {k}", typical=typical), members

    return Cues.of(masks(), len(rows))


def word_cues(words: list[list[str]], field: str, prefix: str = "") -> Cues:
    counter = CountVectorizer(
        analyzer=lambda own: [*own, *map(" ".join, pairwise(own))],
        binary=True,
        min_df=FEWEST_ROWS,
        max_features=_MOST_WORDS,
    )
    try:
        matrix = counter.fit_transform(words)
    except ValueError:  # no word is common enough
        return Cues.of([], len(words))
    cues = []
    for spaced in counter.get_feature_names_out().tolist():
        name = joined(*spaced.split(" "))
        cues.append(Cue("phrase" if " " in spaced else "word", name, field, {"attribute_words": prefix + name}))
    return Cues(cues, matrix)


def _cuts(field: str, numbers: np.ndarray, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    """Above each quartile. A row without a number is above none."""
    known = numbers[rows.suggesting][np.isfinite(numbers[rows.suggesting])]
    for edge in np.unique(np.quantile(known, [0.25, 0.5, 0.75], method="lower")) if len(known) else ():
        yield Cue("column", f"{field} above {edge:g}", field, family=field), numbers > edge


def _of_column(name: str, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    table = rows.table
    if table.holds_objects(name):
        return  # vectors or images
    is_empty = table.is_missing(name)
    yield Cue("column", f"{name} is empty", name), is_empty
    if (numbers := rows.many_numbers(name)) is not None:
        yield from _cuts(name, numbers, rows)
        return
    if np.bincount(table.distinct(name)[0]).max() < FEWEST_ROWS:  # such as ids and further texts
        return
    column = table.categories(name)
    sizes = np.bincount(column.codes)
    is_plain = not is_empty.any() and len(sizes) <= MOST_JOINT_VALUES and not {",", "*"} & set(name)
    for code in np.flatnonzero(sizes >= FEWEST_ROWS):
        cue = Cue("column", f"{name} = {column.values[code]}", name, {"attribute": name} if is_plain else None)
        yield cue, (column.codes == code) & ~is_empty
