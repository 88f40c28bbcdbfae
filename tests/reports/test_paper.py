import json
import shutil
import subprocess
from pathlib import Path

import pytest
from scipy import stats

from tests.reports.boards import edited, markdown, report, with_test_groups

TRAINS = ["train_attribute"]


def named(file):
    return {"fingerprint": file, "dataset_kwargs": {"path": file}}


def rows_of_the_table():
    table = markdown().partition("## Test accuracy in percent")[2].split("\n\n")[1]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if "---" not in line]


def as_a_sweep(published):
    runs = {folder.name: {} for folder in Path("runs").iterdir()}
    manifest = {"format": 1, "title": "T", "changes": {}, "published": published, "runs": runs}
    Path("runs/sweep.json").write_text(json.dumps(manifest))


def test_methods_by_datasets_in_percent_with_the_best_in_bold(add_run):
    scores = [0.70, 0.75, 0.83]
    for seed, score in enumerate(scores):
        add_run("Ours", seed, test=(score, 0.1), requires=TRAINS, **named("a.csv"))
    add_run("ERM", test=(0.4, 0.1), **named("a.csv"))
    for file in ("b.csv", "c.csv"):
        add_run("ERM", test=(0.912, 0.1), **named(file))
    add_run("Ours", test=(0.9, 0.1), requires=TRAINS, **named("b.csv"))
    add_run("Plain", test=(0.5, 0.1), val_metric="acc_wc", **named("b.csv"))
    report()
    assert rows_of_the_table() == [
        ["Method", "a.csv", "b.csv", "c.csv"],
        ["*With attribute labels for training*", "", "", ""],
        ["Ours", f"**76.0 ± {100 * stats.tstd(scores):.1f}**", "90.0", "-"],
        ["*With attribute labels for validation only*", "", "", ""],
        ["ERM", "40.0", "**91.2**", "**91.2**"],
        ["*With no attribute labels*", "", "", ""],
        ["Plain, chosen by worst-class accuracy", "-", "50.0", "-"],
    ]
    latex = Path("out/leaderboard.tex").read_text()
    assert r"Ours & \textbf{76.0 $\pm$ 6.6} & 90.0 & - \\" in latex and latex.count(r"\begin{table*}") == 2
    assert "standard deviation over 1 to 3 seeds" in latex


def test_published_figures_are_marked_grouped_and_never_bold(add_run):
    with edited(add_run("ERM", test=(0.6, 0.1))) as results:
        groups = list(results["splits"]["test"]["acc_by_group"])
    other = {"model": "m", "validation": "v", "source": "S"}
    others = [{"method": "A", "acc_wg": 0.99, "labels": "train", **other}, {"method": "B", "acc_wg": 0.5, **other}]
    rows = [{"title": g, "split": "test", "metric": f"acc_{g}", "ERM": 0.9 - i / 10} for i, g in enumerate(groups)]
    as_a_sweep({"source": "P", "note": "Another model.", "others": others, "rows": rows})
    report()
    assert [row[:2] for row in rows_of_the_table()[1:]] == [
        ["*With attribute labels for training*", ""],
        ["A (S)†", "99.0"],
        ["*With attribute labels for validation only*", ""],
        ["ERM", "**60.0**"],
        ["ERM (P)†", "60.0"],
        ["*With labels that the source does not state*", ""],
        ["B (S)†", "50.0"],
    ]
    assert "† marks a published figure, which is never bold. Another model." in markdown()
    as_a_sweep({"source": "P", "rows": rows[:3]})  # the lowest of some groups is no worst group
    report()
    assert "†" not in markdown()


def test_columns_of_one_file_are_told_apart(add_run):
    for fingerprint, model, label in (("a", "m", "x"), ("b", "m", "y"), ("a", "n", "x")):
        add_run(fingerprint=fingerprint, model=model, dataset_kwargs={"path": "f.csv", "label": label})
    report()
    assert rows_of_the_table()[0] == ["Method", "f.csv, label=x, m", "f.csv, label=x, n", "f.csv, label=y"]


def test_ranks_and_wins_across_datasets_count_only_methods_that_ran_on_all(add_run):
    scores = {"ERM": (0.4, 0.9, 0.5), "A": (0.8, 0.9, 0.6), "B": (0.6, 0.7, 0.7), "Absent": (0.99, 0.99)}
    for name, own in scores.items():
        for file, score in zip("abc", own, strict=False):
            for seed in (0, 1):
                with_test_groups(add_run(name, seed, test=(score, 0.1), **named(file)), score, 100)
    report()
    table = markdown().partition("## Across 3 datasets: worst group")[2]
    assert "| ERM | 2.50 | 1 | 0 |\n| A | **1.50** | 2 | 1 |\n| B | 2.00 | 1 | 2 |" in table
    assert "for want of a result on every dataset: Absent." in table
    assert "Average rank" in Path("out/leaderboard.tex").read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_the_latex_compiles_whatever_the_names(add_run):
    for name in ("[a]*", r"*\input{gone} & #$^~é", "Plain"):
        for seed, score in enumerate((1.0, 0.01)):
            add_run(name, seed, test=(score, 0.1), **named("water_birds_%<|>.parquet"))
    report()
    Path("out/paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{leaderboard}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], cwd="out", check=True)
    assert Path("out/paper.pdf").exists()


def test_the_caption_holds_no_flag_of_the_sweep(add_run):
    add_run("ERM")
    as_a_sweep(
        {"source": "P", "others": [{"method": "A", "acc_wg": 0.5, "model": "m", "validation": "v", "source": "S"}]}
    )
    manifest = json.loads(Path("runs/sweep.json").read_text())
    Path("runs/sweep.json").write_text(json.dumps(manifest | {"changes": {"dataset_kwargs": {"path": "private.csv"}}}))
    report()
    assert "private" not in Path("out/leaderboard.tex").read_text()
