"""A worker takes run after run. Each must come out as it would alone."""

import logging
import random
import shutil
from pathlib import Path

import pytest

from cdplugin.core import global_state as reuse
from cdplugin.sweeps.launchers import LocalPool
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
    run = LocalPool.run

    def removing_the_data(pool, runs):
        """After its first run, the worker has only what it has kept."""
        for ended in run(pool, runs):
            Path("reviews.csv").unlink(missing_ok=True)
            shutil.rmtree("data", ignore_errors=True)
            yield ended

    monkeypatch.setattr(LocalPool, "run", removing_the_data)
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


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "n_threads"), [("1,2", 1), ("", 2)])
def test_a_worker_has_the_threads_that_the_environment_asks_for(asked, n_threads, monkeypatch):
    support.write_csv(support.review_rows(100))
    Path(f"threads{n_threads}.py").write_text(
        "import os, pathlib, torch\nfrom cdplugin import Algorithm\nclass Notes(Algorithm):\n    def prepare(self, _):\n"
        "        pathlib.Path('threads').write_text(f\"{torch.get_num_threads()} {os.environ['OMP_NUM_THREADS']}\")\n"
    )
    Path("s.toml").write_text(f'seeds = [0]\ndatasets = ["table"]\nalgorithms = ["threads{n_threads}:Notes"]')
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    assert shell(f"cdplugin sweep s.toml {support.TABLE.removeprefix('-d table')} --n_epochs 1 --parallel 1") == 0
    assert Path("threads").read_text() == f"{n_threads} {n_threads}"


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        *[("90", 90), ("90:30", 91), ("04:00:00", 240), ("2-12", 3600), ("1-02:30", 1590), ("1-00:00:01", 1441)],
        *[("UNLIMITED", 0), ("4h", None), ("1.5", None)],
    ],
)
def test_slurms_time_limit_reaches_the_code_that_requeues_a_job_as_minutes(limit, minutes, slurm_executors, refused):
    import submitit

    Path("s.toml").write_text('seeds = [0]\ndatasets = ["colored_digits"]\nalgorithms = ["ERM"]')
    sweep = f"cdplugin sweep s.toml --launcher slurm --slurm time={limit}"
    if minutes is None:
        return refused(sweep, "04:00:00")
    shell(sweep)
    assert f"--time={minutes}\n" in slurm_executors[0]._make_submission_file_text("true", "id")
    job = submitit.helpers.DelayedSubmission(print)
    job.set_timeout(slurm_executors[0].parameters["time"], 3)
    assert submitit.core.job_environment.SignalHandler(None, None, job).has_timed_out() == (minutes == 0)
