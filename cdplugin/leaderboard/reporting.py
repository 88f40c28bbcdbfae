"""One report in every format."""

from collections.abc import Sequence
from pathlib import Path

from cdplugin.choices import RULES
from cdplugin.files.writing import write_text
from cdplugin.leaderboard import markup, tables
from cdplugin.leaderboard.collecting import collect
from cdplugin.leaderboard.html_page import render_page
from cdplugin.leaderboard.published import published_tables
from cdplugin.leaderboard.selection import boards_of
from cdplugin.leaderboard.standings import standings
from cdplugin.leaderboard.wilds_export import export_for_wilds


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
    exported = export_for_wilds([board for board, _ in boards], out / "wilds") if export_wilds else []
    markdown = [f"# {markup.markdown_text(title)}", *map(markup.markdown_text, intro), *map(markup.as_markdown, every)]
    files = {
        "html": render_page(title, intro, boards, others),
        "md": "\n\n".join(markdown) + "\n",
        "csv": tables.as_csv(boards, found.unfinished),
        "tex": "\n\n".join([*(f"% {line}" for line in intro), *map(markup.as_latex, every)]) + "\n",
    }
    for suffix, content in files.items():
        write_text(out / f"leaderboard.{suffix}", content)
    closing = [
        *intro,
        *exported,
        "Beside the page are .md, .csv and .tex files.",
        f"Page: {(out / 'leaderboard.html').resolve()}",
    ]
    return "\n\n".join([*map(markup.as_text, every), "\n".join(closing)])
