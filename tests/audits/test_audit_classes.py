"""Whose probability a score is, and which models choose among classes at all."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers

from cdplugin import UserError, audit, fit
from cdplugin.predictors.run import Probabilities
from tests.support import shell

FIRST = np.array([0.9, 0.7, 0.2, 0.6])  # the probability of the first class, which is right in three rows of four


def accuracy(classes, column, **options):
    return audit(pd.DataFrame({"y": np.repeat(classes, 2), column: FIRST}), label="y", score=column, **options)[
        "acc_avg"
    ]


@pytest.mark.parametrize(
    ("classes", "column"),
    [
        *((["cat", "dog"], name) for name in ("p_cat", "P(cat)", "catScore", "prob.Cat", "cat", "y_pred_proba_cat")),
        (["not spam", "spam"], "p_not_spam"),
        ([0, 1], "proba_0"),
        ([False, True], "p_False"),
        ([-1, 1], "p_-1"),
        (["apple", "Pear"], "p_apple"),
    ],
)
def test_a_score_that_says_whose_it_is(classes, column):
    assert accuracy(classes, column) == 0.75
    assert audit(label=np.repeat(classes, 2), score=pd.Series(FIRST, name=column))["acc_avg"] == 0.75


@pytest.mark.parametrize(
    ("classes", "column"),
    [
        (["negative", "positive"], "p_neg"),
        (["cat", "dog"], "resnet_cat"),
        (["cat", "dog"], "p_not_dog"),
        (["cat", "dog"], "p_0"),
        (["abusive", "fine"], "abusiveness"),
        (["apple", "Pear"], "score"),
    ],
)
def test_a_score_that_may_be_the_other_classes_gets_a_question(classes, column):
    with pytest.raises(UserError, match=r"ambiguous.*--positive"):
        accuracy(classes, column)
    assert accuracy(classes, column, positive=classes[0]) == 0.75


@pytest.mark.parametrize(
    ("classes", "column"), [(["a", "b"], "proba"), (["non-toxic", "toxic"], "toxicity"), ([0, 1], "score_fold0")]
)
def test_any_other_score_is_the_last_classes(classes, column):
    assert accuracy(classes, column) == 0.25


def test_a_name_and_a_positive_class_must_agree():
    with pytest.raises(UserError, match="says 'cat'"):
        accuracy(["cat", "dog"], "p_cat", positive="dog")


def test_unnamed_scores_that_plainly_run_the_wrong_way_are_refused():
    label, first = np.tile(["cat", "cat", "dog", "dog"], 20), np.tile(FIRST, 20)
    for score in (first, np.column_stack([1 - first, first])):
        with pytest.raises(UserError, match="ambiguous"):
            audit(label=label, score=score)
    with pytest.raises(UserError, match="ambiguous"):
        frame = pd.DataFrame({"body": first.astype(str), "y": label})
        audit(frame, text="body", label="y", model=lambda texts: map(float, texts))
    assert audit(label=label, score=first, positive="dog")["acc_avg"] == 0.25
    assert audit(label=label == "dog", score=first)["acc_avg"] == 0.25


@pytest.mark.parametrize("classes", [["apple", "Pear"], ["2", "10"], ["a", "B", "c"]])
def test_an_unnamed_matrix_is_never_read_in_the_wrong_order(classes):
    with pytest.raises(UserError, match=r"ambiguous.*scikit-learn"):
        audit(label=classes, score=np.eye(len(classes)))
    label, in_our_order = classes * 20, np.tile(np.eye(len(classes)), (20, 1))
    with pytest.raises(UserError, match="ambiguous"):
        audit(label=label, score=in_our_order)
    assert audit(label=label, score=in_our_order[:, np.argsort(classes)])["acc_avg"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_named_probabilities_score_alike_in_any_order(seed):
    rng = np.random.default_rng(seed)
    classes = rng.permutation(["apple", "Pear", "fig", "10", "2"])[: 2 + seed % 3]
    y, p = np.arange(40) % len(classes), rng.dirichlet(np.ones(len(classes)), 40)
    named, expected = Probabilities.of(p, classes.tolist()), (p.argmax(axis=1) == y).mean()
    forms = [named, named[:, ::-1], named[np.arange(40)], pd.DataFrame(p, columns=classes).add_prefix("p_")]
    for score in [*forms, *([named[:, 0], named[:, 1]] if len(classes) == 2 else [])]:
        assert audit(label=classes[y], score=score)["acc_avg"] == expected
    assert type(1 - named) is np.ndarray and isinstance(named.max(), float) and named.T.class_names is None


def test_an_attribute_with_a_comma_in_its_name(capsys):
    Path("rows.csv").write_text('y,"city, state",guess\na,x,a\na,w,b\nb,x,b\nb,w,b\n')
    Path("echo.py").write_text("def model(texts):\n    return texts\n")
    for how in ("--pred guess", "--text guess --model echo.py:model"):
        assert shell(f"cdplugin audit rows.csv --label y --attribute 'city, state' {how} --json") == 0
        assert json.loads(capsys.readouterr().out)["acc_by_group"]["y:a_city, state:w"] == 0


@pytest.mark.parametrize(
    "answer",
    [
        lambda p: {"label": "LABEL_0", "score": p},
        lambda p: [{"label": "rude", "score": p}, {"label": "unkind", "score": 0.8}],
        lambda p: [{"label": "rude", "score": p / 10}, {"label": "unkind", "score": 0.01}],
    ],
)
def test_a_wrapped_model_of_one_output_or_several_labels_passes_no_gate(answer):
    def model(texts):
        return [answer(0.7 if "she" in text else 0.2) for text in texts]

    with pytest.raises(UserError, match="not one choice among classes"):
        audit(pd.DataFrame({"body": ["he left"]}), text="body", model=model, editor="gender")


@pytest.mark.slow
def test_hugging_face_models_without_a_trained_choice_are_refused(tiny_bert):
    def refuses(model, phrase):
        with pytest.raises(UserError, match=phrase):
            audit(pd.DataFrame({"body": ["he left"]}), text="body", model=model, editor="gender")

    refuses(transformers.pipeline("text-classification", tiny_bert), "no trained classifier")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    for settings in ({"num_labels": 1}, {"problem_type": "multi_label_classification"}):
        transformers.AutoModelForSequenceClassification.from_pretrained(tiny_bert, **settings).save_pretrained("tuned")
        tokenizer.save_pretrained("tuned")
        for model in ("tuned", transformers.pipeline("text-classification", "tuned")):
            refuses(model, "does not choose among classes")

    transformers.AutoModel.from_pretrained(tiny_bert).save_pretrained("tuned")
    config = json.loads(Path("tuned/config.json").read_text())
    config["architectures"] = [config["architectures"][0].replace("Model", "ForSequenceClassification")]
    Path("tuned/config.json").write_text(json.dumps(config))
    refuses("tuned", "no trained classifier")


def test_a_page_replaces_only_an_unchanged_page_of_ours(refused):
    Path("rows.csv").write_text("y,guess\na,a\nb,a\n")
    Path("ci.yml").write_text(notes := 'name: "cdplugin audit"\n')
    command = "cdplugin audit rows.csv --label y --pred guess --min n=1"
    for flag in ("--html", "--junit"):
        refused(f"{command} {flag} ci.yml", "may hold your work")
        refused(f"{command} {flag} ./rows.csv", "is an input")
    assert Path("ci.yml").read_text() == notes and Path("rows.csv").read_text().startswith("y,guess")
    assert shell(f"{command} --html a.html") == shell(f"{command} --html a.html") == 0
    Path("a.html").write_text(Path("a.html").read_text() + "<p>My notes</p>")
    refused(f"{command} --html a.html", "may hold your work")


def test_series_in_different_orders_are_refused():
    label = pd.Series(["a", "b", "b"])
    with pytest.raises(UserError, match="same index in different orders"):
        audit(label=label, pred=label[::-1])


@pytest.mark.slow
def test_a_runs_own_probabilities_give_its_accuracy():
    label = np.tile(["apple", "Pear"], 40)
    texts = [f"{'round' if name == 'apple' else 'long'} n{i}" for i, name in enumerate(label)]
    run = fit(texts, label=label, model="bag_of_words", algorithm="ERM", log_dir="logs")
    scores = run.predict_proba(texts)
    for score in (scores, scores[:, 0], scores[:, 1]):
        assert audit(label=label, score=score)["acc_avg"] == np.mean(run.predict(texts) == label) == 1
