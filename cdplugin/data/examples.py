"""The one way from a `TableSpec` to examples: whole for training, a scan or an audit, and in chunks for prediction."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import NO_ATTRIBUTE, Column
from cdplugin.data.features import FeatureEncoding
from cdplugin.data.formats import Batch, Reading, Source
from cdplugin.data.formats.delimited import ROW_NAME
from cdplugin.data.images import StoredImages, load_image
from cdplugin.data.kinds import FEATURES, IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.layouts import SPLIT_WORDS, Part, parts_of
from cdplugin.data.recoding import LabelMap, cut_shares
from cdplugin.data.records import Records, Wanted
from cdplugin.data.spec import TableSpec
from cdplugin.data.spellings import are_vectors, folded, split_names, value_key
from cdplugin.data.splits import first_alike, first_repeated
from cdplugin.data.tables import Table
from cdplugin.data.writing import unprotect

CHECK = "label_check"  # the column of an attribute_path that repeats each row's label
_MOST_PIECES = 8  # of one name, between its commas
_INDEX = re.compile(rf"unnamed: \d+|__index_level_\d+__|{ROW_NAME}")  # the row numbers that pandas and R save
_SPLIT_SPELLINGS = {**SPLIT_WORDS, "0": "train", "1": "val", "2": "test"}
_DROP = ", or add missing=drop (in scan and audit, --missing drop) to leave such rows out"
_DIFFERENT = "The input, the label and each attribute must be different columns."
_NAME_THE_INPUT = "Name the column that the model reads, with --text or --image. Only a run on a table knows its own."
_ONE_KIND = "Name one of text=COLUMN, image=COLUMN and features=COLUMNS (in scan and audit, --text and so on)."
Cells = list[Any] | np.ndarray

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    """The columns that hold the inputs. Features also need their `encoding`."""

    kind: InputKind
    columns: Sequence[str]
    encoding: FeatureEncoding | None = None
    beside: Sequence[str] = ()  # further columns, which the base of a repair needs
    scores: Sequence[str] = ()  # those of them that hold its scores
    keeps_cells: bool = False  # for a base that reads a table's cells as the user has them

    def cells(self, table: Table) -> Cells:
        """For each row, what `kind.load` turns into its input. Features are one matrix."""
        if self.encoding is not None:
            return self.encoding.encode(table)
        if self.kind is IMAGE:
            return image_cells(table, self.columns[0])
        texts = list(map(table.texts, self.columns))
        return texts[0] if self.kind is TEXT else list(zip(*texts, strict=True))

    def faults(self, table: Table) -> np.ndarray:
        """For each row, why it has no input, or ""."""
        if self.encoding is not None:
            faults = self.encoding.faults(table)
        else:
            is_empty = np.any([table.is_missing(name, is_text=True) for name in self.columns], axis=0)
            faults = np.where(is_empty, "the input is empty.", "").astype(object)
        for name in self.scores:
            faults[~np.isfinite(table.numbers_or_nan(name))] = f"{name!r} holds no score."
        return faults


@dataclass(frozen=True, eq=False)
class Examples:
    """The rows of a table that have every cell that they need."""

    spec: TableSpec
    inputs: Inputs | None
    as_read: Table  # every row, untouched
    uncut: Table  # the rows that are kept. A feature is read from here, so that it keeps its shares
    table: Table  # the same, with their final labels and attributes
    columns: Mapping[str, list[str]]  # those of each option that takes several, such as `attribute`
    cut: Sequence[str]  # the columns whose shares the threshold made 0 or 1
    n_unmapped: int  # rows that label_map dropped
    root_dir: str
    derived: Sequence[Column] = ()  # attributes that come from the inputs, and not from a column

    @classmethod
    def read(
        cls,
        spec: TableSpec,
        inputs: Inputs | None = None,
        every_column: bool = False,
        root_dir: str = "data",
        prepare: Callable[[Table], Table] = Table.with_class_names,
    ) -> Self:
        """`inputs` are a run's own, which serve unless the spec names a text or an image."""
        parts = parts_in(spec)
        inputs = _inputs(spec, parts[0], inputs)
        if inputs and not inputs.columns:
            raise UserError(_NAME_THE_INPUT)
        lists = {"attribute": spec.attribute, "contexts": spec.contexts, "keep_together": spec.keep_together}
        lists["base_score"] = spec.base_score
        if spec.attribute_path:
            lists["attribute"] = None
        patterns = {option: _column_names(names, parts[0], spec.reading) for option, names in lists.items()}
        filled = [name for name in (spec.label, spec.score, spec.pred, spec.split) if name]
        others = [*filled, *filter(None, [spec.pair]), *(name for names in patterns.values() for name in names)]
        optional = [*filter(None, [spec.masks]), *["*"] * every_column]  # masks may be a folder instead
        needed = [*inputs.columns, *inputs.beside] if inputs else []
        reading = replace(spec.reading, keeps_cells=bool(inputs and inputs.keeps_cells))
        as_read = Table.of_parts(parts, [*needed, *others], optional, reading)
        columns = {option: as_read.expand(names) for option, names in patterns.items()}
        if spec.attribute_path:
            as_read, columns["attribute"] = _with_attributes_of(spec.attribute_path, spec, as_read)
        attributes, label = columns["attribute"], [spec.label] if spec.label else []
        columns["continuous"] = _continuous(attributes, spec.continuous)

        table, texts = prepare(as_read), []
        if inputs and inputs.kind is FEATURES:
            inputs = _features(inputs, table, label, [*attributes, *table.expand(others)])
        elif inputs and not (spec.score or spec.pred):  # beside given predictions, a text only tells copies
            texts = list(inputs.columns)
            _check_texts(inputs, table, [*label, *attributes])
        required = [] if spec.missing_attribute == "keep" else attributes
        if spec.missing == "drop":
            table = table.complete([*filled, *required, *columns["base_score"]], texts, None)
        else:
            table = table.complete(filled, texts, _DROP)
            table.complete(required, remedy=f"{_DROP}. In training, missing_attribute=keep has it inferred")

        shares = [*label, *(name for name in attributes if name not in columns["continuous"])]
        final, cut = (table, []) if spec.threshold is None else cut_shares(table, shares, spec.threshold)
        if spec.label_map is not None and spec.label:
            final = LabelMap(spec.label_map).mapped(final, spec.label)
        uncut = table.only(np.isin(table.positions, final.positions))
        return cls(spec, inputs, as_read, uncut, final, columns, cut, len(table) - len(final), root_dir)

    def __len__(self) -> int:
        return len(self.table)

    def only(self, is_kept: np.ndarray) -> Self:
        derived = [column.take(np.flatnonzero(is_kept)) for column in self.derived]
        return replace(self, uncut=self.uncut.only(is_kept), table=self.table.only(is_kept), derived=derived)

    def check_learnable(self) -> None:
        """What training and a scan need, and an audit does not."""
        names = [folded(name) for name in (self.spec.label or "", *self.columns["attribute"])]
        if self.inputs is None or self.labels is None:
            raise UserError(_ONE_KIND if self.inputs is None else "Name the column of classes, as label.")
        if len(set(names)) < len(names):
            raise UserError(_DIFFERENT)
        if self.spec.threshold is not None and not self.cut:
            raise UserError("threshold cuts shares from 0 to 1, and neither the label nor an attribute holds any.")
        if len(self.labels.values) < 2:
            raise UserError(f"The label {self.labels.name!r} has one value. Is it the right column?")
        if self.cut:
            log.info("threshold=%g makes 0 or 1 of %s.", self.spec.threshold, listing(self.cut))

    @cached_property
    def labels(self) -> Column | None:
        """Its values are the classes."""
        return self.table.labels(self.spec.label) if self.spec.label else None

    @cached_property
    def attributes(self) -> list[Column]:
        return [*map(self._attribute, self.columns["attribute"]), *self.derived]

    def _attribute(self, name: str) -> Column:
        """A row with an empty cell is unknown."""
        known = ~self.table.is_missing(name)
        if not known.any():
            raise UserError(f"{name!r} is empty in every row. Label some rows, or drop it from attribute=.")
        column = self.table.only(known).attribute(name, name in self.columns["continuous"])
        if known.all():
            return column
        log.info("%d of %d rows have a value of %s.", known.sum(), len(known), name)
        return column.spread(known)

    @property
    def pairs(self) -> np.ndarray | None:
        return self.table.pair_ids(self.spec.pair) if self.spec.pair else None

    @property
    def text_columns(self) -> Sequence[str]:
        return self.inputs.columns if self.inputs and self.inputs.kind in (TEXT, TEXT_PAIR) else ()

    @cached_property
    def other_columns(self) -> list[str]:
        """With `every_column`, all but the label, the split, and the texts or images."""
        inputs = self.inputs.columns if self.inputs and self.inputs.kind is not FEATURES else ()
        taken = {folded(name) for name in (self.spec.label, self.spec.split, *inputs) if name}
        table = self.as_read
        if "label" in table and "folder_1" in table and table.texts("label") == table.texts("folder_1"):
            taken |= {"label", "folder_1"} if taken & {"label", "folder_1"} else set()  # two names of a class's folder
        return [name for name in self.table.matches["*"] if folded(name) not in taken]

    def cells(self, is_train: np.ndarray | None = None) -> Cells:
        """Features that have no encoding yet get one from the rows that `is_train` marks."""
        if self.inputs and self.inputs.kind is FEATURES and not self.inputs.encoding and is_train is not None:
            encoding = FeatureEncoding.fit(self.uncut, self.inputs.columns, is_train)
            return replace(self.inputs, encoding=encoding).cells(self.uncut)
        return self._cells

    def input_at(self, row: int) -> Any:
        assert self.inputs is not None
        cell = self._cells[row]
        with self.table.naming(row):
            return self.inputs.kind.load(cell)

    @cached_property
    def _cells(self) -> Cells:
        return self.inputs.cells(self.uncut) if self.inputs else []

    @cached_property
    def images(self) -> tuple[list[bytes], StoredImages | None]:
        """Each image's key, and their files if all are files. Every new one is read, so a bad one is named early."""
        are_files = all(isinstance(cell, str) for cell in self._cells)
        files = StoredImages(list(self._cells), load_image, self.root_dir) if are_files else None
        keys = []
        for row, cell in enumerate(self._cells):
            with self.table.naming(row):
                keys.append(files.key(row) if files else IMAGE.key(load_image(cell)))
        if files:
            files.save()
        return keys, files

    def copies(self) -> np.ndarray:
        """For each row, the first row with the same input."""
        assert self.inputs is not None
        kind = self.inputs.kind
        if kind is FEATURES:
            return first_repeated(self.uncut, self.inputs.columns)
        return first_alike(self.images[0] if kind is IMAGE else [kind.lookup_key(x).casefold() for x in self._cells])

    def given_splits(self) -> np.ndarray | None:
        """Those that the column or the files' names state, if any do."""
        table = self.table
        if not self.spec.split:
            if len(stated := {origin.split or "train" for origin in table.origins}) < 2:
                return None
            if "train" not in stated:
                raise UserError("The data has files for validation and test, but none for training. Give one as path.")
            return np.array([origin.split or "train" for origin in table.origins], "U7")
        marked = table.categories(self.spec.split)
        for code, value in enumerate(marked.values):
            if value.casefold() not in _SPLIT_SPELLINGS:
                where = table.where(int((marked.codes == code).argmax()))
                raise UserError(f"{where}: the split is {value!r}, which is none of train, val and test.")
        if any(value.isdigit() for value in marked.values) and marked.values != ("0", "1", "2"):
            raise UserError(f"The splits {listing(marked.values)} are ambiguous. Name them train, val and test.")
        return np.array([_SPLIT_SPELLINGS[value.casefold()] for value in marked.values], "U7")[marked.codes]


class Chunk(NamedTuple):
    """Some rows of a file: `table` has their inputs, and `batch` all their cells as they are written."""

    inputs: Inputs
    table: Table
    source: Source
    batch: Batch


def chunks(spec: TableSpec, own: Inputs | None) -> Iterator[Chunk]:
    """Every row of every file. A run's `own` inputs, whose columns may be unknown, serve unless the spec names any."""
    parts = parts_of(spec.path, every_file=True)
    reading = replace(spec.reading, as_written=True, keeps_cells=bool(own and own.keeps_cells))
    if (inputs := _inputs(spec, parts[0], own)) is None:
        raise UserError(_NAME_THE_INPUT)
    option, n_columns = inputs.kind.option, 2 if inputs.kind is TEXT_PAIR else 1
    if not inputs.columns:
        header = Records(parts[0].content, [], reading=spec.reading).source.header
        if len(header) != n_columns and (n_columns > 1 or option not in map(folded, header)):
            raise UserError(f"Name the input with --{option}. The columns are {listing(header)}.")
        inputs = replace(inputs, columns=header if len(header) == n_columns else [option])
    for part in parts:
        wanted: Sequence[Wanted] = inputs.columns
        if not isinstance(part.content, Path) and len(wanted) == 1:  # a folder of files names its own column
            wanted = [(inputs.columns[0], option)]
        hint = "" if inputs.kind is FEATURES or inputs.beside else f"Name the input with --{option}."
        records = Records(part.content, [*wanted, *inputs.beside], (), reading, hint)
        for batch, table in Table.in_batches(records, part):
            yield Chunk(inputs, table.with_class_names(), records.source, batch)


def image_cells(table: Table, column: str) -> list[str | bytes]:
    cells = []
    for row, given in enumerate(table.values(column)):
        with table.naming(row):
            cells.append(IMAGE.cell_of(given, table.origins[row].folder))
    return cells


def no_attribute(n_rows: int) -> Column:
    name, value = NO_ATTRIBUTE
    return Column(name, (value,), np.zeros(n_rows, np.int64), known=np.zeros(n_rows, bool))


def parts_in(spec: TableSpec) -> list[Part]:
    parts = parts_of(spec.path)
    for split, data in (("val", spec.val_path), ("test", spec.test_path)):
        if data is None:
            continue
        if spec.split:
            raise UserError(f"split={spec.split} and {split}_path both say where rows belong. Drop one.")
        own = parts_of(data)
        if any(part.split == split for part in parts) or len({part.split for part in own}) > 1:
            raise UserError(f"With {split}_path, it and path must each hold one split. Give their own files.")
        parts += [part._replace(split=split) for part in own]
    return parts


def _column_names(option: str | None, part: Part, reading: Reading) -> list[str]:
    """The columns in an option such as `attribute=a,b`. A column's own name may hold commas."""
    if not option or "," not in option:
        return split_names(option)
    pieces, names = option.split(","), []
    if not isinstance(source := part.content, Source):  # a file's header is told by the names that it has
        runs = [",".join(pieces[start : start + n]) for start in range(len(pieces)) for n in range(1, _MOST_PIECES)]
        source = Records(source, [tuple(runs)], reading=reading).source
    header = {folded(name) for name in source.header if "," in name}
    if not header:
        return split_names(option)
    while pieces:
        length = next((n for n in range(_MOST_PIECES, 1, -1) if folded(",".join(pieces[:n])) in header), 1)
        names.append(",".join(pieces[:length]).strip())
        del pieces[:length]
    return list(filter(None, names))


def _inputs(spec: TableSpec, first: Part, own: Inputs | None) -> Inputs | None:
    features, further = None if own else spec.features, (own.beside, own.scores, own.keeps_cells) if own else ()
    if sum(map(bool, (spec.text, spec.image, features))) > 1:
        raise UserError(_ONE_KIND)
    if spec.image:
        return Inputs(IMAGE, [spec.image], None, *further)
    if not (names := _column_names(spec.text or features, first, spec.reading)):
        return own
    if spec.text and len(names) > 2:
        raise UserError(f"text={spec.text} names {len(names)} columns. A model reads one text, or a pair.")
    return Inputs(FEATURES if features else TEXT if len(names) == 1 else TEXT_PAIR, names, None, *further)


def _features(inputs: Inputs, table: Table, label: Sequence[str], others: Sequence[str]) -> Inputs:
    """A `*` passes over the columns that have another part to play. An attribute may be a feature by name."""
    named, taken = set(map(folded, inputs.columns)), set(map(folded, others))
    if not named.isdisjoint(map(folded, label)):
        raise UserError(f"The label {label[0]!r} cannot be a feature too.")
    distinct = {folded(name): name for name in table.expand(inputs.columns)}
    columns = [name for key, name in distinct.items() if key in named or not (key in taken or _INDEX.fullmatch(key))]
    if not columns:
        raise UserError("features= matches no column but the label, the attribute and the split.")
    return replace(inputs, columns=columns)


def _check_texts(inputs: Inputs, table: Table, others: Sequence[str]) -> None:
    if set(map(folded, inputs.columns)) & set(map(folded, others)):
        raise UserError(_DIFFERENT)
    for name in inputs.columns if table.is_questioned and inputs.kind is not IMAGE else ():
        spellings = table.distinct(name)[1]
        if len(filled := spellings[spellings != ""]) and are_vectors(filled):
            raise UserError(f"{name!r} is a column of vectors, not of texts. To train on it, use features={name}.")


def _continuous(attributes: Sequence[str], option: str | None) -> list[str]:
    keys = set(map(folded, attributes))
    named = {folded(option)} if option and folded(option) in keys else set(map(folded, split_names(option)))
    if not named <= keys:
        raise UserError(f"continuous={option} must name columns that attribute= lists too.")
    return [name for name in attributes if folded(name) in named]


def _with_attributes_of(path: str, spec: TableSpec, table: Table) -> tuple[Table, list[str]]:
    """The table with the attributes from a file that has one row for each of its own, and their names."""
    if not spec.attribute:
        raise UserError("attribute_path needs attribute=COLUMN, which names a column of that file.")
    wanted = _column_names(spec.attribute, parts_of(path)[0], Reading())
    beside = Table.read(path, wanted, [CHECK])
    remedy = "It must have one row for each row of the data, in the same order. If cdplugin scan wrote it, scan again."
    if len(beside) != len(table):
        raise UserError(f"{path} has {len(beside):,} rows, and the data has {len(table):,}. {remedy}")
    if CHECK in beside and spec.label:
        for row, (noted, own) in enumerate(zip(beside.texts(CHECK), table.texts(spec.label), strict=True)):
            if value_key(unprotect(noted)) != value_key(own):
                raise UserError(f"{beside.where(row)}: this row's label is not the data's. {remedy}")
    for name in (names := beside.expand(wanted)):
        if name in table:
            raise UserError(f"{name!r} is a column of {path} and also one that the data uses. Rename one.")
        table = table.with_column(name, beside.texts(name))
    return table, names
