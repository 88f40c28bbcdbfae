"""Options that stay apart, --curve, the files of every figure, and the width of a board."""

import json
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from cdplugin.pages.tables import Cell, ReportTable, Verdict, as_text
from cdplugin.sweeps.plan import Plan
from tests import support
from tests.reports.boards import markdown, report
from tests.support import ROOT, shell

SHAPES = f'name = "{ROOT}/examples/shapes.py:Shapes"\nmodel = "linear"'


def curve(name):
    return pd.read_csv(f"out/figures/curve_{name}.csv", keep_default_na=False, na_values=[""])


def sweep(text):
    Path("s.toml").write_text(text)
    assert shell("cdplugin sweep s.toml --out runs") == 0
    return pd.read_csv("runs/leaderboard.csv")


def add_tau(add_run, tau, worst, **more):
    add_run("PriorCorrectedERM", test=(worst, 0.1), algorithm_kwargs={"tau": tau}, **more)


@pytest.mark.slow
def test_a_list_of_a_methods_option_gives_rows_and_a_list_in_a_search_is_tuned(in_this_process):
    methods = '["ERM", { name = "PriorCorrectedERM", algorithm_kwargs = { tau = [0, 0.5, 1] } }]'
    text = f"algorithms = {methods}\n[[datasets]]\n{SHAPES}\nweight_decay = [0.01, 0.1]"
    board = sweep(text).set_index("method")
    names = [f"PriorCorrectedERM (prior=balanced, tau={tau})" for tau in (0, 0.5, 1)]
    assert sorted(board.index) == sorted(["ERM", *names]) and board.chosen.str.startswith("weight_decay=").all()
    assert board.acc_wg["ERM"] == board.acc_wg[names[0]] < board.acc_wg[names[1]] < board.acc_wg[names[2]]
    report("--curve tau")
    assert curve("tau")["test worst-group accuracy"].tolist() == pytest.approx(board.acc_wg[["ERM", *names]].tolist())
    assert sweep(f"search = 2\n{text}").method.tolist() == ["PriorCorrectedERM (prior=balanced)", "ERM"]


def test_options_that_a_search_is_given_stay_apart_and_those_that_it_draws_do_not():
    fixed = ", ".join(f'{{ name = "LISA", algorithm_kwargs = {{ alpha = {alpha} }} }}' for alpha in (1, 2))
    Path("s.toml").write_text(f'search = 2\ndatasets = ["colored_digits"]\nalgorithms = [{fixed}, "VSLoss"]')
    apart = [(job.config.algorithm, job.apart) for job in Plan("s.toml", {}).jobs]
    assert apart == [("LISA", ("algorithm_kwargs.alpha",))] * 4 + [("VSLoss", ())] * 2


def test_a_curve_shows_each_value_of_an_option_that_the_tables_tune(add_run):
    add_run("ERM", test=(0.3, 0.1))
    for tau, worst in ((10, 0.5), (2.0, 0.7), ("auto", 0.8)):
        add_tau(add_run, tau, worst)
    assert len(report()) == 2 and report().equals(report("--curve tau"))
    found = curve("tau").fillna("")
    assert found.iloc[:, [0, 1, 2, -1]].values.tolist() == [
        ["ERM", "", 0.3, "level"],
        ["PriorCorrectedERM", 2, 0.7, ""],
        ["PriorCorrectedERM", 10, 0.5, ""],
        ["PriorCorrectedERM (tau=auto)", "", 0.8, "level"],
    ]
    assert "Test worst-group accuracy against tau" in Path("out/leaderboard.html").read_text()
    report("--curve tau --metric flip_rate")
    assert curve("tau_flip_rate").columns[2] == "test flip rate" and len(curve("tau")) == 4
    report("--curve tau --metric ece")
    assert curve("tau_ece").columns[2] == "test calibration error before scaling"


def test_of_several_rows_of_erm_a_gain_is_over_the_one_that_validation_prefers(add_run):
    for width, val, worst in ((1, 0.2, 0.9), (32, 0.6, 0.5), (64, 0.4, 0.1)):
        add_run("ERM", val=(val, 0), test=(worst, 0.1), model_kwargs={"width": width})
    add_run("Ours", val=(0.9, 0), test=(0.7, 0.1))
    runs = {folder.name: {} for folder in Path("runs").iterdir()}
    manifest = {"format": 2, "title": "T", "runs": runs, "apart": {name: ["model_kwargs.width"] for name in runs}}
    Path("runs/sweep.json").write_text(json.dumps(manifest))
    assert report().gain_over_erm[0] == pytest.approx(0.2) and "against ERM (width=32) it gains 20.0" in markdown()


def test_an_option_of_the_data_names_its_boards_and_joins_them_in_a_curve(add_run):
    for n, worst in ((1000, 0.9), (200, 0.6)):
        for model in ("small", "large"):
            data = {"dataset": "blobs", "model": model, "fingerprint": str(n), "dataset_kwargs": {"n": n, "noise": 1}}
            add_run("ERM", test=(worst - (model == "small") / 10, 0.1), **data)
    titles = report("--curve n").title.tolist()
    assert titles == [f"blobs, n={n} · {model}" for n in (200, 1000) for model in ("large", "small")]
    assert curve("n").iloc[:, 1:3].values.tolist() == [[200, 0.6], [1000, 0.9]]
    assert curve("n_2").iloc[:, 1:3].values.tolist() == [[200, 0.5], [1000, 0.8]]
    assert r"against n: blobs $\cdot$ small" in Path("out/figures/curve_n_2.tex").read_text()


def test_a_curve_that_cannot_be_drawn_is_refused_before_anything_is_written(add_run, refused):
    add_tau(add_run, 1, 0.5, dataset_kwargs={"size": 1}, model_kwargs={"size": 1})
    add_tau(add_run, 2, 0.5, dataset_kwargs={"size": 2}, model_kwargs={"size": 2}, fingerprint="b")
    refused("cdplugin report runs --out out --curve tua", "tua has not", "tau")
    refused("cdplugin report runs --out out --curve size", "dataset_kwargs.size or model_kwargs.size")
    refused("cdplugin report runs --out out --curve tau", "No runs that differ in tau alone")
    refused("cdplugin report runs --out out --curve tau --metric acc_gw", "Did you mean 'acc_wg'")
    refused("cdplugin report runs --out out --metric acc_avg", "Add --curve")
    assert not Path("out").exists()


def test_every_figure_of_the_page_is_a_pdf_and_a_csv_that_stay_the_same(add_run, refused):
    add_run(val=(0.25, 0.75)), add_run(seed=1, val=(0.5, 1.0))
    report()
    first = support.snapshot("out/figures")
    pdfs = [content for path, content in first.items() if path.suffix == ".pdf"]
    assert len(pdfs) == len(first) / 2 == Path("out/leaderboard.html").read_text().count("image/svg+xml") == 3
    assert all(pdf.startswith(b"%PDF") and b"/Type3" not in pdf for pdf in pdfs)
    (learning,) = Path("out/figures").glob("*learning_curves.csv")
    assert pd.read_csv(learning).values.tolist() == [["ERM", 0, 0.375, 0.25, 0.5], ["ERM", 1, 0.875, 0.75, 1]]
    report()
    assert support.snapshot("out/figures") == first
    learning.write_text("my own numbers")
    refused("cdplugin report runs --out out", "may hold your work")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_curve_compiles_whatever_the_names(add_run):
    for name in (r"_$\frac{$ & %", "=cmd()"):
        for value in (1, 2):
            add_run(name, algorithm_kwargs={"a_b%": value})
    report("--curve a_b%")
    assert set(curve("a_b").method) == {r"_$\frac{$ & %", "'=cmd()"}
    Path("out/paper.tex").write_text(
        r"\documentclass{article}\usepackage{graphicx}\begin{document}\input{figures/curve_a_b}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], cwd="out", check=True)
    assert Path("out/paper.pdf").stat().st_size > Path("out/figures/curve_a_b.pdf").stat().st_size / 2


def test_a_board_fits_120_columns_and_loses_nothing(add_run, capsys):
    for name in ("ERM", "A method of great length " * 4):
        for seed in (0, 1):
            add_run(name, seed, requires=["train_attribute"], test=(0.5 + seed / 10, 0.1))
    Path("runs/3/results.json").rename("runs/3/kept.json")
    report()
    lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Page: ")]
    assert max(map(len, lines)) <= 120
    assert all(any(words in line for line in lines) for words in ("0.550 ± 0.071", "Calibration error", "Needs"))


def test_a_long_command_is_continued_as_a_shell_reads_it():
    command = "echo 'one two three four' 'it'\"'\"'s' '$(five)' six seven"
    table = ReportTable("T", "", ["a"], [[Cell("b")]], [], verdict=Verdict([], "Run:", [command]))
    printed = as_text(table, 28).partition("Run:\n")[2].partition("\n\n")[0]
    assert printed.count("\n") == 3 and max(map(len, printed.splitlines())) <= 28
    assert subprocess.check_output(printed, shell=True, text=True) == "one two three four it's $(five) six seven\n"


@pytest.mark.parametrize(("name", "n_runs"), [("correlation", 60), ("tau", 24)])
def test_the_example_sweeps_are_valid(name, n_runs):
    assert len(Plan(f"{ROOT}/examples/{name}.toml", {}).jobs) == n_runs
