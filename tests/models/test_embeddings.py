"""A frozen encoder gives the embedding that its makers define, and the newer kinds of checkpoint train."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from cdplugin import ModelSpec, UserError, get_dataset, load_run
from cdplugin.models.building import build_model, published_classifier
from cdplugin.models.frozen import FrozenFeatures
from tests.models.encoders import save_adapter, save_image_encoder, save_sentence_model, write
from tests.support import TABLE, review_rows, save_tiny_encoder, train, write_csv

TEXTS = ["GREAT", "the kettle was very slow and broken", "fine lid"]
IMAGES = [Image.fromarray(x) for x in np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)]
IMAGE_KINDS = ["clip", "clip tower", "siglip", "naflex", "dinov3", "dinov3 convnext"]
LAYER = "distilbert.transformer.layer.0.attention.v_lin"


def features(name, inputs):
    spec = ModelSpec(name, 2, "text" if isinstance(inputs[0], str) else "image")
    return torch.stack(FrozenFeatures(spec, {}, torch.device("cpu"), None).once(inputs))


def hidden_states(network, folder, text, length=None):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"][:length]
    return network.eval()(torch.tensor([ids]))[0][0].detach()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda h: h[0]),
        ({"pooling_mode_mean_tokens": True, "include_prompt": False}, lambda h: h[3:].mean(0)),
        ({"pooling_mode": "max"}, lambda h: h.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda h: h[-1]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, lambda h: h.sum(0) / len(h) ** 0.5),
        ({"pooling_mode": "weightedmean"}, lambda h: sum(i * x for i, x in enumerate(h, 1)) / sum(range(len(h) + 1))),
    ],
)
def test_a_sentence_model_keeps_its_prompt_length_pooling_and_layers(pooling, pool):
    weight, bias = save_sentence_model("model", pooling)
    network = transformers.AutoModel.from_pretrained("model")
    pooled = torch.stack([pool(hidden_states(network, "model", f"books tools {x.lower()}", 6)) for x in TEXTS])
    expected = torch.tanh(pooled @ weight.T + bias)
    torch.testing.assert_close(features("model", TEXTS), expected / expected.norm(dim=1, keepdim=True))


def test_a_module_that_cannot_be_followed_is_refused_by_name():
    save_sentence_model("model", {})
    modules = json.loads(Path("model/modules.json").read_text())
    write("model/modules.json", [*modules, {"path": "4_Own", "type": "lab.Whitening"}])
    with pytest.raises(UserError, match="Whitening"):
        features("model", TEXTS)


@pytest.mark.long
def test_a_published_sentence_model_gives_the_similarities_in_its_librarys_guide():
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    found = features("sentence-transformers/all-MiniLM-L6-v2", texts)
    assert (found @ found[0]).tolist() == pytest.approx([1, 0.6660, 0.1046], abs=1e-3)


@pytest.mark.parametrize("kind", IMAGE_KINDS)
@torch.no_grad()
def test_a_frozen_image_encoder_gives_its_own_embedding(kind):
    network, processor = save_image_encoder("model", kind)
    output = getattr(network, "get_image_features", network)(**processor(images=IMAGES, return_tensors="pt"))
    expected = output.image_embeds if kind == "clip tower" else output.pooler_output
    torch.testing.assert_close(features("model", IMAGES), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_an_audited_naflex_classifier_keeps_an_images_shape():
    encoder, processor = save_image_encoder("model", "naflex")
    network = transformers.Siglip2ForImageClassification(encoder.config).eval()
    network.save_pretrained("model")
    model, images = published_classifier(ModelSpec("model", 2, "image")), [IMAGES[0].resize((40, 12)), IMAGES[1]]
    expected = network(**processor(images=images, return_tensors="pt")).logits
    torch.testing.assert_close(model(torch.stack(model.preprocess.once(images))), expected)


def test_a_published_classifier_must_have_all_its_weights():
    network = transformers.AutoModelForSequenceClassification.from_pretrained(save_tiny_encoder("model")).eval()
    assert published_classifier(ModelSpec("model", 2, "text")) is None
    network.save_pretrained("model")
    expected = torch.stack([hidden_states(network, "model", text) for text in TEXTS])
    model = published_classifier(ModelSpec("model", 2, "text"))
    assert model.logits_of(iter(TEXTS)) == pytest.approx(expected.numpy(), abs=1e-5)


def save_t5_encoder():
    transformers.T5EncoderModel.from_pretrained(save_tiny_encoder("model", "t5")).save_pretrained("model")


def save_lora(**settings):
    factors = {f"{LAYER}.lora_A.weight": torch.randn(4, 16) / 4, f"{LAYER}.lora_B.weight": torch.randn(16, 4)}
    save_adapter("model", save_tiny_encoder("base"), factors, **settings)
    return factors[f"{LAYER}.lora_B.weight"] @ factors[f"{LAYER}.lora_A.weight"]


def test_a_t5_without_a_decoder_gives_its_mean_hidden_state():
    save_t5_encoder()
    network = transformers.T5EncoderModel.from_pretrained("model")
    expected = torch.stack([hidden_states(network, "model", text).mean(0) for text in TEXTS])
    torch.testing.assert_close(features("model", TEXTS), expected)


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 6 / 4), ({"use_rslora": True}, 6 / 2), ({"alpha_pattern": {"v_lin": 2}}, 2 / 4)]
)
def test_a_lora_folder_is_its_base_with_the_update(settings, scale):
    update, network = save_lora(**settings), transformers.AutoModel.from_pretrained("base")
    network.get_submodule(LAYER.removeprefix("distilbert.")).weight.data += scale * update
    expected = torch.stack([hidden_states(network, "base", text).mean(0) for text in TEXTS])
    torch.testing.assert_close(features("model", TEXTS), expected)


def test_an_adapters_own_head_is_kept():
    head = {"classifier.weight": torch.randn(3, 16), "classifier.bias": torch.randn(3)}
    save_adapter("model", save_tiny_encoder("base"), head)
    model = build_model(ModelSpec("model", 3, "text", classes=["0", "1", "2"]), {})
    assert torch.equal(model.last_layer().weight, head["classifier.weight"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"base_model_name_or_path": "other"}, "do not fit its base.*v_lin"),
    ],
)
def test_another_kind_of_adapter_or_another_base_is_refused(settings, cause):
    save_lora(**settings), save_tiny_encoder("other", "bert")
    with pytest.raises(UserError, match=cause):
        features("model", TEXTS)


@pytest.mark.parametrize("how", ["--freeze_featurizer", "--n_epochs 1 --lr 0.01"], ids=["frozen", "fine-tuned"])
@pytest.mark.parametrize("kind", ["naflex", "dinov3", "t5", "lora", "sentences"])
@pytest.mark.slow
def test_it_trains_and_its_run_predicts_what_it_stored(kind, how):
    if kind in IMAGE_KINDS:
        save_image_encoder("model", kind)
        flags, get_input = "-d colored_digits --frac 0.1", get_dataset("colored_digits").get_input
    else:
        {"t5": save_t5_encoder, "lora": save_lora, "sentences": lambda: save_sentence_model("model", {})}[kind]()
        write_csv(review_rows())
        flags, get_input = TABLE, pd.read_csv("reviews.csv").body.get
    train(f"{flags} --model model --algorithm ERM {how}")
    run, test = load_run("logs"), pd.read_csv("logs/predictions/test.csv")
    assert run.logits_of(map(get_input, test.id)) == pytest.approx(test[["logit_0", "logit_1"]].to_numpy(), abs=1e-3)
    if kind == "dinov3" and "lr" in how:
        name = "embeddings.cls_token"
        assert not torch.equal(run.model.state_dict()[f"encoder.{name}"], load_file("model/model.safetensors")[name])
