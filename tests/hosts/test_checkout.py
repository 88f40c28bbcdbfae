"""Runs under --wilds_dir and in a fork."""

import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import softmax

from cdplugin import get_dataset, load_run
from cdplugin.algorithms.group_dro import GroupDRO
from tests import support
from tests.support import (
    REAL,
    assert_same_run,
    checkouts,
    results,
    run_in_subprocess,
    train,
    train_in,
    weights,
    write_amazon,
)

DIGITS = "--frac 0.3 --n_epochs 2"


def reviews(n=50):
    return f"-d suffix_amazon --n_epochs 1 --dataset_kwargs path={write_amazon()} n_per_class={n}"


@checkouts
def test_our_algorithm_dataset_and_model_with_eval_only(checkout, tiny_bert):
    flags = f"{reviews()} --model {tiny_bert} --algorithm PriorCorrectedERM --algorithm_kwargs tau=5e-1 --val_metric flip_rate"
    trained = train_in(checkout, flags)
    assert trained["config"]["algorithm_kwargs"]["tau"] == 0.5 and trained["config"]["val_metric_decreasing"]
    assert pd.read_csv("logs/test_flipped_eval.csv").flip_rate[0] == trained["splits"]["test_flipped"]["flip_rate"]
    assert pd.read_csv("logs/val_eval.csv").flip_rate[0] == trained["splits"]["val_flipped"]["flip_rate"]
    assert "The prior, counted" in Path("logs/log.txt").read_text() and load_run("logs").predict(["great"])[0] in (0, 1)
    saved = {
        path: path.read_bytes() for path in [*Path("logs").glob("*best_pred.csv"), *Path("logs/predictions").iterdir()]
    }
    for path in saved:
        path.unlink()
    assert train_in(checkout, f"{flags} --eval_only") == trained
    assert {path: path.read_bytes() for path in saved} == saved


@checkouts
def test_both_hosts_compute_the_same_loss_from_the_same_weights_and_batch(checkout, shared_run):
    flags = "--algorithm PriorCorrectedERM --n_epochs 1 --batch_size 2000"  # one batch; the seed gives the same weights
    train_in(checkout, flags, "theirs"), shared_run(flags, "ours"), shared_run(f"{flags} --algorithm ERM", "erm")
    theirs, ours, erm = (pd.read_csv(f"{name}/train_algo.csv").objective[0] for name in ("theirs", "ours", "erm"))
    assert theirs == pytest.approx(ours, rel=1e-5) and abs(ours - erm) > 0.1
    assert list(weights("theirs")) == list(weights("erm"))


@checkouts
@pytest.mark.parametrize("flags", ["--algorithm FullCDA --frac 0.2", "--algorithm GuessCDA -d review_tone --frac 0.02"])
def test_augmentation_does_not_depend_on_workers(checkout, flags):
    for n in (0, 2):
        train_in(checkout, f"{flags} --n_epochs 2 --loader_kwargs num_workers={n}", n)
    assert_same_run("0", "2")
    first, second = pd.read_csv("0/train_eval.csv").filter(like="count_").to_numpy().tolist()
    assert first != second  # each epoch draws its own edits


@checkouts
def test_mistakes_are_refused_and_a_used_folder_is_safe(checkout):
    train_in(checkout, f"{DIGITS} --algorithm ERM")
    Path("taken/predictions").mkdir(parents=True)
    Path("taken/predictions/test.csv").write_text("mine")
    before = {path: path.read_bytes() for path in Path("logs").glob("*.*")}
    for flags, phrase in [
        ("", "--overwrite"),
        ("--resume --batch_size 8", "--batch_size was 64"),
        ("--overwrite --val_metric acc_gw", "Did you mean 'acc_wg'"),
        ("--frac 10", "at most 1"),
        ("--freeze_featurizer", "built-in runner"),
        ("--overwrite --infer_attribute", "every row here has one"),
        ("--overwrite --log_dir taken", "predictions/test.csv"),
    ]:
        status, output = run_in_subprocess(f"run_expt.py --wilds_dir {checkout} {DIGITS} --algorithm ERM {flags}")
        assert status == 2 and phrase in output and "Traceback" not in output, output
    assert {path: path.read_bytes() for path in before} == before


@checkouts
def test_a_kill_between_wildss_checkpoint_and_its_tests(checkout):
    die_after_the_second_save = """
import os
from cdplugin.runs import weights
save = weights.save_tensors
weights.save_tensors = lambda path, content: (save(path, content), content.get("epoch") == 1 and "best" in path.name and os._exit(9))
"""
    flags = "--algorithm FullCDA --n_epochs 2 --val_metric log_loss"
    assert run_in_subprocess(f"run_expt.py --wilds_dir {checkout} {flags}", die_after_the_second_save)[0] == 9
    resumed = train_in(checkout, f"{flags} --resume")
    best = Path("logs/colored_digits_split:test_seed:0_epoch:best_pred.csv").read_text().split()
    assert resumed["best_epoch"] == 1 and best == pd.read_csv("logs/predictions/test.csv").pred.astype(str).tolist()


@checkouts
def test_ties_and_edited_groups(checkout):
    found = train_in(checkout, f"{support.write_rare_label()} --algorithm PriorCorrectedERM")
    validation = pd.read_csv("logs/val_eval.csv")
    assert set(validation.acc_wg) == {0} and found["best_epoch"] == validation.acc_avg.idxmax() > 0
    assert torch.load("logs/table_seed:0_epoch:best_model.pth")["epoch"] == found["best_epoch"]
    check = """
from cdplugin import Algorithm
from cdplugin.algorithms.cda import FullCDA
def loss(self, logits, batch):
    assert (batch.group == 2 * batch.y + batch.z).all()
    return Algorithm.loss(self, logits, batch)
FullCDA.loss = loss
"""
    train_in(checkout, "--algorithm FullCDA --n_epochs 1 --frac 0.3", "edited", check)
    assert pd.read_csv("edited/train_eval.csv").filter(like="count_y").min(axis=None) > 70  # 4 before the edits


@checkouts
def test_a_resume_keeps_buffers_works_without_colons_and_refuses_a_damaged_model(checkout):
    counting = """
import torch
from cdplugin.algorithms.reweighted import Algorithm, Reweighted
def init(self, train):
    Algorithm.__init__(self, train)
    self.register_buffer("steps", torch.tensor(0))
def loss(self, logits, batch):
    self.steps += 1
    print(f"step {self.steps}.")
    return Algorithm.loss(self, logits, batch)
Reweighted.__init__, Reweighted.loss = init, loss
"""
    support.write_csv(support.review_rows())
    flags = f"{support.TABLE} --algorithm Reweighted --batch_size 105 --resume"
    die_before_the_second_save = """
import os
from cdplugin.runs import weights
save = weights.save_tensors
weights.save_tensors = lambda path, content: os._exit(9) if content.get("epoch") == 1 else save(path, content)
"""
    command = f"run_expt.py --wilds_dir {checkout} {flags} --n_epochs 2"
    assert run_in_subprocess(command, die_before_the_second_save + counting + support.NO_COLONS)[0] == 9
    status, output = run_in_subprocess(command, counting + support.NO_COLONS)
    assert status == 0 and re.findall(r"step (\d+)\.", output) == ["3", "4"], output
    assert Path("logs/table_split-test_seed-0_epoch-last_pred.csv").exists()
    with open("logs/table_seed-0_epoch-last_model.pth", "r+b") as file:
        file.seek(5000), file.write(b"damage")
    status, output = run_in_subprocess(command)
    assert status == 2 and "last_model.pth is damaged" in output


@pytest.mark.checkout
@pytest.mark.parametrize(
    ("flags", "fields", "n"),
    [
        ("IRM", ["z"], 2),
        ("deepCORAL -d waterbirds --model small_cnn --batch_size 4 --loader_kwargs num_workers=0", ["background"], 2),
        ("deepCORAL -d civilcomments --model bag_of_words --loader_kwargs num_workers=0", ["black"], 2),
        ("IRM --groupby_fields y z", ["y", "z"], 4),
    ],
)
def test_aligning_algorithms_get_the_attribute_as_their_domains(flags, fields, n):
    support.write_waterbirds(), support.write_civilcomments()
    config = train_in(REAL, f"--n_epochs 1 --algorithm {flags}")["config"]
    assert (config["groupby_fields"], config["n_groups_per_batch"]) == (fields, n)
    assert len(pd.read_csv("logs/train_algo.csv").filter(like="count_group").columns) == n


@pytest.mark.checkout
def test_wildss_augmentations_give_our_model_its_own_size_and_scale():
    import transformers

    support.write_waterbirds()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=384, patch_size=64, **sizes)).save_pretrained("vit")
    transformers.ViTImageProcessor(size=384).save_pretrained("vit")
    check = """
from cdplugin.models.huggingface import ImageClassifier
forward = ImageClassifier.forward
def checked(self, batch):
    assert len(batch) == 1 or (batch[:, 2] - (90 / 127.5 - 1)).abs().max() < 0.05  # every image's blue
    return forward(self, batch)
ImageClassifier.forward = checked
"""
    flags = "-d waterbirds --algorithm ERM --model vit --n_epochs 1 --additional_train_transform weak"
    assert train_in(REAL, f"{flags} --loader_kwargs num_workers=0", prepare=check)["splits"]["test"]["n"] == 8


@checkouts
def test_a_fork_needs_two_lines(checkout):
    shutil.copytree(checkout, "fork", ignore=shutil.ignore_patterns(".git"))
    script = Path("fork/examples/run_expt.py")
    script.write_text("import cdplugin; cdplugin.register()\n" + script.read_text())
    flags = f"-d colored_digits --root_dir data {DIGITS} --algorithm PriorCorrectedERM --algorithm_kwargs prior=paper"
    as_a_script = f"""
import runpy, sys
sys.argv = {[str(script), *flags.split()]}
runpy.run_path(sys.argv[0], run_name="__main__")
sys.exit()
"""
    status, output = run_in_subprocess("", as_a_script)
    assert status == 0, output
    assert results()["config"]["algorithm_kwargs"]["prior"] == "paper"


@pytest.mark.checkout
@pytest.mark.parametrize(
    "flags",
    ["--algorithm IRM", "--algorithm PriorCorrectedERM --loader_kwargs num_workers=1 multiprocessing_context=spawn"],
)
def test_wildss_own_distilbert_on_real_reviews(flags, real_data):
    data = f"path={real_data}/amazon2018_video_games.json.gz n_per_class=30 max_words=6"
    found = train_in(REAL, f"-d suffix_amazon --n_epochs 1 --save_last false {flags} --dataset_kwargs {data}")
    dataset, model = get_dataset("suffix_amazon", **found["config"]["dataset_kwargs"]), load_run("logs")
    by_split = {}
    for split in ("test", "test_flipped"):
        by_split[split] = model.predict_proba([text for text, _, _ in dataset.get_subset(split)], calibrated=False)
        logits = pd.read_csv(f"logs/predictions/{split}.csv")[["logit_0", "logit_1"]].to_numpy()
        assert softmax(logits, axis=1) == pytest.approx(by_split[split], abs=1e-4)
    is_editable = [bool(re.search("xxxx|yyyy", text)) for text, _, _ in dataset.get_subset("test")]
    flips = (by_split["test"].argmax(1) != by_split["test_flipped"].argmax(1))[is_editable]
    flipped = found["splits"]["test_flipped"]
    assert (flipped["n_pairs"], flipped["flip_rate"]) == (len(flips), flips.mean())
    assert not subprocess.check_output(["git", "-C", REAL, "status", "--porcelain", "--ignored"])


@pytest.mark.checkout
@pytest.mark.parametrize("flags", ["deepCORAL", "deepCORAL -d review_tone --frac 0.05", "groupDRO", "IRM"])
def test_wildss_algorithms_get_our_metrics(flags):
    assert train_in(REAL, f"{DIGITS} --algorithm {flags}")["splits"]["test_flipped"]["n_pairs"] >= 108


@pytest.mark.checkout
def test_ours_on_waterbirds(real_data):
    support.write_waterbirds(pd.read_csv(real_data / "waterbirds_metadata.csv.gz"))
    small = "--n_epochs 1 --target_resolution 16 16 --resize_scale 0.1 --model_kwargs pretrained=false --loader_kwargs num_workers=0"
    found = train_in(
        REAL, f"-d waterbirds --algorithm PriorCorrectedERM --model resnet18 --groupby_fields y --frac 0.1 {small}"
    )
    assert found["splits"]["test"]["n"] == 579 and "adj_acc_avg" in found["splits"]["test"]
    train_in(REAL, f"-d waterbirds --algorithm PriorCorrectedERM --preset paper --frac 0.01 {small}", "preset")
    assert not weights("preset")["model.bn1.running_mean"].any()


@pytest.mark.checkout
def test_ours_on_civilcomments_and_the_export_for_evaluate_py(capsys):
    support.write_civilcomments()
    flags = "-d civilcomments --algorithm PriorCorrectedERM --model bag_of_words --n_epochs 1"
    runs = [
        train_in(REAL, f"{flags} --loader_kwargs num_workers=0", "runs/0"),
        *(train(f"{flags} --seed {s}", f"ours/{s}") for s in range(5)),
    ]
    assert support.shell("cdplugin report ours --export wilds") == 0
    command = capsys.readouterr().out.partition("on current libraries: ")[2].splitlines()[0]
    status, output = run_in_subprocess(command.replace("WILDS_DIR", REAL))
    assert status == 0, output
    official = pd.read_json(
        "ours/wilds/PriorCorrectedERM_prior=balanced/civilcomments/civilcomments_results.json"
    ).test.acc_avg
    assert official == pytest.approx(sum(run["splits"]["test"]["acc_avg"] for run in runs[1:]) / 5)


@pytest.mark.checkout
def test_another_benchmark_keeps_its_own_columns():
    folder = Path("data/camelyon17_v1.0")
    (folder / "patches/patient_000_node_0").mkdir(parents=True)
    (folder / "RELEASE_v1.0.txt").touch()
    Image.new("RGB", (96, 96)).save(folder / "patches/patient_000_node_0/patch_patient_000_node_0_x_0_y_0.png")
    rows = [{"tumor": i % 2, "center": i // 2 % 5, "slide": i % 7, "split": i // 30} for i in range(40)]
    pd.DataFrame(rows).assign(patient="000", node=0, x_coord=0, y_coord=0).to_csv(folder / "metadata.csv")
    found = train_in(
        REAL, "-d camelyon17 --algorithm PriorCorrectedERM --model small_cnn --n_epochs 1 --loader_kwargs num_workers=0"
    )
    assert found["config"]["val_metric"] == "acc_avg" and "wilds_acc_wg" in found["splits"]["test"]
    assert {"acc_slide:0", "acc_y:0_hospital:2"} <= set(pd.read_csv("logs/test_eval.csv"))


@pytest.mark.checkout
def test_our_group_dro_weights_follow_wildss_on_the_same_batches():
    record = """
import torch
from cdplugin.hosts.wilds.algorithm import ScoredAlgorithm
capture, seen = ScoredAlgorithm._capture, []
def recording(self, method, *arguments, **options):
    results = capture(self, method, *arguments, **options)
    if method.__name__ == "update":
        seen.append({key: results[key] for key in ("y_pred", "y_true", "g", "group_weight", "objective")})
        torch.save(seen, "batches.pt")
    return results
ScoredAlgorithm._capture = recording
"""
    train_in(REAL, "--algorithm groupDRO --group_dro_step_size 0.5 --n_epochs 1 --batch_size 16", prepare=record)
    summary = support.summary_of([0, 0, 1, 1], [0, 1, 0, 1])
    ours, batches = GroupDRO(summary, step_size=0.5), torch.load("batches.pt")
    for batch in batches:
        loss = ours.loss(batch["y_pred"], support.whole_batch(summary)._replace(y=batch["y_true"], group=batch["g"]))
        torch.testing.assert_close(ours.log_weights.exp(), batch["group_weight"])
        assert loss.item() == pytest.approx(batch["objective"], rel=1e-4)
    assert len(batches) == 79 and batches[-1]["group_weight"].std() > 0.01


@pytest.mark.cuda
@pytest.mark.checkout
def test_on_a_gpu():
    found = train_in(REAL, "--algorithm PriorCorrectedERM")
    assert found["hardware"] == torch.cuda.get_device_name(0) and found["splits"]["test"]["acc_wg"] > 0.5


@pytest.mark.checkout
def test_wildss_group_weights_outlive_a_resume():
    flags = "--algorithm groupDRO --frac 0.2 --scheduler StepLR --resume --group_dro_step_size"
    train_in(REAL, f"{flags} 0.5 --n_epochs 1")
    saved = torch.load("logs/resume.pt")["algorithm_by_epoch"][0]["group_weights"]
    note = """
import torch
from cdplugin.hosts.wilds.algorithm import ScoredAlgorithm
train_epoch = ScoredAlgorithm.train_epoch
def noting(self, one_pass):
    torch.save(self._theirs.group_weights, "at_the_start.pt")
    return train_epoch(self, one_pass)
ScoredAlgorithm.train_epoch = noting
"""
    train_in(REAL, f"{flags} 0.5 --n_epochs 2", prepare=note)
    assert torch.equal(torch.load("at_the_start.pt"), saved) and saved.std() > 0
