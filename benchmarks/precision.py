"""What bf16 and int8 cost in accuracy, against single precision.

    python benchmarks/precision.py --root_dir data --reviews FILE --out runs/precision

The agreement is the share of test rows that a run's weights classify alike in single precision, in which its exports
and `load_run` compute. Finished runs in --out are used again. On a processor without bf16, each product takes bf16
numbers, adds them up in single precision and rounds the result, as the instructions would. torch's own emulation
gives the same, but takes up to forty times as long.
"""

import argparse
import logging
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from cdplugin.core.devices import best_device, has_bf16, keep_freed_memory
from cdplugin.data.writing import aligned
from cdplugin.hosts.builtin.runner import run
from cdplugin.runs.record import RunRecord
from cdplugin.runs.settings import resolve

PRODUCTS = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "convolution")]
Flags = dict[str, Any]


class EmulatedQuickly(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in PRODUCTS and args[0].dtype == torch.bfloat16:
            return function(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


def cases(options: argparse.Namespace) -> dict[str, tuple[Flags, list[str], int]]:
    """Each one's flags, precisions and number of seeds. An exact head has no use for a seed."""
    text = {"dataset": "suffix_amazon", "model": options.text_model}
    few, many = ({"dataset_kwargs": {"path": options.reviews, "n_per_class": n}} for n in (3000, 6000))
    birds = {"dataset": "waterbirds", "freeze_featurizer": True}
    dino = birds | {"model": "facebook/dinov2-small"}
    return {
        "fine-tuned-MiniLM": (text | few | {"n_epochs": 2, "lr": 5e-5}, ["bf16"], 3),
        "frozen-MiniLM": (text | many | {"freeze_featurizer": True}, ["bf16", "int8"], 1),
        "frozen-DINOv2": (dino, ["bf16"], 1),
        "frozen-DINOv2-at-0.03": (dino | {"weight_decay": 0.03}, ["bf16"], 1),  # validation's choice in fp32
        "frozen-ResNet-50": (birds | {"model": "timm/resnet50.a1_in1k", "frac": 0.2}, ["bf16"], 1),
    }


def figures(flags: Flags, folder: Path) -> tuple[float, float, float]:
    """The worst group, the average accuracy and the agreement."""
    is_emulated = flags["precision"] == "bf16" and not has_bf16(best_device())
    if not (folder / "results.json").exists():
        with EmulatedQuickly() if is_emulated else nullcontext():
            run(resolve({**flags, "log_dir": folder, "resume": True}))
    single = folder if flags["precision"] == "fp32" else folder.with_name(f"{folder.name}-in-fp32")
    if not single.exists():
        copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-copy"), dirs_exist_ok=True)
        run(resolve({**flags, "log_dir": copy, "precision": "fp32", "eval_only": True}))
        copy.rename(single)
    own, again = (pd.read_csv(one / "predictions/test.csv").pred for one in (folder, single))
    test = RunRecord.read(folder).splits["test"]
    return test["acc_wg"], test["acc_avg"], (own == again).mean()


def with_range(values: np.ndarray) -> str:
    return f"{values.mean():.4f}" + (f" ({values.min():.4f} to {values.max():.4f})" if np.ptp(values) else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root_dir", default="data", help="where Waterbirds is")
    parser.add_argument("--reviews", required=True, help="an Amazon review file, for suffix_amazon")
    parser.add_argument("--text_model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", help="by default, all")
    options = parser.parse_args()
    keep_freed_memory()
    logging.disable(logging.WARNING)
    rows = [["", "precision", "worst group", "average", "agreement"]]
    for name in options.cases or cases(options):
        flags, precisions, n_seeds = cases(options)[name]
        flags |= {"algorithm": "PriorCorrectedERM", "root_dir": options.root_dir}
        for precision in ("fp32", *precisions):
            found = [
                figures(flags | {"precision": precision, "seed": seed}, options.out / f"{name}-{precision}-{seed}")
                for seed in range(n_seeds)
            ]
            rows.append([name, precision, *map(with_range, np.array(found).T)])
    print(aligned(rows))


if __name__ == "__main__":
    main()
