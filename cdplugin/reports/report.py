"""One report in every format."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from cdplugin.core.errors import UserError, for_terminal
from cdplugin.core.options import RULES
from cdplugin.data.writing import claim_outputs, write_output
from cdplugin.pages.tables import ReportTable, as_latex, as_markdown, as_text, markdown_text, wrapped
from cdplugin.reports.boards import Board, boards_of
from cdplugin.reports.bundle import Request, bundled, opened
from cdplugin.reports.collection import Collection, Run, collect
from cdplugin.reports.curves import curves_of
from cdplugin.reports.figures import Figure, palette
from cdplugin.reports.leaderboard import as_csv, definitions_for, leaderboard, pairs_as_csv, unfinished_table
from cdplugin.reports.page import page
from cdplugin.reports.paper import paper_tables, published_tables
from cdplugin.reports.plots import figures_of
from cdplugin.reports.wilds_export import export_for_wilds
from cdplugin.runs.upgrade.sweeps import kept_no_record_of_reports

_PAGE, _PAPER = "leaderboard.html", "leaderboard.tex"
_TERMINAL, _MOST_PLOTTED_BOARDS = 120, 20
_KEPT_CHOICES = "A search's winner and an exact head's L2 strength stay as the run's own metric chose them."
_BESIDE_THE_PAGE = (
    "Beside the page are .md, .csv and .tex files. The .md and the .tex hold a table for a paper, "
    "leaderboard.pairs.csv compares every two methods, and figures/ has each figure as a PDF and a CSV."
)
log = logging.getLogger(__name__)


def report(
    roots: Sequence[Path],
    out: Path | None = None,
    *,
    rule: str | None = None,
    curve: str | None = None,
    metric: str | None = None,
    bundle: Path | None = None,
    export_wilds: bool = False,
    current_only: bool = False,
) -> str:
    """Writes the report's files into `out`, and returns the text for a terminal. A root may be a bundle.

    With `current_only`, a sweep's folder gives only the runs that the sweep last asked for.
    """
    with ExitStack() as stack:
        request, came_with = Request(roots=list(roots), out=out or roots[0], rule="val_metric"), None
        if any(root.is_file() for root in roots):
            if len(roots) > 1 or bundle or export_wilds:
                raise UserError("A bundle is reported on by itself, with no other folder, --bundle or --export.")
            request, came_with = stack.enter_context(opened(roots[0]))
            out = out or roots[0].with_name(f"{roots[0].stem}_report")
        asked = {name: value for name, value in (("rule", rule), ("curve", curve), ("metric", metric)) if value}
        request, out = request.model_copy(update=asked), out or request.out
        if metric and not request.curve:
            raise UserError("--metric chooses what --curve draws. Add --curve OPTION.")
        found = collect(request.roots, request.rule, current_only)
        found.finished = [replace(run, is_bundled=came_with is not None) for run in found.finished]
        claim_report(out, [*found.sweeps, *(run.folder for run in found.finished)])
        made = _Report(request, found)
        claim_outputs([bundle], flag="--bundle")
        claim_outputs([*(out / name for name in made.files), bundle])
        closing = export_for_wilds(made.current, out / "wilds") if export_wilds else []
        for name, content in made.files.items():
            write_output(out / name, content)
        if bundle:  # the page shows rows of the data
            content, lacks = bundled(request, found, {name: one for name, one in made.files.items() if name != _PAGE})
            write_output(bundle, content)
            closing += [*lacks, f"Bundle: {bundle}"]
        if came_with and not asked:
            is_same = (came_with / _PAPER).read_bytes() == (out / _PAPER).read_bytes()
            closing.append(
                f"The tables for a paper {'are the same as' if is_same else 'differ from'} the bundle's own."
            )
    closing += [f"Curve: {out / name}, and .csv and .tex" for name in made.curve_files]
    closing.append(f"Page: {(out / _PAGE).resolve()}")
    return for_terminal("\n".join([made.text, *closing]))


class _Report:
    """`files` holds the content of each, by its path within the report's folder."""

    def __init__(self, request: Request, found: Collection) -> None:
        runs, self.files, self.curve_files = found.finished, dict[str, str | bytes](), list[str]()
        boards = boards_of(runs)
        self.current = [board for board in boards if not board.is_outdated]
        curves = self._curves(runs, request.curve, request.metric) if request.curve else {}
        tables = {board: leaderboard(board) for board in boards}
        (for_a_paper, ranks), others = paper_tables(self.current, found.sweeps, request.rule), list[ReportTable]()
        for folder, sweep in found.sweeps.items():
            if sweep.get("published"):
                others += published_tables(
                    [r for r in runs if r.folder.parent == folder and not r.is_superseded], sweep
                )
        on_selection = [f"{RULES[request.rule]} (Selection rule: {request.rule}.)"]
        if request.rule != "val_metric" and any(run.has_lost_a_search or run.record.l2 for run in runs):
            on_selection.append(_KEPT_CHOICES)
        comments = [*on_selection, *found.left_out, "Needs the booktabs package."]
        if found.unfinished:
            others.append(unfinished_table(found.unfinished))
            comments.append(f"{len(found.unfinished)} run(s) have no result, and count in no figure.")
        titles = [str(sweep["title"]) for sweep in found.sweeps.values()]
        title, definitions = titles[0] if len(titles) == 1 else "Leaderboard", definitions_for(boards) + on_selection

        colors = palette({method.name for board in boards for method in board.methods})
        plots = {board: self._plots(board, colors) for board in boards[:_MOST_PLOTTED_BOARDS]}
        texts = {"title": title, "intro": found.left_out, "definitions": definitions, "out": request.out}
        self.files[_PAGE] = page(tables, plots, colors, curves=curves, others=for_a_paper + ranks + others, **texts)
        markdown = [f"# {markdown_text(title)}", *map(markdown_text, found.left_out)]
        markdown += map(as_markdown, [*tables.values(), *for_a_paper, *ranks, *others])
        self.files["leaderboard.md"] = (
            "\n\n".join([*markdown, "## Definitions", *map(markdown_text, definitions)]) + "\n"
        )
        self.files["leaderboard.csv"] = as_csv(boards, found.unfinished, request.out)
        self.files["leaderboard.pairs.csv"] = pairs_as_csv(boards)
        latex = ["\n".join(f"% {line}" for line in comments), *map(as_latex, for_a_paper + ranks)]
        self.files[_PAPER] = "\n\n".join(latex) + "\n"
        closing = "\n".join(wrapped([*definitions, *found.left_out, _BESIDE_THE_PAGE], _TERMINAL))
        self.text = "\n\n".join([*(as_text(one, _TERMINAL) for one in (*tables.values(), *ranks, *others)), closing])

    def _plots(self, board: Board, colors: Mapping[str, str]) -> dict[str, str]:
        return {one.title: self._add(one, f"{board.title} {one.title}")[1] for one in figures_of(board, colors)}

    def _curves(self, runs: list[Run], option: str, metric: str) -> dict[str, str]:
        drawn = {}
        for curve in curves_of(runs, option, metric):
            words = f"curve {curve.figure.x_label} {'' if metric == 'acc_wg' else metric}"
            stem, drawn[curve.figure.title] = self._add(curve.figure, words, has_legend_on_a_page=True)
            self.files[f"{stem}.tex"] = curve.as_latex(stem)
            self.curve_files.append(f"{stem}.pdf")
        return drawn

    def _add(self, figure: Figure, words: str, has_legend_on_a_page: bool = False) -> tuple[str, str]:
        """Returns the path of its files without a suffix, which LaTeX can read, and its SVG."""
        name = "figures/" + re.sub(r"[^a-z0-9]+", "_", words.lower()).strip("_")[-150:]
        stem = next(one for n in count(1) if f"{(one := name + f'_{n}' * (n > 1))}.pdf" not in self.files)
        svg, self.files[f"{stem}.pdf"] = figure.drawn(has_legend_on_a_page)
        self.files[f"{stem}.csv"] = figure.as_csv()
        return stem, svg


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
