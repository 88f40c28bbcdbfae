"""A model gets the input and the weights that it was made for."""

import hashlib
import io
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from cdplugin import Classifier, ModelSpec, UserError, load_run
from cdplugin.models import hub
from cdplugin.models.building import build_model
from cdplugin.models.frozen import FrozenFeatures
from tests import support
from tests.models.encoders import save_sentence_model
from tests.support import TABLE, review_rows, save_tiny_encoder, train, write_csv

BIRDS = {"transform": "image_resize_and_center_crop", "original_resolution": (224, 224), "resize_scale": 256 / 224}
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
TEXTS = ["great", "the kettle was very slow and broken", ""]


def save_image_model(kind):
    t = transformers
    square = {"height": 384, "width": 384}
    text = {**TINY, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
    network, processor = {
        "dinov2": lambda: (
            t.Dinov2Model(t.Dinov2Config(image_size=518, patch_size=14, **TINY)),
            t.BitImageProcessor(size={"shortest_edge": 256}, crop_size={"height": 224, "width": 224}),
        ),
        "vit": lambda: (
            t.ViTModel(t.ViTConfig(image_size=384, patch_size=32, **TINY)),
            t.ViTImageProcessor(size=square),
        ),
        "clip": lambda: (
            t.CLIPModel(t.CLIPConfig(text_config=text, vision_config={"image_size": 336, "patch_size": 56, **TINY})),
            t.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
        ),
        "siglip": lambda: (
            t.SiglipModel(
                t.SiglipConfig(text_config=text, vision_config={"image_size": 384, "patch_size": 32, **TINY})
            ),
            t.SiglipImageProcessor(size=square),
        ),
        "vit with another's processor": lambda: (
            t.ViTModel(t.ViTConfig(image_size=32, patch_size=16, **TINY)),
            t.ViTImageProcessor(),
        ),
    }[kind]()
    network.save_pretrained("model"), processor.save_pretrained("model")
    return processor


def batch_of(model, texts):
    return model.preprocess.collate([model.preprocess(text) for text in texts])


@pytest.mark.parametrize("steps", [BIRDS, {"transform": "image_base"}], ids=["cropped", "resized"])
@pytest.mark.parametrize(
    ("kind", "side"),
    [("dinov2", 224), ("vit", 384), ("clip", 336), ("siglip", 384), ("vit with another's processor", 32)],
)
def test_size_and_scale_are_the_processors_and_nothing_is_padded(kind, side, steps):
    processor, image = save_image_model(kind), Image.new("RGB", (500, 375), (250, 120, 30))
    model = build_model(ModelSpec("model", 2, "image", **steps), {}).eval()
    expected = processor(images=image, return_tensors="pt")["pixel_values"][0, :, :1, :1].expand(3, side, side)
    torch.testing.assert_close(model.preprocess(image), expected)
    assert model.pretrained_features(model.preprocess(image)[None]).dim() == 2


@pytest.mark.parametrize(
    ("name", "target", "side", "kept"),
    [
        ("inception_v3", None, 299, 0.875),
        ("small_cnn", None, 32, 0.875),
        ("resnet18", (320, 320), 320, 0.875),
        ("resnet18", (128, 128), 128, 0.5),
    ],
)
def test_a_crop_keeps_its_share_of_the_image_unless_a_smaller_one_was_asked_for(name, target, side, kept):
    spec = ModelSpec(name, 2, "image", target_resolution=target, **BIRDS)
    preprocess = build_model(spec, {} if name == "small_cnn" else {"pretrained": False}).preprocess
    brightness = (preprocess(Image.linear_gradient("L").convert("RGB"))[0] * 0.229 + 0.485)[:, 0]
    assert len(brightness) == side and float(brightness[-1] - brightness[0]) == pytest.approx(kept, abs=0.03)


def test_a_size_that_the_model_cannot_read_and_resized_positions_are_refused(tiny_bert):
    save_image_model("vit")
    with pytest.raises(UserError, match="cannot read images of this size"):
        build_model(ModelSpec("model", 2, "image", target_resolution=(64, 64)), {})
    with pytest.raises(UserError, match=r"position_embeddings.*would be random"):
        build_model(ModelSpec("model", 2, "image"), {"image_size": 64})
    with pytest.raises(UserError, match=r"position_embeddings.*would be random"):
        build_model(ModelSpec(tiny_bert, 2, "text"), {"max_position_embeddings": 1024})


@pytest.mark.skipif(not os.environ.get("WATERBIRDS_ROOT"), reason="set WATERBIRDS_ROOT to a --root_dir with Waterbirds")
@pytest.mark.slow
def test_dinov2_on_the_real_waterbirds(monkeypatch):
    from cdplugin.models.huggingface import ImageClassifier

    Path("data").mkdir()
    for folder in Path(os.environ["WATERBIRDS_ROOT"]).glob("waterbird*"):
        Path("data", folder.name).symlink_to(folder)
    forward, batches = ImageClassifier.forward, []
    monkeypatch.setattr(ImageClassifier, "forward", lambda self, batch: batches.append(batch) or forward(self, batch))
    found = train(
        "-d waterbirds --algorithm PriorCorrectedERM --freeze_featurizer --model facebook/dinov2-small --frac 0.05"
    )
    images = torch.cat([batch for batch in batches if len(batch) > 1])  # not the blank images that try the size out
    is_black = (
        images * torch.tensor([0.229, 0.224, 0.225])[:, None, None] + torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    ).amax(1) < 1e-3
    assert images.shape == (590, 3, 224, 224) and is_black.float().mean() < 0.01
    assert found["splits"]["test"]["acc_wg"] > 0.5  # better than chance, from 240 training images


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "t5"])
def test_a_folder_without_a_tokenizer_is_refused(kind):
    save_tiny_encoder("model", kind)
    for file in Path("model").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="no tokenizer files"):
        build_model(ModelSpec("model", 2, "text"), {})


def test_weights_saved_through_a_wrapper_load_and_unknown_ones_are_refused():
    config = transformers.AutoConfig.from_pretrained(save_tiny_encoder("model"))
    saved = transformers.AutoModelForSequenceClassification.from_config(config).state_dict()
    for prefix in ("_orig_mod.", "module._orig_mod."):
        save_file({prefix + name: tensor for name, tensor in saved.items()}, "model/model.safetensors")
        torch.testing.assert_close(build_model(ModelSpec("model", 2, "text"), {}).state_dict(), saved)
    save_file({f"net.{name}": tensor for name, tensor in saved.items()}, "model/model.safetensors")
    with pytest.raises(UserError, match="would be random"):
        build_model(ModelSpec("model", 2, "text"), {})
    Path("model/model.safetensors").write_bytes(Path("model/model.safetensors").read_bytes()[:-99])
    with pytest.raises(UserError, match="cannot classify text"):
        build_model(ModelSpec("model", 2, "text"), {})


@pytest.mark.parametrize(
    ("theirs", "ours", "rows"),
    [
        (["POSITIVE", "NEUTRAL", "NEGATIVE"], ["negative", "neutral", "positive"], [2, 1, 0]),
        (["b", "c", "a"], ["a", "b", "c"], [2, 0, 1]),
        (["LABEL_0", "LABEL_1"], ["0", "1"], [0, 1]),
        (["NEGATIVE", "POSITIVE"], ["happy", "unhappy"], None),
        (["LABEL_0", "LABEL_1"], ["happy", "unhappy"], None),
    ],
)
@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_a_head_is_matched_by_name_or_started_afresh(theirs, ours, rows, library, caplog):
    if library == "timm":
        import timm

        network = timm.create_model("test_resnet", num_classes=len(theirs))
        network.pretrained_cfg["num_classes"] = len(theirs)
        timm.models._hub.save_for_hf(network, "model", model_config={"label_names": theirs}, safe_serialization=True)
        saved = network.fc
    else:
        config = transformers.AutoConfig.from_pretrained(save_tiny_encoder("model"), id2label=dict(enumerate(theirs)))
        network = transformers.AutoModelForSequenceClassification.from_config(config)
        saved = network.classifier
        nn.init.normal_(saved.bias)
        network.save_pretrained("model")
    head = build_model(
        ModelSpec("model", len(ours), "image" if library == "timm" else "text", classes=ours), {}
    ).last_layer()
    assert ("fresh head" in caplog.text) == (rows is None)
    if rows is None:
        assert not torch.isin(head.weight, saved.weight).any() and not head.bias.any()
    else:
        assert torch.equal(head.weight, saved.weight[rows]) and torch.equal(head.bias, saved.bias[rows])


@pytest.mark.parametrize("kind", ["gpt2", "t5", "bart", "xlnet"])
def test_decoders_give_logits_and_features_that_padding_does_not_change(kind):
    model = build_model(ModelSpec(save_tiny_encoder("model", kind), 3, "text"), {}).eval()
    texts = [*TEXTS, "fine </s> slow", "</s>"]
    for compute in (model, model.features, model.pretrained_features):
        alone = torch.cat([compute(batch_of(model, [text])) for text in texts])
        torch.testing.assert_close(compute(batch_of(model, texts)), alone, atol=1e-4, rtol=1e-4)
    batch = batch_of(model, texts)
    torch.testing.assert_close(model.last_layer()(model.features(batch)), model(batch))


def test_a_typed_end_marker_is_text_even_where_it_is_a_word_piece():
    pieces = ["<pad>", "</s>", "<unk>", "▁", "▁a", "<", "/", "s", ">"]
    save_tiny_encoder("model", "t5")
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0).save_pretrained("model")
    model = build_model(ModelSpec("model", 2, "text"), {})
    assert [pieces[i] for i in model.preprocess("a</s>")] == ["▁a", "<", "/", "s", "▁", ">", "</s>"]


@pytest.mark.parametrize(
    ("kind", "limit"), [("bert", 512), ("roberta", 510), ("gpt2", 1024), ("xlnet", None), ("t5", None)]
)
def test_each_models_length_limit(kind, limit):
    settings = json.loads(Path(save_tiny_encoder("model", kind), "tokenizer_config.json").read_text())
    Path("model/tokenizer_config.json").write_text(json.dumps({**settings, "model_max_length": 10**30}))
    model = build_model(ModelSpec("model", 2, "text", limit or 1100), {}).eval()
    batch = batch_of(model, ["fine " * 2000])
    assert batch.lengths == [limit or 1100] and model(batch).isfinite().all()
    assert build_model(ModelSpec("model", 2, "text"), {}).preprocess.max_length == min(limit or 512, 512)
    if limit:
        with pytest.raises(UserError, match=f"reads at most {limit}"):
            build_model(ModelSpec("model", 2, "text", limit + 1), {})


def test_deberta_v3_reads_its_sentencepiece_file():
    import sentencepiece

    pieces = io.BytesIO()
    markers = {
        "pad_id": 0,
        "bos_id": 1,
        "eos_id": 2,
        "unk_id": 3,
        "pad_piece": "[PAD]",
        "bos_piece": "[CLS]",
        "eos_piece": "[SEP]",
        "unk_piece": "[UNK]",
    }
    texts = (row["body"] for row in review_rows())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=pieces, vocab_size=60, minloglevel=2, **markers
    )
    config = transformers.AutoConfig.for_model(
        "deberta-v2", vocab_size=64, pooler_hidden_size=8, position_biased_input=False, relative_attention=True, **TINY
    )
    transformers.AutoModel.from_config(config).save_pretrained("model")
    Path("model/spm.model").write_bytes(pieces.getvalue())
    model = build_model(ModelSpec("model", 2, "text", 600), {})
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces.getvalue()).encode(TEXTS[1])
    assert model.preprocess(TEXTS[1]).tolist() == [1, *expected, 2] and model(batch_of(model, TEXTS)).shape == (3, 2)


def test_a_last_batch_of_one_row_goes_through_batch_norm():
    small = "--model test_resnet --model_kwargs pretrained=false --target_resolution 8 8 --n_epochs 2 --frac 0.1"
    found = train(f"--algorithm ERM {small} --batch_size 125")
    assert found["data"]["rows"]["train"] == 126
    counts = {int(count) for name, count in support.weights("logs").items() if name.endswith("num_batches_tracked")}
    assert min(counts) == 2  # where a channel had one value, only the two full batches moved the statistics


def test_a_plugin_names_its_head():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.out, self.body = nn.Linear(5, 2), nn.Linear(3, 5)

        def forward(self, x):
            return self.out(self.body(x))

    network, x = HeadFirst(), torch.randn(4, 3)
    assert torch.equal(Classifier(network, torch.tensor, head="out").features(x), network.body(x))
    with pytest.raises(UserError, match='head="NAME"'):
        Classifier(network, torch.tensor).features(x)
    with pytest.raises(UserError, match="Did you mean 'out'"):
        Classifier(network, torch.tensor, head="outt")


class Hub(BaseHTTPRequestHandler):
    """Serves folders as the commits of lab/tiny, to the hub's own client."""

    def do_GET(self):
        self.server.requests.append(self.path)
        route, _, rest = self.path.partition("?")[0].partition("lab/tiny")[2].strip("/").partition("/")
        revision, _, name = rest.partition("/")
        commit = self.server.main if revision in ("", "main") else revision
        if (folder := self.server.commits.get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}
        digests = {path: hashlib.sha1(body).hexdigest() for path, body in files.items()}
        if route == "tree":
            listed = [{"type": "file", "path": path, "size": len(files[path]), "oid": digests[path]} for path in files]
            return self.answer(200, json.dumps(listed).encode(), {})
        if route != "resolve":
            about = {"id": "lab/tiny", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            return self.answer(200, json.dumps(about).encode(), {})
        if name not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{digests[name]}"'})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    def publish(folder, commit):
        httpd.commits[commit], httpd.main = Path(folder), commit

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as httpd:
        httpd.commits, httpd.requests, httpd.publish, url = {}, [], publish, f"http://127.0.0.1:{httpd.server_port}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
        for name, value in {**settings, "HF_HUB_CACHE": os.path.abspath("cache"), "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.mark.parametrize(
    "fault", ["shard", "cut shard", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"]
)
def test_a_partial_hub_cache_is_repaired_and_a_whole_one_causes_no_request(fault, server):
    if fault.startswith("preprocessor"):
        save_image_model("vit")
    else:
        transformers.AutoModel.from_pretrained(save_tiny_encoder("model")).save_pretrained(
            "model", max_shard_size="20KB"
        )
        Path("model/model.safetensors").unlink(missing_ok=True)
    server.publish("model", "a" * 40)
    folder = hub.model_folder("lab/tiny")
    victim = sorted(folder.glob("model-*.safetensors"))[-1] if "shard" in fault else folder / fault
    victim.write_bytes(victim.read_bytes()[:-9]) if fault == "cut shard" else victim.resolve().unlink()
    assert hub.model_folder("lab/tiny") == folder and victim.read_bytes() == Path("model", victim.name).read_bytes()
    server.requests.clear()
    assert hub.model_folder("lab/tiny") == folder and not server.requests


@pytest.mark.parametrize("is_sentence_model", [True, False])
def test_a_frozen_hub_model_has_all_its_modules_and_then_causes_no_request(is_sentence_model, server):
    def features(name):
        return FrozenFeatures(ModelSpec(name, 2, "text"), {}, torch.device("cpu"), None)(TEXTS[1])

    save_sentence_model("model", {}) if is_sentence_model else save_tiny_encoder("model")
    server.publish("model", "a" * 40)
    if is_sentence_model:  # what transformers alone leaves
        for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            hf_hub_download("lab/tiny", name)
    assert torch.equal(features("lab/tiny"), features("model"))
    server.requests.clear()
    assert torch.equal(features("lab/tiny"), features("model")) and not server.requests


def test_another_programs_whole_copy_causes_no_request_and_keeps_its_commit(server, tiny_bert):
    server.publish(tiny_bert, "a" * 40)
    (folder,) = {Path(hf_hub_download("lab/tiny", file.name)).parent for file in Path(tiny_bert).iterdir()}
    server.publish(tiny_bert, "b" * 40)
    server.requests.clear()
    assert hub.model_folder("lab/tiny") == hub.model_folder("lab/tiny", "a" * 40) == folder and not server.requests


def test_another_programs_copy_serves_while_the_hub_is_out_of_reach(server, tiny_bert, monkeypatch):
    server.publish(tiny_bert, "a" * 40)
    folder = Path(hf_hub_download("lab/tiny", "config.json")).parent
    with monkeypatch.context() as offline, pytest.raises(UserError, match="incomplete"):
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        hub.model_folder("lab/tiny")
    hf_hub_download("lab/tiny", "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert hub.model_folder("lab/tiny") == folder


def test_a_revision_is_recorded_kept_and_can_be_pinned(server, tiny_bert, refused):
    write_csv(review_rows())
    flags = f"{TABLE} --model lab/tiny --algorithm ERM --freeze_featurizer --n_epochs 1"
    server.publish(tiny_bert, "a" * 40)
    first, expected = train(flags), load_run("logs").predict_proba(TEXTS)
    shutil.copytree(tiny_bert, "newer")
    save_file(
        {name: -tensor for name, tensor in load_file("newer/model.safetensors").items()}, "newer/model.safetensors"
    )
    server.publish("newer", "b" * 40)
    hf_hub_download("lab/tiny", "config.json")  # as another program would
    assert first["model"]["revision"] == "a" * 40 and train(flags, "latest")["model"]["revision"] == "b" * 40
    assert np.array_equal(load_run("logs").predict_proba(TEXTS), expected)
    assert train(f"{flags} --eval_only")["splits"] == first["splits"]
    assert train(f"{flags} --model_kwargs revision={'a' * 40}", "pinned")["splits"] == first["splits"]
    refused(f"run_expt.py {flags} --log_dir c --model_kwargs revision=v9", "revision v9")
    refused(f"run_expt.py {flags} --log_dir c --model newer --model_kwargs revision=v9", "is none")
