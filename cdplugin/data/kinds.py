"""The kinds of input. All that depends on whether a row holds a text, a pair, an image or numbers is here."""

import base64
import hashlib
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import regex
from PIL import Image
from scipy import sparse

from cdplugin.core.errors import UserError
from cdplugin.core.options import Modality
from cdplugin.data.images import image_key, load_image, upright_rgb
from cdplugin.data.words import PROBE_PATTERN

TEXT_DEFAULTS = {"transform": "bert", "model": "distilbert-base-uncased"}
_LONGEST_PREVIEW, _NUMBERS_A_PREVIEW = 2000, 40


def unit_scaled(features: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Standardised on the rows at `train`. A column that hardly varies is not blown up."""
    features = features.astype(np.float32)
    deviation = features[train].std(axis=0)
    scale = np.maximum(deviation, 0.1 * deviation.mean() + 1e-8) * features.shape[1] ** 0.5
    return (features - features[train].mean(axis=0)) / scale


class InputKind(ABC):
    """An input is what a model's preprocessing takes. A cell is what stands for it in a dataset."""

    name: Modality
    option: str  # the option of `table` that names its columns
    own_flags: tuple[str, ...] = ()  # the flags that do nothing for any other kind
    transform_prefixes: tuple[str, ...] = ()  # how the values of --transform that fit it begin
    defaults: Mapping[str, object]  # the model and transform for a user's own table
    recipe: Mapping[str, object] = {}  # the flags that fine-tune a pretrained model
    is_in_files = False  # whether a cell names a file, so that the input is large and is read when it is needed
    has_random_transforms = False
    coarse_name: str  # what its `coarse_features` are
    rows_a_shard = 4096  # of frozen features, which are saved shard by shard
    length_a_batch: int  # for a frozen encoder on a CPU: the most that its inputs' first dimensions may add up to

    @abstractmethod
    def holds(self, x: object) -> bool:
        """Whether `x` is an input of this kind."""

    @abstractmethod
    def key(self, x: Any) -> bytes:
        """Sixteen bytes that identify its content. Fingerprints and feature caches store them."""

    @abstractmethod
    def preview(self, x: Any) -> dict[str, str]:
        """What a page shows of it, ready for JSON."""

    @abstractmethod
    def coarse_features(self, inputs: Iterable[Any]) -> Any:
        """A sparse matrix that is quick to compute and needs no pretrained model."""

    def scaled_features(self, inputs: Iterable[Any], train: np.ndarray) -> Any:
        """The same with rows of a length of about 1, on the scale of the inputs at the positions `train`."""
        return unit_scaled(self.coarse_features(inputs).toarray(), train)

    def load(self, cell: Any) -> Any:
        """The input that a cell stands for."""
        return cell

    @abstractmethod
    def lookup_key(self, cell_or_input: Any) -> str:
        """What a table of rewrites files an input under. It is the same for a cell and for its loaded input."""


def text_key(text: str) -> str:
    return " ".join(text.split())


class TextKind(InputKind):
    """A cell is the text itself."""

    name: Modality = "text"
    option = "text"
    own_flags = ("max_token_length",)
    transform_prefixes = ("bert",)
    defaults = {**TEXT_DEFAULTS, "max_token_length": None}
    # The prior-correction paper's, with the schedule and clipping that WILDS gives DistilBERT.
    recipe = {
        "optimizer": "AdamW",
        "lr": 1e-5,
        "weight_decay": 0.01,
        "max_grad_norm": 1.0,
        "scheduler": "linear_schedule_with_warmup",
        "batch_size": 16,
        "n_epochs": 5,
    }
    coarse_name = "words"
    length_a_batch = 2048  # tokens

    def holds(self, x: object) -> bool:
        return isinstance(x, str)

    def key(self, x: str) -> bytes:
        return hashlib.blake2b(x.encode(errors="replace"), digest_size=16).digest()

    def preview(self, x: str) -> dict[str, str]:
        return {"text": x[:_LONGEST_PREVIEW]}

    def coarse_features(self, inputs: Iterable[str]) -> Any:
        """Which words and marks each text has."""
        from sklearn.feature_extraction.text import CountVectorizer

        split = regex.compile(PROBE_PATTERN).findall
        words = CountVectorizer(binary=True, tokenizer=split, token_pattern=None, max_features=50_000, dtype=float)
        return words.fit_transform(inputs)

    def scaled_features(self, inputs: Iterable[str], train: np.ndarray) -> Any:
        from sklearn.feature_extraction.text import TfidfTransformer

        words = self.coarse_features(inputs)
        return TfidfTransformer().fit(words[train]).transform(words).astype(np.float32)

    def lookup_key(self, cell_or_input: str) -> str:
        return text_key(cell_or_input)


class TextPairKind(TextKind):
    """A cell is the tuple of the two texts. They train as single texts do."""

    name = "text_pair"

    def holds(self, x: object) -> bool:
        return isinstance(x, tuple) and len(x) == 2 and all(isinstance(text, str) for text in x)

    def key(self, x: Any) -> bytes:
        return TEXT.key(json.dumps(x))

    def preview(self, x: Any) -> dict[str, str]:
        return {"text": " ‖ ".join(TEXT.preview(text)["text"] for text in x)}

    def coarse_features(self, inputs: Iterable[Any]) -> Any:
        return sparse.hstack([TEXT.coarse_features(side) for side in zip(*inputs, strict=True)], format="csr")

    def lookup_key(self, cell_or_input: Any) -> str:
        return "\n".join(map(TEXT.lookup_key, cell_or_input))


class ImageKind(InputKind):
    """A cell is the path of an image, or the bytes of one that its table holds."""

    name = "image"
    option = "image"
    own_flags = ("target_resolution", "resize_scale", "additional_train_transform")
    transform_prefixes = ("image", "poverty", "rxrx1")  # the last two are a checkout's
    defaults = {"transform": "image_base", "model": "timm/resnet18.a1_in1k"}
    recipe = {
        "optimizer": "AdamW",
        "lr": 1e-4,
        "weight_decay": 0.01,
        "max_grad_norm": 0.0,
        "scheduler": "linear_schedule_with_warmup",
        "batch_size": 32,
        "n_epochs": 10,
    }
    is_in_files = True
    has_random_transforms = True
    coarse_name = "coarse pixels"
    rows_a_shard = 256
    length_a_batch = 48  # channels, which makes 16 images

    def holds(self, x: object) -> bool:
        return isinstance(x, Image.Image)

    def key(self, x: Image.Image) -> bytes:
        return image_key(x)

    def preview(self, x: Image.Image) -> dict[str, str]:
        thumbnail, buffer = x.convert("RGB"), io.BytesIO()
        thumbnail.thumbnail((96, 96))
        thumbnail.save(buffer, "PNG")
        return {"png": base64.b64encode(buffer.getvalue()).decode()}

    def coarse_features(self, inputs: Iterable[Image.Image]) -> Any:
        """Centred pixels, at eight a side."""
        pixels = np.array([np.asarray(x.convert("RGB").resize((8, 8))).ravel() for x in inputs]) / 255
        return sparse.csr_matrix(pixels - pixels.mean(axis=0))

    def cell_of(self, given: Any, folder: Path) -> str | bytes:
        """From a path that starts in `folder`, or from an image as Hugging Face, PIL or NumPy holds it."""
        if isinstance(given, dict) and (given.get("bytes") or given.get("path")):
            given = given.get("bytes") or given["path"]
        if isinstance(given, str):
            return str(folder / given.replace("\\", "/"))
        if isinstance(given, bytes):
            return given
        if hasattr(given, "read"):
            return given.read()
        if isinstance(given, np.ndarray) and given.dtype == np.uint8 and given.shape[2:] in ((), (3,), (4,)):
            given = Image.fromarray(given) if given.ndim > 1 else given
        if not isinstance(given, Image.Image):
            raise UserError(f"An image must be a path, bytes, a PIL image or uint8 pixels, not {type(given).__name__}.")
        buffer = io.BytesIO()
        upright_rgb(given).save(buffer, "PNG", compress_level=1)
        return buffer.getvalue()

    def load(self, cell: str | bytes) -> Image.Image:
        image = load_image(cell)
        image.info["path"] = self.lookup_key(cell)
        return image

    def lookup_key(self, cell_or_input: str | bytes | Image.Image) -> str:
        if isinstance(cell_or_input, bytes):
            return hashlib.blake2b(cell_or_input, digest_size=16).hexdigest()
        return cell_or_input if isinstance(cell_or_input, str) else cell_or_input.info["path"]


class FeaturesKind(InputKind):
    """An input is an array of one dimension, and a cell is a row of a matrix in single precision, or its bytes."""

    name = "features"
    option = "features"
    defaults = {"model": "linear"}
    coarse_name = "the features"
    length_a_batch = 2**20  # numbers

    def holds(self, x: object) -> bool:
        return isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind in "fiub"

    def key(self, x: np.ndarray) -> bytes:
        return hashlib.blake2b(x.astype(np.float32).tobytes(), digest_size=16).digest()

    def preview(self, x: np.ndarray) -> dict[str, str]:
        shown = " ".join(f"{number:.3g}" for number in x[:_NUMBERS_A_PREVIEW].tolist())
        return {"text": shown if len(x) <= _NUMBERS_A_PREVIEW else f"{shown} …"}

    def coarse_features(self, inputs: Iterable[np.ndarray]) -> Any:
        return sparse.csr_matrix(np.array(list(inputs), float))

    def scaled_features(self, inputs: Iterable[np.ndarray], train: np.ndarray) -> Any:
        return unit_scaled(np.array(list(inputs)), train)

    def keys(self, matrix: np.ndarray) -> Iterator[bytes]:
        """The `key` of each row."""
        content, size = np.ascontiguousarray(matrix, np.float32).ravel().view(np.uint8).data, 4 * matrix.shape[1]
        blank = hashlib.blake2b(digest_size=16)  # copying one is quicker than making one
        for start in range(0, len(content), size):
            (digest := blank.copy()).update(content[start : start + size])
            yield digest.digest()

    def load(self, cell: np.ndarray | bytes) -> np.ndarray:
        return (np.frombuffer(cell, np.float32) if isinstance(cell, bytes) else cell).copy()

    def lookup_key(self, cell_or_input: bytes | np.ndarray) -> str:
        return self.key(self.load(cell_or_input) if isinstance(cell_or_input, bytes) else cell_or_input).hex()


TEXT, TEXT_PAIR, IMAGE, FEATURES = TextKind(), TextPairKind(), ImageKind(), FeaturesKind()
KINDS: Mapping[str, InputKind] = {kind.name: kind for kind in (TEXT, TEXT_PAIR, IMAGE, FEATURES)}


def find_kind(x: object) -> InputKind | None:
    """None for what only a checkout's own datasets hold, such as graphs."""
    return next((kind for kind in KINDS.values() if kind.holds(x)), None)


def kind_of(x: object) -> InputKind:
    kind = find_kind(x)
    if kind is None:
        raise UserError(
            "Inputs must be texts or PIL images, tuples of two texts, or NumPy vectors, "
            f"but this dataset holds a {type(x).__name__}."
        )
    return kind


def kind_for_transform(transform: str | None) -> InputKind:
    """A dataset's default --transform tells its kind before it is loaded. Without one, it is taken for text."""
    return next((kind for kind in KINDS.values() if str(transform).startswith(kind.transform_prefixes)), TEXT)
