"""The quicker ways to compute a network give what the plain one does."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from cdplugin import Classifier, ModelSpec
from cdplugin.core import devices
from cdplugin.hosts.builtin.optimization import Optimization
from cdplugin.models import arithmetic, packed
from cdplugin.models.arithmetic import Arithmetic
from cdplugin.models.building import build_model
from cdplugin.runs.config import RunConfig

CPU = torch.device("cpu")
needs_onednn = pytest.mark.skipif(not devices.has_onednn(CPU), reason="needs an x86 processor")


def wide_network(has_bias=True):
    torch.manual_seed(0)
    layers = nn.Linear(256, 512, bias=has_bias), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 300)
    return Classifier(nn.Sequential(*layers), torch.as_tensor)


def operations_in(function):
    with torch.profiler.profile() as profile:
        result = function()
    return result, [event.name for event in profile.events()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_under_bf16_the_last_layer_and_the_gradients_stay_in_single_precision(device):
    model, x = wide_network().to(device), torch.randn(9, 256, device=device)
    with Arithmetic(model, "bf16", torch.device(device)).applied():
        logits, features = model.with_features(lambda: model(x))
    head = model.last_layer()
    assert features.dtype == torch.bfloat16 and logits.dtype == torch.float32
    exact = features.double() @ head.weight.double().T + head.bias.double()
    torch.testing.assert_close(logits.double(), exact, rtol=0, atol=1e-6)
    assert 1e-5 < (logits - model(x)).abs().max() < 0.01
    logits.sum().backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    torch.testing.assert_close(head.weight.grad[0], features.float().sum(dim=0))


@needs_onednn
@pytest.mark.parametrize(("shape", "has_bias"), [((1, 256), True), ((3, 37, 256), True), ((70, 256), False)])
def test_onednn_gives_the_logits_and_the_gradients_of_plain_layers(shape, has_bias, monkeypatch):
    monkeypatch.setattr(arithmetic, "has_slow_blas", lambda _: True)
    model, x = wide_network(has_bias), torch.randn(shape, requires_grad=True)
    with Arithmetic(model, "fp32", CPU).applied():
        ours, operations = operations_in(lambda: model(x))
    assert operations.count("mkldnn::_linear_pointwise") == 2
    found = [(y, torch.autograd.grad(y.square().sum() / 10, [x, *model.parameters()])) for y in (ours, model(x))]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


@needs_onednn
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_int8_is_the_product_of_the_rounded_numbers_whatever_else_is_in_the_batch(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(20, 512)) * 10.0 ** rng.integers(-4, 4, (20, 1))
    x[0], x[1] = 0, 5  # nothing to scale by, and the largest sums there are
    layer = nn.Linear(512, 256)
    layer.weight[0], layer.weight[1] = 0, 1
    x, weight = torch.tensor(x).float(), layer.weight.double()

    def rounded(matrix, most):
        step = matrix.abs().amax(dim=1, keepdim=True) / most
        return ((matrix / step).round() * step).nan_to_num()

    product = arithmetic.InIntegers()
    ours, expected = product(x, layer.weight, layer.bias), rounded(x.double(), 127) @ rounded(weight, 63).T + layer.bias
    assert ((ours - expected).abs() <= 1e-6 + 1e-2 * x.abs().amax(dim=1, keepdim=True)).all()  # a tie may round up
    assert (ours - expected).abs().div(expected.abs()).median() < 1e-6
    assert ours[1, 1] == pytest.approx(5 * 512 + layer.bias[1].item(), rel=1e-6)
    torch.testing.assert_close(product(x[7:8], layer.weight, layer.bias), ours[7:8])


@pytest.mark.parametrize(
    ("instructions", "is_allowed", "expected"),
    [
        ([], True, "fp32"),  # AVX-512 alone, on which oneDNN emulates it
        (["avx512_bf16"], True, "bf16"),
        (["amx_tile"], True, "bf16"),
        (["avx512_bf16"], False, "fp32"),
    ],
)
@needs_onednn
def test_a_cpu_has_bf16_only_with_the_instructions(instructions, is_allowed, expected, monkeypatch):
    for name in ("avx512_bf16", "amx_tile"):
        monkeypatch.setattr(torch.cpu, f"_is_{name}_supported", lambda name=name: name in instructions)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_allowed)
    assert devices.best_precision(CPU) == expected and devices.best_precision(torch.device("mps")) == "fp32"


def test_the_first_tokens_attention_needs_no_keys_and_values_even_under_dropout(tiny_bert, monkeypatch):
    monkeypatch.setattr(packed, "dropped", lambda x, _: x * (torch.arange(x.shape[-1]) % 3))  # one mask for any query
    model = build_model(ModelSpec(tiny_bert, 2, "text"), {}).double().train()
    layer = packed._layers(model.network)[-1]
    parameters = [nn.init.normal_(one, std=0.3) for part in layer[:3] for one in part.parameters()]
    tokens = model.preprocess.collate(model.preprocess.once(["lid " * n for n in (2, 90, 40, 0, 80)]))
    layout = packed._Layout(tokens, n_heads=2)
    hidden = torch.randn(sum(tokens.lengths), 16, dtype=torch.float64, requires_grad=True)
    both = packed._attention_of_first(layer, hidden, layout), packed._attention(layer, hidden, layout)[layout.starts]
    assert len(layout.shapes) == 3
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), [hidden, *parameters])) for y in both])


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("AdamW", {"eps": 1e-6}),
        ("Adam", {}),
        ("Adam", {"fused": False}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "fused": False, "foreach": True}),  # it writes into gradients
    ],
)
def test_sparse_gradients_of_a_vocabulary_give_the_steps_of_dense_ones(optimizer, options, is_tied):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(2**14, 64, padding_idx=0), nn.Linear(64, 2))
    plain = copy.deepcopy(ours)
    decay = 0 if "foreach" in options else 0.1  # which would make it copy them first
    settings = {"lr": 0.01, "weight_decay": decay, "max_grad_norm": 1.0, "scheduler": "none", "precision": "fp32"}
    optimization = Optimization(ours, RunConfig(optimizer=optimizer, optimizer_kwargs=options, **settings), 4)
    reference = getattr(torch.optim, optimizer)(plain.parameters(), lr=0.01, weight_decay=decay, **options)

    def loss(model, ids):
        return model(ids).square().sum() + (model[0].weight[:99].square().mean() if is_tied else 0)

    for step in range(4):  # rows recur within a step, and some never come again
        for ids in torch.randint(10 * step, 10 * step + 15, (2, 20)):
            optimization.backward(loss(ours, ids))
            loss(plain, ids).backward()
        assert ours[0].weight.grad.is_sparse == (not is_tied and options.get("fused", True))
        optimization.step()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        reference.step(), reference.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
