"""A worker takes run after run. Each must come out as it would alone."""

import logging
import random
from pathlib import Path

import pytest

from cdplugin.core import reuse
from tests import support
from tests.support import assert_same_run, shell, train


def test_only_a_worker_keeps_what_it_loads_and_only_if_no_seed_shaped_it(monkeypatch, caplog):
    loads = []

    def load():
        logging.getLogger("cdplugin.test").warning("thin")
        loads.append(1)
        return len(loads)

    assert [reuse.reused("data", "a", load) for _ in range(2)] == [1, 2]
    monkeypatch.setattr(reuse, "_kept", {})
    assert [reuse.reused("data", key, load) for key in "aaba"] == [3, 3, 4, 5]
    assert caplog.messages == ["thin"] * 6
    assert len({reuse.reused("data", "c", random.random) for _ in range(2)}) == 2


@pytest.mark.slow
def test_runs_that_share_a_worker_load_once_and_equal_lone_runs(tiny_bert, monkeypatch):
    rows = support.review_rows()
    support.write_csv([{**rows[0], "rating": "godo"}, *rows[1:]])  # which warns while it loads
    Path("s.toml").write_text('seeds = [0, 1]\ndatasets = ["table"]\nalgorithms = ["ERM", "groupDRO"]')
    flags = f"{support.TABLE.removeprefix('-d table')} --model {tiny_bert} --freeze_featurizer --n_epochs 2"
    alone = train(f"-d table {flags} --algorithm groupDRO --seed 1")
    monkeypatch.setattr("cdplugin.cli.run_expt.main", support.run_and_remove_the_data)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    assert shell(f"cdplugin sweep s.toml {flags} --keep all") == 0
    (last,) = Path("runs/s").glob("*groupDRO_seed1*")
    assert_same_run(last, "logs")
    assert support.results(last)["warnings"] == alone["warnings"] and "typo" in str(alone["warnings"])
    assert (last / "output.txt").read_text().count("Results: ") == 1


@pytest.mark.slow
def test_a_users_algorithm_gets_a_fresh_process_and_a_killed_worker_is_replaced(capsys):
    support.write_csv(support.review_rows())
    Path("counting.py").write_text(
        "import os\nfrom cdplugin import Algorithm\nbuilt = []\n"
        "class Counts(Algorithm):\n    def prepare(self, _):\n        assert not built\n        built.append(1)\n"
        "class Dies(Algorithm):\n    def prepare(self, _):\n        os.kill(os.getpid(), 9)\n"
    )
    Path("s.toml").write_text('seeds = [0, 1]\ndatasets = ["table"]\nalgorithms = ["counting:Dies", "counting:Counts"]')
    assert shell(f"cdplugin sweep s.toml {support.TABLE.removeprefix('-d table')} --n_epochs 1 --parallel 1") == 1
    assert capsys.readouterr().err.count("Killed by signal 9") == 2
    assert len(list(Path("runs/s").glob("*Counts*/results.json"))) == 2
