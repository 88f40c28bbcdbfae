import shlex
import shutil

import pytest

from cdplugin.sweeps.launchers import LocalPool, Slurm, arguments_for
from tests.support import shell


@pytest.fixture
def in_this_process(monkeypatch):
    """Spares a test the start of the pool's workers."""

    def run(_, runs):
        for folder, flags in runs.items():
            yield folder, shell(shlex.join(["run_expt.py", *arguments_for(folder, flags)]))

    monkeypatch.setattr(LocalPool, "run", run)


@pytest.fixture
def slurm_executors(monkeypatch):
    """Of each sweep on Slurm, which submits nothing."""
    pytest.importorskip("submitit")
    executors = []
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(Slurm, "run", lambda slurm, runs: executors.append(slurm.executor) or [])
    return executors
