"""The shared step, the examples, and what a user is told about a faulty algorithm."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import cdplugin
from cdplugin import Algorithm, Classifier, Outputs
from cdplugin.sweeps.plan import Plan
from cdplugin.training.step import Step
from tests import support
from tests.support import ROOT, TABLE, summary_of, train, whole_batch

SUMMARY = summary_of([0, 1, 0, 1], [0, 0, 1, 1])


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def write_method(body, file="mine.py"):
    support.write_csv(support.review_rows())
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(f"import torch\nfrom cdplugin import Algorithm\nclass Mine(Algorithm):\n    {body}\n")
    return f"{TABLE} --n_epochs 1 --algorithm mine:Mine"


@pytest.fixture(autouse=True)
def forget_the_method():
    yield
    sys.modules.pop("mine", None)


def test_corals_penalty_by_hand():
    features = torch.tensor([[0.0, 0], [2, 0], [0, 1], [0, 5]])  # means (1, 0) and (0, 3); variances (2, 0) and (0, 8)
    coral = example("coral.py")["CORAL"](SUMMARY, strength=0.5)
    found = coral.objective(Outputs(torch.zeros(4, 2), features), whole_batch(SUMMARY))
    assert found.item() == pytest.approx(0.693147 + 0.5 * ((1 + 9) / 2 + (4 + 64) / 4))


def test_the_adversary_descends_its_loss_and_the_features_climb_it():
    algorithm, batch = example("adversary.py")["Adversary"](SUMMARY, strength=3.0), whole_batch(SUMMARY)
    algorithm.build(5)
    features = torch.randn(4, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    inputs = [features, *algorithm.parameters()]
    found = torch.autograd.grad(algorithm.objective(Outputs(torch.zeros(4, 2), features), batch), inputs)
    plain = torch.autograd.grad(F.cross_entropy(algorithm.adversary(features), batch.z), inputs)
    torch.testing.assert_close(list(found), [-3 * plain[0], *plain[1:]])


def test_the_step_gives_each_view_its_own_logits_and_features():
    class Seeing(Algorithm):
        def objective(self, out, batch):
            return out.features.sum()

    network, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(4, 3, 3)
    model = Classifier(network, None)
    out = Step(Seeing(SUMMARY), model, lambda: 5).outputs(lambda: model(x.flatten(0, 1)), n_views=3)
    for number, view in enumerate(out.views):
        torch.testing.assert_close([view.logits, view.features], [network(x[:, number]), network[:2](x[:, number])])
    assert len(out.views) == 3


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("requires = {'editor'}", "mine:Mine needs an editor"),
        ("requires = {'feature'}", "Did you mean 'features'"),
        ("requires = 'features'", "must be a set"),
        ("def build(self, n): return torch.nn.Linear(n, 2)", "must assign its modules to self"),
        ("def views(self, example, rng): return [example.x]", "list of Examples"),
        ("def build(self, n): self.heads = [torch.nn.Linear(n, 2)]", "make heads an nn.ModuleList"),
        ("def __init__(self, train): pass", "must begin with super().__init__(train)"),
        ("def (", "Cannot load"),
    ],
)
def test_a_faulty_method_is_refused_before_anything_is_written(body, phrase, refused):
    refused(f"run_expt.py {write_method(body)}", phrase)
    assert not support.snapshot()


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ("def views(self, example, rng): return [example] * (1 + example.y)", "equally many"),
        ("def refit(self, held_out): return held_out.weight.T, held_out.bias", "shapes ((2, 4), (2,))"),
        ("def refit(self, held_out): pass", "not a NoneType"),
        ("def augment(self, example, rng): return example.x", "must return an Example"),
        ("def loss(self, logits, batch): return logits[:, 0]", "The loss of Mine must return one tensor"),
        ("def loss(self, logits, batch): return logits.mean().detach()", "do not detach"),
        ("def objective(self, out, batch): return out.logits.mean(), {}", "The objective of Mine must"),
        ("def prepare(self, run_stage): run_stage(frac=0.5)", "run_stage takes no frac"),
        ("def prepare(self, run_stage): run_stage(n_epoch=1)", "n_epochs"),
        ("def prepare(self, run_stage): run_stage('mine:Mine')", "stage of itself"),
    ],
)
def test_a_hook_that_goes_wrong_later_gets_one_message(body, phrase, refused):
    refused(f"run_expt.py {write_method(body)}", phrase)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("mine:Mien", "Mien"),
        ("gone.py:Mine", "does not exist"),
        ("json.py:Mine", "Rename the file"),
        ("mine:torch", "subclass"),
    ],
)
def test_a_loose_file_that_cannot_be_loaded(name, phrase, refused):
    write_method("pass", "json.py")
    refused(f"run_expt.py {write_method('pass')} --algorithm {name}", phrase)


@pytest.mark.parametrize("name", ["methods/mine.py:Mine", "methods.mine:Mine"])
def test_a_loose_file_in_a_folder_and_its_requirements_on_the_board(name):
    flags = write_method("requires = {'val_attribute'}; needs = ('patience',)", "methods/mine.py")
    train(f"{flags} --algorithm {name}")
    assert support.shell("cdplugin report logs") == 0
    assert pd.read_csv("logs/leaderboard.csv").needs.tolist() == [
        "attribute labels (30 validation), validation data, patience"
    ]


def test_a_sweep_runs_a_loose_method_again_once_its_file_has_changed():
    Path("s.toml").write_text('datasets = ["colored_digits"]\nalgorithms = ["ERM", "mine:Mine"]')
    names = []
    for body in ("pass", "needs = ()"):
        write_method(body)
        names.append([job.name for job in Plan("s.toml", {}).jobs])
    assert names[0][0] == names[1][0] and names[0][1] != names[1][1] and ":" not in names[0][1]


@pytest.mark.parametrize(
    ("body", "warning"),
    [
        ("defaults = {'n_epoch': 3}", "name 'n_epoch', which is no flag"),
        ("def objectives(self, out, batch): pass", "trains as ERM"),
        ("def loss(self, logits, batch): return logits.mean() + logits[:0].mean()", "mean over no rows"),
        ("def __init__(self, train): super().__init__(train); self.extra = torch.nn.Linear(1, 1)", "is not optimised"),
    ],
)
def test_what_does_nothing_gets_a_warning(body, warning):
    assert warning in str(train(write_method(body))["warnings"])


def test_a_penalty_on_frozen_features_gets_a_warning(tiny_bert):
    flags = f"{write_method('pass')} --algorithm {ROOT}/examples/coral.py:CORAL --model {tiny_bert}"
    assert "changes nothing" in str(train(f"{flags} --freeze_featurizer")["warnings"])


def test_a_message_from_a_loader_worker_has_no_traceback(refused):
    flags = write_method("def augment(self, example, rng): return example.x")
    refused(f"run_expt.py {flags} --loader_kwargs num_workers=1", "Error: augment must")


def test_a_methods_own_batch_norm_takes_a_last_batch_of_one_row():
    flags = write_method("""def build(self, n): self.norm = torch.nn.BatchNorm1d(n); self.listed = [self.norm]
    def objective(self, out, batch): return self.norm(out.features).square().mean()""")
    assert train(f"{flags} --batch_size 209")["data"]["rows"]["train"] == 210
    assert torch.load("logs/resume.pt")["algorithm"]["norm.num_batches_tracked"] == 1


def test_two_versions_of_a_loose_file_are_neither_resumed_into_nor_averaged(refused):
    flags = write_method("pass")
    first = train(flags, "runs/0")
    write_method("needs = ()")
    refused(f"run_expt.py {flags} --resume --log_dir runs/0", "The file of mine:Mine has changed")
    assert train(f"{flags} --eval_only", "runs/0")["config"] == first["config"]
    train(f"{flags} --seed 1", "runs/1")
    assert support.shell("cdplugin report runs") == 0
    assert pd.read_csv("runs/leaderboard.csv").seeds.tolist() == [1, 1]


def test_a_hook_with_other_parameters_is_refused(refused):
    refused(f"run_expt.py {write_method('def prepare(self): pass')}", "Mine.prepare", "(self, run_stage)")


def test_an_option_without_its_star_gets_a_hint(refused):
    flags = write_method("def __init__(self, train, penalty=1.0): super().__init__(train)")
    refused(f"run_expt.py {flags} --algorithm_kwargs penalty=2", "put * before it")


def test_a_search_says_which_option_has_no_range_and_refuses_a_bare_pair():
    Path("s.toml").write_text('search = 2\ndatasets = ["colored_digits"]\nalgorithms = ["mine:Mine"]')
    constructor = "def __init__(self, train, *, penalty: float = 1.0): super().__init__(train)"
    write_method(constructor)
    assert "keeps penalty of mine:Mine at the default" in " ".join(Plan("s.toml", {}).notes)
    del sys.modules["mine"]
    write_method(f'search_space = {{"penalty": (0.1, 100)}}\n    {constructor}')
    with pytest.raises(cdplugin.UserError, match="a range or two choices"):
        Plan("s.toml", {})
