"""Runs each page's `bash` and `python` blocks in order, on generated data and at a reduced size.

Blocks marked `sh` install things or start benchmarks and launchers, and are not run here.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def reduced(command, tiny_bert):
    if not command.startswith(("run_expt.py", "cdplugin sweep")):
        return command
    command = command.replace("../wilds", os.environ.get("WILDS_CHECKOUT") or f"{support.ROOT}/tests/standin_checkout")
    command += " --n_epochs 1" + " --seeds 0" * ("sweep" in command)
    if "benchmarks/" in command:  # hundreds of runs on five real datasets
        return f"{command} --dry_run"
    if re.search("suffix_amazon|table1", command):
        return f"{command} --model {tiny_bert} --dataset_kwargs n_per_class=50"
    if "reviews.csv" in command:
        return f"{command} --model {tiny_bert}"
    return (
        command
        + " --model small_cnn" * ("waterbirds" in command)
        + " --frac 0.05" * bool(re.search("review_tone|guess_vs", command))
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if {"bash", "python"} & dict(blocks(p)).keys()], ids=lambda p: p.name
)
def test_commands_and_snippets(page, tiny_bert):
    rows = support.review_rows()
    support.write_csv(rows), support.write_csv([{**row, "p_good": i / 300} for i, row in enumerate(rows)], "scores.csv")
    support.write_waterbirds()
    for name in (
        "amazon_reviews/Appliances.json.gz",
        "amazon2018_video_games.json.gz",
    ):  # so --download fetches nothing
        support.write_amazon(f"data/{name}")
    shutil.copytree(support.ROOT / "benchmarks", "benchmarks")
    for path in re.findall(r'path = "(.*?)"', "".join(file.read_text() for file in Path("benchmarks").glob("*.toml"))):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).touch()
    for language, code in blocks(page):
        if language == "python":
            exec(code, {})
        elif language == "toml":
            Path("my.toml").write_text(code)
        for line in code.replace("\\\n", "").splitlines() if language == "bash" else ():
            command = reduced(line.partition("  #")[0], tiny_bert)
            if "worksheet import" in command:
                support.write_csv([{**row, "rewrite": "fine"} for row in support.read_csv("sheet.csv")], "sheet.csv")
            status, output = support.apart(command) if "--wilds_dir" in command else (support.shell(command), command)
            assert status == 0, output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                re.sub(r"\W+", "-", title.lower()) for title in re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            ]
