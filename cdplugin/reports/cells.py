"""What every table of a report, a scan or an audit is made of."""

from collections.abc import Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """A table's cell as it is shown."""

    text: str
    value: float | None = None  # what the page sorts by


class ReportTable(NamedTuple):
    """A table that can be set as text, Markdown, LaTeX or HTML."""

    title: str
    subtitle: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    warnings: Sequence[str] = ()  # for the reader of the report, not for a paper's caption
