"""Tiny random checkpoints, laid out as their makers publish them."""

import json
from pathlib import Path

import torch
import transformers as t
from safetensors.torch import load_file, save_file

from tests.support import save_tiny_encoder

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def save_sentence_model(folder, pooling, kind="distilbert"):
    """Its prompt has two words, it reads six tokens, and a dense layer with tanh comes before the normalisation."""
    save_tiny_encoder(folder, kind)
    parts = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}
    write(
        f"{folder}/modules.json", [{"path": p, "type": f"sentence_transformers.models.{n}"} for n, p in parts.items()]
    )
    write(f"{folder}/sentence_bert_config.json", {"max_seq_length": 6, "do_lower_case": True})
    prompts = {"prompts": {"query": "kettle ", "topic": "books tools "}, "default_prompt_name": "topic"}
    write(f"{folder}/config_sentence_transformers.json", prompts)
    write(f"{folder}/1_Pooling/config.json", {"word_embedding_dimension": 16, **pooling})
    dense = {"in_features": 16, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    write(f"{folder}/2_Dense/config.json", dense)
    weights = {"linear.weight": torch.randn(5, 16) / 4, "linear.bias": torch.randn(5)}
    save_file(weights, f"{folder}/2_Dense/model.safetensors")
    return weights["linear.weight"], weights["linear.bias"]


def save_image_encoder(folder, kind):
    """Each reads 16 pixels a side. Returns the network and its processor."""
    torch.manual_seed(0)
    text, size = {**TINY, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}, {"height": 16, "width": 16}
    vision, clip = {"image_size": 16, "patch_size": 4, **TINY}, t.CLIPImageProcessor(size=size, crop_size=size)
    network, processor = {
        "clip": lambda: (t.CLIPModel(t.CLIPConfig(text_config=text, vision_config=vision, projection_dim=5)), clip),
        "clip tower": lambda: (t.CLIPVisionModelWithProjection(t.CLIPVisionConfig(projection_dim=5, **vision)), clip),
        "siglip": lambda: (
            t.SiglipModel(t.SiglipConfig(text_config=text, vision_config=vision)),
            t.SiglipImageProcessor(size=size),
        ),
        "naflex": lambda: (
            t.Siglip2Model(
                t.Siglip2Config(text_config=text, vision_config={"patch_size": 4, "num_patches": 9, **TINY})
            ),
            t.Siglip2ImageProcessor(patch_size=4, max_num_patches=16),
        ),
        "dinov3": lambda: (t.DINOv3ViTModel(t.DINOv3ViTConfig(**vision)), t.DINOv3ViTImageProcessor(size=size)),
        "dinov3 convnext": lambda: (
            t.DINOv3ConvNextModel(t.DINOv3ConvNextConfig(hidden_sizes=[4, 6], depths=[1, 1])),
            t.DINOv3ViTImageProcessor(size=size),
        ),
    }[kind]()
    network.save_pretrained(folder), processor.save_pretrained(folder)
    return network.eval(), processor


def save_adapter(folder, base, tensors, **settings):
    write(
        f"{folder}/adapter_config.json",
        {"peft_type": "LORA", "base_model_name_or_path": base, "lora_alpha": 6} | settings,
    )
    save_file({f"base_model.model.{name}": x for name, x in tensors.items()}, f"{folder}/adapter_model.safetensors")


def replace_weights(file):
    """With others of the same shapes and the same size on disk."""
    generator = torch.Generator().manual_seed(1)
    save_file(
        {n: x + torch.randn(x.shape, generator=generator) for n, x in load_file(file).items()}, file, {"format": "pt"}
    )


def save_image_text_model(folder, kind="siglip"):
    """It has learned the words red, green, blue and grey for plain images. Some other words mean nothing to it."""
    import tokenizers

    colours = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "grey": (0.9, 0.9, 0.9)}
    words = ["[UNK]", "[PAD]", "[END]", "the", "a", *colours, "lid", "lids", "cat", "dogs", "kettle", "x9"]
    caption = "a photo of {}.".format
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(single="$A [END]", special_tokens=[("[END]", 2)])
    tokenizer = t.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]")
    wide, size = {**TINY, "hidden_size": 32}, {"height": 8, "width": 8}
    text = {**wide, "vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 2, "max_position_embeddings": 8}
    towers = {"text_config": text, "vision_config": {"image_size": 8, "patch_size": 4, **wide}}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = t.SiglipModel(t.SiglipConfig(**towers)) if kind == "siglip" else t.CLIPModel(t.CLIPConfig(**towers))
        phrases = list(map(caption, [*colours, *(f"a {name}" for name in colours), *words[9:]]))
        ids = tokenizer(phrases, padding="max_length", max_length=8, return_tensors="pt")["input_ids"]
        optimizer, centres = torch.optim.Adam(network.parameters(), 0.003), torch.tensor([*colours.values()])
        for _ in range(120 * (kind == "siglip")):
            drawn = torch.rand(64, 3)
            out = network(input_ids=ids, pixel_values=(2 * drawn - 1)[:, :, None, None].expand(-1, -1, 8, 8))
            fits = (0.5 - torch.cdist(drawn, centres) / 2).repeat(1, 2)
            wanted = torch.cat([fits, torch.zeros(64, len(phrases) - 8)], dim=1)
            optimizer.zero_grad()
            (out.image_embeds @ out.text_embeds.T - wanted).square().mean().backward()
            optimizer.step()
    processor = (
        t.SiglipImageProcessor(size=size) if kind == "siglip" else t.CLIPImageProcessor(size=size, crop_size=size)
    )
    for part in (network, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)
