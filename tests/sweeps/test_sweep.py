import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import psutil
import pytest
from PIL import Image

from cdplugin import UserError, load_run
from cdplugin.sweeps.plan import Plan
from tests import support
from tests.support import assert_same_run, review_rows, shell, train, wait_for, write_amazon, write_csv

SWEEP = """
seeds = [0, 1]
algorithms = ["ERM", "PriorCorrectedERM"]
[[datasets]]
name = "table"
model = "bag_of_words"
dataset_kwargs = {path = "reviews.csv", text = "body", label = "rating", attribute = "topic"}
n_epochs = 2
"""


@pytest.fixture(autouse=True)
def sweep_file(in_a_scratch_folder):
    write_csv(review_rows())
    Path("s.toml").write_text(SWEEP)


def names(text):
    Path("s.toml").write_text(text)
    return [job.name for job in Plan("s.toml", {}).jobs]


def leaderboard(folder):
    return pd.read_csv(f"{folder}/leaderboard.csv").drop(columns="train_seconds")


def test_runs_are_named_by_the_settings_and_data_that_shape_them():
    plain = names(SWEEP)
    assert len(plain) == 4 and names(SWEEP + "log_every = 3") == plain
    assert (
        len(names(SWEEP + "lr = [0.1, 0.2]\ngroupby_fields = [['y'], ['y', 'z']]\neval_splits = ['val', 'test']")) == 16
    )
    assert len(names(SWEEP.replace('"ERM"', '{name = "ERM", datasets = []}'))) == 2
    write_csv(review_rows(200))
    assert not set(names(SWEEP)) & set(plain)


def test_a_cost_limit_for_every_method_keeps_plain_erm_to_compare_with():
    assert shell("cdplugin sweep s.toml --seeds 0 --max_cost 0.05") == 0
    board = leaderboard("runs/s").set_index("method")
    assert sorted(board.index) == ["ERM", "ERM (max_cost=0.05)", "PriorCorrectedERM (prior=balanced, max_cost=0.05)"]
    alone = train(f"{support.TABLE} --algorithm ERM --n_epochs 2")["splits"]["test"]["acc_wg"]
    assert board.acc_wg["ERM"] == pytest.approx(alone)
    page = Path("runs/s/leaderboard.md").read_text()
    assert "its dial corrects it" in page and "run plain ERM" not in page
    assert len(names(SWEEP.replace('"ERM"', '{name = "ERM", max_cost = 0.05}'))) == 4  # as the file asks


def test_a_run_in_a_checkout_has_one_name_whether_an_option_is_typed_or_in_the_file():
    flags = {"wilds_dir": str(support.ROOT / "tests/standin_checkout")}
    one, other = (Plan("s.toml", flags | {"optimizer_kwargs": {"momentum": value}}).jobs[0] for value in (0.5, "0.5"))
    assert one.name == other.name


def test_typed_algorithms_replace_the_files_and_keep_its_settings():
    Path("s.toml").write_text(SWEEP.replace('"ERM", ', '{name = "ERM", lr = [0.1, 0.2]}, '))
    jobs = Plan("s.toml", {}, [0], ["Reweighted", "ERM"]).jobs
    assert [(job.flags["algorithm"], job.flags.get("lr")) for job in jobs] == [
        ("Reweighted", None),
        ("ERM", 0.1),
        ("ERM", 0.2),
    ]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        (SWEEP + "lr = [0.1, -1]", "must be above 0"),
        (SWEEP + "n_epoch = 1", "Did you mean 'n_epochs'"),
        (SWEEP + "log_dir = 'x'", "set by the sweep"),
        (SWEEP + "lr = []", "empty list"),
        (SWEEP + "= 1", "not valid TOML"),
        ("seed = 1\n" + SWEEP, "Did you mean 'seeds'"),
        (SWEEP + "[published]\nrows = []", "published.source"),
        (SWEEP + "[published]\nsource = 'a'\nrows = [{title = 'b'}]", "published.rows.0.split"),
        (SWEEP.replace('"ERM", "PriorCorrectedERM"', '{name = "ERM", datasets = []}'), "nothing to run"),
        ("format = 3\n" + SWEEP, "reads up to 2"),
        (SWEEP.replace("PriorCorrectedERM", "IRM"), "--wilds_dir"),
        (SWEEP.replace('"body"', '"bodi"'), "Did you mean 'body'"),
        (SWEEP.replace("reviews.csv", "gone.csv"), "does not exist"),
    ],
    ids=lambda value: value[-20:],
)
def test_the_whole_file_is_checked_first(text, phrase, refused):
    Path("s.toml").write_text(text)
    refused("cdplugin sweep s.toml", phrase)
    assert not Path("runs").exists()


@pytest.mark.slow
def test_one_failure_stops_nothing_and_both_hosts_run(capsys):
    checkout = os.environ.get("WILDS_CHECKOUT")
    theirs = (
        f'{{name = "IRM", wilds_dir = "{checkout}", irm_lambda = 1}}'
        if checkout
        else f'{{name = "ERM", wilds_dir = "{support.ROOT}/tests/standin_checkout"}}'
    )
    Path("s.toml").write_text(SWEEP.replace('"ERM", "PriorCorrectedERM"', f'"FullCDA", "ERM", {theirs}'))
    assert shell("cdplugin sweep s.toml --seeds 0") == 1
    error = capsys.readouterr().err
    assert "needs an editor" in error and Path(error.split("Log: ")[1].split()[0]).exists()
    assert (
        leaderboard("runs/s").status[:2].tolist() == ["ok", "ok"]
        and "needs an editor" in leaderboard("runs/s").status[2]
    )
    assert sorted(path.name[-14:] for path in Path("runs/s").glob("*/*.pt*")) == [
        "best_model.pth",
        "best_model.pth",
        "groups.pt",
        "groups.pt",
    ]


@pytest.mark.slow
def test_after_a_correction_of_the_data_only_its_runs_are_reported_and_one_can_be_loaded(capsys):
    rows, command = review_rows(), "cdplugin sweep s.toml --seeds 0 --algorithms ERM"
    write_csv([{**rows[0], "topic": "N/A"}, *rows[1:3], {**rows[3], "rating": "godo"}, *rows[4:]])
    assert shell(f"{command} DFR") == 1
    before = capsys.readouterr()
    for text in (before.err, before.out, Path("runs/s/leaderboard.html").read_text()):
        assert "which counts as a value" in text and "if it is a typo" in text and "Thin groups" in text
    assert "no row has the label godo" in before.err

    write_csv(rows)
    assert shell(f"{command} DFR") == 0
    after = capsys.readouterr().out
    assert "Left out: 1 earlier run" in after and "Warning for DFR: DFR can only reweight" in after
    table = leaderboard("runs/s").set_index("method")
    assert sorted(table.index) == ["DFR", "ERM"] and load_run(f"runs/s/{table.run['ERM']}").classes == ["bad", "good"]
    with pytest.raises(UserError, match="is a sweep"):
        load_run("runs/s")
    assert shell("cdplugin report runs/s --export wilds") == 0
    assert [title.endswith("(earlier)") for title in leaderboard("runs/s").board[:3]] == [False, False, True]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_killed_sweep_resumes_repeats_nothing_and_leaves_no_orphan():
    command = "cdplugin sweep s.toml --n_epochs 12 --parallel 1"
    assert shell(f"{command} --out unbroken") == 0
    process = psutil.Popen([sys.executable, "-m", *command.split()])
    wait_for(lambda: any(Path("runs/s").glob("*Prior*/resume.pt")))
    children = process.children(recursive=True)
    process.kill()
    finished = {path: path.stat().st_mtime_ns for path in Path("runs/s").glob("*/results.json")}
    wait_for(lambda: all(map(has_ended, children)))
    assert children and 2 <= len(finished) < 4 and shell(command) == 0
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    pd.testing.assert_frame_equal(leaderboard("runs/s"), leaderboard("unbroken"))


@pytest.mark.slow
def test_damaged_results_are_made_again_and_nothing_else_is_lost(in_this_process, capsys):
    command = "cdplugin sweep s.toml --algorithms ERM --keep all"
    assert shell(command) == 0
    board, runs = leaderboard("runs/s"), sorted(Path("runs/s").glob("table_*"))
    for run, size in zip(runs, (900, 0), strict=True):
        (run / "results.json").write_bytes((run / "results.json").read_bytes()[:size])
    Path("runs/s/sweep.json").write_bytes(Path("runs/s/sweep.json").read_bytes()[:100])
    (runs[1] / "resume.pt").unlink()
    (runs[1] / "notes.txt").write_text("mine")
    capsys.readouterr()
    assert shell(command) == 0
    printed = capsys.readouterr()
    assert "0 finished, 2 to go" in printed.out and printed.err.count("results.json is damaged") == 2
    pd.testing.assert_frame_equal(leaderboard("runs/s"), board)
    assert [len(list(Path("runs/s/.damaged").glob(f"*/{name}"))) for name in ("notes.txt", "*best_model.pth")] == [1, 1]


@pytest.mark.parametrize("dataset", ["table", "waterbirds"])
@pytest.mark.slow
def test_changed_images_make_new_runs_and_keep_the_old(dataset, in_this_process, capsys):
    folder = support.write_waterbirds()
    for i in range(24):
        Image.new("RGB", (9, 9), (i, 0, 0)).save(folder / f"{i}.png")
    pd.read_csv(folder / "metadata.csv").assign(img_filename=[f"{i}.png" for i in range(24)]).to_csv(
        folder / "metadata.csv"
    )
    Path("s.toml").write_text(f'algorithms = ["ERM"]\ndatasets = ["{dataset}"]')
    command = "cdplugin sweep s.toml --model small_cnn --n_epochs 1"
    if dataset == "table":
        command += (
            f" --dataset_kwargs path={folder}/metadata.csv image=img_filename label=y attribute=place split=split"
        )

    def state():
        capsys.readouterr()
        assert shell(f"{command} --dry_run") == 0
        return capsys.readouterr().out[:8].strip()

    assert shell(command) == 0 and state() == "finished"
    Image.new("RGB", (9, 9), "white").save(folder / "3.png")
    assert state() == "to run" and shell(command) == 0 and "Left out: 1 earlier run" in capsys.readouterr().out
    assert state() == "finished" and shell("cdplugin report runs/s") == 0 and leaderboard("runs/s").data.nunique() == 2


def test_slurm_jobs_that_ask_for_no_gpu_or_memory_are_questioned(slurm_executors, caplog, refused):
    shell("cdplugin sweep s.toml --launcher slurm")
    assert "no GPU" in caplog.text and "no memory" in caplog.text
    caplog.clear()
    shell("cdplugin sweep s.toml --launcher slurm --slurm gpus_per_node=1 mem=32G")
    script = slurm_executors[1]._make_submission_file_text("true", "id")
    assert not caplog.text and "--gpus-per-node=1" in script and "--mem=32G" in script
    refused("cdplugin sweep s.toml --slurm mem=32G", "--launcher slurm")


@pytest.mark.parametrize("name", ["table1", "table2", "table3", "guess_vs_full"])
@pytest.mark.slow
def test_each_paper_sweep_checks_at_full_size_and_reports_at_a_small_one(name, in_this_process, capsys):
    assert shell(f"cdplugin sweep {name} --dry_run") == 0 and not Path("runs").exists()
    support.write_waterbirds()
    reviews = f"--model bag_of_words --dataset_kwargs path={write_amazon()} n_per_class=100"
    small = {"table3": "--model small_cnn", "guess_vs_full": "--frac 0.02"}.get(name, reviews)
    assert shell(f"cdplugin sweep {name} --seeds 0 --n_epochs 1 {small}") == 0
    beside = Path(f"runs/{name}/leaderboard.md").read_text().partition("## Beside")[2]
    assert (
        "differ from the paper's" in beside and ": selected" in beside and ": last" in beside and "| - |" not in beside
    )
    if name != "guess_vs_full":
        assert "PriorCorrectedERM (prior=paper): paper" in beside
    if name == "table1":  # the paper indexes Flip 2 by the original z
        ours = support.results(next(Path("runs/table1").glob("*_ERM_*")))["splits"]["test_flipped"]["acc_by_group"][
            "y:0_z:1"
        ]
        assert f"| Flip 2: Y=0, Z=0 | 0.950 | {ours:.3f} |" in beside
        files = sorted(Path("runs/table1").glob("*_ERM_*/predictions/test*.csv"))
        plain, flipped = (pd.read_csv(file, index_col="id").pred.sort_index() for file in files)
        assert f"| flip rate, of all rows | 0.163 | {(plain != flipped).mean():.3f} |" in beside


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))) or os.geteuid():
        pytest.skip("needs root, and Slurm with munge")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=20000
PartitionName=main Nodes=ALL Default=YES State=UP
""")
    monkeypatch.setattr("cdplugin.sweeps.launchers._SECONDS_BETWEEN_POLLS", 0.5)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    munge = [
        f"--{option}={folder}/{name}"
        for option, name in (("key-file", "key"), ("socket", "socket"), ("pid-file", "pid"), ("seed-file", "seed"))
    ]
    with ExitStack() as stack:
        for command in (["munged", "-F", "-f", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
            wait_for((folder / "socket").exists)
        wait_for(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
        stack.callback(subprocess.run, ["scancel", "--me"])
        yield


@pytest.mark.long
def test_jobs_stopped_on_slurm_save_and_end_with_the_unbroken_result(slurm):
    Path("s.toml").write_text(SWEEP.replace('"ERM", ', "") + "[slurm]\ncpus_per_task = 1\ntime = 10")
    sweep, stopped = support.start("cdplugin sweep s.toml --launcher slurm --n_epochs 100 --keep all"), []

    def training():
        return [file.parent for file in Path("runs/s").glob("*/resume.pt") if file.parent not in stopped]

    try:
        for stop in ("scontrol requeue", "scancel --signal=USR2"):  # pre-emption, and the time limit's warning
            wait_for(training)
            stopped.append(training()[0])
            subprocess.run([*stop.split(), (stopped[-1] / "slurm_job.txt").read_text()], check=True)
        sweep.join(300)
    finally:
        sweep.kill()
    assert sweep.exitcode == 0
    for run in stopped:
        output = (run / "output.txt").read_text()
        assert "Stopped: Saved at epoch" in output and "Resuming at epoch" in output
        assert "_" in (run / "slurm_job.txt").read_text()  # a task of an array
    train(f"{support.TABLE} --algorithm PriorCorrectedERM --n_epochs 100 --seed {support.results(run)['seed']}")
    assert_same_run(run, "logs")


@pytest.mark.long
def test_a_loose_dataset_and_model_on_slurm(slurm):
    shutil.copy(support.ROOT / "examples/shapes.py", "on_slurm.py")
    Path("s.toml").write_text('datasets = ["on_slurm.py:Shapes"]\nalgorithms = ["ERM"]\n[slurm]\ncpus_per_task = 1')
    assert shell("cdplugin sweep s.toml --launcher slurm --model on_slurm.py:small --n_epochs 1") == 0
    assert leaderboard("runs/s").title.tolist() == ["Shapes · small"]


@pytest.mark.long
def test_a_search_on_slurm(slurm):
    Path("s.toml").write_text(SWEEP + "[slurm]\ncpus_per_task = 1\ntime = 10")
    assert shell("cdplugin sweep s.toml --launcher slurm --algorithms ERM --search 2") == 0
    assert [len(list(Path("runs/s").glob(f"*seed{seed}*/slurm_job.txt"))) for seed in (0, 1)] == [2, 1]
    assert leaderboard("runs/s").seeds.tolist() == [2]


@pytest.mark.slow
@support.any_host
def test_a_loose_method_with_a_stage_keeps_only_its_own_model(host, capsys):
    command = f"cdplugin sweep s.toml --seeds 0 --algorithms {support.METHODS}:Twice"
    if host:
        command += f" --wilds_dir {host}"
    assert shell(command) == 0 and leaderboard("runs/s").seeds.tolist() == [1]
    (model,) = Path("runs/s").rglob("*.pth")
    assert (model.parent / "stages/0/results.json").exists()
    assert shell(command) == 0 and "1 finished, 0 to go" in capsys.readouterr().out


def test_a_changed_editor_makes_new_runs(in_this_process, capsys):
    Path("s.toml").write_text('algorithms = ["ERM"]\ndatasets = ["table"]')
    command = f"cdplugin sweep s.toml --n_epochs 1 {support.TABLE.removeprefix('-d table')} editor=swept_editor.py:edit"

    def n_finished(word, more=""):
        Path("swept_editor.py").write_text(f"def edit(x, *, assumed, target, rng):\n    return x + ' {word}'")
        assert shell(f"{command} {more}") == 0
        del sys.modules["swept_editor"]
        return capsys.readouterr().out.count("finished run_expt.py")

    n_finished("great")
    assert n_finished("great", "--dry_run") == 1 and n_finished("broken", "--dry_run") == 0
