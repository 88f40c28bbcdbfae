"""What every table of a report, a scan or an audit is made of."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """A table's cell as it is shown."""

    text: str
    value: float | None = None  # what the page sorts by
    is_bold: bool = False


class ReportTable(NamedTuple):
    """A table that can be set as text, Markdown or HTML."""

    title: str
    subtitle: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    warnings: Sequence[str] = ()
    headings: Mapping[int, str] = {}  # of sections, by the number of each one's first row


class Verdict(NamedTuple):
    """What opens a board: up to three sentences, and the commands that follow from them."""

    sentences: list[str]
    lead: str  # says what the commands are for, or why there are none
    commands: list[str]
