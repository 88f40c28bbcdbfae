"""A linear head on features that are computed once and kept on disk."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cdplugin.core import registry
from cdplugin.core.reuse import reused
from cdplugin.data.images import DeferredImage
from cdplugin.data.kinds import KINDS
from cdplugin.data.stored_images import StoredImages
from cdplugin.models.base import Classifier, ModelSpec, Preprocess, TrainedSpec
from cdplugin.models.building import build_model, located, pinned
from cdplugin.models.encoder_checks import check_stored_examples, check_training_features
from cdplugin.models.feature_cache import Encoder, FeatureCache, cache_name


class FrozenFeatures(Preprocess):
    """Turns an input into an encoder's features. The encoder is loaded only if the cache lacks some."""

    runs_in_workers = False  # features are already in memory, and a worker could not run the encoder on a GPU

    def __init__(self, spec: ModelSpec, options: Mapping[str, Any], device: torch.device, cache: Path | None) -> None:
        self.is_identified = spec.identity is not None
        if not spec.is_frozen:  # the encoder of a run that fine-tunes it
            spec = replace(ModelSpec(**asdict(spec)), is_frozen=True, pooling=None)
        spec = pinned(replace(spec, classes=None), options)  # its head is unused
        self._spec, self._options, self._device = spec, options, device
        self._kind = KINDS[spec.modality]
        self._cache = FeatureCache(None)
        if cache is not None:
            folder = cache / cache_name(spec, options)
            self._cache = reused("features", folder, lambda: FeatureCache(folder))
            self._cache.read_new_shards()
        self._unlisted: dict[bytes, Tensor] = {}

    def __call__(self, x: Any) -> Tensor:
        key = self._kind.key(x)
        if key in self._cache.known:
            return torch.from_numpy(self._cache.known[key])
        if key not in self._unlisted:  # an editor that cannot list its outcomes; these last for one run
            self._unlisted[key] = torch.from_numpy(self._encoder([self._encoder.preprocess(x)])[0])
        return self._unlisted[key]

    def prime(self, inputs: Iterable[Any]) -> None:
        self.keys_of_inputs(inputs)

    def once(self, inputs: Sequence[Any]) -> list[Tensor]:
        return list(torch.from_numpy(self._encoder(self._encoder.preprocess.once(inputs))))

    def of_rows(self, rows: np.ndarray, get_input: Callable[[int], Any], images: StoredImages | None) -> Tensor:
        """The features of a dataset's rows, as a matrix. `images` are the files of its first rows."""
        is_stored, keys = rows < (len(images.paths) if images else 0), []
        if images:
            keys += self.keys_of_images(images, rows[is_stored].tolist())
        keys += self.keys_of_inputs(map(get_input, rows[~is_stored].tolist()))
        order = np.argsort(np.argsort(~is_stored, kind="stable"))
        return self._cache.matrix([keys[i] for i in order.tolist()])

    def keys_of_inputs(self, inputs: Iterable[Any]) -> list[bytes]:
        """Computes the features that are missing, a shard at a time."""
        keys: list[bytes] = []
        stream, size, passed_over = iter(inputs), self._kind.rows_a_shard, {}
        with _progress() as progress:
            while part := [(self._kind.key(x), x) for x in islice(stream, size)]:
                # Another run may be at work on this part. It can be kept for later, unless it holds pixels.
                is_large = self._kind.is_in_files and not all(isinstance(x, DeferredImage) for _, x in part)
                if not self._compute_inputs(part, len(keys) // size, wait=is_large):
                    passed_over[len(keys) // size] = part
                keys += [key for key, _ in part]
                progress.update(len(part))
        for number in list(passed_over):
            self._compute_inputs(passed_over.pop(number), number, wait=True)
        return keys

    def keys_of_images(self, images: StoredImages, rows: Sequence[int]) -> list[bytes]:
        """The same for files. One whose key and features are known is not opened."""
        keys = {row: key for row in rows if (key := images.known_key(row)) in self._cache.known and key}
        size = self._kind.rows_a_shard
        with _progress(total=len(rows), initial=len(keys)) as progress:
            for wait in (False, True):  # first the parts that no other run is at work on
                for start in range(0, len(rows), size):
                    if part := [row for row in rows[start : start + size] if row not in keys]:
                        with self._cache.claim(start // size, wait) as is_ours:
                            if is_ours:
                                keys.update(zip(part, self._compute_images(images, part), strict=True))
                                progress.update(len(part))
        images.save()
        return [keys[row] for row in rows]

    @cached_property
    def pretrained(self) -> Classifier:
        with torch.random.fork_rng(devices=[]):  # a cold cache and a warm one must give the same run
            return build_model(located(self._spec, self._options), self._options)  # its files may have changed since

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.pretrained, self._kind, self._device)

    def _missing(self, keyed: Iterable[tuple[bytes, Any]]) -> dict[bytes, Any]:
        return {key: x for key, x in keyed if key not in self._cache.known}

    def _compute_inputs(self, part: list[tuple[bytes, Any]], number: int, wait: bool) -> bool:
        """Whether the features of this part are now known."""
        if not self._missing(part):
            return True
        with self._cache.claim(number, wait) as is_ours:
            if is_ours and (inputs := self._missing(part)):
                preprocess = self._encoder.preprocess
                preprocess.prime(inputs.values())
                self._compute({key: preprocess(x) for key, x in inputs.items()})
            return is_ours

    def _compute_images(self, images: StoredImages, rows: list[int]) -> list[bytes]:
        preprocess = self._encoder.preprocess

        def prepared(row: int) -> tuple[bytes, Tensor | None]:
            key, image = images.load(row)
            return key, None if key in self._cache.known else preprocess(image)

        keyed = _on_every_core(prepared, rows)
        if items := self._missing(keyed):
            self._compute(items)
        return [key for key, _ in keyed]

    def _compute(self, items: dict[bytes, Tensor]) -> None:
        self._cache.add(list(items), self._encoder(list(items.values())))


_progress = partial(tqdm, desc="Computing features", unit=" rows", disable=None, delay=1)


def _on_every_core(function: Callable[[int], Any], rows: list[int]) -> list[Any]:
    # Reading an image changes the warning filters for a moment, and threads would not put them back in order.
    with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, rows))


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
    model = _with_head(features, train_features, n_classes)
    if not features.is_identified:
        model.network.standardise.register_load_state_dict_pre_hook(check_training_features)
    return model


def _with_head(features: FrozenFeatures, train_features: Tensor, n_classes: int) -> Classifier:
    head = nn.Linear(train_features.shape[1], n_classes)
    nn.init.zeros_(head.weight)
    return Classifier(nn.Sequential(OrderedDict(standardise=_Standardise(train_features), head=head)), features)


def model_to_restore(
    spec: ModelSpec,
    options: Mapping[str, Any],
    is_frozen: bool,
    weights: Mapping[str, Tensor],
    device: torch.device,
    run_folder: Path | None = None,
) -> Classifier:
    """The model of a finished run, which its `weights` fit."""
    spec = located(replace(spec, is_frozen=True) if is_frozen else TrainedSpec(**asdict(spec)), options, run_folder)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which are all replaced
        if not is_frozen:
            untrained = {} if spec.name in registry.models else {"pretrained": False}
            return build_model(spec, {**options, **untrained})
        features = FrozenFeatures(spec, options, device, cache=None)
        model = _with_head(features, torch.zeros_like(weights["head.weight"]), spec.n_classes)
    if run_folder and not features.is_identified:
        model.load_state_dict(weights)
        check_stored_examples(model, spec, run_folder)
    return model
