"""-d file.py:Class and --model file.py:function."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from cdplugin.runs.settings import resolve
from tests import support
from tests.support import ROOT, any_host, run_in_subprocess

pytestmark = pytest.mark.slow  # each needs a process that has not imported the file
OWN = "-d lab/shapes.py:Shapes --dataset_kwargs n=400 --model lab/shapes.py:small --model_kwargs width=3"


@pytest.fixture(autouse=True)
def project(in_a_scratch_folder):
    Path("project/lab").mkdir(parents=True)
    os.chdir("project")
    shutil.copy(ROOT / "examples/shapes.py", "lab")


def succeeded(command, prepare=None):
    status, output = run_in_subprocess(command, prepare)
    assert status == 0, output
    return output


def test_the_example_takes_under_30_lines():
    assert len((ROOT / "examples/shapes.py").read_text().splitlines()) < 30


def test_a_model_without_defaults_trains_from_scratch_with_the_datasets_flags():
    output = succeeded("run_expt.py -d lab/shapes.py:Shapes --model lab/shapes.py:small --algorithm PriorCorrectedERM")
    assert support.results()["splits"]["test"]["acc_avg"] > 0.8 and "at a rate of 0.001" in output
    assert "cdplugin export" not in succeeded("cdplugin report logs")
    for number, defaults in enumerate(('{"model": "mlp", "lr": 0.02}', '{"lr": 0.02}')):
        Path(f"own{number}.py").write_text(Path("lab/shapes.py").read_text().replace('{"model": "mlp"}', defaults))
        assert (
            resolve({"algorithm": "ERM", "dataset": f"own{number}.py:Shapes", "model": f"own{number}.py:small"}).lr
            == 0.02
        )
    assert resolve({"algorithm": "ERM", "dataset": "suffix_amazon", "model": "own0.py:small"}).lr == 1e-5


@any_host
def test_a_loose_dataset_and_model_train_and_resume_under_any_spelling(host):
    flags = f"--algorithm PriorCorrectedERM --scheduler StepLR --batch_size 4{f' --wilds_dir {host}' if host else ''}"
    succeeded(f"run_expt.py {OWN} {flags} --n_epochs 2")
    succeeded(f"run_expt.py {OWN.replace('lab/', f'{Path.cwd()}/lab/')} {flags} --n_epochs 3 --resume")
    found = support.results()
    assert len(found["history"]) == 3 and found["splits"]["test"]["acc_avg"] > 0.65
    assert Path("logs/Shapes_seed:0_epoch:best_model.pth").exists() and support.weights("logs")[
        "model.0.weight"
    ].shape == (3, 2)
    assert json.loads(Path("logs/run.json").read_text())["sources"] == {
        "lab/shapes.py": Path("lab/shapes.py").read_text()
    }
    succeeded(f"run_expt.py {OWN} {flags} --n_epochs 3 --overwrite")
    Path("lab/shapes.py").write_text(Path("lab/shapes.py").read_text() + "# edited\n")
    status, output = run_in_subprocess(f"run_expt.py {OWN} {flags} --n_epochs 4 --resume")
    assert status == 2 and "has changed" in output


def test_a_run_imports_its_model_only_unchanged_and_for_a_user_who_works_beside_it():
    succeeded(f"run_expt.py {OWN} --algorithm ERM --n_epochs 1")
    load = "import cdplugin, numpy; print('class', cdplugin.load_run('{}').predict(numpy.ones((1, 2))))"
    assert "class [" in succeeded("cdplugin list models", load.format("logs"))
    os.chdir("..")
    Path("project").rename("moved")
    assert "If you trust it, work from" in run_in_subprocess("cdplugin export moved/logs --to onnx --out model")[1]
    assert "class [" in succeeded(
        "cdplugin list models", f"import sys; sys.path.append('moved/lab'); import shapes; {load.format('moved/logs')}"
    )
    os.chdir("moved/lab")
    assert "class [" in succeeded("cdplugin list models", load.format("../logs"))
    Path("shapes.py").write_text(Path("shapes.py").read_text().replace("Tanh", "ReLU"))
    assert (
        "has changed since this run was trained"
        in run_in_subprocess("cdplugin export ../logs --to onnx --out model")[1]
    )
    Path("shapes.py").unlink()
    assert "Put it back from the sources" in run_in_subprocess("cdplugin export ../logs --to onnx --out model")[1]


def test_cached_features_follow_a_loose_encoders_code_and_weights():
    Path("lab/shapes.py").write_text(
        Path("lab/shapes.py").read_text()
        + "def saved(spec):\n    model = small(spec)\n    model.network[0].load_state_dict(torch.load('w.pt'))\n    return model\n"
    )

    def accuracy(signal, seed=0):
        torch.save({"weight": torch.tensor([[signal, 1.0 - signal]] * 8), "bias": torch.zeros(8)}, "w.pt")
        succeeded(
            f"run_expt.py -d lab/shapes.py:Shapes --model lab/shapes.py:saved --freeze_featurizer --algorithm ERM --overwrite --seed {seed}"
        )
        return support.results()["splits"]["test"]["acc_avg"]

    assert accuracy(0.0) < 0.6 and accuracy(1.0) == accuracy(1.0, seed=1) > 0.8
    assert len(list(Path("data/feature_cache").glob("saved-*"))) == 2
    Path("lab/shapes.py").write_text(
        Path("lab/shapes.py").read_text().replace("numbers, dtype", "numbers[::-1].copy(), dtype")
    )
    assert accuracy(1.0) < 0.6


def test_a_sweep_of_loose_files_keeps_its_runs_until_the_file_is_edited():
    Path("s.toml").write_text(
        'datasets = [{ name = "lab/shapes.py:Shapes", dataset_kwargs = { n = 400 } }]\nalgorithms = ["ERM", "VSLoss"]\n'
        '[flags]\nmodel = "lab/shapes.py:small"\nn_epochs = 1\n'
    )
    succeeded("cdplugin sweep s.toml")
    board = pd.read_csv("runs/s/leaderboard.csv")
    assert set(board.title) == {"Shapes · small"} and sorted(board.method) == ["ERM", "VSLoss"]
    assert "2 finished, 0 to go" in succeeded("cdplugin sweep s.toml")
    Path("lab/shapes.py").write_text(Path("lab/shapes.py").read_text().replace("0.5, n", "0.6, n"))
    assert succeeded("cdplugin sweep s.toml --dry_run").count("to run") == 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("-d lab/shapes.py", "is given as file.py:Class"),
        ("-d lab/shape.py:Shapes", "does not exist"),
        ("-d lab/shapes.py:small", "cannot be built"),
        ("--model lab/shapes.py:big", "Cannot load"),
        ("--model lab/shapes.py", "is given as file.py:function"),
        (f"{OWN} --model_kwargs wdith=3", "Did you mean 'width'"),
    ],
)
def test_a_mistake_gets_one_message(flags, phrase):
    status, output = run_in_subprocess(f"run_expt.py --algorithm ERM --model mlp {flags}")
    assert status == 2 and phrase in output and "Traceback" not in output, output
