"""A linear head on features that are computed once and kept on disk."""

import hashlib
import os
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cdplugin.core import registry
from cdplugin.core.errors import UserError
from cdplugin.core.global_state import reused
from cdplugin.core.user_code import bare_name, code_digest
from cdplugin.data.images import DeferredImage, StoredImages
from cdplugin.data.kinds import IMAGE, KINDS, InputKind
from cdplugin.data.stored import FLIPPED_PAIRS, MISTAKES, PREDICTIONS, RESULTS, read_versioned_json
from cdplugin.models.building import ModelOptions, build_model, located, pinned
from cdplugin.models.classifier import Classifier
from cdplugin.models.feature_cache import Encoder, FeatureCache, cache_name
from cdplugin.models.preprocessing import Preprocess
from cdplugin.models.spec import ModelSpec, TrainedSpec

PROBE_ENCODER = "facebook/dinov2-small"  # for a probe on images, where no model is named
_Keyed = list[tuple[Any, Any]]  # inputs or their row numbers, each after its key. An unread file's key may be None.
_Ready = Iterator[tuple[bytes, Tensor]]  # they may still be in the making
_Preprocessed = Callable[[_Keyed], AbstractContextManager[_Ready]]
_ROUNDING = 0.02  # of a standardised feature or of a logit, with room for another device and for bf16
_CUT_AT = 2000  # characters of a stored example
_REFUSAL = "The encoder is not the one that this run began with: it gives other {}. Restore its files, or train again."


class FrozenFeatures(Preprocess):
    """Turns an input into an encoder's features. The encoder is loaded only if the cache lacks some."""

    runs_in_workers = False  # features are already in memory, and a worker could not run the encoder on a GPU

    def __init__(
        self, spec: ModelSpec, options: ModelOptions, device: torch.device, cache: Path | None, precision: str = "fp32"
    ) -> None:
        self.is_identified = spec.identity is not None
        if not spec.is_frozen:  # the encoder of a run that fine-tunes it
            spec = replace(ModelSpec(**asdict(spec)), is_frozen=True, pooling=None)
        spec = pinned(replace(spec, classes=None), options)  # its head is unused
        self._spec, self._options, self._device, self._precision = spec, options, device, precision
        self._kind = KINDS[spec.modality]
        self._cache = FeatureCache(None)
        if cache is not None:
            known_as = replace(spec, name=self._content()) if spec.name in registry.models else spec
            folder = cache / cache_name(known_as, options, precision)
            self._cache = reused("features", folder, lambda: FeatureCache(folder))
            self._cache.read_new_shards()
        self._unlisted: dict[bytes, Tensor] = {}

    def __call__(self, x: Any) -> Tensor:
        key = self._kind.key(x)
        if key in self._cache.known:
            return torch.from_numpy(self._cache.known[key])
        if key not in self._unlisted:  # an editor that cannot list its outcomes; these last for one run
            (self._unlisted[key],) = self.once([x])
        return self._unlisted[key]

    def prime(self, inputs: Iterable[Any]) -> None:
        self._keys_of_inputs(inputs)

    def once(self, inputs: Sequence[Any]) -> list[Tensor]:
        return list(map(torch.from_numpy, self._encoder(self.pretrained.preprocess.once(inputs))))

    def of_rows(self, rows: np.ndarray, get_input: Callable[[int], Any], images: StoredImages | None) -> Tensor:
        """The features of a dataset's rows, as a matrix. `images` are the files of its first rows."""
        is_stored = rows < (len(images.paths) if images else 0)
        keys = self._keys_of_files(images, rows[is_stored].tolist()) if images else []
        keys += self._keys_of_inputs(map(get_input, rows[~is_stored].tolist()))
        order = np.argsort(np.argsort(~is_stored, kind="stable"))
        return self._cache.matrix([keys[i] for i in order.tolist()])

    @cached_property
    def pretrained(self) -> Classifier:
        with torch.random.fork_rng(devices=[]):  # a cold cache and a warm one must give the same run
            return build_model(located(self._spec, self._options), self._options)  # its files may have changed since

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.pretrained, self._kind, self._device, self._precision)

    def _content(self) -> str:
        """A user's encoder keeps its name when its code or weights change. Its head is unused, and may be random."""
        head = f"{self.pretrained.find_head()}."
        weights = {name: one for name, one in self.pretrained.state_dict().items() if not name.startswith(head)}
        digest = hashlib.sha256(str(code_digest(registry.models.files_of(self._spec.name))).encode())
        for tensor in weights.values():
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return f"{bare_name(self._spec.name)}-{digest.hexdigest()[:16]}"

    def _keys_of_inputs(self, inputs: Iterable[Any]) -> list[bytes]:
        @contextmanager
        def preprocessed(part: _Keyed) -> Iterator[_Ready]:
            keys, raw = zip(*part, strict=True)
            yield zip(keys, self.pretrained.preprocess.once(raw), strict=True)

        return self._keys_of(((self._kind.key(x), x) for x in inputs), preprocessed)

    def _keys_of_files(self, images: StoredImages, rows: list[int]) -> list[bytes]:
        """A file whose key and features are known is not opened."""

        @contextmanager
        def preprocessed(part: _Keyed) -> Iterator[_Ready]:
            preprocess = self.pretrained.preprocess

            def one(row: int) -> tuple[bytes, Tensor]:
                key, image = images.load(row)
                return key, preprocess(image)

            # Reading an image changes the warning filters for a moment, and threads would not put them back in order.
            with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
                yield pool.map(one, [row for _, row in part])

        keys = self._keys_of(((images.known_key(row), row) for row in rows), preprocessed, len(rows))
        images.save()
        return keys

    def _keys_of(
        self, keyed: Iterator[tuple[Any, Any]], preprocessed: _Preprocessed, total: int | None = None
    ) -> list[bytes]:
        """Computes the features that are missing, a shard at a time. One that another run is at work on comes last."""
        keys: dict[int, list[bytes]] = {}
        passed_over: dict[int, _Keyed] = {}
        with tqdm(desc="Computing features", total=total, unit=" rows", disable=None, delay=1) as progress:
            for number, part in enumerate(iter(lambda: list(islice(keyed, self._kind.rows_a_shard)), [])):
                holds_pixels = self._kind.is_in_files and not all(isinstance(x, int | DeferredImage) for _, x in part)
                keys[number] = self._compute(part, number, preprocessed, wait=holds_pixels)  # too large to keep
                if not keys[number]:
                    passed_over[number] = part
                progress.update(len(part))
        keys |= {number: self._compute(part, number, preprocessed, wait=True) for number, part in passed_over.items()}
        return [key for part in keys.values() for key in part]

    def _compute(self, part: _Keyed, number: int, preprocessed: _Preprocessed, wait: bool) -> list[bytes]:
        """The keys of one part, whose features are then known. There are none if another run has claimed it."""
        keys, known = [key for key, _ in part], self._cache.known
        if all(key in known for key in keys):
            return keys
        with self._cache.claim(number, wait) as is_ours:
            if not is_ours:
                return []
            if missing := [i for i, key in enumerate(keys) if key not in known]:
                with preprocessed([part[i] for i in missing]) as ready:
                    for i, key in zip(missing, self._add(ready), strict=True):
                        keys[i] = key
        return keys

    def _add(self, ready: _Ready) -> list[bytes]:
        """Their keys. A file's key comes with its pixels, so only now does a copy of another show."""
        keys, new = list[bytes](), dict[bytes, None]()

        def distinct() -> Iterator[Tensor]:
            for key, item in ready:
                keys.append(key)
                if key not in self._cache.known and key not in new:
                    new[key] = None
                    yield item

        if features := self._encoder(distinct()):
            self._cache.add(list(new), np.stack(features))
        return keys


def default_features(name: str, kind: InputKind, device: torch.device, cache: Path | None) -> FrozenFeatures:
    """As a run on a table computes them when it is given no other flag, so that the two share a cache."""
    return FrozenFeatures(ModelSpec(name, 2, kind.name, transform=str(kind.defaults["transform"])), {}, device, cache)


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

    def check_saved(self, saved: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        """A hook for when a run's weights are loaded, which hold the mean of its training features."""
        then, now = saved.get(f"{prefix}mean", self.mean).cpu(), self.mean.cpu()  # a refitted head comes without
        if then.shape != now.shape or ((then - now) / self.scale.cpu()).abs().mean() > _ROUNDING:
            raise UserError(_REFUSAL.format("features"))


def linear_head(features: FrozenFeatures, train_features: Tensor, n_classes: int) -> Classifier:
    """An encoder without a digest, such as a plugin's, must still give the numbers that the run stored."""
    model = _with_head(features, train_features, n_classes)
    if not features.is_identified:
        model.network.standardise.register_load_state_dict_pre_hook(_Standardise.check_saved)
    return model


def _with_head(features: FrozenFeatures, train_features: Tensor, n_classes: int) -> Classifier:
    head = nn.Linear(train_features.shape[1], n_classes)
    nn.init.zeros_(head.weight)
    return Classifier(nn.Sequential(OrderedDict(standardise=_Standardise(train_features), head=head)), features)


def restored_model(
    spec: ModelSpec, options: ModelOptions, weights: Mapping[str, Tensor], device: torch.device, run_folder: Path
) -> Classifier:
    """The model of a finished run, which its `weights` fit."""
    spec = located(spec if spec.is_frozen else TrainedSpec(**asdict(spec)), options, run_folder)
    with torch.random.fork_rng(devices=[]):  # building draws weights, which are all replaced
        if not spec.is_frozen:
            return build_model(spec, options if spec.name in registry.models else {**options, "pretrained": False})
        features = FrozenFeatures(spec, options, device, cache=None)
        model = _with_head(features, torch.zeros_like(weights["head.weight"]), spec.n_classes)
    if not features.is_identified:
        model.load_state_dict(weights)
        _check_stored_examples(model, spec, run_folder)
    return model


@torch.no_grad()
def _check_stored_examples(model: Classifier, spec: ModelSpec, run_folder: Path) -> None:
    """The mistakes and flipped pairs that a report shows were stored with the model's confidence."""

    def stored(name: str, key: str) -> list[dict[str, Any]]:
        file = run_folder / PREDICTIONS / name
        return read_versioned_json(file)[key] if file.is_file() else []

    examples = stored(MISTAKES, "mistakes")
    examples += [pair[side] for pair in stored(FLIPPED_PAIRS, "pairs") for side in ("original", "edited")]
    known = [(x, example["confidence"]) for example in examples if (x := _input_of(example, spec, run_folder))]
    if not known:
        return
    features = torch.stack(model.preprocess.once([x for x, _ in known]))
    if features.shape[1] != model.last_layer().in_features:
        raise UserError(_REFUSAL.format("features"))
    confidences = model(features).double().softmax(dim=1).amax(dim=1), torch.tensor([p for _, p in known]).double()
    now, then = (p.logit(eps=1e-4) for p in confidences)  # near certainty, a probability has few digits left
    if ((now - then).abs() / (1 + then.abs())).mean() > _ROUNDING:
        raise UserError(_REFUSAL.format("predictions"))


def _input_of(example: dict[str, Any], spec: ModelSpec, run_folder: Path) -> Any:
    """None unless it was stored whole, or is a file that has not been written since."""
    if spec.modality == "image":
        file, stored_at = example.get("file", ""), os.path.getmtime(run_folder / RESULTS)
        return IMAGE.load(file) if os.path.isfile(file) and os.path.getmtime(file) < stored_at else None
    text, is_pair = example.get("text", ""), spec.modality == "text_pair"
    sides = tuple(text.split(" ‖ ")) if is_pair else (text,)
    if len(sides) != 1 + is_pair or not 0 < max(map(len, sides)) < _CUT_AT:
        return None
    return sides if is_pair else text
