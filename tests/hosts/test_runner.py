from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

from cdplugin.datasets.interface import splits_of
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.optimization import Optimization
from cdplugin.hosts.builtin.runner import dataset_of
from cdplugin.runs.config import RunConfig
from cdplugin.runs.settings import resolve
from cdplugin.training.processes import Processes
from cdplugin.training.run import TrainingRun
from tests.support import (
    TABLE,
    assert_same_run,
    review_rows,
    run_in_subprocess,
    train,
    weights,
    write_amazon,
    write_csv,
)

QUICK = "--algorithm PriorCorrectedERM --n_epochs 2"


def test_a_run_writes_wildss_files_and_ours(capsys):
    results = train(f"{QUICK} --log_every 15")
    assert (results["format"], results["dataset"], results["config"]["val_metric"]) == (2, "colored_digits", "acc_wg")
    evaluation = pd.read_csv("logs/test_flipped_eval.csv")
    assert list(evaluation)[:4] == ["epoch", "acc_avg", "acc_y:0_color:red", "count_y:0_color:red"]
    assert evaluation.flip_rate[results["best_epoch"]] == pytest.approx(results["splits"]["test_flipped"]["flip_rate"])
    assert results["best_epoch"] == pd.read_csv("logs/val_eval.csv").acc_wg.idxmax()
    algo = pd.read_csv("logs/train_algo.csv")
    groups = [f"group:{g}" for g in range(4)]
    assert list(algo) == [
        "epoch",
        "batch",
        *(f"loss_{g}" for g in groups),
        "loss_avg",
        *(f"acc_{g}" for g in groups),
        "acc_avg",
        "objective",
        *(f"count_{g}" for g in groups),
        "count",
    ]
    assert (algo.batch.tolist(), algo["count"].sum()) == ([15, 20, 15, 20], 2 * 1257)
    test, flipped = (pd.read_csv(f"logs/predictions/{split}.csv").set_index("id") for split in ("test", "test_flipped"))
    assert (
        Path("logs/colored_digits_split:test_seed:0_epoch:best_pred.csv").read_text().split()
        == test.pred.astype(str).tolist()
    )
    assert (test.pred != flipped.pred).mean() == results["splits"]["test_flipped"]["flip_rate"]
    assert (test.pred == test.y).groupby(test.group).mean().min() == results["splits"]["test"]["acc_wg"]
    assert (
        "The prior, counted" in Path("logs/log.txt").read_text() and "worst-group accuracy" in capsys.readouterr().out
    )


def test_the_saved_model_is_a_plain_one_that_needs_no_z(tiny_bert):
    train(f"{QUICK} -d suffix_amazon --model {tiny_bert} --dataset_kwargs path={write_amazon()} n_per_class=50")
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_bert)
    assert not any(plain.load_state_dict({k.removeprefix("model."): v for k, v in weights("logs").items()}))


@pytest.mark.parametrize(
    ("metric", "best"), [("flip_rate", "idxmin"), ("corr_within_y", "idxmin"), ("acc_avg", "idxmax")]
)
@pytest.mark.slow
def test_any_metric_selects_in_its_own_direction(metric, best):
    results = train(f"--algorithm ERM --n_epochs 3 --val_metric {metric}")
    assert results["best_epoch"] == getattr(pd.read_csv("logs/val_eval.csv")[metric], best)()


@pytest.mark.slow
def test_loader_workers_do_not_change_the_result():
    for n in (0, 2):
        train(
            f"--algorithm FullCDA --n_epochs 2 --frac 0.2 --additional_train_transform weak --loader_kwargs num_workers={n}",
            n,
        )
    assert_same_run("0", "2")


@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm groupDRO --train_loader group --n_groups_per_batch 2 --group_dro_step_size 0.1",
        "--algorithm Reweighted --optimizer SGD --optimizer_kwargs momentum=0.9 --scheduler StepLR --max_grad_norm 1",
        "--algorithm ERM --gradient_accumulation_steps 3",
        "--algorithm ERM --precision bf16",
    ],
)
@pytest.mark.slow
def test_wildss_training_flags_learn(flags):
    write_csv(review_rows(600))
    results = train(f"{TABLE} {flags} --batch_size 16 --lr 0.1 --n_epochs 3")
    assert results["splits"]["test"]["acc_avg"] > 0.7 and results["config"]["precision"] == (
        "bf16" if "bf16" in flags else "fp32"
    )


@pytest.mark.parametrize("split", ["val", "train"])
def test_a_plateau_lowers_the_rate_once_for_each_epoch_that_is_no_better(split):
    write_csv(review_rows())
    plateau = f"--scheduler_metric_split {split} --scheduler_metric_name acc_avg --scheduler_kwargs mode=max patience=0 factor=0.5"
    train(f"{TABLE} --algorithm ERM --lr 0.01 --n_epochs 8 --scheduler ReduceLROnPlateau {plateau}")
    scores = pd.read_csv(f"logs/{split}_eval.csv").acc_avg
    n_stalls = (scores <= scores.cummax().shift()).sum()
    rate = torch.load("logs/resume.pt")["optimizer"]["param_groups"][0]["lr"]
    assert n_stalls > 0 and rate == pytest.approx(0.01 * 0.5**n_stalls)


@pytest.mark.parametrize("scheduler", ["linear_schedule_with_warmup", "cosine_schedule_with_warmup"])
@pytest.mark.parametrize("optimizer", ["AdamW", "SGD"])
def test_the_fused_step_equals_clipping_then_stepping(optimizer, scheduler):
    torch.manual_seed(0)
    ours, plain, x = (
        torch.nn.Linear(4, 2),
        torch.nn.Linear(4, 2),
        torch.randn(6, 8, 4) * torch.tensor([9, 0.01] * 3)[:, None, None],
    )
    plain.load_state_dict(ours.state_dict())
    settings = {"lr": 0.1, "weight_decay": 0.1, "max_grad_norm": 5.0, "precision": "fp32", "optimizer_kwargs": {}}
    fused = Optimization(
        ours,
        RunConfig(optimizer=optimizer, scheduler=scheduler, scheduler_kwargs={"num_warmup_steps": 2}, **settings),
        6,
    )
    reference = getattr(torch.optim, optimizer)(
        plain.parameters(), lr=0.1, weight_decay=0.1, **({"eps": 1e-6} if optimizer == "AdamW" else {})
    )
    schedule = getattr(transformers, f"get_{scheduler}")(reference, 2, 6)
    for batch in x:
        fused.backward(ours(batch).square().mean())
        fused.step()
        plain(batch).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 5.0)
        reference.step(), schedule.step(), reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.slow
def test_wandb_offline_and_a_resumed_run_continues_it():
    for n_epochs in (1, 2):
        status, output = run_in_subprocess(
            f"run_expt.py {QUICK} --frac 0.2 --use_wandb --wandb_kwargs mode=offline project=p --scheduler none --resume --n_epochs {n_epochs}",
            "import os; os.environ['WANDB_ERROR_REPORTING'] = 'false'",
        )
        assert status == 0, output
    first, second = Path("logs/wandb").glob("offline-run-*/*.wandb")
    assert first.name == second.name and b"test_flipped_eval/flip_rate" in first.read_bytes()


def test_a_loss_that_is_nan_in_one_batch_alone_gets_a_warning():
    write_csv(review_rows())
    Path("once.py").write_text(
        "from cdplugin import Algorithm\nclass Once(Algorithm):\n    def loss(self, logits, batch):\n"
        "        return super().loss(logits, batch) + logits[100:].mean()\n"
    )
    found = train(f"{TABLE} --algorithm once.py:Once --n_epochs 1 --batch_size 128")  # batches of 128 and 82 rows
    assert "mean over no rows" in str(found["warnings"])


@pytest.mark.slow
def test_a_run_never_opens_a_connection():
    forbid = "import sys, os\nsys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(9))"
    assert run_in_subprocess(f"run_expt.py {QUICK} --frac 0.2", forbid)[0] == 0


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_a_gpu(precision):
    results = train(f"--algorithm PriorCorrectedERM --precision {precision}")
    assert results["hardware"] == torch.cuda.get_device_name(0) and results["splits"]["test"]["acc_wg"] > 0.5


@pytest.mark.cuda
def test_a_step_never_waits_for_the_gpu(tiny_bert):
    data = {"dataset": "suffix_amazon", "dataset_kwargs": {"path": str(write_amazon()), "n_per_class": 50}}
    config = resolve({**data, "algorithm": "PriorCorrectedERM", "model": str(tiny_bert)})
    run = TrainingRun(config, Processes(torch.device("cuda", 0)))
    run.adopt(dataset_of(config))
    learner = Learner(run, splits_of(run.dataset))
    first, second, *_ = learner.batches(0)
    learner.learn(first)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert learner.learn(second).logits.is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")
