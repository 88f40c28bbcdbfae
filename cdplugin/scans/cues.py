"""The rows that a scan reads, and the cues that it tries on them."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import MOST_JOINT_VALUES
from cdplugin.data.examples import Examples
from cdplugin.data.spellings import folded
from cdplugin.data.splits import stratified_splits
from cdplugin.data.words import joined, length_of, words_of

Matrix: TypeAlias = np.ndarray | sparse.sparray
CueKind = Literal["word", "phrase", "length", "column", "cluster"]
FEWEST_ROWS = 10  # of a class or a cue
_MOST_WORDS = 50_000  # and phrases, in one column
_CLUSTER_COUNTS = (2, 4, 8)
_N_COMPONENTS = 32

log = logging.getLogger(__name__)


class ScannedRows:
    """Examples in two halves. Cues are looked for at the positions `suggesting`, and tested at `confirming`."""

    def __init__(self, examples: Examples) -> None:
        examples.check_learnable()
        assert examples.inputs is not None and examples.labels is not None
        self.examples, self.inputs, self.table = examples, examples.inputs, examples.uncut
        self.labels, self.y, self.classes = examples.labels, examples.labels.codes, examples.labels.values
        self.notes: list[str] = []
        if "split" in map(folded, examples.other_columns):
            self.notes.append("The column split is scanned like any other. To leave its test rows out, add --split.")
        used = self._used_rows(examples.given_splits(), examples.copies())
        halves = stratified_splits(self.y[used], np.random.default_rng(0), pattern=["suggest", "confirm"])
        self.suggesting, self.confirming = used[halves == "suggest"], used[halves == "confirm"]
        self.cells = examples.cells(np.isin(np.arange(len(self)), self.suggesting))

    def __len__(self) -> int:
        return len(self.y)

    def _used_rows(self, splits: np.ndarray | None, first_copy: np.ndarray) -> np.ndarray:
        used = np.arange(len(self))
        if splits is not None and (splits == "test").any():
            used = used[splits != "test"]
            self.notes.append(f"The {len(self) - len(used):,} test rows are left out, so they can judge what follows.")
        distinct = np.sort(used[np.unique(first_copy[used], return_index=True)[1]])
        if len(distinct) < len(used):
            self.notes.append(f"{len(used) - len(distinct):,} rows repeat an earlier input, and count once.")
        sizes = np.bincount(self.y[distinct], minlength=len(self.classes))
        if rare := [f"{self.classes[y]} ({sizes[y]})" for y in np.flatnonzero(sizes < FEWEST_ROWS)]:
            if (sizes >= FEWEST_ROWS).sum() < 2:
                raise UserError(
                    f"A scan needs two classes with {FEWEST_ROWS} distinct rows each. These have fewer: "
                    f"{listing(rare, 5)}."
                )
            log.warning("These classes have too few rows to show a cue: %s.", listing(rare, 5))
        return distinct


class Cue(NamedTuple):
    """Something that a row has or lacks."""

    kind: CueKind
    name: str
    field: str | None = None  # the column that it lies in
    options: dict[str, str] | None = None  # those of `table` that make it the attribute, if no file is needed for that
    family: str | None = None  # of the cues in one family, only the strongest is shown
    typical: tuple[int, ...] = ()  # the rows that are nearest to a cluster's centre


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
    """The words, phrases and lengths of each text column."""
    for column in rows.inputs.columns:
        texts = rows.table.texts(column)
        yield _words(list(map(words_of, texts)), column, prefix=f"{column}:" if len(rows.inputs.columns) > 1 else "")
        yield Cues.of(_cuts("length", column, np.array(list(map(length_of, texts))), rows), len(rows))


def column_cues(rows: ScannedRows) -> Cues:
    names = rows.examples.other_columns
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
                typical = tuple(shown[np.argsort(distances[shown, cluster])[:6]].tolist())
                yield Cue("cluster", f"cluster {cluster + 1} of {k}", typical=typical), members

    return Cues.of(masks(), len(rows))


def _words(words: list[list[str]], field: str, prefix: str) -> Cues:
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


def _cuts(kind: CueKind, field: str, numbers: np.ndarray, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    """Above each quartile. A row without a number is above none."""
    known = numbers[rows.suggesting][np.isfinite(numbers[rows.suggesting])]
    for edge in np.unique(np.quantile(known, [0.25, 0.5, 0.75], method="lower")) if len(known) else ():
        name = f"over {edge:.0f} words" if kind == "length" else f"{field} above {edge:g}"
        yield Cue(kind, name, field, family=f"{kind} {field}"), numbers > edge


def _of_column(name: str, rows: ScannedRows) -> Iterator[tuple[Cue, np.ndarray]]:
    table = rows.table
    if table.holds_objects(name):
        return  # vectors or images
    is_empty = table.is_missing(name)
    yield Cue("column", f"{name} is empty", name), is_empty
    numbers, counts = np.where(is_empty, np.nan, table.numbers_or_nan(name)), np.bincount(table.distinct(name)[0])
    if len(counts) > MOST_JOINT_VALUES and np.isfinite(numbers[~is_empty]).all():
        yield from _cuts("column", name, numbers, rows)
        return
    if counts.max() < FEWEST_ROWS:  # such as ids and further texts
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
