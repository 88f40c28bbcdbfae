"""Repairs to other people's code that several parts need, each with its reason. Nothing on disk is changed."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# The transformers.AdamW that WILDS was tuned with had these defaults; torch's has others.
ADAMW_DEFAULTS = {"eps": 1e-6, "weight_decay": 0.0}
HIDES_ATTRIBUTE = "cmnist_hides_attribute"  # among the hparams of a run that the repair of CMNIST applied to


@cache
def patch_wilds() -> None:
    """Imports the `wilds` package and repairs it."""
    import_offline("wilds")
    # The original imports torch_scatter, which wilds does not declare.
    for module in ("wilds.common.utils", "wilds.common.metrics.metric"):
        vars(import_module(module))["avg_over_groups"] = average_over_groups


def import_offline(module: str) -> None:
    """If they find the package `outdated`, wilds and ogb ask a server for their latest version as they load."""
    modules: dict[str, Any] = sys.modules
    modules["outdated"] = None
    try:
        import_module(module)
    finally:
        del modules["outdated"]


def average_over_groups(values: "Tensor", groups: "Tensor", n_groups: int) -> tuple["Tensor", "Tensor"]:
    """Each group's mean (0 where it is empty) and size. Unlike bincount, this never waits for a GPU."""
    values = values if values.is_floating_point() else values.float()
    sizes = values.new_zeros(n_groups).index_add(0, groups, values.new_ones(len(values)))
    return values.new_zeros(n_groups).index_add(0, groups, values) / sizes.clamp(min=1), sizes


@contextmanager
def old_pandas() -> Iterator[None]:
    """For loading WILDS's datasets, which were written for pandas 1.

    civilcomments writes integers into a column of text, and lets a comment that is empty or reads "None" pass for a
    missing number. rxrx1 writes into a column's array. Only some of fmow's timestamps have fractions of a second.
    """
    from unittest.mock import patch

    import numpy as np
    import pandas as pd

    read_csv, values = pd.read_csv, pd.Series.values.fget

    def writable_values(column: Any) -> Any:
        array = values(column)
        return array.copy() if isinstance(array, np.ndarray) else array

    def read_keeping_comments(path: Any, **options: Any) -> Any:
        frame = read_csv(path, **options)
        if "comment_text" in frame and frame["comment_text"].isna().any():
            comments = read_csv(path, usecols=["comment_text"], dtype=str, keep_default_na=False)
            frame["comment_text"] = comments["comment_text"].to_numpy()
        return frame

    with (
        patch("pandas.read_csv", read_keeping_comments),
        patch("pandas.to_datetime", partial(pd.to_datetime, format="ISO8601")),
        patch("pandas.Series.values", property(writable_values)),
        warnings.catch_warnings(action="ignore"),  # they are about WILDS's code, and nothing that a user could act on
        pd.option_context("future.infer_string", False),
    ):
        yield


def import_with_adamw(module: str) -> None:
    """transformers dropped AdamW, and later replaces its own module object, so its user is imported at once."""
    import torch
    import transformers

    def adamw(parameters: Any, **options: Any) -> torch.optim.AdamW:
        return torch.optim.AdamW(parameters, **{**ADAMW_DEFAULTS, **options})

    vars(sys.modules[transformers.__name__])["AdamW"] = adamw
    import_module(module)


def allow_numpy_scalars() -> None:
    """In what torch.load reads. NumPy 1 and NumPy 2 each write their own name for the function that builds one."""
    import numpy as np
    import torch

    scalar = np.float64(0).__reduce__()[0]
    builders = [(scalar, f"numpy.{package}.multiarray.scalar") for package in ("core", "_core")]
    kinds = [type(np.dtype(kind)) for kind in ("float64", "float32", "int64", "int32", "bool")]
    torch.serialization.add_safe_globals([*builders, np.dtype, *kinds])  # type: ignore[list-item]


def import_onnxruntime() -> Any:
    """Its published builds report their use to Microsoft, unless they are told otherwise before they load."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module("onnxruntime")
