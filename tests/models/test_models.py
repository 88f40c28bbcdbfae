from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torchvision import transforms

from cdplugin import Classifier, ModelSpec, UserError, audit, fit, scan
from cdplugin.models import building
from cdplugin.models.building import build_model
from cdplugin.models.family import Family
from cdplugin.models.packed import dropped
from cdplugin.models.pixels import ImagePreprocess, with_pixels
from tests.support import FILLER, save_tiny_encoder, write_images

LENGTHS = [3, 120, 40, 1, 41, 77, 3, 119]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kind", ["distilbert", "bert", "roberta", "xlm-roberta"])
def test_the_fast_path_has_the_plain_models_logits_and_gradients(kind, device):
    model = build_model(ModelSpec(save_tiny_encoder("encoder", kind), 3, "text"), {}).double().to(device)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    rng = np.random.default_rng(0)
    batch = model.preprocess.collate([model.preprocess(" ".join(rng.choice([*FILLER, "[PAD]"], n))) for n in LENGTHS])
    ids = batch.ids.to(device)

    def outcome(forward):
        model.zero_grad()
        logits = forward()
        torch.nn.functional.cross_entropy(logits, torch.arange(8, device=device) % 3).backward()
        return logits, {name: p.grad.clone() for name, p in model.named_parameters()}

    assert model.packed
    for is_training in (True, False):
        model.train(is_training)
        plain = outcome(lambda: model.network(input_ids=ids.where(ids >= 0, 1), attention_mask=ids >= 0).logits)
        torch.testing.assert_close(outcome(lambda: model(batch._replace(ids=ids))), plain, rtol=1e-7, atol=1e-9)


def test_the_fast_paths_dropout_keeps_its_rate_its_mean_and_torchs_seed():
    ones, layer = torch.ones(999, 1001), torch.nn.Dropout(0.1)
    torch.manual_seed(0)
    first, second = dropped(ones, layer), dropped(ones, layer)
    torch.manual_seed(0)
    assert torch.equal(first, dropped(ones, layer)) and not torch.equal(first, second)
    assert ((first == 0).float().mean().item(), first.mean().item()) == pytest.approx((0.1, 1), abs=2e-3)


def test_an_encoder_that_the_fast_path_does_not_know_takes_the_plain_one():
    model = build_model(ModelSpec(save_tiny_encoder("encoder", "electra"), 2, "text"), {}).eval()
    short, long = model.preprocess("great"), model.preprocess("the kettle was very slow")
    assert not model.packed
    torch.testing.assert_close(
        model(model.preprocess.collate([short, long]))[:1], model(model.preprocess.collate([short]))
    )


@pytest.mark.parametrize("name", ["resnet18", "squeezenet1_1", "test_vit", "timm folder", "transformers folder"])
@pytest.mark.slow
def test_image_models_by_name_or_folder(name):
    if name == "timm folder":
        import timm

        timm.models._hub.save_for_hf(timm.create_model("test_resnet"), name, safe_serialization=True)
    elif name == "transformers folder":
        import transformers

        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
        transformers.ResNetForImageClassification(config).save_pretrained(name)
        transformers.ConvNextImageProcessor().save_pretrained(name)
    model = build_model(ModelSpec(name, 3, "image"), {"pretrained": Path(name).is_dir()}).eval()
    assert model(model.preprocess(Image.new("RGB", (50, 70)))[None]).shape == (1, 3)
    assert list(model.state_dict()) == list(model.network.state_dict())


def test_preprocessing_equals_torchvisions():
    image = Image.effect_noise((50, 70), 60).convert("RGB")
    finish = [transforms.ToTensor(), transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])]
    expected = transforms.Compose([transforms.CenterCrop(50), transforms.Resize((20, 30)), *finish])(image)
    spec = ModelSpec("small_cnn", 2, "image", target_resolution=(20, 30), original_resolution=(50, 70))
    torch.testing.assert_close(build_model(spec, {}).preprocess(image), expected)


def test_wrong_models(tiny_bert, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for spec, options, phrase in [
        (ModelSpec("bag_of_word", 2, "text"), {}, "Did you mean 'bag_of_words'"),
        (ModelSpec("bag_of_words", 2, "image"), {}, "reads text"),
        (ModelSpec(tiny_bert, 2, "image"), {}, "cannot classify image"),
        (ModelSpec(tiny_bert, 2, "text", 9999), {}, "reads at most 510"),
        (ModelSpec(tiny_bert, 2, "text"), {"dropuot": 0}, "Did you mean 'dropout'"),
    ]:
        with pytest.raises(UserError, match=phrase):
            build_model(spec, options)


def test_a_new_family_needs_one_entry_to_train_scan_audit_predict_and_export(monkeypatch):
    class Grey(Family):
        @staticmethod
        def accepts(source):
            return source == "grey"

        def identity(self):
            return "grey-1"

        def published(self, spec, settings):
            return with_pixels(spec, (4, 4), None, None)

        def build(self, spec, settings, pretrained, packed):
            layers = torch.nn.Flatten(), torch.nn.Linear(48, spec.n_classes)
            return Classifier(torch.nn.Sequential(*layers), ImagePreprocess(spec))

    monkeypatch.setattr(building, "FAMILIES", [Grey, *building.FAMILIES])
    files = write_images().file.tolist()
    for how in ({"n_epochs": 1}, {"freeze_featurizer": True}):
        run = fit("images.csv", image="file", label="shape", attribute="place", model="grey", **how)
        assert run.results["model"]["identity"] == "grey-1" and run.predict_proba(files).shape == (len(files), 2)
    rows = pd.read_csv("images.csv")
    accuracy = np.mean(run.predict(files) == rows["shape"])
    assert audit(rows, image="file", label="shape", model=run)["acc_avg"] == pytest.approx(accuracy)
    assert scan(rows, image="file", label="shape", encoder="grey")["n_cues"] > 0
    run.export("out", to="onnx")
    assert Path("out/model.onnx").is_file()
