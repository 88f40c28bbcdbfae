"""What --precision comes to on each machine, and what a run keeps of it. This CPU may only be emulating bf16."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin import Classifier, load_run
from cdplugin.core import devices, registry
from cdplugin.hosts.builtin import runner
from cdplugin.models import arithmetic
from cdplugin.runs import settings
from tests.support import (
    TABLE,
    assert_same_run,
    counted_steps,
    review_rows,
    saved_probabilities,
    shell,
    train,
    weights,
    write_csv,
    write_distinct_waterbirds,
)


@pytest.fixture
def machine(monkeypatch):
    def become(has_bf16):
        for module in (devices, settings, runner):
            monkeypatch.setattr(module, "has_bf16", lambda _: has_bf16)

    return become


@pytest.fixture
def frozen(tiny_bert):
    write_csv(review_rows(200))
    return f"{TABLE} --device cpu --algorithm ERM --model {tiny_bert} --freeze_featurizer"


@pytest.fixture
def tuned(frozen):
    return frozen.replace("--freeze_featurizer", "--n_epochs 2 --batch_size 32 --lr 0.001")


def precision_of(results):
    return results["config"]["precision"]


def test_auto_is_bf16_for_a_pretrained_model_where_there_is_any(tuned, machine):
    machine(False)
    assert precision_of(train(tuned, "single")) == "fp32"
    machine(True)
    assert precision_of(train(f"{tuned} --precision fp32", "asked")) == "fp32"
    assert_same_run("single", "asked")
    assert precision_of(train(f"{TABLE} --algorithm ERM --n_epochs 1", "small")) == "fp32"
    found = train(f"{tuned} --precision auto")
    assert precision_of(found) == json.loads(Path("logs/run.json").read_text())["config"]["precision"] == "bf16"
    assert {tensor.dtype for tensor in weights("logs").values()} == {torch.float32}
    assert 1e-4 < gap_to_the_loaded_run("logs") < 0.05 and "bf16" not in str(found["warnings"])


def gap_to_the_loaded_run(folder):
    rows, stored = saved_probabilities(folder)
    return np.abs(load_run(folder, "cpu").predict_proba(pd.read_csv("reviews.csv").body[rows].tolist()) - stored).max()


def test_a_bf16_run_resumes_exactly_here_and_in_fp32_on_a_machine_without(tuned, machine, monkeypatch):
    machine(True)
    train(f"{tuned} --checkpoint_every 2", "whole")
    counted_steps(monkeypatch, interrupt_at=3)
    assert shell(f"run_expt.py {tuned} --checkpoint_every 2 --log_dir here") != 0
    shutil.copytree("here", "moved")
    train(f"{tuned} --resume", "here")
    assert_same_run("whole", "here")
    machine(False)
    monkeypatch.setitem(arithmetic._HALF_TYPES, "bf16", "nothing may be emulated")
    moved = train(f"{tuned} --resume", "moved")
    assert precision_of(moved) == "bf16" and "goes on in fp32" in str(moved["warnings"]) and len(moved["history"]) == 2


def test_an_fp32_run_stays_one_on_a_machine_with_bf16(tuned, machine, monkeypatch, refused):
    machine(False)
    train(tuned, "whole")
    counted_steps(monkeypatch, interrupt_at=3)
    assert shell(f"run_expt.py {tuned} --checkpoint_every 2 --log_dir moved") != 0
    machine(True)
    refused(f"run_expt.py {tuned} --log_dir moved --resume --precision bf16", "--precision was fp32, now bf16")
    assert precision_of(train(f"{tuned} --resume", "moved")) == "fp32"
    assert_same_run("whole", "moved")


@pytest.mark.skipif(not devices.has_onednn(torch.device("cpu")), reason="needs an x86 processor")
def test_a_cache_never_serves_one_precision_for_another(frozen, machine, monkeypatch):
    machine(True)
    monkeypatch.setattr(arithmetic, "_FEWEST_WEIGHTS", 1)
    means = {}
    for precision in ("bf16", "fp32", "int8"):
        assert train(f"{frozen} --precision {precision}", precision)["config"]["solver"] == "exact"
        train(f"{frozen} --precision {precision} --root_dir own_{precision}", f"cold_{precision}")
        assert_same_run(precision, f"cold_{precision}")
        means[precision] = weights(precision)["model.standardise.mean"]
    assert all(0 < (means[name] - means["fp32"]).abs().max() < 0.05 for name in ("bf16", "int8"))


def test_an_evaluation_in_a_coarser_precision_leaves_the_results_as_they_are(tuned, machine):
    machine(False)
    first = train(tuned)
    assert train(f"{tuned} --eval_only --precision bf16") == first


def test_a_frozen_image_encoder_takes_bf16_only_when_asked_and_never_int8(tiny_resnet, machine, refused):
    machine(True)
    write_distinct_waterbirds()
    flags = f"-d waterbirds --algorithm ERM --model {tiny_resnet} --target_resolution 32 32 --device cpu"
    assert precision_of(train(f"{flags} --n_epochs 1", "tuned")) == "bf16"
    flags += " --freeze_featurizer"
    assert precision_of(train(flags, "auto")) == "fp32"
    train(f"{flags} --precision bf16", "asked")
    single, half = (weights(folder)["model.standardise.mean"] for folder in ("auto", "asked"))
    assert 0 < (single - half).norm() < 0.02 * single.norm()
    refused(f"run_expt.py {flags} --precision int8", "--precision int8")


def test_an_inferred_attribute_shares_the_features_of_its_run(frozen, machine):
    machine(True)
    train(f"{frozen.replace(' attribute=topic', '')} --infer_attribute")
    (cache,) = Path("data/feature_cache").iterdir()
    assert "-bf16-" in cache.name


@pytest.mark.slow
def test_a_sweep_that_began_on_a_machine_with_bf16_goes_on_as_one_row(frozen, tiny_bert):
    data = '{name = "table", dataset_kwargs = {path = "reviews.csv", text = "body", label = "rating", attribute = "topic"}}'
    Path("s.toml").write_text(f'algorithms = ["ERM"]\ndatasets = [{data}]')
    command = f"cdplugin sweep s.toml --model {tiny_bert} --freeze_featurizer --device cpu --out sweep --seeds"
    assert shell(f"{command} 0") == 0
    for file in Path("sweep").glob("*/r[ue]*.json"):
        file.write_text(file.read_text().replace('"precision": "fp32"', '"precision": "bf16"'))
    assert shell(f"{command} 0 1") == 0
    stored = [json.loads(file.read_text()) for file in sorted(Path("sweep").glob("*/results.json"))]
    assert list(map(precision_of, stored)) == ["bf16", "fp32"]
    assert pd.read_csv("sweep/leaderboard.csv").seeds.tolist() == [2]


def test_a_precision_that_cannot_serve_is_refused_and_an_emulated_one_is_named(tuned, machine, refused):
    machine(False)
    refused(f"run_expt.py {tuned} --precision int8", "cannot train", "--freeze_featurizer")
    refused(f"run_expt.py {tuned} --precision fp16", "needs a GPU")
    assert not Path("logs/run.json").exists()
    assert "emulated" in str(train(f"{tuned} --precision bf16")["warnings"])


def test_a_plugins_frozen_encoder_stays_in_fp32(frozen, machine, refused, monkeypatch):
    """Its run tells by its stored confidences whether it has changed, and coarse features would fail that."""
    machine(True)
    monkeypatch.setitem(registry.models.targets, "ours", f"{__name__}:plugin_model")
    flags = f"{frozen} --model ours"
    refused(f"run_expt.py {flags} --precision bf16", "plugin's frozen encoder")
    assert precision_of(train(flags)) == "fp32" and gap_to_the_loaded_run("logs") < 1e-4


def plugin_model(spec):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Linear(8, spec.n_classes))
    return Classifier(network, lambda text: torch.tensor([len(text), text.count("e")], dtype=torch.float32))


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_on_this_very_processor(tuned):
    """With all its instructions, which conftest.py hides from the other tests."""
    flags = Path("/proc/cpuinfo").read_text().split()
    environment = {name: value for name, value in os.environ.items() if name != "ONEDNN_MAX_CPU_ISA"}
    subprocess.run([sys.executable, "-m", "cdplugin.cli.run_expt", *tuned.split()], env=environment, check=True)
    expected = "bf16" if {"avx512_bf16", "amx_bf16"} & set(flags) else "fp32"
    assert load_run("logs").results["config"]["precision"] == expected
    assert gap_to_the_loaded_run("logs") < (0.05 if expected == "bf16" else 1e-4)
