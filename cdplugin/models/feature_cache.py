"""An encoder's features: computed as fast as the device allows, and kept in memory and on disk."""

import hashlib
import io
import json
import logging
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from cdplugin.core.errors import UserError
from cdplugin.core.patches import import_onnxruntime
from cdplugin.data.kinds import InputKind
from cdplugin.data.writing import atomic
from cdplugin.models.arithmetic import Arithmetic
from cdplugin.models.classifier import Classifier
from cdplugin.models.preprocessing import to_device
from cdplugin.models.spec import ModelSpec

_ROWS_WORTH_AN_EXPORT = 128  # exporting ResNet-50 takes about as long as these save
_IMAGES_AT_ONCE = 64  # go through a GPU while later ones are decoded
_CACHE_FORMAT = 2
_WITHOUT_EFFECT = ("n_classes", "classes", "n_features", "revision", "folder", "setup_identity")
_N_LOCKS = 64
log = logging.getLogger(__name__)


class Encoder:
    """In single precision on a CPU, a convolutional network moves to ONNX Runtime once there is enough to do.

    That runtime folds batch norm into the convolutions and fuses their activations. Transformers gain nothing there.
    """

    def __init__(self, model: Classifier, kind: InputKind, device: torch.device, precision: str) -> None:
        if precision == "int8" and _is_convolutional(model):
            raise UserError("--precision int8 is for transformers, and this encoder is convolutional. Drop it.")
        self._preprocess = model.preprocess
        # Texts are sorted by length first. On a CPU, decoding and computing each fill every core, and take turns.
        self._n_at_once = _IMAGES_AT_ONCE if kind.is_in_files and device.type != "cpu" else None
        self._network, self._device = _Features(model).to(device).eval(), device
        self._arithmetic = Arithmetic(model, precision, device)
        self._budget = kind.length_a_batch if device.type == "cpu" else 16 * kind.length_a_batch
        self._may_export = device.type == "cpu" and precision == "fp32" and _is_convolutional(model)
        self._exported: Callable[[Tensor], np.ndarray] | None = None

    @torch.no_grad()
    def __call__(self, items: Iterable[Tensor]) -> list[np.ndarray]:
        """The features of each preprocessed input."""
        stream, rows = iter(items), list[np.ndarray]()
        while part := list(islice(stream, self._n_at_once)):
            if self._may_export and len(part) >= _ROWS_WORTH_AN_EXPORT:
                self._may_export, self._exported = False, _exported(self._network, self._preprocess.collate(part[:3]))
            # Edits that are made during training come alone. In torch they round alike in a cold run and a warm one.
            encode = self._exported if self._exported and len(part) > 1 else self._in_torch
            rows.extend(self._preprocess.in_batches(part, self._budget, encode))
        return rows

    def _in_torch(self, batch: Any) -> np.ndarray:
        with self._arithmetic.applied():
            return self._network(to_device(batch, self._device)).float().cpu().numpy()


class _Features(nn.Module):
    """A classifier that stops at its features."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Tensor:
        return self.model.pretrained_features(batch)


def _is_convolutional(model: nn.Module) -> bool:
    in_convolutions = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Conv2d))
    return 2 * in_convolutions > sum(parameter.numel() for parameter in model.parameters())


def _exported(network: nn.Module, trial: Tensor) -> Callable[[Tensor], np.ndarray] | None:
    """The network in ONNX Runtime, or None unless that gives the same features for the batch `trial`."""

    def run(batch: Tensor) -> np.ndarray:
        return session.run(None, {"x": batch.numpy()})[0]

    runtime, graph = import_onnxruntime(), io.BytesIO()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3  # errors alone
    try:
        with warnings.catch_warnings(action="ignore"):  # tracing is several times as quick as the newer exporter
            torch.onnx.export(network, (trial[:2],), graph, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)  # type: ignore[arg-type]
        session = runtime.InferenceSession(graph.getvalue(), options, providers=["CPUExecutionProvider"])
        expected = network(trial).numpy()
        np.testing.assert_allclose(run(trial), expected, atol=1e-4 * np.abs(expected).max())
    except Exception as error:  # the exporter and the runtime each have errors of their own
        log.info("ONNX Runtime cannot run this encoder (%s), so torch does.", type(error).__name__)
        return None
    return run


def cache_name(spec: ModelSpec, options: Mapping[str, object], precision: str) -> str:
    """The name of the folder for these weights, this preprocessing and this precision. `spec` is pinned."""
    settings = {**asdict(spec), "name": spec.identity or spec.name} | dict.fromkeys(_WITHOUT_EFFECT)
    own = {name: value for name, value in options.items() if name != "revision"}
    key = hashlib.sha256(json.dumps([_CACHE_FORMAT, settings, own], sort_keys=True, default=repr).encode()).hexdigest()
    return f"{Path(spec.name).name}-{precision}-{key[:16]}"


class FeatureCache:
    """`folder`, if there is one, holds immutable shards, so readers never meet a half-written one."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self.known: dict[bytes, np.ndarray] = {}
        self._shards_read: set[Path] = set()

    def matrix(self, keys: Sequence[bytes]) -> torch.Tensor:
        return torch.from_numpy(np.stack([self.known[key] for key in keys]))

    def add(self, keys: Sequence[bytes], features: np.ndarray) -> None:
        self.known.update(zip(keys, features, strict=True))
        if self._folder is not None:
            path = self._folder / f"{uuid.uuid4().hex}.npz"
            with atomic(path) as file:
                np.savez(file, keys=np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1), features=features)
            self._shards_read.add(path)

    def read_new_shards(self) -> None:
        for path in sorted(set(self._folder.glob("*.npz") if self._folder else ()) - self._shards_read):
            self._shards_read.add(path)
            try:
                with np.load(path, allow_pickle=False) as shard:
                    self.known.update(zip(map(bytes, shard["keys"]), shard["features"], strict=True))
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                log.warning("The cache file %s is damaged; its features are computed again. Delete it.", path)

    @contextmanager
    def claim(self, part: int, wait: bool) -> Iterator[bool]:
        """Whether this run may compute that part of the rows. Runs that start together share the parts out."""
        if self._folder is None:
            yield True
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._folder / f"lock{part % _N_LOCKS}")
        try:
            held = lock.acquire(blocking=wait)
        except Timeout:
            yield False
            return
        with held:
            self.read_new_shards()
            yield True
