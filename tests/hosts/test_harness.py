"""cdplugin harness, on a stand-in for DomainBed."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support import ROOT, run_in_subprocess

pytestmark = pytest.mark.slow
CHECKOUT = ROOT / "tests/standin_domainbed"
STAND_IN = f"cdplugin harness domainbed {CHECKOUT}"
Y, DOMAIN = [0, 1, 1, 1], [0, 0, 1, 1]  # of its batch


def step(flags, prepare=None):
    status, output = run_in_subprocess(f"{STAND_IN} train {flags}", prepare)
    assert status == 0, output
    return json.loads(Path("step.json").read_text())


def test_the_prior_is_what_the_sampler_delivers_of_the_training_domains():
    found = step("""--algo=PriorCorrectedERM --hparams '{"tau": 2}'""")
    # Each domain fills half of a batch, so the cells [y, domain] have the shares [[3/8, 1/8], [1/8, 3/8]].
    log_prior = np.log([[3 / 4, 1 / 4], [1 / 4, 3 / 4]])
    expected = -log_softmax(found["logits"] + 2 * log_prior[:, DOMAIN].T, axis=1)[range(4), Y].mean()
    assert found["loss"] == pytest.approx(expected, abs=1e-6)
    assert found["hparams"]["cdplugin"] == {
        "format": 2,
        "options": {"prior": "balanced", "tau": 2.0, "estimator": "auto"},
        "defaulted": ["prior", "estimator"],
        "requires": ["train_attribute"],
        "warnings": [],
    }
    assert found["moved"] == {f"network.{layer}.{part}": True for layer in (0, 1) for part in ("weight", "bias")}
    assert not list((ROOT / "tests/standin_domainbed").rglob("__pycache__"))


def test_a_flat_prior_is_warned_of_and_the_warning_stored_for_reports():
    alike = "domains = lambda: [[(torch.randn(2), y) for y in (0, 1, 0, 1)]] * 2"
    prepare = f"import sys; sys.dont_write_bytecode = True; sys.path.insert(0, '{CHECKOUT}')\n"
    prepare += f"from domainbed import datasets; exec('{alike}', vars(datasets))"
    (warning,) = step("--algorithm PriorCorrectedERM", prepare)["hparams"]["cdplugin"]["warnings"]
    assert "trains as ERM" in warning and f"Warning: {warning}" in Path("output.txt").read_text()


def test_a_loss_that_reads_the_attribute_undeclared_is_stored_as_requiring_it():
    Path("quiet.py").write_text(
        "from cdplugin import Algorithm\nclass Quiet(Algorithm):\n    def loss(self, logits, batch):\n"
        "        return super().loss(logits + batch.z[:, None], batch)\n"
    )
    assert step("--algorithm quiet.py:Quiet")["hparams"]["cdplugin"]["requires"] == ["train_attribute"]


def test_a_finished_run_is_not_replaced():
    Path("used").mkdir()
    step("--output_dir used")
    Path("used/done").touch(), Path("step.json").unlink()
    status, output = run_in_subprocess(f"{STAND_IN} train --output_dir used")
    assert status == 2 and "used holds a finished run" in output and not Path("step.json").exists()


def test_an_algorithm_that_wants_even_groups_gets_them_and_weights_its_loss_back():
    found = step("""--algorithm ConditionalMMD --hparams '{"penalty": 0}'""")
    weights = np.array([3, 1, 6, 6]) / 3  # each row's group has this many of the 12 rows, and is drawn as if it had 3
    expected = -(weights * log_softmax(found["logits"], axis=1)[range(4), Y]).mean()
    assert found["hparams"]["class_balanced"] and found["loss"] == pytest.approx(expected, abs=1e-6)


def test_a_search_draws_our_options_from_their_ranges():
    draws = [step(f"--algorithm ConditionalMMD --hparams_seed {seed}")["hparams"] for seed in (1, 2)]
    assert all(0.1 <= one["penalty"] <= 100 and 1 <= one["bandwidth"] <= 10 and one["lr"] == 0.2 for one in draws)
    assert draws[0]["penalty"] != draws[1]["penalty"]


def test_a_loose_class_trains_its_own_parameters_from_a_sweeps_command():
    status, output = run_in_subprocess(f"{STAND_IN} sweep launch --algorithms {ROOT}/examples/adversary.py:Adversary")
    assert status == 0, output
    words = shlex.split(output.splitlines()[0])
    assert words[1:5] == ["-m", "cdplugin", "harness", "domainbed"]
    moved = step(shlex.join(words[7:]))["moved"]
    assert moved["guest.algorithm.adversary.2.weight"] and moved["network.0.weight"]


def test_mixing_and_a_step_of_its_own_are_served_and_chosen_batches_refused_by_name():
    Path("blend.py").write_text(
        "import torch\nfrom cdplugin import Algorithm\nclass Blend(Algorithm):\n"
        "    def mix_batch(self, x, batch): return x, batch._replace(y=torch.full((4, 2), 0.5))\n"
        "    def around_step(self, parameters, gradients, update):\n"
        "        update([gradient * (number == 0) for number, gradient in enumerate(gradients())])\n"
    )
    found = step("--algorithm blend.py:Blend")
    assert found["loss"] == pytest.approx(-log_softmax(found["logits"], axis=1).mean(), abs=1e-6)
    assert [name for name, has_moved in found["moved"].items() if has_moved] == ["network.0.weight"]
    status, output = run_in_subprocess(f"{STAND_IN} train --algorithm LISA")
    assert status == 2 and "the hook choose_batches" in output


def test_a_sweep_of_everything_takes_only_what_can_be_served():
    _, output = run_in_subprocess(f"{STAND_IN} sweep launch")
    ours = ["PriorCorrectedERM", "Reweighted", "groupDRO", "ConditionalMMD", "VSLoss"]
    assert re.findall(r"--algorithm (\w+)", output) == ["ERM", "JTT", *ours]


def test_a_name_that_both_have_means_the_harnesss():
    assert step("""--algorithm JTT --hparams '{"lrr": 1}'""")["loss"] == "theirs"
    printed = Path("output.txt").read_text()
    assert "DomainBed's own runs" in printed and "has a hyperparameter 'lrr'" in printed


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("train --algorithm FullCDA", "cannot train FullCDA: it needs an editor"),
        ("train --algorithm DFR", "fits on validation rows"),
        ("train --algorithm AFR", "refits the last layer"),
        ("sweep launch --algorithms ERM SUBG", "chooses its training rows"),
        ("train --algorithm PriorCorectedERM", "Did you mean 'PriorCorrectedERM'"),
        ("""train --algorithm PriorCorrectedERM --hparams '{"tua": 2}'""", "Did you mean 'tau'"),
        ("""train --algorithm PriorCorrectedERM --hparams '{"tau": -1}'""", "must be at least 0"),
        ("""train --algorithm PriorCorrectedERM --hparams '{"tau": "auto"}'""", "follows validation"),
        ("train --algorithm PriorCorrectedERM --hparams tau=2", "must be a JSON object"),
        ("train --algorithm PriorCorrectedERM --n_domains 1", "at least two values of the domain"),
        ("train --algorithm ERM --batch 5", "would wait for ever for a batch of 5 from 4 training rows"),
        ("train --dataset three", "Did you mean 'Three'"),
        ("collect_results", "Give the top folder of a clone of facebookresearch/DomainBed"),
    ],
)
def test_refusals(arguments, phrase):
    status, output = run_in_subprocess(f"{STAND_IN} {arguments}")
    assert status == 2 and phrase in output and "Traceback" not in output and not Path("step.json").exists()
