"""attribute_prompts, in a run, an audit and a board."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as t
from PIL import Image

import cdplugin
from cdplugin.core.errors import UserError
from cdplugin.data.kinds import IMAGE, TEXT
from cdplugin.data.prompts import check_prompts
from cdplugin.models import phrases
from cdplugin.training.prompted import assigned
from tests import support
from tests.models.encoders import save_image_text_model

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


@pytest.fixture
def on_pets(tiny_siglip):
    def flags(options, algorithm="PriorCorrectedERM"):
        model = f"-d table --algorithm {algorithm} --model {tiny_siglip} --freeze_featurizer"
        scorer = f"prompt_model={tiny_siglip}" if "prompts" in options else ""
        return f"{model} --dataset_kwargs path=backdrops.csv image=file label=pet split=split {scorer} {options}"

    return flags


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_scores_are_the_models_own(kind, tiny_siglip):
    folder = tiny_siglip if kind == "siglip" else save_image_text_model("clip", kind)
    images, texts = [Image.new("RGB", (8, 8), colour) for colour in ("red", "teal")], ["a green", "Blue", "the lid."]
    captions = ["a photo of a green.", "a photo of blue.", "the lid."]
    model = phrases.phrase_model(folder, IMAGE, CPU, None)
    ids = t.AutoTokenizer.from_pretrained(folder)(captions, padding="max_length", max_length=8, return_tensors="pt")
    pixels = t.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    out = t.AutoModel.from_pretrained(folder)(input_ids=ids["input_ids"], **pixels)
    expected = (out.image_embeds @ out.text_embeds.T).detach()
    np.testing.assert_allclose(model.scores(texts, np.arange(2), images.__getitem__, None), expected, atol=1e-5)
    assert model.vocabulary() == ["red", "green", "blue", "grey", "lid", "cat", "dogs", "kettle"]


def test_phrases_stand_in_for_labels_and_are_a_budget_of_their_own(on_pets, capsys, monkeypatch, refused):
    table, prompts = support.write_backdrops(), "'attribute_prompts=a green|a blue'"
    monkeypatch.setattr(phrases.PhraseModel, "n_scored", 200)
    alone = support.train(on_pets(prompts), "logs/alone")
    test, found = pd.read_csv("logs/alone/predictions/test.csv"), alone["inference"]["prompts"]
    assert (test.z == (table.place == "blue")[test.id].to_numpy()).all() and alone["splits"]["test"][
        "n_inferred"
    ] == 100
    assert found["n_scored"] == 200 and found["probe"]["mean"] > 0.95
    printed = "".join(capsys.readouterr())
    for caught, place in zip(found["phrases"], ("green", "blue"), strict=True):
        shown = table.loc[[int(row.split()[1].rstrip(":")) for row in caught["typical"]]]
        assert set(shown.place) == {place} and "test" not in set(shown.split) and shown.file.iloc[0] in printed

    both = support.train(on_pets(f"{prompts} attribute=place"), "logs/both")
    assert both["labels_used"] == {"train": 0, "val": 0} and "n_inferred" not in both["splits"]["test"]
    torch.testing.assert_close(support.weights("logs/both", "best"), support.weights("logs/alone", "best"))
    erm = support.train(on_pets("attribute=place --val_metric acc_wg", "ERM"), "logs/erm")
    assert both["splits"]["test"]["acc_wg"] > erm["splits"]["test"]["acc_wg"]
    support.train(on_pets("'attribute_prompts=green|blue'"), "logs/other")
    assert support.shell("cdplugin report logs") == 0
    board = pd.read_csv("logs/leaderboard.csv")
    assert (
        board.budget.str.contains("the phrases “a green|a blue by", regex=False).sum() == 2
        and board.budget.nunique() == 3
    )
    assert capsys.readouterr().out.count("· inferred groups") >= 2 and board.method.str.contains("prompts=").sum() == 1

    other = "'attribute_prompts=green|blue'"
    support.train(on_pets(f"{other} attribute=place"), "sets/other")
    shutil.copytree("logs/both", "sets/both")
    assert support.shell("cdplugin report sets") == 0 and "Validation cannot choose" in capsys.readouterr().out
    refused(f"run_expt.py --log_dir logs/alone {on_pets(other)} --eval_only", "attribute_prompts was")

    monkeypatch.setattr(phrases.PhraseModel, "scores", None)  # a stored run keeps its groups
    assert support.train(on_pets(f"{prompts} --eval_only"), "logs/alone")["splits"] == alone["splits"]


def test_an_audit_takes_its_groups_from_phrases(tiny_siglip, capsys):
    table = support.write_backdrops(120)
    table.assign(guess=np.where(table.place == "blue", "dog", "cat")).to_csv("backdrops.csv", index=False)
    audit = "cdplugin audit backdrops.csv --label pet --pred guess --image file --attribute_prompts 'green|blue'"
    assert support.shell(f"{audit} --prompt_model {tiny_siglip} --json") == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["acc_wg"], found["demographic_parity"], found["n_inferred"]) == (0, 1, 120)
    assert sorted(found["count_by_group"].values()) == sorted(table.groupby(["pet", "place"]).size())
    assert support.shell(f"{audit} --prompt_model {tiny_siglip}") == 0 and '"blue" caught' in capsys.readouterr().out


def test_a_sentence_encoder_scores_texts_and_a_probe_on_words_spreads_that(tiny_bert, monkeypatch):
    frame = pd.DataFrame(support.review_rows(400))
    frame["body"] = (frame.topic + " ") * 12 + frame.body
    monkeypatch.setattr(phrases.SentenceEncoder, "n_scored", 200)
    options = {"text": "body", "label": "rating", "prompt_model": tiny_bert}
    options["attribute_prompts"] = ["books books books", "tools tools tools"]
    run = cdplugin.fit(frame, **options, model="bag_of_words", n_epochs=1)
    test = pd.read_csv(run.log_dir / "predictions/test.csv")
    assert (test.z == (frame.topic == "tools")[test.id].to_numpy()).all()
    found = cdplugin.audit(frame, **options, pred="rating")
    assert sorted(found["count_by_group"].values()) == sorted(frame.groupby(["rating", "topic"]).size())


def test_an_entailment_model_is_asked_whether_the_text_entails_each_phrase(tiny_bert):
    names = {"id2label": {0: "neutral", 1: "contradiction", 2: "ENTAILMENT"}}
    network = t.AutoModelForSequenceClassification.from_pretrained(tiny_bert, **names, ignore_mismatched_sizes=True)
    tokenizer, texts = t.AutoTokenizer.from_pretrained(tiny_bert), ["great lid", "the kettle was slow"]
    network.save_pretrained("nli"), tokenizer.save_pretrained("nli")
    scores = phrases.phrase_model("nli", TEXT, CPU, None).scores(
        ["books", "he was fine."], np.arange(2), texts.__getitem__, None
    )
    claims = ["This text is about books.", "he was fine."]
    expected = [
        [network(**tokenizer(x, claim, return_tensors="pt")).logits[0, 2].item() for claim in claims] for x in texts
    ]
    np.testing.assert_allclose(scores, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("prompts", "classes", "restates"),
    [
        ("a photo of a Dog|a photo of a cat", ["cat", "dog"], True),
        ("a positive review|a negative review", ["negative", "positive"], True),
        ("dogs|something else", ["cat", "dog"], True),
        ("a person pole vaulting|a person diving", ["dive", "PoleVault"], True),
        ("land|water", ["landbird", "waterbird"], False),
        ("a wall for climbing|the sky", ["climbing", "diving"], False),
        ("good service|bad service, and cold food", ["0", "1"], False),
    ],
)
def test_a_class_name_is_no_phrase(prompts, classes, restates):
    if restates:
        with pytest.raises(UserError, match="restates the class"):
            check_prompts(prompts, None, IMAGE, classes)
    else:
        assert check_prompts(prompts, None, IMAGE, classes) is None


def test_mistakes(on_pets, refused, tiny_resnet, tiny_siglip):
    table = support.write_backdrops(120)
    table.assign(code=(table.place == "blue") * 1, hue=np.where(table.pet == "cat", "green", "blue")).to_csv(
        "backdrops.csv", index=False
    )
    for options, phrase in [
        ("attribute_prompts=green", "different phrases"),
        ("'attribute_prompts=green|Green'", "different phrases"),
        ("'attribute_prompts=green|blue' --infer_attribute", "two ways"),
        ("'attribute_prompts=green|blue' attribute_property=blur", "cannot go with attribute_property"),
        ("'attribute_prompts=green|blue' correlation=0.9", "cannot go with correlation"),
        ("editor=gray", "Did you mean 'grey'"),
        ("prompt_model=x", "there are none"),
    ]:
        refused(f"run_expt.py --log_dir logs {on_pets(options)}", phrase)
    prompted = "run_expt.py --log_dir logs " + on_pets("'attribute_prompts=a green|a blue'")
    by_code = prompted.replace("label=pet", "label=code")
    refused(by_code, "restate the label", "all but 0")
    refused(by_code.replace("a blue", "a blue|red"), "'red' fits 0")
    refused(prompted.replace("label=pet", "label=hue").replace("a green|a blue", "green x9|blue x8"), "much the same")
    refused(prompted.replace(f"prompt_model={tiny_siglip}", f"prompt_model={tiny_resnet}"), "SigLIP or CLIP")


def test_a_phrase_that_scores_higher_on_every_row_does_not_take_them_all():
    rng = np.random.default_rng(0)
    y, z = rng.integers(2, size=600), (rng.random(600) < 0.15) * 1
    scores = np.eye(2)[z] + [0, 0.8] + rng.normal(0, 0.2, (600, 2))
    assert (scores.argmax(axis=1) == z).mean() < 0.85 and (assigned(["a", "b"], scores, y, 2) == z).mean() > 0.99


def test_a_phrase_that_fits_nothing_does_not_take_the_vague_rows():
    rng = np.random.default_rng(0)
    y, z, is_clear = rng.integers(2, size=(3, 900))
    scores = np.eye(3)[z] * (0.25 + is_clear[:, None]) + rng.normal(0, 0.08, (900, 3))
    assert 3 <= (assigned(["a", "b", "c"], scores, y, 2) == 2).sum() < 30


def test_the_scores_of_test_rows_move_no_other_row():
    rng = np.random.default_rng(0)
    y, scores = rng.integers(2, size=200), rng.normal(size=(400, 2))
    shifted = np.r_[scores[:200], scores[200:] + np.array([0, 3])]
    assert (assigned(["a", "b"], scores, y, 2) == assigned(["a", "b"], shifted, y, 2))[:200].all()
