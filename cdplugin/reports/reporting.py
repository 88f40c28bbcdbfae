"""One report in every format."""

from collections.abc import Sequence
from pathlib import Path

from cdplugin.core.choices import RULES
from cdplugin.core.errors import UserError, for_terminal
from cdplugin.files.writing import write_text
from cdplugin.reports import markup, tables
from cdplugin.reports.collecting import Collection, collect
from cdplugin.reports.html_page import render_page
from cdplugin.reports.published import published_tables
from cdplugin.reports.selection import Board, boards_of
from cdplugin.reports.standings import standings
from cdplugin.reports.wilds_export import export_for_wilds


def report(
    roots: Sequence[Path], out: Path, rule: str = "val_metric", export_wilds: bool = False, current_only: bool = False
) -> str:
    """Writes leaderboard.{html,md,csv,tex} into `out`, and returns the text for a terminal."""
    everything = collect(roots)
    check_room_for_report(out)
    found = everything.without_superseded() if current_only else everything
    current, outdated = _current_and_outdated(boards_of(found.finished, rule), found)
    boards = [(board, standings(board)) for board in current + outdated]
    others = [table for folder in found.manifests for table in published_tables(folder, found, rule)]
    if found.unfinished:
        others.append(tables.unfinished_table(found.unfinished))
    every = [*(tables.leaderboard_table(*board) for board in boards), *others]
    titles = [manifest["title"] for manifest in found.manifests.values()]
    title = str(titles[0]) if len(titles) == 1 else "Leaderboard"
    intro = [*tables.LEGEND, f"{RULES[rule]} (Selection rule: {rule}.)"]
    if rule != "val_metric" and any(run.has_lost_a_search or "l2" in run.results for run in found.finished):
        intro.append("A search's winner and an exact head's L2 strength stay as the run's own metric chose them.")
    if n_left_out := len(everything.finished) - len(found.finished):
        intro.append(
            f"Left out: {n_left_out} earlier run(s) in this folder with other data, settings or seeds. "
            "cdplugin report on the folder includes them."
        )
    exported = export_for_wilds(current, out / "wilds") if export_wilds else []
    markdown = [f"# {markup.markdown_text(title)}", *map(markup.markdown_text, intro), *map(markup.as_markdown, every)]
    files = {
        "html": render_page(title, intro, boards, others, out),
        "md": "\n\n".join(markdown) + "\n",
        "csv": tables.as_csv(boards, found.unfinished, out),
        "tex": "\n\n".join([*(f"% {line}" for line in intro), *map(markup.as_latex, every)]) + "\n",
    }
    for suffix, content in files.items():
        write_text(out / f"leaderboard.{suffix}", content)
    closing = [
        *intro,
        *exported,
        "Beside the page are .md, .csv and .tex files. The page and the CSV name each method's run, for load_run.",
        f"Page: {(out / 'leaderboard.html').resolve()}",
    ]
    return for_terminal("\n\n".join([*map(markup.as_text, every), "\n".join(closing)]))


def check_room_for_report(out: Path) -> None:
    """A report replaces an earlier one, but no other file of its name."""
    marks = dict.fromkeys(("html", "md", "tex"), "(Selection rule: ") | {"csv": ",".join(tables.CSV_START)}
    for suffix, mark in marks.items():
        path = out / f"leaderboard.{suffix}"
        if path.exists() and (path.is_dir() or mark.encode() not in path.read_bytes()):
            raise UserError(
                f"{path} is not from an earlier report, and would be replaced. Move it, or choose another --out."
            )


def _current_and_outdated(boards: list[Board], found: Collection) -> tuple[list[Board], list[Board]]:
    current: list[Board] = []
    outdated: list[Board] = []
    for board in boards:
        is_outdated = all(found.is_superseded(p.folder) for method in board.methods for p in method.picks.values())
        if is_outdated:
            board.title += " (earlier)"
            board.notes.insert(0, "The sweep in this folder has since been run with other data or settings.")
            outdated.append(board)
        else:
            current.append(board)
    return current, outdated
