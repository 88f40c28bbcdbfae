"""All that is known of a dataset's rows apart from their inputs: labels, attributes and groups."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cdplugin.core.errors import UserError

# Past either limit, joint groups are too thin to report, and groups are formed per attribute.
MOST_JOINT_VALUES = 32
MOST_JOINT_COLUMNS = 3
MIN_OVERLAPPING_GROUP = 50
NO_ATTRIBUTE = ("attribute", "none")  # the column, and its one value, of data that has no attribute
_MOST_CODES = 10**6
_FLAGS = {("0", "1"), ("false", "true"), ("0", "true"), ("false", "1"), ("no", "yes")}


@dataclass(frozen=True, eq=False)
class Column:
    """Named values as codes. A continuous column also keeps its numbers, and its codes are quartiles.

    Where some rows have no label, `known` marks those that do. The others' codes are 0 until they are inferred.
    """

    name: str
    values: tuple[str, ...]
    codes: np.ndarray
    numbers: np.ndarray | None = None
    known: np.ndarray | None = None

    def __post_init__(self) -> None:
        outside = np.flatnonzero((self.codes < 0) | (self.codes >= len(self.values)))
        if len(outside):
            raise UserError(
                f"{self.name} is {self.codes[outside[0]]} at index {outside[0]}, which is none of its "
                f"{len(self.values)} values. Every row needs one: drop the row or give 'unknown' a code."
            )

    @classmethod
    def of(cls, name: str, data: Any, values: Sequence[object] | None = None) -> "Column":
        """From names, integer codes or real numbers. With `values`, `data` indexes into them."""
        array = np.asarray(data)
        if array.ndim != 1 or not len(array):
            raise UserError(f"{name} must hold one value a row, not an array of shape {array.shape}.")
        if array.dtype.kind in "fO":
            missing = [i for i, value in enumerate(array.tolist()) if value is None or value != value]
            if missing:
                raise UserError(f"{name} is missing at index {missing[0]}. Every row needs one.")
        if array.dtype.kind == "f" and (array != array.round()).any():
            return cls.continuous(name, array)
        if array.dtype.kind in "fiub":
            if values is None and array.max() > max(_MOST_CODES, len(array)):
                raise UserError(f"{name} holds {array.max()}, too large for a code. Number from 0, or pass strings.")
            names = values if values is not None else range(int(array.max()) + 1)
            return cls(name, tuple(map(str, names)), array.astype(np.int64))
        distinct, codes = np.unique(array.astype(str), return_inverse=True)
        return cls(name, tuple(distinct.tolist()), codes)

    @classmethod
    def without_rows(cls, name: str, values: Iterable[str]) -> "Column":
        return cls(name, tuple(values), np.zeros(0, np.int64))

    @classmethod
    def continuous(cls, name: str, numbers: np.ndarray) -> "Column":
        edges = np.unique(np.quantile(numbers, [0.25, 0.5, 0.75]))
        values = (*(f"up to {edge:.6g}" for edge in edges), f"above {edges[-1]:.6g}")
        return cls(name, values, np.searchsorted(edges, numbers), numbers.astype(np.float64))

    @property
    def is_flag(self) -> bool:
        return tuple(value.casefold() for value in self.values) in _FLAGS

    @property
    def first_marked_code(self) -> int:
        """As in CivilComments, a flag that is not set is no group and no feature."""
        return 1 if self.is_flag else 0

    def names(self) -> np.ndarray:
        return np.asarray(self.values, dtype=object)[self.codes]

    def take(self, index: np.ndarray) -> "Column":
        numbers = None if self.numbers is None else self.numbers[index]
        known = None if self.known is None else self.known[index]
        return replace(self, codes=self.codes[index], numbers=numbers, known=known)

    def spread(self, known: np.ndarray) -> "Column":
        """As a longer column, whose known rows are these."""
        codes, numbers = np.zeros(len(known), np.int64), None
        codes[known] = self.codes
        if self.numbers is not None:
            numbers = np.zeros(len(known))
            numbers[known] = self.numbers
        return replace(self, codes=codes, numbers=numbers, known=known)

    def followed_by(self, other: "Column") -> "Column":
        numbers = None if self.numbers is None else np.r_[self.numbers, other.numbers]
        known = None if self.known is None else np.r_[self.known, other.known]
        return replace(self, codes=np.r_[self.codes, other.codes], numbers=numbers, known=known)


class Groups(NamedTuple):
    """Group names, and parallel arrays of (row, group) memberships. Groups may overlap."""

    names: list[str]
    row: np.ndarray
    group: np.ndarray

    def sizes(self) -> np.ndarray:
        return np.bincount(self.group, minlength=len(self.names))

    def means(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.bincount(self.group, values[self.row], len(self.names)) / self.sizes()


@dataclass(frozen=True, eq=False)
class Rows:
    """Labels, attributes and groups as parallel columns, for a whole dataset or a part of it."""

    id: np.ndarray  # the members of a counterfactual pair share one
    label: Column
    attributes: tuple[Column, ...]
    strata: tuple[Column, ...]  # divide the groups without being part of z
    z: Column  # the joint value of the attributes
    group: Column  # one group a row, even where the reported groups overlap
    min_group_size: int

    @classmethod
    def build(
        cls,
        label: Column,
        attributes: Sequence[Column],
        strata: Sequence[Column] = (),
        id: np.ndarray | None = None,
        min_group_size: int | None = None,
        is_train: np.ndarray | None = None,
    ) -> "Rows":
        n, columns = len(label.codes), (*attributes, *strata)
        if not attributes:
            raise UserError("At least one attribute is needed: the thing that predictions should ignore.")
        if label.numbers is not None:
            raise UserError("Labels must be classes, but these are real numbers.")
        for column in columns:
            if len(column.codes) != n:
                raise UserError(f"There are {n:,} labels but {len(column.codes):,} values of {column.name}.")
        many = are_many(columns)
        if min_group_size is None:
            min_group_size = MIN_OVERLAPPING_GROUP if many else 1
        group = _rarest_group(label, columns, is_train) if many else _joint_group(label, columns)
        ids = np.arange(n) if id is None else id
        return cls(ids, label, tuple(attributes), tuple(strata), _joint(attributes), group, min_group_size)

    def __len__(self) -> int:
        return len(self.id)

    @property
    def y(self) -> np.ndarray:
        return self.label.codes

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label.values

    @property
    def is_known(self) -> np.ndarray | None:
        """Which rows have a label of every attribute. None for data in which all do."""
        masks = [column.known for column in self.attributes if column.known is not None]
        return np.logical_and.reduce(masks) if masks else None

    def as_labelled(self) -> "Rows":
        """Of rows that are all known."""
        return replace(self, attributes=tuple(replace(column, known=None) for column in self.attributes))

    @property
    def has_few_contexts(self) -> bool:
        """Whether z runs over every combination of a few named values, so that a table can show it."""
        return not are_many(self.attributes) and all(a.numbers is None for a in self.attributes)

    @cached_property
    def groups(self) -> Groups:
        """The groups that evaluation reports, before any is left out for its size."""
        columns = (*self.attributes, *self.strata)
        if are_many(columns):
            return _overlapping_groups(self.label, columns)
        return Groups(list(self.group.values), np.arange(len(self)), self.group.codes)

    def by_group(self, values: np.ndarray) -> dict[str, float]:
        """By the keys of `groups`. Empty ones are listed, as in WILDS, unless a minimum size leaves them out."""
        least = self.min_group_size if self.min_group_size > 1 else 0
        return {self.groups.names[g]: values[g].item() for g in np.flatnonzero(self.groups.sizes() >= least)}

    def small_groups(self) -> np.ndarray:
        """Which of `groups` have rows, but too few to count in the worst group."""
        sizes = self.groups.sizes()
        return np.flatnonzero((sizes > 0) & (sizes < self.min_group_size))

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The label × z table."""
        shape = len(self.classes), len(self.z.values)
        return np.bincount(self.y * shape[1] + self.z.codes, weights, math.prod(shape)).reshape(shape)

    def take(self, index: np.ndarray) -> "Rows":
        return Rows(
            self.id[index],
            self.label.take(index),
            tuple(column.take(index) for column in self.attributes),
            tuple(column.take(index) for column in self.strata),
            self.z.take(index),
            self.group.take(index),
            self.min_group_size,
        )

    def followed_by(self, other: "Rows") -> "Rows":
        return Rows(
            np.r_[self.id, other.id],
            self.label.followed_by(other.label),
            tuple(map(Column.followed_by, self.attributes, other.attributes)),
            tuple(map(Column.followed_by, self.strata, other.strata)),
            self.z.followed_by(other.z),
            self.group.followed_by(other.group),
            self.min_group_size,
        )

    def attributes_at(self, z: np.ndarray) -> list[Column]:
        """The attribute columns that spell out the contexts `z`."""
        if not self.has_few_contexts:
            return [column.take(self._first_row_of_context[z]) for column in self.attributes]
        codes = np.unravel_index(z, [len(column.values) for column in self.attributes], order="F")
        return [replace(column, codes=code) for column, code in zip(self.attributes, codes, strict=True)]

    def edited(self, index: np.ndarray, y: np.ndarray, z: np.ndarray) -> "Rows":
        """The rows at `index` after an edit that gave them these labels and contexts, and the groups that follow."""
        rows = self.take(index)
        is_moved = z != rows.z.codes
        if not is_moved.any() and (y == rows.y).all():
            return rows
        label, attributes = replace(rows.label, codes=y), []
        for old, new in zip(rows.attributes, self.attributes_at(z), strict=True):
            numbers = None if new.numbers is None else np.where(is_moved, new.numbers, old.numbers)  # type: ignore[arg-type]
            attributes.append(replace(old, codes=np.where(is_moved, new.codes, old.codes), numbers=numbers))
        columns = (*attributes, *rows.strata)
        if are_many(columns):  # the groups are in order of size, and a row that is now in none of them stays put
            first = _first_of(rows.group.values, label, _overlapping_groups(label, columns))
            group = replace(rows.group, codes=np.where(first < len(rows.group.values), first, rows.group.codes))
        else:
            group = _joint_group(label, columns)
        return replace(rows, label=label, attributes=tuple(attributes), z=replace(rows.z, codes=z), group=group)

    @cached_property
    def _first_row_of_context(self) -> np.ndarray:
        first = np.zeros(len(self.z.values), np.int64)
        present, rows = np.unique(self.z.codes, return_index=True)
        first[present] = rows
        return first


def group_key(y: str, context: Iterable[tuple[str, str]]) -> str:
    """From a class, and each column's name and value. As in WILDS, the last column comes first."""
    return "_".join(f"{name}:{value}" for name, value in reversed([*context, ("y", y)]))


def are_many(columns: Sequence[Column]) -> bool:
    n_values = math.prod(len(column.values) for column in columns)
    return len(columns) > MOST_JOINT_COLUMNS or n_values > MOST_JOINT_VALUES


def _product(columns: Sequence[Column]) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Codes and values of every combination. As in WILDS, the first column varies fastest."""
    shape = [len(column.values) for column in columns]
    codes = np.ravel_multi_index([column.codes for column in columns], shape, order="F")
    values = [cell[::-1] for cell in product(*(column.values for column in reversed(columns)))]
    return np.asarray(codes), values


def _joint(attributes: Sequence[Column]) -> Column:
    if len(attributes) == 1:
        return replace(attributes[0], numbers=None, known=None)
    if not are_many(attributes):
        codes, values = _product(attributes)
        return Column("z", tuple("+".join(value) for value in values), codes)
    codes = np.zeros(len(attributes[0].codes), np.int64)
    for column in attributes:
        _, first, codes = np.unique(codes * len(column.values) + column.codes, return_index=True, return_inverse=True)
    return Column("z", tuple(str(code) for code in range(len(first))), codes)


def _joint_group(label: Column, columns: Sequence[Column]) -> Column:
    codes, values = _product([*columns, label])
    fields = [column.name for column in columns]
    names = [group_key(y, zip(fields, context, strict=True)) for *context, y in values]
    return Column("group", tuple(names), codes)


def _overlapping_groups(label: Column, columns: Sequence[Column]) -> Groups:
    names: list[str] = []
    rows, groups = [], []
    for column in columns:
        first = column.first_marked_code
        members = np.flatnonzero(column.codes >= first)
        rows.append(members)
        groups.append(len(names) + (column.codes[members] - first) * len(label.values) + label.codes[members])
        names += [group_key(y, [(column.name, value)]) for value in column.values[first:] for y in label.values]
    return Groups(names, np.concatenate(rows), np.concatenate(groups))


def _rarest_group(label: Column, columns: Sequence[Column], is_train: np.ndarray | None) -> Column:
    """Methods that need one group a row get its smallest group that has enough training rows."""
    groups = _overlapping_groups(label, columns)
    sizes = np.bincount(groups.group if is_train is None else groups.group[is_train[groups.row]])
    large = [groups.names[g] for g in np.argsort(sizes, kind="stable") if sizes[g] >= MIN_OVERLAPPING_GROUP]
    candidates = [*large, *(f"y:{y}_other" for y in label.values)]
    used, codes = np.unique(_first_of(candidates, label, groups), return_inverse=True)
    return Column("group", tuple(candidates[c] for c in used), codes)


def _first_of(candidates: Sequence[str], label: Column, groups: Groups) -> np.ndarray:
    """For each row, the place of the first candidate that holds it, or else their number."""
    place, none = {name: i for i, name in enumerate(candidates)}, len(candidates)
    first = np.array([place.get(f"y:{y}_other", none) for y in label.values])[label.codes]
    np.minimum.at(first, groups.row, np.array([place.get(name, none) for name in groups.names])[groups.group])
    return first


def balancing_weights(group: np.ndarray) -> np.ndarray:
    """A weight for each row, with a mean of 1, under which all groups weigh the same."""
    weight = 1 / np.bincount(group)[group]
    return weight / weight.mean()
