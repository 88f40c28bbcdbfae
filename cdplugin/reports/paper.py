"""The table that papers print: methods by datasets, in percent, grouped by the labels that they use."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cdplugin.core.errors import printable
from cdplugin.core.options import RULES
from cdplugin.pages.markup import Cell, ReportTable
from cdplugin.reports.boards import Board, Budget
from cdplugin.reports.published import PublishedFigures
from cdplugin.reports.standings import Estimate, Standing

DAGGER = "†"
_AVERAGE = "Average"
# What fits on a page in small type. A larger table is continued in another.
_MOST_COLUMNS, _LINES_A_PAGE, _FEWEST_LINES = 5, 50, 10
_LETTERS_A_LINE = {"caption": 55, "header": 9, "name": 20}


class Figure(NamedTuple):
    """A mean over seeds and its standard error, which is NaN where there is none."""

    mean: float
    error: float = np.nan
    is_best: bool = False

    @property
    def mean_text(self) -> str:
        return f"{100 * round(self.mean, 3):.1f}"  # as a board rounds it

    @property
    def error_text(self) -> str:
        return "" if np.isnan(self.error) else f"{100 * self.error:.1f}"


class RowKey(NamedTuple):
    """Rows sort by budget, and within one the published come last."""

    budget: Budget
    is_published: bool
    name: str


@dataclass
class PaperColumn:
    """One metric on one dataset."""

    data: str
    metric: str
    figures: dict[RowKey, Figure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    n_seeds: set[int] = field(default_factory=set)


class PaperRow(NamedTuple):
    """A method's figures, with None where it has not been run."""

    budget: Budget
    name: str
    figures: list[Figure | None]


class PaperTable(NamedTuple):
    """As much as fits on a page."""

    title: str
    explanation: str
    columns: list[PaperColumn]
    rows: list[PaperRow]

    @property
    def caption(self) -> str:
        return f"{self.title}. {self.explanation}"

    @property
    def has_several_metrics(self) -> bool:
        return len({column.metric for column in self.columns}) > 1

    def sections(self) -> list[tuple[str, list[PaperRow]]]:
        return [(budget.heading, list(rows)) for budget, rows in groupby(self.rows, lambda row: row.budget)]

    def as_report_table(self) -> ReportTable:
        header = [f"{c.data}: {c.metric.lower()}" if self.has_several_metrics else c.data for c in self.columns]
        rows: list[list[Cell]] = []
        headings = {}
        for heading, own in self.sections():
            headings[len(rows)] = heading
            rows += [[Cell(row.name), *map(_cell, row.figures)] for row in own]
        return ReportTable(self.title, "", ["Method", *header], rows, [self.explanation], headings=headings)


def paper_tables(boards: list[tuple[Board, list[Standing]]], published: list[PublishedFigures]) -> list[PaperTable]:
    """One table for a few datasets. For more, one for each metric."""
    columns = _columns(boards, published)
    parts = [columns] if columns else []
    if len(columns) > _MOST_COLUMNS:
        metrics = dict.fromkeys(column.metric for column in columns)
        by_metric = [[column for column in columns if column.metric == metric] for metric in metrics]
        parts = [own[i : i + _MOST_COLUMNS] for own in by_metric for i in range(0, len(own), _MOST_COLUMNS)]
    return [table for part in parts for table in _tables(part, boards[0][0].rule)]


def _columns(boards: list[tuple[Board, list[Standing]]], published: list[PublishedFigures]) -> list[PaperColumn]:
    """Boards that differ only in their validation metric share their columns."""
    names, columns = _data_names([board for board, _ in boards]), dict[tuple[str, str], PaperColumn]()
    n_boards = Counter(board.data_key for board, _ in boards)
    for board, standings in boards:
        data = names[board.data_key]
        worst = columns.setdefault((data, board.headline), PaperColumn(data, board.headline))
        is_marked = n_boards[board.data_key] > 1 and board.first.config.val_metric != "acc_wg"
        mark = f", chosen by {board.metric_words}" if is_marked else ""
        n_alike = Counter((standing.budget, standing.method.family) for standing in standings)
        for standing in standings:
            method = standing.method  # the heading of its budget says what "labels=40" would
            name = method.family if n_alike[standing.budget, method.family] == 1 else method.name
            key = RowKey(standing.budget, False, name + mark)
            _add(worst, key, standing.metrics["acc_wg"], standing, board)
            if not board.is_by_domain:
                average = columns.setdefault((data, _AVERAGE), PaperColumn(data, _AVERAGE))
                _add(average, key, standing.average, standing, board)
        for source in (one for one in published if one.is_for(board)):
            for budget, name, accuracy in source.worst_groups(standings):
                worst.figures[RowKey(budget, True, name + DAGGER)] = Figure(accuracy)
                worst.notes += [f"{DAGGER} marks a published figure, which is never bold.", *source.notes]
    return list(map(_with_the_best_marked, columns.values()))


def _add(column: PaperColumn, key: RowKey, estimate: Estimate, standing: Standing, board: Board) -> None:
    if np.isnan(estimate.mean):
        return
    n_seeds = len(standing.method.picks)
    column.figures[key] = Figure(estimate.mean, estimate.spread / n_seeds**0.5)
    column.n_seeds.add(n_seeds)
    column.notes.append(f"The model for {board.first.config.data_name} is {board.model}.")
    if column.metric == _AVERAGE and standing.average_name != "acc_avg":
        column.notes.append(f"The average on {board.data_name} is under the training mix of groups.")
    if board.has_inferred_groups:
        column.notes.append(f"The test groups of {board.data_name} are inferred.")


def _data_names(boards: list[Board]) -> dict[str, str]:
    """By data key: the dataset's name, with no more added than tells it from the others."""
    by_key = {board.data_key: board for board in boards}
    names = {key: board.data_name for key, board in by_key.items()}
    for key, board in by_key.items():
        namesakes = [other for other in by_key.values() if other.data_name == board.data_name]
        if len({other.model for other in namesakes}) > 1:
            names[key] += f", {board.model}"
        twins = [other.facts for other in namesakes if other.model == board.model]
        own = [fact for fact in board.facts if not all(fact in facts for facts in twins)]
        if own:
            names[key] += ", " + ", ".join([fact for fact in own if "=" in fact] or own)
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else f"{name} ({i + 1})" for i, (key, name) in enumerate(names.items())}


def _with_the_best_marked(column: PaperColumn) -> PaperColumn:
    """Figures that are printed alike are marked alike."""
    ours = {key: figure for key, figure in column.figures.items() if not key.is_published}
    best = max(ours.values(), key=lambda figure: figure.mean, default=Figure(np.nan)).mean_text
    marked = {key: figure._replace(is_best=figure.mean_text == best) for key, figure in ours.items()}
    return replace(column, figures=column.figures | marked)


def _tables(columns: list[PaperColumn], rule: str) -> Iterator[PaperTable]:
    keys = sorted({key for column in columns for key in column.figures}, key=_erm_first)
    metrics = " and ".join(dict.fromkeys(column.metric.lower() for column in columns))
    title = f"Test accuracy in percent: {metrics}"
    explanation = _explanation(columns, rule)
    room = _LINES_A_PAGE - _n_lines(explanation, "caption") - max(_n_lines(c.data, "header") for c in columns)
    rows: list[PaperRow] = []
    n_lines = 0
    for key in keys:
        if n_lines >= max(room, _FEWEST_LINES):
            yield PaperTable(title, explanation, columns, rows)
            title, rows, n_lines = f"{title.removesuffix(', continued')}, continued", [], 0
        is_new_section = not rows or rows[-1].budget != key.budget
        n_lines += _n_lines(key.name, "name") + (2 if is_new_section else 0)
        rows.append(PaperRow(key.budget, key.name, [column.figures.get(key) for column in columns]))
    if rows:
        yield PaperTable(title, explanation, columns, rows)


def _n_lines(text: str, place: str) -> int:
    return 1 + len(text) // _LETTERS_A_LINE[place]


def _erm_first(key: RowKey) -> tuple[Budget, bool, bool, str]:
    return key.budget, key.is_published, not key.name.startswith("ERM"), key.name.casefold()


def _explanation(columns: list[PaperColumn], rule: str) -> str:
    n_seeds = sorted({n for column in columns for n in column.n_seeds}) or [1]
    spread = "Each figure is from one seed."
    if n_seeds != [1]:
        seeds = n_seeds[0] if len(n_seeds) == 1 else f"{n_seeds[0]} to {n_seeds[-1]}"
        spread = f"Figures are the mean ± standard error over {seeds} seeds."
    notes = dict.fromkeys(note for column in columns for note in column.notes)
    return " ".join([spread, RULES[rule], "The highest mean of a column is bold.", *notes])


def _cell(figure: Figure | None) -> Cell:
    if figure is None:
        return Cell("-")
    text = f"{figure.mean_text} ± {figure.error_text}" if figure.error_text else figure.mean_text
    return Cell(text, figure.mean, figure.is_best)


_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # at the start of a row they would extend \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "·": r"$\cdot$",
    DAGGER: r"$^\dagger$",
}
# Shares of the text's width, and how many letters of 8 points surely fit across the narrowest usual page.
_FIGURES_SHARE, _WIDEST_FIGURE, _WIDEST_NAME, _LETTERS_A_PAGE = 0.7, 0.17, 0.45, 72
_LONGEST_WORD_IN_A_CAPTION = 15


def latex_text(text: str, longest_word: int = _LONGEST_WORD_IN_A_CAPTION) -> str:
    """A longer word, such as a file's name, may break after its punctuation, and failing that anywhere."""
    words = []
    for word in printable(text).split(" "):
        pieces = [word]
        if len(word) > longest_word:
            parts = re.findall(r".+?(?:[_./:=]+|$)", word)
            pieces = [piece for part in parts for piece in (part if len(part) > longest_word else [part])]
        escaped = ("".join(_ESCAPES.get(character, character) for character in piece) for piece in pieces)
        words.append(r"\allowbreak{}".join(escaped))
    return " ".join(words)


def as_latex(table: PaperTable) -> str:
    n_columns = len(table.columns)
    width = min(_WIDEST_FIGURE, _FIGURES_SHARE / n_columns)
    name_width = min(_WIDEST_NAME, 0.99 - n_columns * width)
    lines = [
        r"\begin{table*}",
        rf"\caption{{{latex_text(table.caption)}}}",
        r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\begin{{tabular}}{{l{'c' * n_columns}}}",
        r"\toprule",
        *_header(table, width),
    ]
    for heading, rows in table.sections():
        lines += [r"\midrule", rf"\multicolumn{{{n_columns + 1}}}{{l}}{{\emph{{{latex_text(heading)}}}}} \\"]
        lines += [_row(row, name_width) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}"])


def _header(table: PaperTable, width: float) -> list[str]:
    if not table.has_several_metrics:
        return [_line(["Method", *(_box(column.data, width, "b", r"\centering") for column in table.columns)])]
    spans, rules, first = [], [], 2
    for data, n in Counter(column.data for column in table.columns).items():
        box = _box(data, n * width, "b", r"\centering")
        spans.append(rf"\multicolumn{{{n}}}{{c}}{{{box}}}")
        rules.append(rf"\cmidrule(lr){{{first}-{first + n - 1}}}")
        first += n
    metrics = (_box(column.metric, width, "b", r"\centering") for column in table.columns)
    return [_line(["", *spans]), "".join(rules), _line(["Method", *metrics])]


def _row(row: PaperRow, name_width: float) -> str:
    return _line([_box(row.name, name_width, "t", r"\raggedright"), *map(_figure, row.figures)])


def _figure(figure: Figure | None) -> str:
    if figure is None:
        return "--"
    mean = rf"\textbf{{{figure.mean_text}}}" if figure.is_best else figure.mean_text
    return rf"{mean}\,{{\scriptsize$\pm${figure.error_text}}}" if figure.error_text else mean


def _box(text: str, width: float, position: str, alignment: str) -> str:
    """`width` includes the space between columns."""
    content = latex_text(text, int(width * _LETTERS_A_PAGE) - 1)
    return rf"\parbox[{position}]{{\dimexpr{width:.3f}\textwidth-2\tabcolsep\relax}}{{{alignment} {content}\strut}}"


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
