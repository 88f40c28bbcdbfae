"""Generated data, and ways to run the commands."""

import csv
import gzip
import json
import multiprocessing
import os
import re
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.special import softmax

from cdplugin.algorithms.base import Batch, TrainingSummary
from cdplugin.cli import main, run_expt
from cdplugin.core.rows import Column, Rows
from cdplugin.evaluation.predictions import Predictions

ROOT = Path(__file__).parent.parent
METHODS = ROOT / "tests/hosts/methods.py"
REAL, STAND_IN = os.environ.get("WILDS_CHECKOUT"), ROOT / "tests/standin_checkout"
_CHECKOUTS = [
    pytest.param(STAND_IN, id="stand-in", marks=pytest.mark.slow),
    pytest.param(REAL, id="real", marks=pytest.mark.checkout),
]
checkouts = pytest.mark.parametrize("checkout", _CHECKOUTS)
any_host = pytest.mark.parametrize("host", [pytest.param(None, id="built-in"), *_CHECKOUTS])
WORDS = {0: ["awful", "broken", "poor", "slow"], 1: ["great", "sturdy", "fine", "quick"]}
FILLER = ["the", "and", "kettle", "lid", "was", "very", "then", "sand", "he", "she"]
TABLE = "-d table --model bag_of_words --dataset_kwargs path=reviews.csv text=body label=rating attribute=topic"
# For `run_in_subprocess`: a disk that refuses colons in names, as exFAT does.
NO_COLONS = """
import errno, os, sys
def refuse(event, arguments):
    if event in ("open", "os.rename") and any(":" in os.path.basename(str(a)) for a in arguments[:2]):
        raise OSError(errno.EINVAL, "Invalid argument")
sys.addaudithook(refuse)
"""


def shell(command):
    name, *arguments = shlex.split(command)
    return {"run_expt.py": run_expt.main, "cdplugin": main.main}[name](arguments)


def blocks(page):
    """A Markdown page's code, as (language, text)."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(code):
    lines = (line.partition("  #")[0].strip() for line in code.replace("\\\n", "").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def train(flags, log_dir="logs"):
    assert shell(f"run_expt.py --log_dir {log_dir} {flags}") == 0
    return results(log_dir)


def train_in(checkout, flags, log_dir="logs", prepare=None):
    """In a process of its own, since the adapter patches modules for good. None means the built-in runner."""
    if checkout is None:
        return train(flags, log_dir)
    status, output = run_in_subprocess(f"run_expt.py --wilds_dir {checkout} --log_dir {log_dir} {flags}", prepare)
    assert status == 0, output
    return results(log_dir)


def results(log_dir="logs"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(Path(f"{log_dir}/results.json").read_text(), parse_constant=refuse)


def start(command, prepare=None, output="output.txt"):
    """In a process of its own, forked from one that has done the slow imports but not that of wilds."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "torchvision", "sklearn.datasets", "transformers.modeling_utils", "tests.support"]
    )
    process = context.Process(target=_child, args=(command, prepare, output, dict(os.environ)))
    process.start()
    return process


def run_in_subprocess(command, prepare=None):
    """Exit status and output."""
    Path("output.txt").unlink(missing_ok=True)
    process = start(command, prepare)
    process.join()
    return process.exitcode, Path("output.txt").read_text()


def _child(command, prepare, output, environment):
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        exec(prepare, {})
    sys.exit(shell(command))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited state never came"
        time.sleep(0.005)


def counted_steps(monkeypatch, interrupt_at=None):
    """The list to which each training step from now on is added. Step number `interrupt_at` ends with Ctrl-C."""
    from cdplugin.hosts.builtin.learner import Learner  # it imports wilds, which `start` must not preload

    learn, steps = Learner.learn, []

    def counted(*arguments):
        steps.append(learn(*arguments))
        if len(steps) == interrupt_at:
            raise KeyboardInterrupt
        return steps[-1]

    monkeypatch.setattr(Learner, "learn", counted)
    return steps


def without_parity(audit):
    """What is left is a split's entry in results.json."""
    for figures in (audit, audit["intervals"]):
        del figures["demographic_parity"], figures["equalized_odds"]
    return audit


def snapshot(folder="logs"):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def weights(log_dir, epoch="last"):
    (path,) = Path(log_dir).glob(f"*epoch:{epoch}_model.pth")
    return torch.load(path, weights_only=True)["algorithm"]


def assert_same_run(one, other):
    """Bit for bit: weights, predictions and CSV logs."""
    for epoch in ("best", "last"):
        if any(Path(one).glob(f"*epoch:{epoch}_model.pth")):
            torch.testing.assert_close(weights(one, epoch), weights(other, epoch), rtol=0, atol=0)
    files = [{f.relative_to(d): f.read_bytes() for f in Path(d).rglob("*.csv")} for d in (one, other)]
    assert files[0] and files[0] == files[1]
    splits = [results(folder)["splits"] for folder in (one, other)]
    for summary in (summary for own in splits for summary in own.values()):
        summary.pop("group_names", None)  # they quote the name of the label's column
    assert splits[0] == splits[1]


def review(y, number, rng):
    words = [
        *rng.choice(FILLER, rng.integers(2, 9)),
        *(rng.choice(WORDS[y if rng.random() < 0.8 else 1 - y]) for _ in range(3)),
    ]
    return f"{' '.join(rng.permutation(words))} n{number}"


def review_rows(n=300):
    rng, rows = np.random.default_rng(0), []
    for i in range(n):
        y = i % 2
        topic = ["books", "tools"][y if rng.random() < 0.7 else 1 - y]
        rows.append({"body": f"{topic} {review(y, i, rng)}", "rating": ["bad", "good"][y], "topic": topic})
    return rows


def pair_rows(n=300):
    """The label lies in the second text. The first has the same words at random, so only their order tells."""
    rng = np.random.default_rng(1)
    return [{"first": review(rng.integers(2), i // 3, rng), **row} for i, row in enumerate(review_rows(n))]


def feature_frame(n=400):
    """Height tells the label, and the site is a shortcut."""
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    site = np.where(rng.random(n) < 0.8, y, 1 - y)
    columns = {
        "height": np.where(rng.random(n) < 0.1, np.nan, (150 + 30 * y + 8 * rng.normal(size=n)).round(1)),
        "colour": rng.choice(["red", "green", None], n),
        "shade": list((site[:, None] + rng.normal(size=(n, 3))).round(3)),
    }
    return pd.DataFrame({**columns, "kind": np.array(["low", "tall"])[y], "site": np.array(["north", "south"])[site]})


def write_images(n=72, size=(40, 30)):
    """Returns their table, which is also saved as images.csv."""
    rng, rows = np.random.default_rng(0), []
    Path("images").mkdir()
    for i in range(n):
        y, z = i % 2, i // 2 % 2
        pixels = rng.integers(100, size=(6, 8, 3)) + np.array([120 * y, 120 * z, 0])
        Image.fromarray(pixels.astype(np.uint8)).resize(size).save(f"images/{i}.png")
        rows.append({"file": f"images/{i}.png", "shape": ["cat", "dog"][y], "place": ["in", "out"][z]})
    return pd.read_csv(write_csv(rows, "images.csv"))


def write_backdrops(n=500):
    """A dog is a little redder than a cat, and mostly on blue where a cat is on green. Saved as backdrops.csv."""
    rng, y = np.random.default_rng(0), np.arange(n) % 2
    split = np.resize(["train"] * 6 + ["val"] * 2 + ["test"] * 2, n)
    is_blue = np.where(rng.random(n) < np.where(split == "train", 0.88, 0.5), y, 1 - y)
    Path("images").mkdir()
    for i in range(n):
        colour = [rng.normal(70 + 50 * y[i], 16), 200 - 150 * is_blue[i], 50 + 150 * is_blue[i]]
        pixels = (colour + rng.normal(0, 6, 3) + rng.normal(0, 6, (8, 8, 3))).clip(0, 255)
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/{i}.png")
    columns = {"pet": np.array(["cat", "dog"])[y], "place": np.array(["green", "blue"])[is_blue], "split": split}
    table = pd.DataFrame({"file": [f"images/{i}.png" for i in range(n)], **columns})
    table.to_csv("backdrops.csv", index=False)
    return table


def saved_probabilities(log_dir, calibrated=True):
    """The positions of a run's test rows in its table, and the probabilities of the logits that it saved for them."""
    saved = pd.read_csv(f"{log_dir}/predictions/test.csv")
    temperature = results(log_dir)["temperature"] if calibrated else 1
    return saved.id.to_numpy(), softmax(saved.filter(like="logit_").to_numpy() / temperature, axis=1)


def write_csv(rows, path="reviews.csv"):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_rare_label():
    """One label is too rare to learn, so the worst group is 0 in every epoch. Returns the flags to train on it."""
    rows = [
        {"body": f"{WORDS[i % 2][i // 2 % 4]} n{i}", "rating": ["bad", "good"][i % 2], "topic": i // 8 % 2}
        for i in range(400)
    ]
    write_csv([{**row, "rating": "odd"} if i % 19 == 0 else row for i, row in enumerate(rows)])
    return f"{TABLE} --n_epochs 6 --batch_size 32"


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_amazon(path="amazon.json.gz", n=600, text="reviewText", stars="overall"):
    rng = np.random.default_rng(0)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if str(path).endswith(".gz") else open)(path, "wt") as file:
        for i in range(n):
            rating, category = i % 5 + 1, ["Books", "Tools"][i // 5 % 2]
            print(
                json.dumps({stars: float(rating), text: review(int(rating > 3), i, rng), "category": category}),
                file=file,
            )
    return path


def write_waterbirds(metadata=None, root="data"):
    """Generated images, under the given metadata or a small invented one."""
    folder = Path(root) / "waterbirds_v1.0"
    folder.mkdir(parents=True)
    if metadata is None:
        metadata = pd.DataFrame([{"y": i % 2, "place": i // 2 % 2, "split": i // 4 % 3} for i in range(24)])
    for y in (0, 1):
        for place in (0, 1):
            Image.new("RGB", (40, 30), (200 * y, 200 * place, 90)).save(folder / f"{y}{place}.jpg")
    metadata.assign(img_filename=[f"{y}{p}.jpg" for y, p in zip(metadata.y, metadata.place, strict=True)]).to_csv(
        folder / "metadata.csv"
    )
    return folder


def write_distinct_waterbirds(n=48):
    """Each row has an image of its own, which is a minute old."""
    rng, rows = np.random.default_rng(0), [{"y": i % 2, "place": i // 2 % 2, "split": i // 4 % 3} for i in range(n)]
    folder = write_waterbirds()
    for i, row in enumerate(rows):
        pixels = rng.integers(100, size=(12, 12, 3)) + np.array([100 * row["y"], 100 * row["place"], 0])
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.bmp")
        os.utime(folder / f"{i}.bmp", (time.time() - 60,) * 2)
    pd.DataFrame(rows).assign(img_filename=[f"{i}.bmp" for i in range(n)]).to_csv(folder / "metadata.csv")
    return folder


def write_civilcomments(root="data"):
    identities = ["male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white", "identity_any"]
    others = ["severe_toxicity", "obscene", "threat", "insult", "identity_attack", "sexual_explicit"]
    rng, n = np.random.default_rng(0), 1200
    frame = pd.DataFrame(rng.random((n, 15)) * 0.8, columns=identities + others)
    frame["toxicity"] = (rng.random(n) + 0.3 * (frame.black > 0.5)) / 1.2
    frame["comment_text"] = [review(int(t < 0.5), i, rng) for i, t in enumerate(frame.toxicity)]
    frame.loc[:2, "comment_text"] = ["", "None", "NA"]
    frame["split"] = np.resize(["train", "val", "test"], n)
    (Path(root) / "civilcomments_v1.0").mkdir(parents=True)
    frame.to_csv(Path(root) / "civilcomments_v1.0/all_data_with_identities.csv")


def write_wilds_amazon(root="data", n=1500):
    rng, folder = np.random.default_rng(0), Path(root) / "amazon_v2.1"
    (folder / "splits").mkdir(parents=True)
    stars = rng.integers(1, 6, n)
    columns = {
        "reviewerID": [f"u{i}" for i in rng.integers(60, size=n)],
        "asin": "p",
        "reviewTime": "t",
        "unixReviewTime": 1,
    }
    columns |= {
        "reviewText": [review(int(s > 3), i, rng) for i, s in enumerate(stars)],
        "summary": "s",
        "verified": True,
    }
    columns |= {"category": rng.choice(["Books", "Tools", "Toys"], n), "reviewYear": 2018, "overall": stars}
    pd.DataFrame(columns).to_csv(folder / "reviews.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    pd.DataFrame({"split": np.arange(n) % 5}).to_csv(folder / "splits/user.csv", index=False)
    return folder


def write_multinli(folder="data/multinli_1.0"):
    """The authors' three files. Returns the lines of a metadata_random.csv for them."""
    Path(folder).mkdir(parents=True)
    published = [",gold_label,sentence2_has_negation,split"]
    for name, rows in (("train", range(200)), ("dev_matched", range(200, 230)), ("dev_mismatched", range(230, 260))):
        with open(f"{folder}/multinli_1.0_{name}.jsonl", "w") as file:
            for i in rows:
                label = "-" if i in (205, 240) else ["contradiction", "entailment", "neutral"][i % 3]
                hypothesis = f"{'Never, ' if i % 4 == 0 else 'Note '}again {i}"
                print(json.dumps({"gold_label": label, "sentence1": f"p{i // 2}", "sentence2": hypothesis}), file=file)
                if label != "-":
                    published.append(f"{i},{i % 3},{int(i % 4 == 0)},{i // 12 % 3}")
        Path(f"{folder}/multinli_1.0_{name}.txt").write_text("The same rows again.")
    return published


def write_celeba(root="data"):
    folder = Path(root) / "celebA_v1.0"
    (folder / "img_align_celeba").mkdir(parents=True)
    Image.new("RGB", (178, 218), "red").save(folder / "img_align_celeba/a.jpg")
    rows = [{"image_id": "a.jpg", "Blond_Hair": 2 * (i % 2) - 1, "Male": 2 * (i // 2 % 2) - 1} for i in range(24)]
    pd.DataFrame(rows).to_csv(folder / "list_attr_celeba.csv", index=False)
    pd.DataFrame({"partition": np.arange(24) // 8}).to_csv(folder / "list_eval_partition.csv", index=False)


def save_tiny_encoder(folder, kind="distilbert"):
    import tokenizers
    import transformers

    vocabulary = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        *WORDS[0],
        *WORDS[1],
        *FILLER,
        "books",
        "tools",
        "thexxxx",
        "theyyyy",
        "andxxxx",
        "andyyyy",
    ]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template, pair, end = "[CLS] $A", "[CLS] $A [CLS] $B" + ("" if kind == "roberta" else ":1"), {}
    if kind in ("t5", "bart"):
        words.add_special_tokens(["</s>"])
        template, pair, end = "$A </s>", "$A </s> $B </s>", {"eos_token": "</s>"}
    special = [("[CLS]", 2), ("</s>", len(vocabulary))]
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, pair=pair, special_tokens=special if end else special[:1]
    )
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", model_max_length=510, model_input_names=names, **end
    ).save_pretrained(folder)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "hidden_dim": 32,
    }
    markers = {"eos_token_id": len(vocabulary), "decoder_start_token_id": 1}
    sizes |= {
        "t5": {"d_ff": 32, "d_kv": 8, "num_decoder_layers": 1, **markers},
        "bart": {
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 32,
            "decoder_layers": 1,
            "decoder_attention_heads": 2,
            **markers,
        },
        "xlnet": {"d_inner": 32, "d_head": 8, "d_model": 16, "n_head": 2},
    }.get(kind, {})
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=words.get_vocab_size(), pad_token_id=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)


def rows_of(y, z, id=None, n_classes=None, **options):
    columns = z if isinstance(z, dict) else {"z": z}
    label = Column.of("y", y, range(n_classes or max(2, max(y) + 1)))
    return Rows.build(
        label, [Column.of(name, v) for name, v in columns.items()], id=None if id is None else np.array(id), **options
    )


def predicted(y, z, pred, id=None):
    return Predictions(rows_of(y, z, id), None, np.array(pred))


def scored(y, z, probabilities, id=None):
    p = np.asarray(probabilities, float)
    return Predictions.of(rows_of(y, z, id), np.log(np.column_stack([1 - p, p]).clip(1e-300)))


def from_counts(counts):
    counts = np.array(counts)
    return tuple(np.repeat(index.ravel(), counts.ravel()) for index in np.indices(counts.shape))


def summary_of(y, z, inputs=None, weight=None, **helpers):
    rows = rows_of(y, z)
    weight = np.ones(len(rows)) if weight is None else weight
    get_input = (inputs or [None] * len(rows)).__getitem__
    return TrainingSummary(rows, rows.id, rows.group.codes, len(rows.group.values), weight, get_input, **helpers)


def whole_batch(summary):
    return Batch(*(torch.from_numpy(array) for array in (summary.id, summary.y, summary.z, summary.group)))
