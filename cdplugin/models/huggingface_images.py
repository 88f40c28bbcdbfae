"""Hugging Face networks that read images, at the size and on the scale that their processors give."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from cdplugin.models.base import Classifier
from cdplugin.models.pixels import size_refusal, with_pixels
from cdplugin.models.spec import POOLED, ModelSpec
from cdplugin.models.tokens import Preprocess


class ImageClassifier(Classifier):
    """Gives the network its pixels in the order of colours that it was trained on."""

    def __init__(self, network: Any, preprocess: Any, reads_blue_first: bool = False) -> None:
        super().__init__(network, preprocess)
        config = (network.encoder if network.config.model_type == POOLED else network).config
        self.reads_blue_first, self.is_naflex = reads_blue_first, config.model_type.startswith("siglip2")
        self._vision_config = getattr(config, "vision_config", config)

    def forward(self, batch: Tensor) -> Tensor:
        if self.is_naflex:
            return self.network(**_patches(batch, self._vision_config.patch_size)).logits
        return self.network(pixel_values=batch.flip(1) if self.reads_blue_first else batch).logits


def _patches(batch: Tensor, side: int) -> dict[str, Tensor]:
    """NaFlex takes an image as a row of patches, with their layout."""
    if batch.dim() == 3:  # from its own processor
        patches, shapes = batch[:, 1:], batch[:, 0, :2].long()
    else:
        n_rows, n_columns = batch.shape[2] // side, batch.shape[3] // side
        blocks = batch.reshape(-1, 3, n_rows, side, n_columns, side)
        patches = blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        shapes = torch.tensor([[n_rows, n_columns]], device=batch.device).expand(len(batch), 2)
    mask = torch.arange(patches.shape[1], device=batch.device) < shapes.prod(dim=1, keepdim=True)
    return {"pixel_values": patches, "pixel_attention_mask": mask.int(), "spatial_shapes": shapes}


class OwnProcessor(Preprocess):
    """A checkpoint's image processor, which resizes and crops as it does in a `transformers.pipeline`."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, x: Image.Image) -> Tensor:
        prepared = self._processor(images=x, return_tensors="pt")
        pixels = prepared["pixel_values"][0]
        if "spatial_shapes" not in prepared:
            return pixels
        return torch.cat([F.pad(prepared["spatial_shapes"], (0, pixels.shape[1] - 2)), pixels])  # NaFlex's layout first


def with_processors_pixels(spec: ModelSpec, config: Any, processor: Any, build: Callable[[], Any]) -> ModelSpec:
    """`build` gives the network, whose weights do not matter."""
    if spec.image_size_from == "config":
        return with_pixels(spec, (getattr(config, "image_size", 224),) * 2, processor.image_mean, processor.image_std)
    if hasattr(processor, "max_num_patches"):  # NaFlex, whose patches make up a square here
        side = processor.patch_size * isqrt(processor.max_num_patches)
        return with_pixels(spec, (side, side), processor.image_mean, processor.image_std)
    stated = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    stated = (stated, stated) if isinstance(stated, int) else tuple(stated)
    # Processors state their steps in many ways, so see what this one makes of a black and a white image.
    probes = [Image.new("RGB", stated[::-1], color) for color in ("black", "white")]
    black, white = processor(images=probes, return_tensors="pt")["pixel_values"].double()
    height, width = size = tuple(black.shape[-2:])
    black, white = black[:, height // 2, width // 2], white[:, height // 2, width // 2]
    std = 1 / (white - black)
    if size != stated and _needs(stated, size, build):  # saved with another model's processor
        size = stated
    blue_first = bool(getattr(processor, "do_flip_channel_order", False))
    return with_pixels(spec, size, (-black * std).tolist(), std.tolist(), blue_first)


def _needs(size: tuple[int, ...], other: tuple[int, ...], build: Callable[[], Any]) -> bool:
    """Whether the network reads images of that size, but not of the other."""
    with torch.device("meta"):
        network = build()
    blanks = [torch.empty(3, *shape, device="meta") for shape in (other, size)]
    refusals = [size_refusal(ImageClassifier(network, lambda _, blank=blank: blank)) for blank in blanks]
    return refusals[0] is not None and refusals[1] is None
