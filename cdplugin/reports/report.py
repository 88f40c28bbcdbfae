"""One report in every format."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cdplugin.core.errors import UserError, for_terminal
from cdplugin.core.options import RULES
from cdplugin.data.writing import claim_outputs, write_output
from cdplugin.pages import markup
from cdplugin.reports import tables
from cdplugin.reports.boards import Board
from cdplugin.reports.collecting import Collection, collect
from cdplugin.reports.html_page import Section, render_page
from cdplugin.reports.paper import as_latex, paper_tables
from cdplugin.reports.published import PublishedFigures, published_tables
from cdplugin.reports.selection import boards_of
from cdplugin.reports.standings import standings
from cdplugin.reports.tables import as_csv
from cdplugin.reports.verdict import verdict_on
from cdplugin.reports.wilds_export import export_for_wilds
from cdplugin.runs.upgrade.sweeps import kept_no_record_of_reports

_SUFFIXES = ("html", "md", "csv", "tex")
log = logging.getLogger(__name__)


def report(
    roots: Sequence[Path], out: Path, rule: str = "val_metric", export_wilds: bool = False, current_only: bool = False
) -> str:
    """Writes leaderboard.{html,md,csv,tex} into `out`, and returns the text for a terminal."""
    everything = collect(roots)
    claim_report(out, [*everything.manifests, *(run.folder for run in everything.finished)])
    found = everything.without_superseded() if current_only else everything
    current, outdated = _current_and_outdated(boards_of(found.finished, rule), found)
    boards = [(board, standings(board)) for board in current + outdated]
    sections = [Section(*board, tables.leaderboard_table(*board), verdict_on(*board)) for board in boards]
    published = [PublishedFigures(*sweep) for sweep in found.manifests.items() if sweep[1].get("published")]
    for_a_paper = paper_tables(boards[: len(current)], published)
    others = [table for folder in found.manifests for table in published_tables(folder, found, rule)]
    if found.unfinished:
        others.append(tables.unfinished_table(found.unfinished))
    below = [*(table.as_report_table() for table in for_a_paper), *others]
    titles = [manifest["title"] for manifest in found.manifests.values()]
    title = str(titles[0]) if len(titles) == 1 else "Leaderboard"
    left_out, on_selection = _left_out(everything, found), _on_selection(found, rule)
    definitions = [*tables.definitions_for(current + outdated), *on_selection]
    exported = export_for_wilds(current, out / "wilds") if export_wilds else []
    markdown = [
        f"# {markup.markdown_text(title)}",
        *map(markup.markdown_text, left_out),
        *(markup.as_markdown(section.table, section.verdict) for section in sections),
        *map(markup.as_markdown, below),
        "## Definitions",
        *map(markup.markdown_text, definitions),
    ]
    comments = [*on_selection, *left_out]
    if found.unfinished:
        comments.append(f"{len(found.unfinished)} run(s) have no result, and count in no figure.")
    latex = ["\n".join(f"% {line}" for line in [*comments, "Needs the booktabs package."]), *map(as_latex, for_a_paper)]
    files = {
        "html": render_page(title, left_out, sections, below, definitions, out),
        "md": "\n\n".join(markdown) + "\n",
        "csv": as_csv(boards, found.unfinished, out),
        "tex": "\n\n".join(latex) + "\n",
    }
    for suffix, content in files.items():
        write_output(out / f"leaderboard.{suffix}", content)
    closing = [
        *definitions,
        *left_out,
        *exported,
        "Beside the page are .md, .csv and .tex files. The .md and the .tex hold a table for a paper.",
        f"Page: {(out / 'leaderboard.html').resolve()}",
    ]
    printed = [*(markup.as_text(section.table, section.verdict) for section in sections), *map(markup.as_text, others)]
    return for_terminal("\n\n".join([*printed, "\n".join(closing)]))


def _on_selection(found: Collection, rule: str) -> list[str]:
    lines = [f"{RULES[rule]} (Selection rule: {rule}.)"]
    if rule != "val_metric" and any(run.has_lost_a_search or "l2" in run.results for run in found.finished):
        lines.append("A search's winner and an exact head's L2 strength stay as the run's own metric chose them.")
    return lines


def _left_out(everything: Collection, found: Collection) -> list[str]:
    lines = list(found.notes)
    if n_earlier := len(everything.finished) - len(found.finished):
        lines.append(
            f"Left out: {n_earlier} earlier run(s) in this folder with other data, methods, settings or seeds. "
            "cdplugin report on the folder includes them."
        )
    return lines


def claim_report(out: Path, reported: Sequence[Path]) -> None:
    """Refuses to replace a file that no report is known to have written, unless it can be kept under another name.

    That is done where reports kept no record: for a whole set of files, or beside the runs of such a time.
    """
    paths = [out / f"leaderboard.{suffix}" for suffix in _SUFFIXES]
    unknown = [path for path in paths if path.is_file() and not _is_free(path)]
    within = (folder for folder in reported if folder.resolve().is_relative_to(out.resolve()))
    if unknown and (unknown == paths or kept_no_record_of_reports(within)):
        kept = {path: path.with_stem("leaderboard.earlier") for path in unknown}
        if not any(map(os.path.lexists, kept.values())):
            for path, aside in kept.items():
                path.rename(aside)
            log.warning("The earlier leaderboard files in %s are kept as leaderboard.earlier.*.", out)
    claim_outputs(paths)


def _is_free(path: Path) -> bool:
    with suppress(UserError):
        claim_outputs([path])
        return True
    return False


def _current_and_outdated(boards: list[Board], found: Collection) -> tuple[list[Board], list[Board]]:
    current: list[Board] = []
    outdated: list[Board] = []
    for board in boards:
        is_outdated = all(found.is_superseded(p.folder) for method in board.methods for p in method.picks.values())
        if is_outdated:
            board.is_outdated = True
            board.notes.insert(0, "The sweep in this folder has since been run with other data or settings.")
            outdated.append(board)
        else:
            current.append(board)
    return current, outdated
