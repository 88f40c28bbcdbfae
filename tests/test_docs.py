"""Runs the commands and snippets of the README and docs, at a reduced size."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from tests import support
from tests.support import ROOT, blocks, commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RESULTS = ROOT / "docs/results.md"
# This suite itself, a test below, and tests/hosts/test_processes.py.
RUN_ELSEWHERE = ("make test", "make gpu-check", "torchrun", "accelerate")
WITH_BENCHMARKS = bool(os.environ.get("CDPLUGIN_BENCHMARKS"))  # their many processes take minutes to start


def reduced(command, tiny_bert):
    if command.startswith("make"):
        recipe = subprocess.check_output([*command.split(), "--dry-run", "--no-print-directory"], cwd=ROOT, text=True)
        command = recipe.splitlines()[-1].removeprefix(".venv/bin/")
    if not command.startswith(("run_expt.py", "cdplugin sweep")):
        return command
    command = command.replace("../wilds", os.environ.get("WILDS_CHECKOUT") or f"{ROOT}/tests/standin_checkout")
    command += " --n_epochs 1" + " --seeds 0" * ("sweep" in command)
    if re.search("suffix_amazon|table1", command):
        return f"{command} --model {tiny_bert} --dataset_kwargs n_per_class=50"
    if "reviews.csv" in command and "--model" not in command:
        return f"{command} --model {tiny_bert}"
    if "waterbirds" in command:
        return f"{command} --model small_cnn"
    return command + " --frac 0.05" * bool(re.search("review_tone|guess_vs|demo", command))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != RESULTS], ids=lambda page: page.name)
def test_a_page_in_order_on_generated_data(page, tiny_bert):
    rows = support.review_rows()
    support.write_csv(rows)
    support.write_csv([{**row, "p_good": i / 300} for i, row in enumerate(rows)], "scores.csv")
    support.write_waterbirds()  # these two are there already, so --download fetches nothing
    support.write_amazon("data/amazon_reviews/Appliances.json.gz")
    for language, code in blocks(page):
        assert language in ("python", "toml", "csv", "bash")
        if language == "python":
            exec(code, {})
        elif language in ("toml", "csv"):
            Path({"toml": "my.toml", "csv": "words.csv"}[language]).write_text(code)
        else:
            for command in (reduced(line, tiny_bert) for line in commands(code) if not line.startswith(RUN_ELSEWHERE)):
                if "worksheet import" in command:
                    support.write_csv(
                        [{**row, "rewrite": "fine"} for row in support.read_csv("sheet.csv")], "sheet.csv"
                    )
                status, output = (
                    support.run_in_subprocess(command)
                    if "--wilds_dir" in command
                    else (support.shell(command), command)
                )
                assert status == 0, output


@pytest.mark.skipif(not WITH_BENCHMARKS, reason="set CDPLUGIN_BENCHMARKS=1")
def test_the_gpu_check_on_a_tiny_model():
    script = ROOT / reduced("make gpu-check", None).split()[1]
    assert subprocess.check_output([sys.executable, script, "--tiny"], text=True).count("\nours  ") == 1


@pytest.fixture
def results_data(real_data, tiny_bert):
    """The results page's files, and its sweeps with tiny encoders."""
    import timm

    Path("data").mkdir()
    for file in real_data.glob("*.gz"):
        Path("data", file.name).symlink_to(file)
    with tarfile.open("data/pacs64.tar.gz") as tar:
        tar.extractall("data", filter="data")
    shutil.copytree(ROOT / "benchmarks", "benchmarks")
    subprocess.run([sys.executable, "benchmarks/pacs_table.py", "data/pacs64"], check=True)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), "tiny_resnet", safe_serialization=True)
    for file in Path("benchmarks").glob("*.toml"):
        text = re.sub(r'model = "timm/.*"', 'model = "tiny_resnet"', file.read_text()).replace("128, 128", "32, 32")
        file.write_text(re.sub(r'model = "(sentence|distilbert).*"', f'model = "{tiny_bert}"', text))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(line, id="-".join(line.split()[1:3]), marks=[pytest.mark.checkout] * ("--wilds_dir" in line))
        for _, code in blocks(RESULTS)
        for line in commands(code)
    ],
)
def test_the_results_page_on_its_real_data(command, results_data, tiny_bert):
    if "speed.py" in command:
        script = command.replace("../wilds", os.environ["WILDS_CHECKOUT"]).removeprefix("python")
        smaller = f"--steps 1 --no-images --model {tiny_bert}"
        printed = subprocess.check_output([sys.executable, *shlex.split(f"{script} {smaller}")], text=True)
        assert printed.count("\nWILDS ") == printed.count("\nours  ") == 2
    elif "scale.py" in command:
        cases, n_lines = ([], 8) if WITH_BENCHMARKS else (["--cases", "usage", "audit", "report"], 3)
        printed = subprocess.check_output([sys.executable, *command.split()[1:], "--size=0.01", *cases])
        assert printed.count(b"\n") == n_lines
    elif "intervals.py" in command:
        assert b"starred" in subprocess.check_output([sys.executable, *command.split()[1:], "--samples=2"])
    elif "benchmarks/" in command:
        assert support.shell(f"{command} --dry_run") == 0
        smaller = f"--frac 0.3 --out runs --algorithms ERM {'FullCDA' * ('frozen' in command)}"
        assert support.shell(f"{reduced(command, tiny_bert)} {smaller}") == 0
        assert pd.read_csv("runs/leaderboard.csv").data.nunique() == (5 if "frozen" in command else 4)
    else:
        assert support.shell(reduced(command, tiny_bert)) == 0 and any(Path().rglob("results.json"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                re.sub(r"\W+", "-", title.lower()) for title in re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            ]
