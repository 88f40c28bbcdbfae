"""Classes and groups as a user knows them. Inside, both are named by text."""

import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, Literal

from cdplugin.core.rows import NO_ATTRIBUTE, Column, Rows, are_many, group_key

ClassType = Literal["text", "boolean", "integer", "number"]

_TYPES: dict[ClassType, tuple[str, Callable[[str], Any]]] = {  # how each is spelt, and read
    "boolean": (r"(?i)true|false", lambda name: name.lower() == "true"),
    "integer": (r"[+-]?(0|[1-9]\d{0,17})", int),
    "number": (r"[+-]?(0|[1-9]\d{0,14})?(\.\d+)?(?<=\d)(e[+-]?\d\d?)?", float),
    "text": (r"(?s).*", str),
}


def class_type(names: Sequence[str], declared: str | None = None) -> ClassType:
    """A file without types, such as a CSV, has the one that pandas would give it. A code such as 007 stays text."""
    fitting = [kind for kind, (spelling, _) in _TYPES.items() if all(re.fullmatch(spelling, name) for name in names)]
    return next((kind for kind in fitting if kind == declared), fitting[0])


def typed_classes(names: Sequence[str], kind: ClassType) -> list[Any]:
    return list(map(_TYPES[kind][1], names))


_UNNAMED = ("y", "<label>")  # the labels of a built-in dataset, and those given as an array


def group_words(rows: Rows) -> dict[str, str]:
    """By each group's key."""
    words = words_by_key(rows.label, (*rows.attributes, *rows.strata))
    return {key: words.get(key, key) for key in rows.groups.names}


def words_by_key(label: Column, columns: Sequence[Column]) -> dict[str, str]:
    """Reads the columns' names and values, and none of their rows."""
    cells = [[(column.name, value) for value in column.values] for column in columns]
    contexts = [(cell,) for own in cells for cell in own] if are_many(columns) else list(product(*cells))
    return {group_key(y, context): group_in_words(label.name, y, context) for y in label.values for context in contexts}


def group_in_words(label_name: str, y: str, context: Sequence[tuple[str, str]]) -> str:
    if list(context) in ([("background", "land")], [("background", "water")]) and not y.isdecimal():
        return f"{y} on {context[0][1]}"
    parts = [("label" if label_name in _UNNAMED else label_name, y), *context]
    return ", ".join(f"{name} = {value}" for name, value in parts if (name, value) != NO_ATTRIBUTE)
