"""An open table, whatever its format."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_TITLE_ROWS = 50

ColumnType = Literal["category", "text", "integer", "number", "boolean", "time"]

Numbered = Iterator[tuple[int, Sequence[Any]]]
# How many required columns a candidate header lacks.
Lacking = Callable[[Sequence[str]], int]


@dataclass
class Source:
    """A header, and a stream of numbered rows."""

    name: str  # for messages
    header: list[str]
    rows: Callable[[Sequence[int]], Numbered]  # given the positions of the cells that will be used
    unit: str = "row"
    separator: str = ","  # with any other, a comma may be a decimal mark
    may_lack_header: bool = False  # whether `header` may really be the first row of data
    is_in_memory: bool = False  # if so, it has no blank lines or repeated headers to skip
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, the names behind its codes
    schema: Any = None  # Arrow's, where the format has types
    batches: Callable[[], Iterator[Any]] | None = None  # with a schema: all cells, as Arrow's record batches
    # For the row that was given last, or at first the header: its cells with the spaces and line ends of the file.
    as_written: Callable[[Sequence[Any]], Sequence[Any]] = lambda cells: cells
    types: Mapping[str, ColumnType] = field(default_factory=dict)  # of the columns that declare one


@dataclass(frozen=True)
class Reading:
    """How to open a file."""

    encoding: str | None = None
    has_header: bool = True
    finds_every_key: bool = False  # even one that only the last of a file's JSON records has


def numbered_columns(width: int) -> list[str]:
    """The names of the columns of a file without a header."""
    return [str(number) for number in range(1, width + 1)]
