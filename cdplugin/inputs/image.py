"""Images, as PIL images."""

import base64
import hashlib
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cdplugin.core.errors import UserError
from cdplugin.files.images import load_image, upright_rgb
from cdplugin.inputs.base import InputKind


class ImageKind(InputKind):
    """A cell is the path of an image, from the table's folder."""

    name = "image"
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
    rows_a_shard = 256
    length_a_batch = 48  # channels, which makes 16 images

    def holds(self, x: object) -> bool:
        return isinstance(x, Image.Image)

    def key(self, x: Image.Image) -> bytes:
        return hashlib.blake2b(f"{x.mode}{x.size}".encode() + x.tobytes(), digest_size=16).digest()

    def preview(self, x: Image.Image) -> dict[str, str]:
        thumbnail, buffer = x.convert("RGB"), io.BytesIO()
        thumbnail.thumbnail((96, 96))
        thumbnail.save(buffer, "PNG")
        return {"png": base64.b64encode(buffer.getvalue()).decode()}

    def from_user(self, given: Any) -> Image.Image:
        if isinstance(given, Image.Image):
            return upright_rgb(given)
        if not isinstance(given, str | bytes | os.PathLike) and not hasattr(given, "read"):
            raise UserError(f"This run reads PIL images or their paths, not {type(given).__name__}.")
        return load_image(given)

    def coarse_features(self, inputs: Iterable[Image.Image]) -> Any:
        """Centred pixels, at eight a side."""
        from scipy import sparse

        pixels = np.array([np.asarray(x.convert("RGB").resize((8, 8))).ravel() for x in inputs]) / 255
        return sparse.csr_matrix(pixels - pixels.mean(axis=0))

    def located(self, cell: str, table: Path) -> str:
        return str(table.parent / cell.replace("\\", "/"))

    def load(self, cell: str) -> Image.Image:
        image = load_image(cell)
        image.info["path"] = cell  # for lookup_key
        return image

    def lookup_key(self, cell_or_input: str | Image.Image) -> str:
        return cell_or_input if isinstance(cell_or_input, str) else cell_or_input.info["path"]


IMAGE = ImageKind()
