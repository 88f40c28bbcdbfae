"""One report in every format."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cdplugin.core.errors import UserError, for_terminal
from cdplugin.core.options import RULES
from cdplugin.data.writing import claim_outputs, write_output
from cdplugin.pages.tables import ReportTable, as_latex, as_markdown, as_text, markdown_text
from cdplugin.reports.boards import boards_of
from cdplugin.reports.collection import collect
from cdplugin.reports.leaderboard import as_csv, definitions_for, leaderboard, unfinished_table
from cdplugin.reports.page import page
from cdplugin.reports.paper import paper_tables, published_tables
from cdplugin.reports.wilds_export import export_for_wilds
from cdplugin.runs.upgrade.sweeps import kept_no_record_of_reports

log = logging.getLogger(__name__)


def report(
    roots: Sequence[Path], out: Path, rule: str = "val_metric", export_wilds: bool = False, current_only: bool = False
) -> str:
    """Writes leaderboard.{html,md,csv,tex} into `out`, and returns the text for a terminal.

    With `current_only`, a sweep's folder gives only the runs that the sweep last asked for.
    """
    found = collect(roots, rule, current_only)
    claim_report(out, [*found.sweeps, *(run.folder for run in found.finished)])
    boards = boards_of(found.finished)
    current = [board for board in boards if not board.is_outdated]
    tables = {board: leaderboard(board) for board in boards}
    for_a_paper, others = paper_tables(current, found.sweeps, rule), list[ReportTable]()
    for folder, sweep in found.sweeps.items():
        if sweep.get("published"):
            own = [run for run in found.finished if run.folder.parent == folder and not run.is_superseded]
            others.extend(published_tables(own, sweep))
    on_selection = [f"{RULES[rule]} (Selection rule: {rule}.)"]
    if rule != "val_metric" and any(run.has_lost_a_search or run.record.l2 for run in found.finished):
        on_selection.append(
            "A search's winner and an exact head's L2 strength stay as the run's own metric chose them."
        )
    comments = [*on_selection, *found.left_out, "Needs the booktabs package."]
    if found.unfinished:
        others.append(unfinished_table(found.unfinished))
        comments.append(f"{len(found.unfinished)} run(s) have no result, and count in no figure.")
    titles = [str(sweep["title"]) for sweep in found.sweeps.values()]
    title, definitions = titles[0] if len(titles) == 1 else "Leaderboard", definitions_for(boards) + on_selection
    exported = export_for_wilds(current, out / "wilds") if export_wilds else []

    markdown = [f"# {markdown_text(title)}", *map(markdown_text, found.left_out)]
    markdown += map(as_markdown, [*tables.values(), *for_a_paper, *others])
    markdown += ["## Definitions", *map(markdown_text, definitions)]
    files = {
        "html": page(
            tables, out, title=title, intro=found.left_out, others=for_a_paper + others, definitions=definitions
        ),
        "md": "\n\n".join(markdown) + "\n",
        "csv": as_csv(boards, found.unfinished, out),
        "tex": "\n\n".join(["\n".join(f"% {line}" for line in comments), *map(as_latex, for_a_paper)]) + "\n",
    }
    for suffix, content in files.items():
        write_output(out / f"leaderboard.{suffix}", content)
    closing = [*definitions, *found.left_out, *exported]
    closing.append("Beside the page are .md, .csv and .tex files. The .md and the .tex hold a table for a paper.")
    closing.append(f"Page: {(out / 'leaderboard.html').resolve()}")
    return for_terminal("\n\n".join([*map(as_text, [*tables.values(), *others]), "\n".join(closing)]))


def claim_report(out: Path, reported: Sequence[Path]) -> None:
    """Refuses to replace a file that no report is known to have written, unless it can be kept under another name.

    That is done where reports kept no record: for a whole set of files, or beside the runs of such a time.
    """
    paths = [out / f"leaderboard.{suffix}" for suffix in ("html", "md", "csv", "tex")]
    kept = {path: path.with_stem("leaderboard.earlier") for path in paths if path.is_file() and not _is_free(path)}
    within = (folder for folder in reported if folder.resolve().is_relative_to(out.resolve()))
    is_earlier = kept and (len(kept) == len(paths) or kept_no_record_of_reports(within))
    if is_earlier and not any(map(os.path.lexists, kept.values())):
        for path, aside in kept.items():
            path.rename(aside)
        log.warning("The earlier leaderboard files in %s are kept as leaderboard.earlier.*.", out)
    claim_outputs(paths)


def _is_free(path: Path) -> bool:
    with suppress(UserError):
        claim_outputs([path])
        return True
    return False
