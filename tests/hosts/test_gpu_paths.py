"""What goes wrong on a GPU, made to happen on a CPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from cdplugin import ModelSpec, UserError
from cdplugin.algorithms.group_dro import GroupDRO
from cdplugin.core import exact_head, registry
from cdplugin.core.devices import best_device, chosen_device
from cdplugin.hosts.builtin.learner import Learner
from cdplugin.hosts.builtin.optimization import Optimization
from cdplugin.models.building import build_model
from cdplugin.models.preprocessing import to_device
from cdplugin.runs.config import RunConfig
from tests.support import summary_of, train, whole_batch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("optimizer", "options"), [("SGD", {"momentum": 0.9}), ("Adam", {})])
def test_an_overflowing_first_step_leaves_no_trace(optimizer, options, device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, 1e6))  # what memory may hold
    torch.manual_seed(0)
    ours, plain, x = torch.nn.Linear(4, 2).to(device), torch.nn.Linear(4, 2).to(device), torch.randn(8, 4).to(device)
    plain.load_state_dict(ours.state_dict())
    settings = {"lr": 0.1, "weight_decay": 0, "max_grad_norm": 0, "scheduler": "none", "scheduler_kwargs": {}}
    config = RunConfig(optimizer=optimizer, optimizer_kwargs=options, precision="fp16", **settings)
    optimization = Optimization(ours, config, 3)
    reference = getattr(torch.optim, optimizer)(plain.parameters(), lr=0.1, **options)
    for factor in (torch.inf, 1, 1):
        optimization.backward(ours(x).square().mean() * factor)
        optimization.step()
    for _ in range(2):
        plain(x).square().mean().backward()
        reference.step(), reference.zero_grad()
    assert optimization.scaler.get_scale() == 2**15
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_group_dro_outlives_an_overflow():
    summary = summary_of([0, 0, 1, 1], [0, 1, 0, 1])
    logits, batch = torch.tensor([[2.0, 0], [0, 1], [1, 0], [0, 3]]), whole_batch(summary)
    hit, spared = GroupDRO(summary, step_size=1), GroupDRO(summary, step_size=1)
    assert not hit.loss(logits.index_fill(0, torch.tensor(1), torch.inf), batch).isfinite()  # so the step is skipped
    assert hit.loss(logits, batch) == spared.loss(logits, batch) and torch.equal(hit.log_weights, spared.log_weights)


def test_the_epochs_tables_outlive_an_overflow(monkeypatch):
    learn = Learner.learn

    def overflowing(self, step, ends_step):
        seen = learn(self, step, ends_step)
        is_last = len(seen.id) < 64
        return seen._replace(logits=seen.logits * torch.nan, objective=seen.objective * torch.nan) if is_last else seen

    monkeypatch.setattr(Learner, "learn", overflowing)
    train("--algorithm ERM --n_epochs 1 --frac 0.2")
    assert np.isfinite(
        [pd.read_csv("logs/train_algo.csv").objective[0], pd.read_csv("logs/train_eval.csv").ece[0]]
    ).all()


@pytest.mark.parametrize("packed", [True, False])
def test_text_is_never_given_to_cudnns_attention(packed, tiny_bert):
    model, allowed = build_model(ModelSpec(tiny_bert, 2, "text"), {"packed": packed}), []
    layer = model.network.distilbert.transformer.layer[0].attention.q_lin
    layer.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    batch = model.preprocess.collate([model.preprocess("the kettle")])
    model(batch), model.pretrained_features(batch)
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_apples_gpu_is_chosen_where_there_is_no_other(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [best_device().type, chosen_device(0).type, chosen_device("cpu").type] == ["mps", "mps", "cpu"]
    with pytest.raises(UserError, match="--device 1 does not exist"):
        chosen_device(1)
    assert train("--algorithm ERM --n_epochs 1 --frac 0.1 --device cpu")["hardware"].startswith("CPU")


def test_the_fast_path_mixes_in_no_cpu_tensor_on_a_device_that_is_not_cuda(tiny_bert):
    model = build_model(ModelSpec(tiny_bert, 2, "text"), {}).train().to("meta")
    batch = model.preprocess.collate([model.preprocess("the kettle was slow"), model.preprocess("fine")])
    assert model(to_device(batch, torch.device("meta"))).is_meta


class AsOnApplesGpu(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        assert operation is not torch.ops.aten.unique_dim.default and getattr(result, "dtype", None) != torch.float64
        return result


@pytest.mark.parametrize("name", ["PriorCorrectedERM", "Reweighted", "groupDRO", "ConditionalMMD"])
def test_a_loss_uses_nothing_that_apples_gpu_lacks(name):
    summary = summary_of([0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2])
    algorithm, batch = registry.algorithms.load(name)(summary), whole_batch(summary)
    assert all(buffer.dtype != torch.float64 for buffer in algorithm.buffers())
    with AsOnApplesGpu():
        loss = algorithm.loss(torch.zeros(6, 2, requires_grad=True), batch)
        loss.backward()
    assert loss.item() == pytest.approx(np.log(2))


def test_an_exact_head_converges_on_a_loss_in_single_precision_unless_it_runs_out_of_steps(monkeypatch):
    rng = np.random.default_rng(0)
    x = torch.from_numpy(rng.normal(size=(300, 20)) * np.geomspace(0.1, 10, 20) + 3)
    y = (x[:, 10] + torch.from_numpy(rng.normal(size=300)) > 3).long()

    def path(dtype):
        return exact_head.fit_path(x, lambda logits: F.cross_entropy(logits.to(dtype), y), 2, exact_head.L2_PATH)

    for single, double in zip(path(torch.float32), path(torch.float64), strict=True):
        found, right = ((x.float() @ fit.weight.T + fit.bias).softmax(dim=1) for fit in (single, double))
        assert single.is_converged and (found - right).abs().max() < 1e-3
    monkeypatch.setattr(exact_head, "_MOST_ITERATIONS", 2)
    assert not any(fit.is_converged for fit in path(torch.float32))
