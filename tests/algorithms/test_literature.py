"""LISA, VS loss, an ensemble of heads and a sharpness-aware step against their papers, and the hooks that they use."""

import math
import runpy
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F

from cdplugin import Algorithm, Batch, Classifier, Outputs, load_run
from cdplugin.algorithms.lisa import LISA
from cdplugin.algorithms.vs_loss import VSLoss
from cdplugin.training.step import Step
from tests import support
from tests.support import ROOT, TABLE, any_host, from_counts, summary_of, train, train_in, whole_batch

SKEWED = summary_of(*from_counts([[81, 9], [1, 27]]))
FILES = ["cdplugin/algorithms/lisa.py", "cdplugin/algorithms/vs_loss.py", "examples/heads.py", "examples/sam.py"]
HEADS, SAM = f"{ROOT}/examples/heads.py:Heads", f"{ROOT}/examples/sam.py:SAM"


@pytest.fixture(autouse=True)
def reviews(in_a_scratch_folder):
    support.write_csv(support.review_rows())


def example(target):
    file, name = target.split(":")
    return runpy.run_path(file)[name]


def own_method(name, body):
    Path(f"{name}.py").write_text(
        f"import numpy as np, torch\nfrom cdplugin import Algorithm\nclass Mine(Algorithm):\n    {body}\n"
    )
    return f"{TABLE} --n_epochs 2 --algorithm {name}.py:Mine"


@pytest.mark.parametrize("file", FILES)
def test_each_method_takes_under_50_lines(file):
    assert len((ROOT / file).read_text().splitlines()) < 50


@pytest.mark.parametrize("same_label", [0, 0.3, 1])
def test_lisa_pairs_rows_that_share_the_label_or_else_the_attribute(same_label):
    batches = np.array(
        list(islice(LISA(SKEWED, same_label=same_label).choose_batches(0, 8, np.random.default_rng(0)), 1000))
    )
    y, z = SKEWED.y[batches], SKEWED.z[batches]
    has_label, has_attribute = y[:, :4] == y[:, 4:], z[:, :4] == z[:, 4:]
    assert (has_label != has_attribute).all() and (has_label == has_label[:, :1]).all()
    assert has_label.mean() == pytest.approx(same_label, abs=0.04)
    assert np.bincount((2 * y + z).ravel()) / y.size == pytest.approx([0.25] * 4, abs=0.02)


def test_lisa_pairs_a_row_within_its_own_group_where_no_other_will_do():
    lonely = summary_of([0, 0, 1, 1], [0, 0, 1, 1])
    (ids,) = islice(LISA(lonely).choose_batches(0, 5, np.random.default_rng(0)), 1)
    assert len(ids) == 6 and (lonely.y[ids[:3]] == lonely.y[ids[3:]]).all()


def test_lisa_mixes_inputs_and_labels_by_one_share_from_a_beta_distribution():
    torch.manual_seed(0)
    y = torch.arange(4000) // 2000
    x, batch = LISA(SKEWED).mix_batch(y.float().view(-1, 1, 1).expand(-1, 2, 3), Batch(y, y, y, y))
    torch.testing.assert_close(x, batch.y[:, 1, None, None].expand(-1, 2, 3))
    torch.testing.assert_close(batch.y.sum(dim=1), torch.ones(4000))
    assert stats.kstest(batch.y[:, 1], stats.beta(2, 2).cdf).pvalue > 0.01


def test_vs_loss_is_the_papers_binary_formula_and_cross_entropy_up_to_a_margin_without_gamma():
    logits, batch = torch.randn(118, 2, generator=torch.Generator().manual_seed(0)), whole_batch(SKEWED)
    sizes, losses = Counter(zip(SKEWED.y, SKEWED.z, strict=True)), []
    for (one, other), y, z in zip(logits.tolist(), SKEWED.y, SKEWED.z, strict=True):
        delta, margin = (sizes[y, z] / 81) ** 0.3, (other - one) * (2 * y - 1)
        losses.append(math.log(1 + math.exp(1 / delta) * math.exp(-delta * margin)))
    assert VSLoss(SKEWED).loss(logits, batch).item() == pytest.approx(np.mean(losses), rel=1e-5)
    shifted = logits - F.one_hot(batch.y)
    assert VSLoss(SKEWED, gamma=0).loss(logits, batch) == pytest.approx(F.cross_entropy(shifted, batch.y))


def test_a_row_trains_only_the_head_of_its_attribute_and_all_heads_predict():
    heads = example(HEADS)(SKEWED)
    heads.build(1)
    heads.heads.load_state_dict({"weight": torch.tensor([[1.0], [0], [0], [3]]), "bias": torch.zeros(4)})
    out, one = Outputs(torch.zeros(1, 2), torch.ones(1, 1)), torch.tensor([1])
    (loss := heads.objective(out, Batch(one, one, one, one))).backward()
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-3))) and not heads.heads.weight.grad[:2].any()
    assert heads.test_logits(out).tolist() == [[1, 3]]
    heads.add, second = "probabilities", (1 / (1 + math.e) + 1 / (1 + math.exp(-3))) / 2
    assert heads.test_logits(out).softmax(dim=1)[0, 1].item() == pytest.approx(second)


def test_sam_steps_from_the_weights_along_the_gradient_at_the_top_of_its_ball():
    x, y = np.array([[1.0, 2], [-1, 0.5], [0, -1]]), np.array([0, 1, 1])
    start = np.array([[0.3, -0.2], [0.1, 0.4]])

    def gradient(weight):
        p = np.exp(x @ weight.T)
        return (p / p.sum(axis=1, keepdims=True) - np.eye(2)[y]).T @ x / 3

    model = Classifier(nn.Sequential(nn.Linear(2, 2, bias=False)), None)
    model.load_state_dict({"0.weight": torch.tensor(start)})
    optimizer, labels, losses = torch.optim.SGD(model.parameters(), lr=0.1), torch.tensor(y), []
    step = Step(example(SAM)(SKEWED, radius=0.5), model, lambda: 2)
    step.take(
        model,
        torch.tensor(x).float(),
        Batch(*[labels] * 4),
        lambda loss, _: (losses.append(loss.item()), loss.backward(), optimizer.step()),
    )
    top = start + 0.5 * gradient(start) / np.linalg.norm(gradient(start))
    assert model.last_layer().weight.detach().numpy() == pytest.approx(start - 0.1 * gradient(top), abs=1e-6)
    assert losses == pytest.approx([F.cross_entropy(torch.tensor(x @ start.T), labels).item()])


def test_every_pass_of_a_step_has_the_same_dropout_and_the_next_step_another():
    seen = []

    class Twice(Algorithm):
        def around_step(self, parameters, gradients, update):
            seen.extend([gradients()[0], gradients()[0]])
            update(gradients())

    model = Classifier(nn.Sequential(nn.Dropout(), nn.Linear(40, 2)), None)
    for _ in range(2):
        Step(Twice(SKEWED), model, lambda: 40).take(model, torch.ones(118, 40), whole_batch(SKEWED), lambda *_: None)
    assert seen[0].equal(seen[1]) and not seen[0].equal(seen[2])


def test_texts_are_mixed_at_the_last_layer():
    class Halved(Algorithm):
        def mix_batch(self, x, batch):
            return x / 2, batch._replace(y=torch.full((len(x), 2), 0.5))

    network, found = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2)), []
    model, tokens = Classifier(network, None), torch.arange(118) % 5
    Step(Halved(SKEWED), model, lambda: 3).take(model, tokens, whole_batch(SKEWED), lambda loss, _: found.append(loss))
    torch.testing.assert_close(found[0], -network[1](network[0](tokens) / 2).log_softmax(dim=1).mean())


@any_host
def test_sam_without_a_radius_is_erm(host):
    steps = "" if host == support.STAND_IN else "--gradient_accumulation_steps 2 --max_grad_norm 0.1"
    flags = f"{TABLE} --n_epochs 1 --batch_size 16 {steps}"
    train_in(host, f"{flags} --algorithm ERM", "erm")
    train_in(host, f"{flags} --algorithm {SAM} --algorithm_kwargs radius=0", "flat")
    train_in(host, f"{flags} --algorithm {SAM} --algorithm_kwargs radius=1", "sharp")
    erm, flat, sharp = (
        torch.cat([*map(torch.flatten, support.weights(name).values())]) for name in ("erm", "flat", "sharp")
    )
    assert (flat - erm).abs().max() < 1e-4 < 1e-3 < (sharp - erm).abs().max()


@any_host
def test_lisa_sees_even_groups_and_learns(host, shared_run):
    found = train_in(host, "--algorithm LISA --n_epochs 4 --frac 0.5")
    counts = pd.read_csv("logs/train_eval.csv").filter(like="count_y").to_numpy()
    assert counts.shape == (4, 4) and counts.min() > counts.max() / 2 and len({*map(tuple, counts)}) == 4
    erm = shared_run("--algorithm ERM --n_epochs 4 --frac 0.5", "erm")
    assert found["splits"]["test"]["acc_wg"] > erm["splits"]["test"]["acc_wg"] + 0.2


@any_host
def test_the_ensemble_predicts_alike_in_training_when_loaded_and_under_eval_only(host, refused):
    flags = f"{TABLE} --algorithm {HEADS} --algorithm_kwargs add=probabilities --n_epochs 3"
    found = train_in(host, flags)
    assert found["splits"]["test"]["acc_avg"] > 0.7 < pd.read_csv("logs/train_eval.csv").acc_avg.max()
    ids, saved = support.saved_probabilities("logs")
    texts = [support.review_rows()[i]["body"] for i in ids]
    assert np.asarray(load_run("logs").predict_proba(texts)) == pytest.approx(saved, abs=1e-5)
    Path("logs/predictions/test.csv").unlink()
    train_in(host, f"{flags} --eval_only")
    assert support.saved_probabilities("logs")[1] == pytest.approx(saved, abs=1e-5)
    refused("cdplugin export logs --to onnx --out model", "Heads predicts through its test_logits")


@pytest.mark.parametrize("algorithm", ["LISA", HEADS, SAM])
def test_each_resumes_exactly(algorithm, monkeypatch):
    flags = f"{TABLE} --algorithm {algorithm} --n_epochs 2 --batch_size 32 --checkpoint_every 1"
    train(flags, "whole")
    support.counted_steps(monkeypatch, interrupt_at=10)
    assert support.shell(f"run_expt.py {flags}") != 0
    train(f"{flags} --resume")
    support.assert_same_run("whole", "logs")


@any_host
def test_a_stage_gives_the_features_behind_its_logits(host):
    body = "def prepare(self, run_stage):\n        first = run_stage(n_epochs=1, with_features=True)\n        np.savez('stage', first.features, first.logits)"
    train_in(host, own_method("with_features", body))
    (features, logits), head = np.load("stage.npz").values(), list(support.weights("logs/stages/0").values())[-2:]
    assert features @ head[0].numpy().T + head[1].numpy() == pytest.approx(logits, abs=1e-5)


def test_batches_that_run_out_are_asked_for_again():
    body = """def __init__(self, train):
        super().__init__(train)
        self.by_class = [train.id[train.y == y] for y in (0, 1)]
    def choose_batches(self, epoch, size, rng):
        return [self.by_class[epoch][:3], self.by_class[epoch][:1]]"""
    found = train(f"{own_method('few', body)} --batch_size 50")
    n_steps, table = math.ceil(found["data"]["rows"]["train"] / 50), pd.read_csv("logs/train_eval.csv")
    by_class = [table.filter(like=f"count_y:{name}").sum(axis=1).tolist() for name in ("bad", "good")]
    assert by_class == [[n := sum(np.resize([3, 1], n_steps)), 0], [0, n]]


def test_a_literal_may_be_part_of_test_logits_and_a_misspelt_hook_is_named():
    body = "def test_logits(self, out): return out.logits + torch.tensor([99.0, 0])\n    def mix_bach(self): pass"
    found = train(own_method("literal", body))
    assert set(load_run("logs").predict(["great", "awful"])) == {"bad"} and found["has_test_logits"]
    assert any("Did you mean mix_batch?" in warning for warning in found["warnings"])


@pytest.mark.parametrize("hook", ["test_logits", "helper"])
def test_a_method_may_keep_its_data_as_train_and_its_dropout_is_off_in_test_logits(hook):
    body = f"""def __init__(self, train):
        super().__init__(train)
        self.train, self.noise = train, torch.nn.Dropout()
    def loss(self, logits, batch):
        assert self.noise.training
        return super().loss(logits, batch)
    def {hook}(self, out):
        return self.noise(out.logits)"""
    assert train(own_method(f"keeps_{hook}", body))["splits"].keys() == {"val", "test"}
    ids, saved = support.saved_probabilities("logs")
    texts = [support.review_rows()[i]["body"] for i in ids]
    assert np.asarray(load_run("logs").predict_proba(texts)) == pytest.approx(saved, abs=1e-5)


FAULTS = [
    ("def augment(self, example, rng): return example._replace(y=0.7)", "use the hook mix_batch"),
    ("def augment(self, example, rng): return example._replace(y=np.array([0.3, 0.7]))", "use the hook mix_batch"),
    ("def mix_batch(self, x, batch): return x, batch._replace(y=batch.y * 0.7)", "a row of probabilities"),
    ("def mix_batch(self, x, batch): return x[:1], batch", "of the same shape"),
    ("def mix_batch(self, x, batch): return x", "mix_batch must return"),
    ("def choose_batches(self, epoch, size, rng): return []", "ids of training rows"),
    ("def choose_batches(self, epoch, size, rng): return [np.arange(300)]", "ids of training rows"),
    ("def choose_batches(self, epoch, size, rng): return [[-1]]", "ids of training rows"),
    ("def choose_batches(self, epoch, size, rng): return np.arange(5)", "ids of training rows"),
    ("def around_step(self, parameters, gradients, update): gradients()", "update once"),
    ("def around_step(self, parameters, gradients, update): update(gradients()), update(gradients())", "update once"),
    ("def around_step(self, parameters, gradients, update): update(gradients()[1:])", "a gradient for each"),
    ("def test_logits(self, out): return out.logits[:, 0]", "rows × classes"),
    ("def test_logits(self, out): return out.logits - out.logits.mean(dim=0)", "whatever rows come with it"),
    ("def test_logits(self, out): return out.logits if out.logits.sum() > 0 else -out.logits", "test of a tensor"),
    ("def test_logits(self, out): return torch.from_numpy(out.logits.numpy())", "no NumPy"),
]


@pytest.mark.parametrize("number", range(len(FAULTS)))
def test_a_faulty_hook_gets_one_message(number, refused):
    refused(f"run_expt.py {own_method(f'faulty{number}', FAULTS[number][0])}", FAULTS[number][1])


def test_chosen_batches_cannot_also_be_drawn_by_group_or_fitted_exactly(refused):
    refused(f"run_expt.py {TABLE} --algorithm LISA --uniform_over_groups", "chooses its own training rows")
    refused(f"run_expt.py {TABLE} --algorithm LISA --model linear --solver exact", "it chooses its batches")
