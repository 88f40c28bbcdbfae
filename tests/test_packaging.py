import os
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Literal

import pytest

import cdplugin
from cdplugin import UserError
from cdplugin.core import registry
from cdplugin.core.options import checked_options
from tests.support import ROOT, results, shell


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"], check=True)


@pytest.mark.slow
def test_a_wheel_and_a_plugin_run_outside_the_checkout():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "logs", "data", "build", "*.egg-info", "tests"))
    pip("wheel", "./source", "-w", "wheels")
    pip("install", "--target", "site", *Path("wheels").iterdir(), "./source/examples/plugin")
    Path("sweep.toml").write_text(
        'datasets = ["shouted"]\nalgorithms = [{name = "Focal", algorithm_kwargs = {gamma = 1}}, "FullCDA"]'
    )
    environment = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    where = subprocess.check_output(
        [sys.executable, "-c", "import cdplugin; print(cdplugin.__file__)"], env=environment, text=True
    )
    assert where.startswith(environment["PYTHONPATH"]) and Path("site/bin/run_expt.py").exists()
    assert Path("site/cdplugin/sweeps/installed/demo.toml").exists()
    subprocess.run([sys.executable, "site/bin/cdplugin", "sweep", "sweep.toml"], check=True, env=environment)
    focal, full = (results(next(Path("runs/sweep").glob(f"*{name}*")))["splits"] for name in ("Focal", "FullCDA"))
    assert 0.3 < focal["test"]["positive_rate"] < 0.7 and full["test"]["acc_wg"] > 0.7


def test_a_duplicate_name_is_an_error(monkeypatch):
    monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint("ERM", "other:ERM", group)])
    with pytest.raises(UserError, match=r"'ERM' is registered twice.*other:ERM"):
        registry.Registry("algorithm", ERM="algorithms.base:Algorithm").load("ERM")


def test_a_package_keeps_a_name_that_it_had_before_us(monkeypatch):
    monkeypatch.setattr(registry, "entry_points", lambda group: [EntryPoint("mlp", "math:sqrt", group)])
    models = registry.Registry("model", mlp="models.tabular:mlp")
    assert models.load("mlp")(9) == 3 and not models.is_ours("mlp")


def sized(spec, *, size: Literal[1, 2] = 1):
    return size


@pytest.mark.parametrize(
    ("kind", "target", "flags", "phrase"),
    [
        ("algorithms", "math:sqrt", "--algorithm odd", "must be a subclass of cdplugin.Algorithm"),
        ("algorithms", "json", "--algorithm odd", "must be a subclass of cdplugin.Algorithm"),
        ("datasets", "math:pi", "-d odd", "must be a subclass of cdplugin.AttributeDataset"),
        ("datasets", "cdplugin:Algorithm", "-d odd --model small_cnn", "cannot be built"),
        ("models", "os:getcwd", "--model odd", "must be a function from a ModelSpec"),
        (
            "models",
            f"{__name__}:sized",
            "--model odd --model_kwargs size=2",
            "must return a cdplugin.Classifier, not int",
        ),
        ("models", f"{__name__}:sized", "--model odd --model_kwargs size=3", "must be one of 1, 2, not '3'"),
        ("metrics", "builtins:repr", "", "returned a str"),
    ],
)
def test_an_entry_point_of_the_wrong_type_gets_a_message(kind, target, flags, phrase, monkeypatch, refused):
    monkeypatch.setitem(getattr(registry, kind).targets, "odd", target)
    refused(f"run_expt.py --algorithm ERM {flags}", phrase)


def test_an_option_may_be_one_of_some_numbers():
    assert checked_options(sized, {"size": "2"}, "sized") == {"size": 2} and not checked_options(
        sized, {"size": "1"}, "sized"
    )


def test_list_shows_each_entry_with_its_options(capsys):
    assert shell("cdplugin list") == 0
    printed = capsys.readouterr().out
    for kind in (registry.algorithms, registry.datasets, registry.models, registry.metrics):
        assert all(f"  {name}: " in printed for name in kind.targets)
    assert "prior=paper|balanced" in printed and "path=REQUIRED" in printed


def test_the_public_api_is_the_documented_one():
    page = (ROOT / "docs/api.md").read_text()
    assert all(getattr(cdplugin, name) and f"`{name}" in page for name in cdplugin.__all__)
