"""Frozen features a second: ours, ONNX Runtime's, and those of plain timm or transformers, on the same inputs.

    python benchmarks/extraction.py --root_dir data --reviews FILE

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

from cdplugin.core.devices import keep_freed_memory
from cdplugin.core.patches import import_onnxruntime
from cdplugin.data.writing import aligned
from cdplugin.hosts.builtin.runner import dataset_of
from cdplugin.models.building import build_model
from cdplugin.models.frozen import FrozenFeatures
from cdplugin.models.hub import model_folder
from cdplugin.runs.settings import resolve
from cdplugin.training.requirements import model_spec

IMAGE_BATCHES, TEXT_BATCHES = [16], [8, 32, 64]  # the others count at their quickest size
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
    frozen, preprocess = FrozenFeatures(spec, {}, torch.device("cpu"), scratch), build_model(spec, {}).preprocess

    def ours(rows: list[int]) -> np.ndarray:
        return frozen.of_rows(np.array(rows), dataset.get_input, dataset.stored_images).numpy()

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
    named = {("ours", 0): ours}
    for size in IMAGE_BATCHES if dataset.stored_images else TEXT_BATCHES:
        named |= {("ONNX Runtime", size): through(exported, size), ("plain", size): through(plain, size)}
    return named


def measure(flags: dict[str, Any], n_rows: int, n_turns: int) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        named = contenders(flags, Path(scratch))
        seconds: dict[tuple[str, int], list[float]] = {key: [] for key in named}
        difference = 0.0
        for (name, size), contender in named.items():
            contender(list(range(n_rows if name == "ours" else size)))  # ours loads and exports its model only now
        for turn in range(1, n_turns + 1):
            features = {}
            for (name, size), contender in named.items():
                started = time.perf_counter()
                features[name] = contender(list(range(turn * n_rows, (turn + 1) * n_rows)))
                seconds[name, size].append(time.perf_counter() - started)
            difference = max(difference, np.abs(features["ours"] - features["plain"]).max())
    ours, *others = (min((seconds[key] for key in seconds if key[0] == name), key=sum) for name in features)
    rates = [n_rows * n_turns / sum(times) for times in (ours, *others)]
    ratio = ratio_as_text(min(others, key=sum), ours)
    return [flags["model"], *(f"{rate:.1f}" for rate in rates), ratio, f"{difference:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root_dir", default="data", help="where Waterbirds is")
    parser.add_argument("--reviews", required=True, help="an Amazon review file, for suffix_amazon")
    parser.add_argument("--image_models", nargs="*", default=["timm/resnet50.a1_in1k", "facebook/dinov2-small"])
    parser.add_argument("--text_model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--images", type=int, default=160, help="in a turn; there are four times as many texts")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    rows = [["rows a second", "ours", "ONNX Runtime", "plain", "ours ÷ the faster", "largest difference"]]
    for model in options.image_models:
        flags = {"dataset": "waterbirds", "root_dir": options.root_dir, "model": model}
        rows.append(measure(flags, options.images, options.turns))
    reviews = {"path": options.reviews, "n_per_class": 2 * options.images * (options.turns + 1)}
    flags = {"dataset": "suffix_amazon", "dataset_kwargs": reviews, "model": options.text_model}
    rows.append(measure(flags, 4 * options.images, options.turns))
    print(aligned(rows))


if __name__ == "__main__":
    main()
