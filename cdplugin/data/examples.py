"""The inputs of a user's table: which columns hold them, and what is kept of each."""

import hashlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cdplugin.core.errors import UserError
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.formats.delimited import ROW_NAME
from cdplugin.data.formats.source import Reading
from cdplugin.data.images import load_image
from cdplugin.data.kinds import FEATURES, IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.layouts import Part
from cdplugin.data.records import Records, folded
from cdplugin.data.spellings import are_vectors
from cdplugin.data.splits import first_alike, first_repeated
from cdplugin.data.stored_images import StoredImages
from cdplugin.data.tables import Table, split_names

_MOST_PIECES = 8  # of one name, between its commas


def column_names(option: str | None, part: Part, reading: Reading) -> list[str]:
    """The columns in an option such as `attribute=a,b`. A column's own name may hold commas."""
    if not option or "," not in option:
        return split_names(option)
    pieces = option.split(",")
    runs = [",".join(pieces[start : start + n]) for start in range(len(pieces)) for n in range(1, _MOST_PIECES)]
    header = set(map(folded, Records(part.content, [tuple(runs)], reading=reading).source.header))
    names = []
    while pieces:
        length = next((n for n in range(_MOST_PIECES, 1, -1) if folded(",".join(pieces[:n])) in header), 1)
        names.append(",".join(pieces[:length]).strip())
        del pieces[:length]
    return list(filter(None, names))


def text_columns(text: str, part: Part, reading: Reading) -> list[str]:
    """One column, or the two of a pair."""
    names = column_names(text, part, reading)
    if len(names) not in (1, 2):
        raise UserError(f"text={text} names {len(names)} columns. A model reads one text, or a pair.")
    return names


def text_cells(table: Table, columns: Sequence[str]) -> list[Any]:
    """Texts, or with two columns, pairs of them."""
    if len(columns) == 1:
        return table.texts(columns[0])
    return list(zip(*map(table.texts, columns), strict=True))


def image_cells(table: Table, column: str) -> list[str | bytes]:
    cells = []
    for row, given in enumerate(table.values(column)):
        try:
            cells.append(IMAGE.cell_of(given, table.origin(row).folder))
        except UserError as error:
            raise UserError(f"{table.where(row)}: {error}") from None
    return cells


Fit = Callable[[Table, Sequence[str], np.ndarray], FeatureEncoding]

IN_MEMORY = "<DataFrame>"  # what a run stores as the path of such data
_INDEX = re.compile(rf"unnamed: \d+|__index_level_\d+__|{ROW_NAME}")  # the row numbers that pandas and R save


class TableInputs:
    """Texts, and the base of the other kinds. The methods are called in the order in which they stand."""

    def __init__(self, kind: InputKind, columns: list[str]) -> None:
        self.kind, self.columns = kind, columns
        self.intact: list[str] = []  # the columns whose cells need not be text
        self.notes: dict[str, Any] = {}  # what a finished run must know to read such a table

    def settle_columns(self, table: Table, label: str, attributes: Sequence[str], others: Sequence[str]) -> list[str]:
        """Returns the columns that may not be empty."""
        if set(map(folded, self.columns)) & set(map(folded, [label, *attributes])):
            raise UserError("The input, the label and each attribute must be different columns.")
        return self.columns

    def copies(self, table: Table) -> np.ndarray:
        """For each row, the first row with the same input."""
        for column in self.columns:
            if table.is_questioned and are_vectors(table.cells[column]):
                raise UserError(f"text={column} names a column of vectors, not of texts. Use features={column}.")
        return first_alike([self.kind.lookup_key(cell).casefold() for cell in text_cells(table, self.columns)])

    def cells(self, table: Table, is_train: np.ndarray, fit: Fit = FeatureEncoding.fit) -> list[Any]:
        if self.kind is TEXT_PAIR:
            self.notes["input_columns"] = self.columns
        return text_cells(table, self.columns)

    def stored(self, kept: np.ndarray) -> tuple[bytes | None, StoredImages | None]:
        """A dataset's `input_digest` and `stored_images`, for the rows that it keeps."""
        return None, None


class _Images(TableInputs):
    """Paths, or images within the table."""

    def __init__(self, column: str, root_dir: str) -> None:
        super().__init__(IMAGE, [column])
        self.intact, self._root_dir = [column], root_dir

    def copies(self, table: Table) -> np.ndarray:
        """Reads every new image now, so that a bad one is named before training."""
        self._cells: list[Any] = image_cells(table, self.columns[0])
        paths = [cell for cell in self._cells if isinstance(cell, str)]
        self._files = StoredImages(paths, load_image, self._root_dir) if len(paths) == len(table) else None
        self._keys = []
        for row, cell in enumerate(self._cells):
            try:
                self._keys.append(self._files.key(row) if self._files else IMAGE.key(load_image(cell)))
            except UserError as error:
                raise UserError(f"{table.where(row)}: {error}") from None
        if self._files:
            self._files.save()
        return first_alike(self._keys)

    def cells(self, table: Table, is_train: np.ndarray, fit: Fit = FeatureEncoding.fit) -> list[Any]:
        return self._cells

    def stored(self, kept: np.ndarray) -> tuple[bytes | None, StoredImages | None]:
        if self._files:
            self._files.paths = [self._cells[row] for row in kept]
        return hashlib.sha256(b"".join(self._keys[row] for row in kept)).digest(), self._files


class _Features(TableInputs):
    """Numbers, categories and vectors."""

    def __init__(self, patterns: list[str]) -> None:
        super().__init__(FEATURES, patterns)
        self.intact = patterns

    def settle_columns(self, table: Table, label: str, attributes: Sequence[str], others: Sequence[str]) -> list[str]:
        """A `*` passes over the columns that have another part to play. An attribute may be a feature by name."""
        named, taken = set(map(folded, self.columns)), set(map(folded, [label, *attributes, *others]))
        if folded(label) in named:
            raise UserError(f"The label {label!r} cannot be a feature too.")
        distinct = {folded(name): name for name in table.expand(self.columns)}
        self.columns = [
            name for key, name in distinct.items() if key in named or not (key in taken or _INDEX.fullmatch(key))
        ]
        if not self.columns:
            raise UserError("features= matches no column but the label, the attribute and the split.")
        return []

    def copies(self, table: Table) -> np.ndarray:
        return first_repeated(table, self.columns)

    def cells(self, table: Table, is_train: np.ndarray, fit: Fit = FeatureEncoding.fit) -> list[Any]:
        encoding = fit(table, self.columns, is_train)
        self.notes["features"] = encoding.columns
        return [row.tobytes() for row in encoding.encode(table)]


def table_inputs(
    text: str | None, image: str | None, features: str | None, first: Part, reading: Reading, root_dir: str
) -> TableInputs:
    if sum(map(bool, (text, image, features))) != 1:
        raise UserError("table needs one of text=COLUMN, image=COLUMN and features=COLUMNS.")
    if image:
        return _Images(image, root_dir)
    if text:
        columns = text_columns(text, first, reading)
        return TableInputs(TEXT if len(columns) == 1 else TEXT_PAIR, columns)
    return _Features(column_names(features, first, reading))
