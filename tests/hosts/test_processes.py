import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.support import METHODS, ROOT, TABLE, blocks, commands, results, review_rows, train, weights, write_csv
from tests.training.test_growing_tau import MEMORISING, write_rows

# 211 training rows, so the last batch of 15 holds a single row
FLAGS = f"{TABLE} --batch_size 15 --n_epochs 2 --optimizer SGD --lr 0.5 --gradient_accumulation_steps 2"
NOTE_THREADS_AT_EXIT = """
import atexit, os, pathlib

@atexit.register
def note():
    names = [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
    pathlib.Path(f"threads_{os.environ.get('RANK')}").write_text("".join(names))
"""


def documented(launcher):
    lines = (line for _, code in blocks(ROOT / "docs/running.md") for line in commands(code))
    return next(line for line in lines if line.startswith(launcher))


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(algorithm, *launchers, flags=FLAGS):
    flags = f"{flags} --algorithm {algorithm}"
    write_csv(review_rows(301))
    one = train(flags, "one")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.getcwd()}
    Path("sitecustomize.py").write_text(NOTE_THREADS_AT_EXIT)
    started = [subprocess.Popen(f"{launcher} {flags} --log_dir=two".split(), env=environment) for launcher in launchers]
    try:
        assert [process.wait(300) for process in started] == [0] * len(started)
    finally:
        for process in started:
            process.terminate()
    assert one["data"]["rows"]["train"] == 211 and results("two")["hardware"].startswith("2 processes")
    torch.testing.assert_close(weights("one"), weights("two"))
    torch.testing.assert_close(*(torch.load(f"{name}/resume.pt")["algorithm"] for name in ("one", "two")))
    for name in ("predictions/test.csv", "val_eval.csv", "train_algo.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(f"one/{name}"), pd.read_csv(f"two/{name}"), atol=1e-4)
    for rank in (0, 1):  # a gloo thread that outlives the run can abort Python as it exits
        assert "gloo" not in Path(f"threads_{rank}").read_text()


@pytest.mark.long
def test_two_nodes_give_the_result_of_one_process(port):
    nodes = (f"--nnodes 2 --node_rank {n} --master_addr 127.0.0.1 --master_port {port}" for n in (0, 1))
    launch("groupDRO", *(documented("torchrun").replace("--nproc_per_node 4", node) for node in nodes))


@pytest.mark.long
def test_tau_grows_alike_in_two_processes_and_the_dial_is_the_same(port):
    write_rows(301)
    flags = f"{MEMORISING} --model_kwargs dropout=0 --optimizer SGD --lr 0.3 --max_cost 0.02"
    launcher = documented("torchrun").replace("4", f"2 --master_addr 127.0.0.1 --master_port {port}")
    launch("PriorCorrectedERM", launcher, flags=flags)
    one, two = ([epoch["tau"] for epoch in results(name)["history"]] for name in ("one", "two"))
    assert one[-1] > 1.5 and one == pytest.approx(two, abs=1e-3)


@pytest.mark.slow
def test_every_hook_under_accelerate_launch_gives_the_result_of_one_process(port):
    launch(
        f"{METHODS}:Everything",
        documented("accelerate").replace(" 4 ", f" 2 --main_process_ip 127.0.0.1 --main_process_port {port} "),
    )


@pytest.mark.long
def test_two_processes_serve_test_logits_and_refuse_hooks_that_need_the_whole_batch(port):
    launcher = (
        f"{Path(sys.executable).with_name('torchrun')} --nproc_per_node 2 --master_port {port} --no-python run_expt.py"
    )
    launch(f"{ROOT}/examples/heads.py:Heads", launcher)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for algorithm, hook in (("LISA", "mix_batch"), (f"{ROOT}/examples/sam.py:SAM", "around_step")):
        ended = subprocess.run(
            f"{launcher} {FLAGS} --algorithm {algorithm}".split(), env=environment, capture_output=True, text=True
        )
        assert ended.returncode and f"has the hook {hook}" in ended.stderr
