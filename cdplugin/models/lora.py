"""Merges a LoRA adapter, as peft saves it, into the network that it adapts."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cdplugin.core.errors import UserError, listing
from cdplugin.models.checkpoints import ADAPTER, no_plain_lora, read_settings, read_tensors

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")
_OTHER_KINDS = ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # PiSSA and its kin start by changing it
# Heads, and the parts of a model that a classifier does without.
_UNUSED = re.compile(r"(^|\.)(\w*head|\w*classifier|score|cls|vocab_\w+|pooler|text_model|(text|visual)_projection)\.")
_FIRST_MARK = 1000  # beyond any initial weight


@torch.no_grad()
def merge_adapter(network: Any, folder: Path) -> set[str]:
    """Returns the names of the weights that the adapter brought whole, such as those of a head."""
    updates, whole = _read(folder)
    names, weights = _names_in(network, updates | whole), network.state_dict()
    if unplaced := sorted(name for name in updates | whole if name not in names and not _UNUSED.search(name)):
        raise UserError(f"The adapter in {folder} has weights that do not fit its base ({listing(unplaced, 2)}).")
    for theirs, ours in names.items():
        weights[ours].copy_(whole.get(theirs, weights[ours]) + updates.get(theirs, 0))
    return {ours for theirs, ours in names.items() if theirs in whole}


def _names_in(network: Any, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Names differ between a model's classes and between releases, so see where transformers puts marked copies."""
    marked = dict(enumerate(tensors, _FIRST_MARK))
    copies = {name: torch.full_like(tensors[name], mark) for mark, name in marked.items()}
    config = copy.deepcopy(network.config)
    twin = type(network).from_pretrained(None, config=config, state_dict=copies, ignore_mismatched_sizes=True)
    found = {ours: (marked.get(x.flatten()[0].item()), x.shape) for ours, x in twin.state_dict().items() if x.numel()}
    return {theirs: ours for ours, (theirs, shape) in found.items() if theirs and tensors[theirs].shape == shape}


def _read(folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What is added to weights, and what replaces them."""
    settings = read_settings(folder / ADAPTER)
    saved = read_tensors(folder, "adapter_model")
    tensors = {name.removeprefix("base_model.model."): tensor.float() for name, tensor in saved.items()}
    updates = {}
    for found in filter(None, map(_FACTOR.fullmatch, list(tensors))):
        layer, down, up = found[1], tensors.pop(found[0]), tensors.pop(re.sub(r"A(?=(\.weight)?$)", "B", found[0]))
        alphas = (settings.get("alpha_pattern") or {}).items()
        alpha = next((a for key, a in alphas if re.fullmatch(rf"(.*\.)?({key})", layer)), settings["lora_alpha"])
        update = (up.flatten(1) @ down.flatten(1)) * alpha / len(down) ** (0.5 if settings.get("use_rslora") else 1)
        is_transposed = found[2] or settings.get("fan_in_fan_out")
        updates[f"{layer}.weight"] = update.T if is_transposed else update.unflatten(1, down.shape[1:])
    other = [name for name in _OTHER_KINDS if settings.get(name)]
    other += [name for name in tensors if re.search(r"lora_|trainable_tokens", name)]
    if (start := settings.get("init_lora_weights")) not in _KEEP_THE_BASE:
        other.append(f"init_lora_weights={start}")
    if other:
        raise no_plain_lora(folder, other[0])
    return updates, {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
