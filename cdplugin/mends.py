"""Every repair to other people's code, each with its reason. Nothing on disk is changed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# The transformers.AdamW that WILDS was tuned with had these defaults; torch's has others.
ADAMW_DEFAULTS = {"eps": 1e-6, "weight_decay": 0.0}


@cache
def mend_wilds() -> None:
    """Imports the `wilds` package and repairs it."""
    with _module_hidden("outdated"):  # with it, importing wilds starts an online version check
        import_module("wilds")
    # The original imports torch_scatter, which wilds does not declare.
    for module in ("wilds.common.utils", "wilds.common.metrics.metric"):
        vars(import_module(module))["avg_over_groups"] = average_over_groups


def mend_examples() -> None:
    """Repairs a checkout's `examples/`, which must already be on sys.path."""
    import numpy as np
    import torch
    import transformers

    def adamw(parameters: Any, **options: Any) -> torch.optim.AdamW:
        return torch.optim.AdamW(parameters, **{**ADAMW_DEFAULTS, **options})

    # transformers dropped AdamW, and later replaces its own module object, so import the user at once.
    vars(sys.modules[transformers.__name__])["AdamW"] = adamw
    import_module("optimizer")
    # Checkpoints written without us may hold a NumPy best_val_metric, which torch.load refuses.
    scalar = np.float64(0).__reduce__()[0]
    torch.serialization.add_safe_globals([scalar, np.dtype, np.dtypes.Float64DType, np.dtypes.Float32DType])  # type: ignore[list-item]
    import_module("utils").Logger.close = _close_file_only


@contextmanager
def object_strings() -> Iterator[None]:
    """civilcomments writes integers into a column of text, which pandas 3 forbids by default."""
    import pandas as pd

    with pd.option_context("future.infer_string", False):
        yield


class PaddedTokens:
    """WILDS's BERT transform as a class: theirs is a closure, which spawned workers cannot unpickle."""

    def __init__(self, tokenizer: Any, length: int, with_types: bool) -> None:
        self.tokenizer, self.length = tokenizer, length
        self.fields = ["input_ids", "attention_mask", *(["token_type_ids"] if with_types else [])]

    def __call__(self, text: str) -> "Tensor":
        import torch

        tokens = self.tokenizer(text, padding="max_length", truncation=True, max_length=self.length)
        return torch.tensor([tokens[field] for field in self.fields]).T


def average_over_groups(values: "Tensor", groups: "Tensor", n_groups: int) -> tuple["Tensor", "Tensor"]:
    """Each group's mean (0 where it is empty) and size. Unlike bincount, this never waits for a GPU."""
    import torch

    values = values if values.is_floating_point() else values.float()
    sizes = values.new_zeros(n_groups).index_add(0, groups, torch.ones_like(values))
    return values.new_zeros(n_groups).index_add(0, groups, values) / sizes.clamp(min=1), sizes


def _close_file_only(logger: Any) -> None:
    """WILDS's Logger.close() also closes stdout."""
    if logger.file is not None:
        logger.file.close()


@contextmanager
def _module_hidden(name: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    previous = modules.get(name)
    modules[name] = None
    try:
        yield
    finally:
        del modules[name]
        if previous is not None:
            modules[name] = previous
