"""Flags that would do nothing in a run. To ignore one would let its user believe that it had an effect."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from cdplugin.core.errors import UserError

_FOR_ONE_INPUT = {
    "target_resolution": "image",
    "resize_scale": "image",
    "additional_train_transform": "image",
    "max_token_length": "text",
}
log = logging.getLogger(__name__)


def check_idle_flags(typed: Mapping[str, Any], config: Namespace, modality: str | None, has_gpu: bool) -> None:
    """A run under the first input rules began when such flags were accepted, and must go on with them."""
    for flag, reason in _idle_flags(typed, config, modality, has_gpu):
        if config.input_rules > 1:
            raise UserError(f"--{flag} does nothing here: {reason}. Drop it.")
        log.info("--%s does nothing here: %s.", flag, reason)


def _idle_flags(
    typed: Mapping[str, Any], config: Namespace, modality: str | None, has_gpu: bool
) -> Iterator[tuple[str, str]]:
    for flag, needed in _FOR_ONE_INPUT.items():
        if flag in typed and modality not in (needed, None):
            yield flag, f"it is for {needed} inputs, and {config.dataset} holds {modality}"
    if "resize_scale" in typed and modality == "image" and not str(config.transform).startswith("image_resize"):
        yield "resize_scale", "it is for --transform image_resize and image_resize_and_center_crop"
    if typed.get("device", ["cpu"]) != ["cpu"] and not has_gpu:
        yield "device", "it chooses a GPU, and torch finds none"
    if "scheduler_metric_split" in typed and config.scheduler != "ReduceLROnPlateau" and not config.wilds_dir:
        yield "scheduler_metric_split", "it is for --scheduler ReduceLROnPlateau"
