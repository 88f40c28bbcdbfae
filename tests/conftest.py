import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run two at a time

import torch
from hypothesis import settings

from tests import support

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("checkout") and not os.environ.get("WILDS_CHECKOUT"):
            item.add_marker(pytest.mark.skip(reason="set WILDS_CHECKOUT to a clone of p-lambda/wilds"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CDPLUGIN_TEST_DATA"):
        pytest.skip("set CDPLUGIN_TEST_DATA to the folder of real data (docs/architecture.md)")
    return Path(os.environ["CDPLUGIN_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return support.save_tiny_encoder(tmp_path_factory.mktemp("tiny_bert"))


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
