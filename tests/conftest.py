import gc
import hashlib
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run two at a time
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a sweep takes more threads, which must not spin
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # so --precision auto is fp32 on every CPU, unless a test says so

import torch
from filelock import FileLock
from hypothesis import settings

from tests import support

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("checkout") or item.get_closest_marker("long") or "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("long") and not os.environ.get("CDPLUGIN_LONG"):
            item.add_marker(pytest.mark.skip(reason="set CDPLUGIN_LONG=1"))
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("checkout") and not os.environ.get("WILDS_CHECKOUT"):
            item.add_marker(pytest.mark.skip(reason="set WILDS_CHECKOUT to a clone of p-lambda/wilds"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers have imported


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])  # a sweep leaves the folders of its loose files there


@pytest.fixture(autouse=True)
def in_single_precision_unless_it_is_about_the_gpu(request, monkeypatch):
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CDPLUGIN_TEST_DATA"):
        pytest.skip("set CDPLUGIN_TEST_DATA to the folder of real data (docs/architecture.md)")
    return Path(os.environ["CDPLUGIN_TEST_DATA"])


@pytest.fixture(scope="session")
def cases(real_data):
    if not (real_data.parent / "cases").is_dir():
        pytest.skip("there is no folder `cases` beside CDPLUGIN_TEST_DATA")
    return real_data.parent / "cases"


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return support.save_tiny_encoder(tmp_path_factory.mktemp("tiny_bert"))


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    from tests.models.encoders import save_image_text_model

    return save_image_text_model(tmp_path_factory.mktemp("tiny_siglip"))


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    import timm

    folder = tmp_path_factory.mktemp("tiny_resnet")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = timm.create_model("test_resnet", zero_init_last=False)
        network(torch.randn(8, 3, 32, 32))  # gives batch norm statistics that are worth folding
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
    return str(folder)


@pytest.fixture(scope="session")
def shared_run(tmp_path_factory):
    """As `support.train`, but each run is trained once for all tests and workers. A test gets a copy of its own.

    The flags may name no file but reviews.csv.
    """
    store = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        store = store.parent

    def copy_of(flags, log_dir="logs"):
        data = Path("reviews.csv").read_text() if "reviews.csv" in flags else ""
        kept = store / hashlib.sha256(f"{flags} {log_dir} {data}".encode()).hexdigest()
        with FileLock(f"{kept}.lock"):
            if kept.exists():
                shutil.copytree(kept, log_dir)
            else:
                support.train(flags, log_dir)
                shutil.copytree(log_dir, kept)
        return support.results(log_dir)

    return copy_of


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares a test the start of the pool's workers."""
    from cdplugin.sweeps.launchers import LocalPool, arguments_for

    def run(_, runs):
        for folder, flags in runs.items():
            yield folder, support.shell(shlex.join(["run_expt.py", *arguments_for(folder, flags)]))

    monkeypatch.setattr(LocalPool, "run", run)


@pytest.fixture
def refused(capsys):
    """Checks that a command exits with status 2 and one message that holds every phrase."""

    def check(command, *phrases):
        capsys.readouterr()
        assert support.shell(command) == 2
        error = capsys.readouterr().err
        assert error.count("Error: ") == 1 and "Traceback" not in error
        assert all(phrase in error for phrase in phrases), error

    return check
