"""Images, as PIL images."""

import base64
import hashlib
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdplugin.core.errors import UserError
from cdplugin.files.images import load_image, upright_rgb
from cdplugin.inputs.base import InputKind
from cdplugin.inputs.deferred_image import DeferredImage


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
        if isinstance(x, DeferredImage) and x.unread_key:
            return x.unread_key
        return hashlib.blake2b(f"{x.mode}{x.size}".encode() + x.tobytes(), digest_size=16).digest()

    def preview(self, x: Image.Image) -> dict[str, str]:
        thumbnail, buffer = x.convert("RGB"), io.BytesIO()
        thumbnail.thumbnail((96, 96))
        thumbnail.save(buffer, "PNG")
        return {"png": base64.b64encode(buffer.getvalue()).decode()}

    def coarse_features(self, inputs: Iterable[Image.Image]) -> Any:
        """Centred pixels, at eight a side."""
        from scipy import sparse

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


IMAGE = ImageKind()
