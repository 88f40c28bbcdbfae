"""A sweep that is run again after its data, its code, its encoder or our defaults have changed."""

import json
import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

from cdplugin.algorithms.prior_corrected import PriorCorrectedERM
from cdplugin.core import registry
from cdplugin.core.user_code import code_digest, own_files
from tests.support import TABLE, results, review_rows, shell, train, write_csv, write_waterbirds

SWEEP = """
algorithms = ["ERM"]
[[datasets]]
name = "table"
model = "bag_of_words"
dataset_kwargs = {path = "reviews.csv", text = "body", label = "rating", attribute = "topic", split = "part"}
n_epochs = 1
"""
METHOD = """from cdplugin import Algorithm
class Scaled(Algorithm):
    def loss(self, logits, batch):
        from lab_tools import factor
        return factor.FACTOR * super().loss(logits, batch)
"""
DATASET = """import numpy as np
from cdplugin import AttributeDataset
from .sizes import N_ROWS
class Notes(AttributeDataset):
    defaults = {"model": "bag_of_words", "n_epochs": 1}
    def __init__(self):
        i = np.arange(N_ROWS)
        splits = np.array(["train", "val", "test"])[i // 4 % 3]
        super().__init__([f"w{n % 2} n{n}" for n in i], i % 2, {"z": i // 2 % 2}, splits)
"""


@pytest.fixture(autouse=True)
def rows(in_a_scratch_folder, in_this_process, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    rows = [
        {**row, "part": ["train", "train", "val", "test", "train"][i % 5]} for i, row in enumerate(review_rows(120))
    ]
    write_csv(rows)
    Path("s.toml").write_text(SWEEP)
    yield rows
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def sweep(capsys):
    """Runs the sweep, and returns how many of its runs were finished before, with all that it printed."""

    def run(more=""):
        capsys.readouterr()
        assert shell(f"cdplugin sweep s.toml {more}") == 0
        out, err = capsys.readouterr()
        n_finished = (
            out.count("finished run_expt") if "--dry_run" in more else int(out.split(" finished,")[0].split()[-1])
        )
        return n_finished, out + err

    return run


def seeds_by_row(*folders):
    assert shell(f"cdplugin report {' '.join(folders or map(str, Path('runs/s').glob('*_seed*')))} --out out") == 0
    return sorted(pd.read_csv("out/leaderboard.csv").seeds)


@pytest.mark.parametrize("change", [{"body": "other words"}, {"rating": "good"}, {"part": "val"}])
def test_a_changed_cell_makes_new_runs_on_a_board_of_their_own(change, rows, sweep):
    sweep()
    write_csv([rows[0] | change, *rows[1:]])
    n_finished, printed = sweep("--seeds 0 1")
    assert n_finished == 0 and "The data of reviews.csv has changed since 1 run(s)" in printed
    assert seeds_by_row() == [1, 2]
    write_csv(rows)
    assert sweep("--dry_run")[0] == 1


def test_a_module_that_a_loose_method_imports_is_part_of_it_and_its_path_is_not(sweep, refused):
    write(
        {"lab_method.py": METHOD, "lab_tools/__init__.py": "", "lab_tools/factor.py": "FACTOR = 2", "lab_idle.py": ""}
    )
    sweep("--algorithms ERM lab_method.py:Scaled --keep all")
    write({"lab_idle.py": "x = 1"})
    for name in ("lab_method:Scaled", f"{Path.cwd()}/../{Path.cwd().name}/lab_method.py:Scaled"):
        assert sweep(f"--algorithms ERM {name} --dry_run")[0] == 2
    write({"lab_tools/factor.py": "FACTOR = 30"})
    (run,) = Path("runs/s").glob("*Scaled*")
    command = f"run_expt.py {TABLE} split=part --n_epochs 1 --algorithm lab_method:Scaled --resume --log_dir {run}"
    refused(command, "The file of lab_method:Scaled has changed")
    n_finished, printed = sweep("--algorithms lab_method.py:Scaled --seeds 0 1")
    assert n_finished == 0 and "The code of lab_method.py:Scaled has changed" in printed
    assert seeds_by_row() == [1, 1, 2]


def test_a_packaged_dataset_is_known_by_its_code_and_by_what_it_gives(sweep, monkeypatch):
    package = {"__init__.py": "", "notes.py": DATASET, "sizes.py": "N_ROWS = 96", "other.py": ""}
    write({f"site-packages/lab_plugin/{name}": text for name, text in package.items()})
    monkeypatch.syspath_prepend("site-packages")
    monkeypatch.setitem(registry.datasets.targets, "notes", "lab_plugin.notes:Notes")
    Path("s.toml").write_text('algorithms = ["ERM"]\ndatasets = ["notes"]')
    sweep()
    write({"site-packages/lab_plugin/other.py": "x = 1"})
    assert sweep("--dry_run")[0] == 1
    write({"site-packages/lab_plugin/sizes.py": "N_ROWS = 8 * 12"})
    assert sweep("--seeds 0 1")[0] == 0 and seeds_by_row() == [1, 2]
    monkeypatch.setattr("lab_plugin.notes.N_ROWS", 120)  # as if a file that it reads had changed
    assert sweep("--dry_run")[0] == 0


def test_only_a_users_own_modules_count(monkeypatch):
    source = "import json, importlib, cdplugin, lab_library\nimportlib.import_module('lab_late')\n"
    write({"a/lab_main.py": source, "a/lab_late.py": "import lab_main", "site-packages/lab_library.py": ""})
    monkeypatch.syspath_prepend("site-packages")
    shutil.copytree("a", "b")
    before = code_digest(own_files("lab_main", Path("a/lab_main.py").resolve()))
    write({"site-packages/lab_library.py": "x = 1", "a/lab_late.py": "x = 1"})
    assert code_digest(own_files("lab_main", Path("b/lab_main.py").resolve())) == before
    assert code_digest(own_files("lab_main", Path("a/lab_main.py").resolve())) != before


@pytest.mark.slow
def test_a_replaced_encoder_makes_new_runs(tiny_bert, sweep):
    shutil.copytree(tiny_bert, "encoder")
    Path("s.toml").write_text(
        SWEEP.replace("bag_of_words", "encoder").replace("n_epochs = 1", "freeze_featurizer = true")
    )
    sweep()
    assert sweep("--dry_run")[0] == 1 and "l2" in results(next(Path("runs/s").glob("table_*")))
    weights = {name: torch.flip(tensor, [0]) for name, tensor in load_file("encoder/model.safetensors").items()}
    save_file(weights, "encoder/model.safetensors", {"format": "pt"})
    n_finished, printed = sweep("--seeds 0 1")
    assert n_finished == 0 and "The encoder in encoder has changed" in printed and seeds_by_row() == [1, 2]


def test_a_later_change_of_a_default_reaches_only_a_new_folder(sweep, monkeypatch):
    sweep("--algorithms PriorCorrectedERM")
    monkeypatch.setitem(PriorCorrectedERM.__init__.__kwdefaults__, "tau", 1.5)
    monkeypatch.setitem(registry.models.load("bag_of_words").defaults, "lr", 0.5)
    n_finished, printed = sweep("--algorithms PriorCorrectedERM ERM --seeds 0 1")
    assert n_finished == 1 and "and keeps them: lr=0.01, tau=auto." in printed and seeds_by_row() == [2, 2]
    assert "prepared in an earlier way" not in printed
    assert {results(run)["config"]["lr"] for run in Path("runs/s").glob("table_*")} == {0.01}
    assert "keeps them" not in sweep("--algorithms PriorCorrectedERM --out new")[1]
    config = results(next(Path("new").glob("table_*")))["config"]
    assert (config["lr"], config["algorithm_kwargs"]["tau"]) == (0.5, 1.5)


def test_a_users_own_edit_of_a_default_takes_effect(sweep):
    write({"lab_rate.py": "from cdplugin import Algorithm\nclass Fast(Algorithm):\n    defaults = {'lr': 0.2}\n"})
    sweep("--algorithms lab_rate:Fast")
    write({"lab_rate.py": Path("lab_rate.py").read_text().replace("0.2", "0.375")})
    del sys.modules["lab_rate"]
    sweep("--algorithms lab_rate:Fast")
    assert sorted(results(run)["config"]["lr"] for run in Path("runs/s").glob("table_*")) == [0.2, 0.375]


def test_runs_whose_data_is_gone_are_not_taken_on_trust(sweep, refused):
    write_waterbirds()
    Path("s.toml").write_text(
        'algorithms = ["ERM"]\ndatasets = [{name = "waterbirds", model = "small_cnn", n_epochs = 1}]'
    )
    sweep("--target_resolution 16 16")
    shutil.rmtree("data")
    refused(
        "cdplugin sweep s.toml --target_resolution 16 16", "cannot be checked against their data", "cdplugin report"
    )


def test_a_printed_command_makes_the_run_that_the_sweep_wants(sweep):
    for seed in (0, 1):  # in a new folder, and then in one with a sweep.json
        (command,) = re.findall("^to run +(.*)", sweep(f"--seeds {seed} --dry_run")[1], re.MULTILINE)
        assert shell(command) == 0 and sweep(f"--seeds {seed}")[0] == 1


def test_a_run_of_the_users_in_the_folder_is_neither_adopted_nor_pruned(sweep):
    train(f"{TABLE} split=part --algorithm ERM --n_epochs 1", "runs/s/mine")
    assert sweep("--keep none")[0] == 0 and len(list(Path("runs/s/mine").glob("*.pth"))) == 2
    assert "mine" not in json.loads(Path("runs/s/sweep.json").read_text())["runs"]


@pytest.mark.slow
def test_with_no_attribute_a_board_speaks_of_classes_and_inference_stands_apart(sweep):
    Path("s.toml").write_text(SWEEP.replace(' attribute = "topic",', "") + "infer_attribute = [false, true]")
    _, printed = sweep("--algorithms ERM PriorCorrectedERM")
    table = pd.read_csv("runs/s/leaderboard.csv")
    assert {board: sorted(own) for board, own in table.groupby("board").method} == {
        "table · bag_of_words · no attribute": ["ERM", "PriorCorrectedERM (prior=balanced, classes only)"],
        "table · bag_of_words · inferred groups": ["ERM", "PriorCorrectedERM (prior=balanced)"],
    }
    assert "in the worst class" in printed and "removes no shortcut" in printed
