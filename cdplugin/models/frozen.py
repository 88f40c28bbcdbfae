"""A linear head on features that are computed once and kept on disk."""

import hashlib
import logging
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn
from tqdm import tqdm

from cdplugin.files.writing import atomic
from cdplugin.inputs.kinds import KINDS
from cdplugin.models.base import Classifier, ModelSpec, Preprocess
from cdplugin.models.building import build_model, weights_identity
from cdplugin.models.tokens import batches_by_length, to_device

_CACHE_FORMAT = 1
log = logging.getLogger(__name__)


class FrozenFeatures(Preprocess):
    """The cache is a folder of immutable shards, so readers never meet a half-written one."""

    runs_in_workers = False  # features are already in memory, and a worker could not run the encoder on a GPU

    def __init__(self, spec: ModelSpec, options: Mapping[str, Any], device: torch.device, cache: Path | None) -> None:
        self._spec, self._options, self._device = replace(spec, classes=None), options, device  # its head is unused
        self._kind = KINDS[spec.modality]
        self._known: dict[bytes, Tensor] = {}
        self._shards_read: set[Path] = set()
        self._folder = None
        if cache is not None:
            settings = {**asdict(spec), "name": weights_identity(spec), "n_classes": None, **options}
            del settings["classes"], settings["revision"]  # the name already stands for the weights
            if spec.input_rules == 1:  # as such runs have always named their cache
                del settings["input_rules"]
            key = hashlib.sha256(repr((_CACHE_FORMAT, sorted(settings.items()))).encode()).hexdigest()
            self._folder = cache / f"{Path(spec.name).name}-{key[:16]}"

    def __call__(self, x: Any) -> Tensor:
        key = self._kind.key(x)
        if key not in self._known:  # an editor that cannot list its outcomes; these stay in memory
            self._compute({key: x})
        return self._known[key]

    def prime(self, inputs: Iterable[Any]) -> None:
        self._read_new_shards()
        missing = ((key, x) for x in inputs if (key := self._kind.key(x)) not in self._known)
        with tqdm(desc="Computing features", unit=" rows", disable=None, delay=1) as progress:
            while shard := dict(islice(missing, self._kind.rows_a_shard)):
                self._compute_shard(shard)
                progress.update(len(shard))

    def _compute_shard(self, inputs: dict[bytes, Any]) -> None:
        if self._folder is None:
            return self._compute(inputs)
        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):  # a second run waits, then finds the work done
            self._read_new_shards()
            if inputs := {key: x for key, x in inputs.items() if key not in self._known}:
                self._compute(inputs)
                path = self._folder / f"{uuid.uuid4().hex}.npz"
                with atomic(path) as file:
                    keys = np.frombuffer(b"".join(inputs), np.uint8).reshape(len(inputs), -1)
                    np.savez(file, keys=keys, features=torch.stack([self._known[key] for key in inputs]).numpy())
                self._shards_read.add(path)

    def _read_new_shards(self) -> None:
        for path in sorted(set(self._folder.glob("*.npz") if self._folder else ()) - self._shards_read):
            self._shards_read.add(path)
            try:
                with np.load(path, allow_pickle=False) as shard:
                    self._known.update(zip(map(bytes, shard["keys"]), torch.from_numpy(shard["features"]), strict=True))
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                log.warning("The cache file %s is damaged; its features are computed again. Delete it.", path)

    @cached_property
    def _encoder(self) -> Classifier:
        with torch.random.fork_rng(devices=[]):  # a cold cache and a warm one must give the same run
            return build_model(self._spec, self._options).to(self._device).eval()

    @torch.no_grad()
    def _compute(self, inputs: dict[bytes, Any]) -> None:
        preprocess, keys = self._encoder.preprocess, list(inputs)
        preprocess.prime(inputs.values())
        items = [preprocess(x) for x in inputs.values()]
        budget = self._kind.length_a_batch if self._device.type == "cpu" else 8 * self._kind.length_a_batch
        for positions in batches_by_length([len(item) for item in items], budget):
            batch = to_device(preprocess.collate([items[i] for i in positions]), self._device)
            with torch.autocast(self._device.type, enabled=False):
                features = self._encoder.pretrained_features(batch).float().cpu()
            self._known.update(zip([keys[i] for i in positions], features, strict=True))


class _Standardise(nn.Module):
    """Lets one learning rate suit every encoder's scale."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        deviation = features.std(dim=0, correction=0)
        self.register_buffer("mean", features.mean(dim=0))
        self.register_buffer("scale", deviation.clamp(min=0.1 * float(deviation.mean()) + 1e-8))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.scale


def linear_head(features: FrozenFeatures, train_features: Tensor, n_classes: int) -> Classifier:
    head = nn.Linear(train_features.shape[1], n_classes)
    nn.init.zeros_(head.weight)
    return Classifier(nn.Sequential(OrderedDict(standardise=_Standardise(train_features), head=head)), features)
