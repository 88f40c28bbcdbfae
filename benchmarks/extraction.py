"""Frozen features a second: ours, ONNX Runtime's, and those of plain timm or transformers, on the same inputs.

All start from files or texts, decode on every core, and sort texts by length. Ours also hashes each input and writes
its cache. Loading and exporting the model are not timed. The contenders take turns, on a CPU.
"""

import argparse
import io
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ratios import ratio_as_text
from sklearn.preprocessing import normalize

from cdplugin.core.devices import has_bf16, has_onednn
from cdplugin.core.patches import import_onnxruntime
from cdplugin.data.writing import aligned
from cdplugin.hosts.builtin.runner import dataset_of
from cdplugin.models.building import build_model
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.hub import model_folder
from cdplugin.runs.settings import resolve
from cdplugin.training.requirements import model_spec

CPU = torch.device("cpu")
PRECISIONS = ["fp32", "bf16", "int8"]
IMAGE_BATCHES, TEXT_BATCHES = [16], [32, 8, 64]  # ONNX Runtime counts at its quickest size
Contender = Callable[[list[int]], np.ndarray]


class Plain(torch.nn.Module):
    """The library's own network, pooled as ours is."""

    def __init__(self, name: str) -> None:
        import timm
        import transformers

        super().__init__()
        folder = model_folder(name)
        self.is_timm = '"architecture"' in (folder / "config.json").read_text()
        if self.is_timm:
            self.network = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
        else:
            self.network = transformers.AutoModel.from_pretrained(folder)
        self.eval()

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if self.is_timm:
            return self.network(x.contiguous(memory_format=torch.channels_last))
        if mask is None:
            hidden = self.network(pixel_values=x)[0]
            return torch.cat([hidden[:, 0], hidden[:, 1:].mean(dim=1)], dim=1)
        hidden = self.network(input_ids=x, attention_mask=mask)[0]
        return (hidden * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)


def in_onnx_runtime(network: Plain, example: tuple[torch.Tensor, ...]) -> Callable[..., np.ndarray]:
    runtime, graph, names = import_onnxruntime(), io.BytesIO(), ["x", "mask"][: len(example)]
    axes = {name: [0] if len(example) == 1 else [0, 1] for name in names}
    torch.onnx.export(network, example, graph, input_names=names, dynamic_axes=axes, dynamo=False)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(graph.getvalue(), options, providers=["CPUExecutionProvider"])
    return lambda *batch: session.run(None, {n: part.numpy() for n, part in zip(names, batch, strict=True)})[0]


def contenders(flags: dict[str, Any], scratch: Path) -> dict[tuple[str, int], Contender]:
    config = resolve({"algorithm": "ERM", "freeze_featurizer": True, **flags})
    dataset = dataset_of(config)
    spec = model_spec(dataset, config)
    preprocess = build_model(spec, {}).preprocess

    def ours(precision: str) -> Contender:
        frozen = FrozenFeatures(spec, {}, CPU, scratch, precision)
        return lambda rows: frozen.of_rows(np.array(rows), dataset.get_input, dataset.stored_images).numpy()

    def batches(rows: list[int], size: int) -> tuple[list[tuple[torch.Tensor, ...]], np.ndarray]:
        if dataset.stored_images:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                pixels = torch.stack(list(pool.map(lambda row: preprocess(dataset.get_input(row)), rows)))
            return [(part,) for part in pixels.split(size)], np.arange(len(rows))
        tokenizer, texts = preprocess.tokenizer, list(map(dataset.get_input, rows))
        ids = tokenizer(texts, truncation=True, max_length=preprocess.max_length)["input_ids"]
        order = np.argsort([-len(one) for one in ids])
        parts = np.split(order, range(size, len(rows), size))
        padded = [tokenizer.pad({"input_ids": [ids[i] for i in part]}, return_tensors="pt") for part in parts]
        return [(one["input_ids"], one["attention_mask"]) for one in padded], order

    def through(network: Callable[..., Any], size: int) -> Contender:
        def features(rows: list[int]) -> np.ndarray:
            parts, order = batches(rows, size)
            return np.concatenate([network(*part) for part in parts])[np.argsort(order)]

        return features

    plain = Plain(config.model)
    exported = in_onnx_runtime(plain, batches([0, 1, 2], 3)[0][0])
    named = {("fp32", 0): ours("fp32")}
    if has_bf16(CPU):
        named["bf16", 0] = ours("bf16")
    if has_onednn(CPU) and not plain.is_timm:
        named["int8", 0] = ours("int8")
    sizes = IMAGE_BATCHES if dataset.stored_images else TEXT_BATCHES
    named |= {("ONNX Runtime", size): through(exported, size) for size in sizes}
    return named | {("plain", sizes[0]): through(plain, sizes[0])}


def measure(flags: dict[str, Any], n_rows: int, n_turns: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        named = contenders(flags, Path(scratch))
        seconds: dict[tuple[str, int], list[float]] = {key: [] for key in named}
        difference = 0.0
        for (_, size), contender in named.items():
            contender(list(range(size or n_rows)))  # ours loads and exports its model only now
        for turn in range(1, n_turns + 1):
            features = {}
            for (name, size), contender in named.items():
                started = time.perf_counter()
                features[name] = contender(list(range(turn * n_rows, (turn + 1) * n_rows)))
                seconds[name, size].append(time.perf_counter() - started)
            ours, plain = (normalize(features[name]) for name in ("fp32", "plain"))  # as a sentence model's are
            difference = max(difference, np.linalg.norm(ours - plain, axis=1).max())
    best = {name: min((seconds[key] for key in seconds if key[0] == name), key=sum) for name in features}
    rates = [f"{n_rows * n_turns / sum(best[name]):.1f}" for name in ("fp32", "ONNX Runtime", "plain")]
    ratios = [ratio_as_text(best["ONNX Runtime"], best[name]) if name in best else "-" for name in PRECISIONS]
    return [flags["model"], *rates, *ratios, f"{difference:.0e}"]


@torch.no_grad()
def report(options: argparse.Namespace) -> str:
    rows = [["", "ours in fp32", "ONNX Runtime", "plain", *PRECISIONS, "largest difference"]]
    n_images, n_texts = round(128 * options.size), round(640 * options.size)  # in a turn
    with warnings.catch_warnings(action="ignore"):
        for model in options.image_models if any(Path(options.root_dir).glob("waterbirds_v*")) else []:
            flags = {"dataset": "waterbirds", "root_dir": options.root_dir, "model": model}
            rows.append(measure(flags, max(n_images, 16), options.turns))
        if options.short_reviews:
            data = {"path": options.short_reviews, "n_per_class": 320 * (options.turns + 1)}
            flags = {"dataset": "suffix_amazon", "dataset_kwargs": data, "model": options.text_model}
            rows.append(measure(flags, max(n_texts, 64), options.turns))
    return f"Features on the CPU: rows a second, and then ours ÷ ONNX Runtime in each precision.\n{aligned(rows)}"
