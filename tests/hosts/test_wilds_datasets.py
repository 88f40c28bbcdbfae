"""Each of WILDS's ten benchmarks under --wilds_dir, with its own model wherever that needs no download."""

from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.hosts import wilds_layouts
from tests.support import REAL, run_in_subprocess, shell, train_in

pytestmark = pytest.mark.checkout
RANDOM = "--model_kwargs pretrained=False --target_resolution 32 32"
CLASSIFICATION = {
    "amazon": "--model bag_of_words --eval_splits test --evaluate_all_splits false",
    "civilcomments": "--model bag_of_words",
    "camelyon17": "",
    "iwildcam": RANDOM,
    "rxrx1": RANDOM,
    "fmow": RANDOM,
}
OTHERS = {
    "poverty": "--eval_splits test --evaluate_all_splits false",
    "py150": "",
    "ogb-molpcba": "",
    "globalwheat": "--model_kwargs pretrained_model=False pretrained_backbone=False min_size=160 max_size=160 "
    "--eval_splits test --evaluate_all_splits false",
}
ONE_EPOCH = "--n_epochs 1 --batch_size 8 --loader_kwargs num_workers=0"


def written(name):
    if name == "ogb-molpcba":
        pytest.importorskip("torch_geometric")
    getattr(wilds_layouts, name.removeprefix("ogb-"))()
    return f"-d {name} {(CLASSIFICATION | OTHERS)[name]} {ONE_EPOCH}"


def assert_it_took_steps(folder):
    objective = pd.read_csv(f"{folder}/train_algo.csv").objective
    (model,) = Path(folder).glob("*epoch:best_model.pth")
    assert (
        (objective > 0).all() and torch.load(model)["epoch"] == 0 and len(pd.read_csv(f"{folder}/test_eval.csv")) == 1
    )


@pytest.mark.parametrize("name", CLASSIFICATION)
def test_a_benchmark_of_classes_runs_with_their_algorithm_and_with_ours(name):
    flags = written(name)
    theirs, ours = (train_in(REAL, f"{flags} --algorithm {one}", one) for one in ("ERM", "PriorCorrectedERM"))
    assert_it_took_steps("ERM"), assert_it_took_steps("PriorCorrectedERM")
    assert theirs["data"] == ours["data"] and 0 <= ours["splits"]["test"]["acc_avg"] <= 1
    expected = {  # counted from the generated files
        "rxrx1": {"train": 12, "val": 8, "test": 8, "id_test": 12},
        "fmow": {"train": 18, "id_val": 9, "id_test": 9, "val": 9, "test": 9},
    }
    assert ours["data"]["rows"] == expected.get(name, ours["data"]["rows"])


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_benchmark_runs_with_their_algorithms_and_refuses_ours(name):
    command = f"run_expt.py --wilds_dir {REAL} {written(name)}"
    for algorithm in ("ERM", "groupDRO"):
        status, output = run_in_subprocess(f"{command} --algorithm {algorithm} --log_dir {algorithm}")
        assert status == 0 and "WILDS's metrics only" in output, output
        assert_it_took_steps(algorithm)
    assert (
        shell("cdplugin report ERM --out out") == 0 and "WILDS's own scores" in Path("out/leaderboard.csv").read_text()
    )
    Path("s.toml").write_text(f'datasets = ["{name}"]\nalgorithms = ["ERM"]')
    assert shell(f"cdplugin sweep s.toml --wilds_dir {REAL}") == 2 and not Path("runs").exists()
    status, output = run_in_subprocess(f"{command} --algorithm PriorCorrectedERM")
    assert status == 2 and f"{name} is not single-label classification" in output and "Traceback" not in output, output


def test_molecules_that_are_absent_are_not_fetched_unasked():
    pytest.importorskip("torch_geometric")
    offline = "import socket; socket.socket.connect = None"
    status, output = run_in_subprocess(f"run_expt.py --wilds_dir {REAL} -d ogb-molpcba --algorithm ERM", offline)
    assert status == 2 and "Add --download" in output, output
