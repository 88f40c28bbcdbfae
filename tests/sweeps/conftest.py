import shutil

import pytest

from cdplugin.sweeps.launchers import Slurm


@pytest.fixture
def slurm_executors(monkeypatch):
    """Of each sweep on Slurm, which submits nothing."""
    pytest.importorskip("submitit")
    executors = []
    monkeypatch.setattr(shutil, "which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr(Slurm, "run", lambda slurm, runs: executors.append(slurm.executor) or [])
    return executors
