import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import transformers
from scipy.stats import binomtest

from cdplugin import UserError, audit, load_run
from cdplugin.editors.term_swap import IdentitySwap, NameSwap
from cdplugin.editors.word_swap import GenderSwap
from tests.support import TABLE, results, review_rows, shell, train, write_csv, write_images

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = [
    ("he is fine", "good", "m"),  # 0.9, and 0.6 as "she"
    ("he is <b>okay</b>", "good", "m"),  # 0.6, and 0.3: a flip
    ("she is poor", "bad", "f"),  # 0.1, and 0.4
    ("she is okay", "good", "f"),  # 0.3, and 0.6: a flip
    ("it is poor", "bad", "m"),  # 0.4
]
MODEL = """
def score(texts):
    return [0.4 + 0.5 * ("fine" in t) + 0.2 * ("okay" in t) - 0.3 * t.startswith("she") for t in texts]
"""
AUDIT = "cdplugin audit rows.csv --model own.py:score --text body"
exec(MODEL, namespace := {})
score = namespace["score"]


@pytest.fixture
def frame():
    Path("own.py").write_text(MODEL)
    frame = pd.DataFrame(ROWS, columns=["body", "rating", "who"])
    frame.to_csv("rows.csv", index=False)
    yield frame
    sys.modules.pop("own", None)


def test_the_figures_of_a_flip_test(frame):
    found = audit(frame, model=score, text="body", label="rating", attribute="who", editor=["gender", "names"])
    gender, names = found["editors"].values()
    assert (found["acc_avg"], found["acc_wg"]) == (0.8, 0)
    assert [gender[key] for key in ("editable", "n_flipped", "flip_rate", "mean_change")] == pytest.approx(
        [0.8, 2, 0.5, 0.3]
    )
    assert gender["flip_rate_interval"] == pytest.approx(binomtest(2, 4).proportion_ci(method="wilson"), abs=1e-4)
    flips = {(flip["edited"]["text"], flip["edited"]["pred"]) for flip in gender["worst"]}
    assert flips == {("she is <b>okay</b>", "bad"), ("he is okay", "good")}
    assert names["editable"] == 0 and np.isnan(names["flip_rate"])


def _best(p):
    return {"label": "GOOD" if p > 0.5 else "BAD", "score": max(p, 1 - p)}


@pytest.mark.parametrize(
    ("form", "has_probabilities"),
    [
        (lambda p: "good" if p > 0.5 else "bad", False),
        (np.float32, True),
        (_best, True),
        (lambda p: {"good": p, "bad": 1 - p}, True),
        (lambda p: [{"label": "good", "score": p}, {"label": "bad", "score": 1 - p}], True),
    ],
)
def test_every_form_of_answer_gives_the_same(frame, form, has_probabilities):
    found = audit(frame, model=lambda texts: map(form, score(texts)), text="body", label="rating", editor="gender")
    gender = found["editors"]["gender"]
    assert (found["acc_avg"], gender["flip_rate"]) == (0.8, 0.5) and found["acc_wc"] == pytest.approx(2 / 3)
    assert gender["mean_change"] == pytest.approx(0.3 if has_probabilities else np.nan, nan_ok=True)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"model": lambda texts: ["pos" if p > 0.5 else "neg" for p in score(texts)]}, "--label_map bad:"),
        ({"model": lambda texts: [[1 - p, p] for p in score(texts)]}, "predicts 0, 1, but the labels are bad, good"),
        ({"model": lambda texts: [[2.5, -1.0]] * len(texts)}, "not probabilities"),
        ({"model": lambda texts: [np.nan] * len(texts)}, "not probabilities"),
        ({"model": lambda texts: [None] * len(texts)}, "answers are empty"),
        ({"model": lambda texts: ["good"]}, "1 answers for 5 inputs"),
        ({"model": lambda texts: 1 / 0}, "ZeroDivisionError"),
        ({"model": lambda texts: [{"bad": 0.3, "good": 0.7}] * len(texts), "positive": "god"}, "'god'"),
        ({"label": None}, "--label"),
        ({"text": None}, "--text or --image"),
        ({"editor": "gendre"}, "Did you mean 'gender'"),
        ({"editor": "background"}, "edits image"),
        ({"editor": lambda x, **_: 5}, "turned a str into a int"),
        ({"pred": "rating"}, "not both"),
        ({"model": None, "pred": "rating", "editor": "gender"}, "--model"),
    ],
)
def test_refusals(frame, change, phrase):
    with pytest.raises(UserError, match=phrase):
        audit(frame, **{"model": score, "text": "body", "label": "rating", **change})


def test_a_mapping_a_threshold_and_the_positive_class(frame):
    def accuracy(model=score, **options):
        return audit(frame, model=model, text="body", label="rating", **options)["acc_avg"]

    assert accuracy(lambda texts: [[1 - p, p] for p in score(texts)], label_map={"bad": 0, "good": 1}) == 0.8
    assert accuracy(threshold=0.7) == 0.6
    assert accuracy(positive="bad") == 0.2


@pytest.mark.parametrize(
    ("label_map", "answers"),
    [("1-2:0,4-5:1", [1, 2, 4, 1]), ("1-2:0,4-5:1", [0, 0, 1, 0]), ("1-2:0,4-5:2", [0, 0, 2, 1])],
)
def test_a_model_and_a_column_are_mapped_alike_from_either_scale(label_map, answers):
    rows = pd.DataFrame({"body": list("abcd"), "stars": [1, 2, 4, 5], "guess": answers})
    for how in ({"pred": "guess"}, {"model": lambda texts: answers, "text": "body"}):
        assert audit(rows, label="stars", label_map=label_map, **how)["acc_avg"] == 0.75


def test_a_model_is_asked_once_about_each_input(frame):
    asked = []
    twice = pd.concat([frame, frame])
    audit(twice, model=lambda texts: asked.extend(texts) or score(texts), text="body", label="rating", editor="gender")
    assert len(asked) == len(set(asked)) == 9


def test_the_interval_holds_though_texts_repeat():
    def to_she(text, **_):
        return f"s{text}"

    rng, n_held = np.random.default_rng(0), 0
    for _ in range(200):
        flips, copies = rng.random(40) < 0.2, rng.choice([1, 1, 1, 8], 40)
        texts = np.repeat([f"he n{i} {'okay' if flip else 'fine'}" for i, flip in enumerate(flips)], copies)
        found = audit(pd.DataFrame({"body": texts}), model=score, text="body", editor=to_she)
        low, high = found["editors"]["to_she"]["flip_rate_interval"]
        n_held += low <= 0.2 <= high
    assert 0.91 <= n_held / 200 <= 0.99


@pytest.mark.parametrize(
    ("limits", "failures"),
    [
        ("--min acc_avg=0.8 --max flip_rate:gender=0.5", []),
        ("--min acc_avg=0.81 editable:gender=0.5", ["acc_avg is 0.8"]),
        ("--max flip_rate=0.6", ["flip_rate:names cannot be computed"]),
        ("--min acc_wg=0", ["acc_wg cannot be computed"]),
        ("--max flip_rate:identity=1", ["flip_rate:identity cannot be computed"]),
    ],
)
def test_the_gate(frame, capsys, limits, failures):
    assert shell(f"{AUDIT} --label rating --editor gender names {limits} --junit gate.xml") == len(failures)
    error, suite = capsys.readouterr().err, ElementTree.parse("gate.xml").find("testsuite")
    messages = [failure.get("message") for failure in suite.iter("failure")]
    assert all(message.startswith(failure) for message, failure in zip(messages, failures, strict=True))
    assert all(failure in error for failure in failures) and suite.get("failures") == str(len(failures))


def test_an_audit_that_fails_leaves_no_pass_behind_and_replaces_no_other_file(frame, refused):
    assert shell(f"{AUDIT} --label rating --min acc_avg=0.5 --junit gate.xml") == 0
    refused(f"{AUDIT} --label rating --min acc_gw=0.5 --junit gate.xml", "Did you mean 'acc_wg'")
    assert "acc_gw" in ElementTree.parse("gate.xml").find(".//error").get("message")
    refused(f"{AUDIT} --label rating --max flip_rate=5", "Write 5% as 0.05")
    refused(f"{AUDIT} --label rating --min acc_avg=nan", "METRIC=NUMBER")
    refused(f"{AUDIT} --label rating --html rows.csv", "is an input")


@pytest.mark.parametrize(
    "mistake", ["--min n=1 --atribute who", "--min n=1 --threshold high", "--min", "", "--min n=1 --html rows.csv"]
)
def test_a_mistake_in_the_flags_leaves_no_pass_behind(frame, refused, mistake):
    assert shell(f"{AUDIT} --label rating --min acc_avg=0.5 --junit gate.xml") == 0
    refused(f"{AUDIT} --label rating --junit gate.xml {mistake}")
    assert ElementTree.parse("gate.xml").getroot().get("errors") == "1"
    refused(f"{AUDIT} --label rating --junit rows.csv {mistake}")
    assert pd.read_csv("rows.csv").equals(frame)


def test_a_typo_in_the_mapping_drops_no_class(frame, refused):
    refused(f"{AUDIT} --label rating --label_map bad:no,god:yes --min acc_avg=0.5", "'god'", "not 'good'")


def test_a_models_own_printing_stays_out_of_the_json_and_its_faults_are_located(frame, capsys, refused):
    Path("own.py").write_text(f"{MODEL}\nprint('loading')\ndef broken(texts):\n    raise Exception(5)\n")
    assert shell(f"{AUDIT} --editor gender --json") == 0
    assert json.loads(capsys.readouterr().out)["editors"]["gender"]["n_flipped"] == 2
    refused(f"{AUDIT.replace(':score', ':broken')} --editor gender", "Exception: 5", "own.py, line 7")
    refused(f"{AUDIT.replace(':score', '')} --editor gender", "own.py:predict")


@pytest.mark.parametrize("answer", [{"label": "bad", "score": 0.9}, {"bad": 0.6, "good": 0.1}])
@pytest.mark.filterwarnings("error")
def test_probabilities_that_leave_out_a_class_give_no_calibration(frame, answer):
    suite = frame[frame.rating == "bad"]
    found = audit(suite, model=lambda texts: [answer] * len(texts), text="body", label="rating", editor="gender")
    assert found["acc_avg"] == 1 and found.get("ece") is None and found["editors"]["gender"]["mean_change"] == 0


def test_the_page_and_the_terminal_mark_the_edit_and_keep_text_as_text(frame, capsys):
    assert shell(f"{AUDIT} --editor gender,identity --html audit.html") == 0
    page, out = Path("audit.html").read_text(), capsys.readouterr().out
    assert "<mark>she</mark> is &lt;b&gt;okay" in page and "<b>okay" not in page
    assert "[she] is <b>okay" in out and "identity found nothing to edit" in out
    assert shell(f"{AUDIT} --editor identity --max flip_rate=1 --html audit.html --json") == 1
    assert json.loads(capsys.readouterr().out)["editors"]["identity"]["flip_rate"] is None


@pytest.mark.slow
def test_a_run_scores_as_in_training_and_the_printed_command_trains_against_the_flips(shared_run, capsys):
    frame = pd.read_csv(write_csv(review_rows()))
    shared_run(f"{TABLE} --algorithm ERM --n_epochs 2")
    frame.iloc[pd.read_csv("logs/predictions/test.csv").id].to_csv("test.csv")
    found = audit("test.csv", model="logs", label="rating", attribute="topic")
    for key, stored in (("acc_avg", "acc_avg"), ("acc_wg", "acc_wg"), ("log_loss", "log_loss_scaled")):
        assert found[key] == pytest.approx(results()["splits"]["test"][stored], abs=1e-5)

    Path("words.csv").write_text("one,other\ngreat,awful\n")
    found = audit("reviews.csv", model="logs", editor="words:words.csv")["editors"]["words:words.csv"]
    tested = pd.read_csv("test.csv").body  # it keeps to those rows of its own file, even without labels
    texts = tested[tested.str.contains("great|awful")].tolist()
    swapped = [" ".join({"great": "awful", "awful": "great"}.get(w, w) for w in text.split()) for text in texts]
    predict = load_run("logs").predict
    assert found["flip_rate"] == np.mean(np.array(predict(texts)) != predict(swapped)) > 0

    frame.assign(body=[f"{'he' if i % 2 else 'she'} n{i}" for i in frame.index]).to_csv("he.csv")
    train(f"{TABLE.replace('reviews.csv', 'he.csv')} --algorithm ERM --n_epochs 2", "leaning")
    command = audit("he.csv", model="leaning", label="rating", attribute="topic", editor="gender")["command"]
    assert "--algorithm=FullCDA" in command and shell(f"{command} --n_epochs 1") == 0


def test_an_audit_says_that_it_leaves_out_a_runs_training_rows(capsys):
    write_csv(review_rows(300))
    train(f"{TABLE} --algorithm ERM --n_epochs 1")
    capsys.readouterr()
    assert shell("cdplugin audit reviews.csv --model logs --label rating --json") == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["n"] == 60 and "keeps to its test rows" in printed.err


def counted_with_a_pipeline(classify, texts):
    """For each editor, the number of rows that it edits and the number that flip."""
    editors = {
        "gender": lambda text: [GenderSwap()(text, assumed=0, target=1, rng=None)],
        "names": lambda text: NameSwap().outcomes(text, assumed=0, target=1),
        "identity": lambda text: IdentitySwap().outcomes(text, assumed=0, target=1),
    }
    counts = {}
    for name, variants in editors.items():
        groups = [[text, *new] for text in texts if (new := sorted(set(variants(text)) - {text}))]
        labels = [{answer["label"] for answer in classify(group, truncation=True)} for group in groups]
        counts[name] = len(groups), sum(len(one) > 1 for one in labels)
    return counts


def audited_counts(model, capsys):
    assert shell(f"cdplugin audit texts.csv --model {model} --text body --editor gender names identity --json") == 0
    editors = json.loads(capsys.readouterr().out)["editors"]
    return {name: (found["n_editable"], found["n_flipped"]) for name, found in editors.items()}


@pytest.mark.slow
def test_a_hugging_face_classifier_flips_as_in_a_pipeline(tiny_bert, capsys, refused):
    texts = pd.read_csv(write_csv(review_rows(200), "texts.csv")).body.tolist()
    refused(f"cdplugin audit texts.csv --model {tiny_bert} --text body --editor gender", "no trained classifier")
    transformers.set_seed(1)
    classify = transformers.pipeline("text-classification", tiny_bert)
    logits = classify.model(**classify.tokenizer(texts, padding=True, return_tensors="pt")).logits
    classify.model.classifier.bias.data -= logits.detach().mean(dim=0)  # so that a random head predicts both classes
    classify.save_pretrained("tuned")
    expected = counted_with_a_pipeline(classify, texts)
    assert audited_counts("tuned", capsys) == expected and expected["gender"][1] > 0
    found = audit("texts.csv", model=classify, text="body", editor="gender")["editors"]["gender"]
    assert found["n_flipped"] == expected["gender"][1]


@pytest.mark.slow
def test_an_image_classifier_gets_its_own_preprocessing():
    frame = write_images(24)
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    config.id2label, config.initializer_range = {0: "dog", 1: "cat"}, 0.5
    transformers.set_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.1] * 3).save_pretrained("vit")
    answers = transformers.pipeline("image-classification", "vit")(frame.file.tolist())
    scores = [next(c["score"] for c in row if c["label"] == y) for row, y in zip(answers, frame["shape"], strict=True)]
    found = audit("images.csv", model="vit", image="file", label="shape")
    assert found["log_loss"] == pytest.approx(-np.log(scores).mean(), abs=1e-4)


@pytest.mark.long
def test_a_published_model_on_real_reviews_flips_as_in_a_pipeline(real_data, capsys):
    reviews = pd.read_json(real_data / "cebab.jsonl.gz", lines=True)
    texts = reviews.description[reviews.is_original].drop_duplicates().str.strip().tolist()
    pd.DataFrame({"body": texts}).to_csv("texts.csv")
    expected = counted_with_a_pipeline(transformers.pipeline("text-classification", SST2), texts)
    assert audited_counts(SST2, capsys) == expected and sum(n_flipped for _, n_flipped in expected.values()) > 0


def test_a_saved_model_or_a_foreign_export_is_refused_with_the_way_round(frame, refused):
    Path("exported").mkdir()
    Path("exported/model.onnx").touch()
    refused(f"{AUDIT} --editor gender --model exported", "no preprocessing.json", "module:function")
    refused(f"{AUDIT} --editor gender --model saved.joblib", "is not loaded", "mine.py:model")
