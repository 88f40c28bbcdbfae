"""A saved model's files: where they are, what tells them from any others, and a LoRA adapter among them."""

import copy
import hashlib
import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cdplugin.core.errors import UserError, listing
from cdplugin.data.images import FileMemory
from cdplugin.data.text_files import file_digest
from cdplugin.models.hub import MODULES, commit_of, model_folder

ADAPTER = "adapter_config.json"
# Not every file, since people keep notes and training logs beside a model.
_VOCABULARY = ("vocab*", "merges.txt", "*.model", "*.codes", "special_tokens_map.json", "added_tokens.json")
_SETUP = ("config.json", "*processor_config.json", "tokenizer*", *_VOCABULARY)
_TENSORS = ("*.safetensors", "*model*.bin", "*.pth", "*.pth.tar")
_WEIGHTS = (*_TENSORS, "*.index.json", ADAPTER, MODULES, "*sentence_*.json")
_HOW_IT_WAS_SAVED = ("transformers_version", "_name_or_path", "dtype", "torch_dtype")
_WORTH_REMEMBERING = 2**24  # bytes

_LORA_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?A(?:\.weight)?")
_OTHER_ADAPTERS = ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")
_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")  # PiSSA and its kin start by changing it
# Heads, and the parts of a model that a classifier does without.
_UNUSED = re.compile(r"(^|\.)(\w*head|\w*classifier|score|cls|vocab_\w+|pooler|text_model|(text|visual)_projection)\.")
_FIRST_MARK = 1000  # beyond any initial weight


class Checkpoint(NamedTuple):
    """A model's files. For a LoRA folder, `base` holds those of the model that it adapts."""

    folder: Path
    base: Path | None = None

    @property
    def weights(self) -> Path:
        return self.base or self.folder

    @property
    def has_weights(self) -> bool:
        return any(any(self.weights.glob(pattern)) for pattern in _TENSORS)

    @property
    def config(self) -> dict[str, Any]:
        return read_settings(self.holder_of("config.json") / "config.json")

    def holder_of(self, pattern: str) -> Path:
        """An adapter may bring its own configuration or tokenizer."""
        return self.folder if any(self.folder.glob(pattern)) else self.weights

    def identity(self, with_weights: bool) -> str:
        """Changes whenever the configuration or the tokenizer do, or those weights, and is found without loading."""
        return "+".join(_content(folder, with_weights) for folder in self if folder)


def checkpoint_of(name: str, revision: str | None) -> Checkpoint:
    """For a LoRA folder, `revision` is that of its base."""
    folder = Path(name).expanduser()
    if not (folder / ADAPTER).is_file():
        return Checkpoint(model_folder(name, revision))
    adapter = read_settings(folder / ADAPTER)
    if adapter.get("peft_type") != "LORA":
        raise _no_plain_lora(folder, f"peft_type={adapter.get('peft_type')}")
    if not (base := adapter.get("base_model_name_or_path")):
        raise UserError(f"{folder / ADAPTER} does not say which model it adapts. Set its base_model_name_or_path.")
    nearby = (place for place in places(base, None, folder) if (place / "config.json").is_file())
    found = next((place for place in nearby if not place.samefile(folder)), base)
    try:
        return Checkpoint(folder, model_folder(str(found), revision or adapter.get("revision")))
    except UserError as error:
        raise UserError(f"{name} adapts {base}, which was not found. {error}") from None


def places(name: str, earlier: str | None, near: Path | None) -> Iterator[Path]:
    """Where the model's folder `name` is now, if it was at `earlier`. It may have been moved together with `near`."""
    typed = Path(name).expanduser()
    parts = Path(earlier or typed).parts
    # A relative name may be a hub's, so it must be matched whole.
    starts = range(1, len(parts)) if earlier or typed.is_absolute() else [0]
    around = [] if near is None else [Path(os.path.abspath(near)), *Path(os.path.abspath(near)).parents]
    moved = (parent.joinpath(*parts[start:]) for start in starts for parent in around)
    for place in (Path(earlier or typed), typed, *moved):
        if os.path.isfile(place / "config.json") or os.path.isfile(place / ADAPTER):
            yield place


def read_settings(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"The model's file {file} cannot be read ({error}). Save or fetch the model again.") from None


def read_tensors(folder: Path, stem: str) -> dict[str, Tensor]:
    if not (file := next(iter([*folder.glob(f"{stem}.safetensors"), *folder.glob(f"{stem}.bin")]), None)):
        raise UserError(f"{folder} has no {stem}.safetensors. Save or fetch the model again.")
    try:
        return load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise UserError(f"{file} is damaged, or holds more than tensors. It was not loaded.") from None


def _content(folder: Path, with_weights: bool) -> str:
    if commit := commit_of(folder):
        return commit
    patterns = _SETUP + _WEIGHTS if with_weights else _SETUP
    modules = read_settings(folder / MODULES) if with_weights and (folder / MODULES).is_file() else []
    parts = [folder, *(folder / module.get("path", "") for module in modules)]
    files = {file for part in parts for pattern in patterns for file in part.glob(pattern) if file.is_file()}
    digests = {file.relative_to(folder).as_posix(): _digest(file) for file in files}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def _digest(file: Path) -> object:
    if file.name == "config.json":
        return {key: value for key, value in read_settings(file).items() if key not in _HOW_IT_WAS_SAVED}
    if file.stat().st_size < _WORTH_REMEMBERING:
        return file_digest(file)
    from huggingface_hub.constants import HF_ASSETS_CACHE  # the place for what other programs note about models

    store = Path(HF_ASSETS_CACHE, "cdplugin", "digests.json")
    with suppress(OSError):
        store.parent.mkdir(parents=True, exist_ok=True)
    memory = FileMemory(store)
    digest = memory.digest_of(str(file))
    memory.save()
    return digest


@torch.no_grad()
def merge_adapter(network: Any, folder: Path) -> set[str]:
    """Merges a LoRA adapter, as peft saves it. Returns the names of the weights that it brought whole, as a head's."""
    updates, whole = _read_adapter(folder)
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


def _read_adapter(folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """What is added to weights, and what replaces them."""
    settings = read_settings(folder / ADAPTER)
    saved = read_tensors(folder, "adapter_model")
    tensors = {name.removeprefix("base_model.model."): tensor.float() for name, tensor in saved.items()}
    updates = {}
    for found in filter(None, map(_LORA_FACTOR.fullmatch, list(tensors))):
        layer, down, up = found[1], tensors.pop(found[0]), tensors.pop(re.sub(r"A(?=(\.weight)?$)", "B", found[0]))
        alphas = (settings.get("alpha_pattern") or {}).items()
        alpha = next((a for key, a in alphas if re.fullmatch(rf"(.*\.)?({key})", layer)), settings["lora_alpha"])
        update = (up.flatten(1) @ down.flatten(1)) * alpha / len(down) ** (0.5 if settings.get("use_rslora") else 1)
        is_transposed = found[2] or settings.get("fan_in_fan_out")
        updates[f"{layer}.weight"] = update.T if is_transposed else update.unflatten(1, down.shape[1:])
    other = [name for name in _OTHER_ADAPTERS if settings.get(name)]
    other += [name for name in tensors if re.search(r"lora_|trainable_tokens", name)]
    if (start := settings.get("init_lora_weights")) not in _KEEP_THE_BASE:
        other.append(f"init_lora_weights={start}")
    if other:
        raise _no_plain_lora(folder, other[0])
    return updates, {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}


def _no_plain_lora(folder: Path, cause: str) -> UserError:
    return UserError(
        f"The adapter in {folder} is no plain LoRA: it has {cause}. Merge it into its base with peft's "
        "merge_and_unload, and save the result."
    )
