"""One report in every format, and the export for WILDS's evaluate.py."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from cdplugin.errors import UserError
from cdplugin.files.writing import write_text
from cdplugin.leaderboard import tables
from cdplugin.leaderboard.collecting import collect
from cdplugin.leaderboard.html_page import render_page
from cdplugin.leaderboard.published import published_tables
from cdplugin.leaderboard.selection import RULES, Board, boards_of
from cdplugin.leaderboard.standings import standings


def report(roots: Sequence[Path], out: Path, rule: str = "val_metric", export_wilds: bool = False) -> str:
    """Writes leaderboard.{html,md,csv,tex} into `out`, and returns the text for a terminal."""
    found = collect(roots)
    boards = [(board, standings(board)) for board in boards_of(found.finished, rule)]
    others = [t for f, manifest in found.manifests.items() for t in published_tables(f, manifest, found.finished, rule)]
    if found.unfinished:
        others.append(tables.unfinished_table(found.unfinished))
    every = [*(tables.leaderboard_table(*board) for board in boards), *others]
    titles = [manifest["title"] for manifest in found.manifests.values()]
    title = str(titles[0]) if len(titles) == 1 else "Leaderboard"
    intro = [f"Selection rule {rule}. {RULES[rule]}", tables.LEGEND]
    exported = _export([board for board, _ in boards], out / "wilds") if export_wilds else []
    markdown = [f"# {tables.markdown_text(title)}", *map(tables.markdown_text, intro), *map(tables.as_markdown, every)]
    files = {
        "html": render_page(title, intro, boards, others),
        "md": "\n\n".join(markdown) + "\n",
        "csv": tables.as_csv(boards, found.unfinished),
        "tex": "\n\n".join([*(f"% {line}" for line in intro), *map(tables.as_latex, every)]) + "\n",
    }
    for suffix, content in files.items():
        write_text(out / f"leaderboard.{suffix}", content)
    closing = [
        *intro,
        *exported,
        "Beside the page are .md, .csv and .tex files.",
        f"Page: {(out / 'leaderboard.html').resolve()}",
    ]
    return "\n\n".join([*map(tables.as_text, every), "\n".join(closing)])


def _export(boards: list[Board], folder: Path) -> list[str]:
    """{method}/{dataset}/ holds one file a split and seed, since evaluate.py takes the first that matches."""
    copies: dict[Path, list[Path]] = {}
    for board in boards:
        for method in board.methods:
            files = []
            for pick in method.picks.values():
                is_last = pick.entry is pick.results["history"][-1]
                name = "best" if pick.is_saved_epoch else "last" if is_last else pick.entry["epoch"]
                if not (saved := sorted(pick.folder.glob(f"*_epoch:{name}_pred.csv"))):
                    raise UserError(
                        f"{pick.folder} kept no predictions for epoch {name}. Export with --rule val_metric."
                    )
                files += saved
            target = folder / re.sub(r"[^\w=-]+", "_", method.name).strip("_") / Path(pick.results["dataset"]).name
            if target in copies:
                raise UserError(f"Two boards use {target.name}, and WILDS's layout holds one. Export them separately.")
            copies[target] = files
    for target, files in copies.items():
        target.mkdir(parents=True, exist_ok=True)
        for stale in target.glob("*_pred.csv"):
            stale.unlink()
        for file in files:
            shutil.copyfile(file, target / file.name)
    return [f"For WILDS's evaluate.py: {folder}/METHOD/DATASET"]
