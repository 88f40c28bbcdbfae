from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from cdplugin.algorithms.prior_corrected import PriorCorrectedERM
from cdplugin.runs.scoring import History
from cdplugin.training.growing_tau import GrowingTau
from tests import support
from tests.support import any_host, assert_same_run, shell, train, train_in

ON_NUMBERS = "-d table --algorithm PriorCorrectedERM --dataset_kwargs path=rows.csv features=x* label=y attribute=z"
MEMORISING = f"{ON_NUMBERS} --model mlp --n_epochs 12 --batch_size 16"


def write_rows(n=400, width=30):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n)
    z, x = np.where(rng.random(n) < 0.9, y, 1 - y), rng.normal(size=(n, width))
    x[:, 0], x[:, 1] = x[:, 0] + y, x[:, 1] + 2 * z
    pd.DataFrame(x).add_prefix("x").assign(y=y, z=z).to_csv("rows.csv", index=False)


def taus(results):
    return [epoch["tau"] for epoch in results["history"]]


def test_tau_by_hand():
    algorithm, history = PriorCorrectedERM.__new__(PriorCorrectedERM), History(epochs=[{}])
    growing = GrowingTau(algorithm, 100)

    def logits(error, n):
        return torch.tensor([[1 - error, error]] * n).log()

    def tau_after(error):
        for n in (20_000, 1):  # the first batch outweighs all before it
            growing.before_loss(history, logits(error, n), torch.zeros(n, dtype=torch.long))
        return float(algorithm.tau)

    assert tau_after(0.4) == tau_after(0.3) == 1
    growing.after_epoch(history, logits(0.2, 50).numpy(), np.zeros(50, int))
    assert [tau_after(error) for error in (0.25, 0.15, 0.05)] == pytest.approx([1, 1 + 8 / 4, 1 + 8 * 3 / 4], abs=0.01)
    growing.after_epoch(history, logits(0.5, 50).numpy(), np.zeros(50, int))  # a worse validation raises nothing
    assert tau_after(0.15) == pytest.approx(3, abs=0.01)


@any_host
def test_it_grows_where_a_network_memorises(host):
    write_rows()
    found = taus(train_in(host, MEMORISING))
    assert found[0] == 1 and found[-1] > 1.5


def test_it_resumes_exactly_from_within_an_epoch(monkeypatch):
    write_rows()
    whole = train(MEMORISING, "whole")
    with monkeypatch.context() as patch:
        support.counted_steps(patch, interrupt_at=18 * 9 + 3)
        assert shell(f"run_expt.py {MEMORISING} --checkpoint_every 82 --log_dir broken") != 0
    assert torch.load("broken/resume.pt")["progress"]["batch"] == 2 and taus(whole)[8] > 1
    assert taus(train(f"{MEMORISING} --resume", "broken")) == taus(whole)
    assert_same_run("whole", "broken")


@pytest.mark.parametrize("flags", ["--model mlp --n_epochs 1", "--model linear --n_epochs 8 --lr 0.1", ""])
def test_one_epoch_and_a_linear_head_are_those_of_tau_1(flags):
    write_rows(width=200)
    train(f"{ON_NUMBERS} {flags}", "auto")
    train(f"{ON_NUMBERS} {flags} --algorithm_kwargs tau=1", "one")
    assert_same_run("auto", "one")


def test_it_stays_near_1_while_the_errors_fall_by_learning():
    write_rows(6000, width=2)
    found = train(f"{ON_NUMBERS} --model mlp --lr 1e-4 --n_epochs 4")
    losses = pd.read_csv("logs/train_eval.csv").log_loss
    assert losses.iloc[-1] < 0.97 * losses[0] and max(taus(found)) < 1.3


def test_the_papers_sweeps_keep_tau_at_1():
    for number in (1, 2, 3):
        assert "tau = 1 }" in Path(support.ROOT, f"cdplugin/sweeps/installed/table{number}.toml").read_text()
