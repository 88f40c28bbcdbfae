"""Images as tensors, by the same steps as WILDS's transforms of the same names."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cdplugin.core.errors import UserError, first_line
from cdplugin.models.classifier import Classifier
from cdplugin.models.preprocessing import Preprocess
from cdplugin.models.spec import ModelSpec

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Scale = Sequence[float] | None  # for each colour


def with_pixels(spec: ModelSpec, size: Sequence[int], mean: Scale, std: Scale, blue_first: bool = False) -> ModelSpec:
    """`spec`, with how an encoder takes its images wherever it leaves that open."""
    mean, std = mean or IMAGENET_MEAN, std or IMAGENET_STD
    return spec.filled(pooling="plain", image_size=size, mean=mean, std=std, blue_first=blue_first)


class ConvolutionalClassifier(Classifier):
    """Runs in the channels-last layout, in which convolutions need no reordering."""

    def forward(self, batch: Tensor) -> Tensor:
        return self.network(batch.contiguous(memory_format=torch.channels_last))


class ImagePreprocess(Preprocess):
    """Resizes, crops and normalises. For training it may also flip and crop at random."""

    def __init__(self, spec: ModelSpec, default_resolution: Sequence[int] = ()) -> None:
        spec.require("image")
        self.resolution = tuple(spec.target_resolution or spec.image_size or default_resolution)
        self.mean, self.std = mean, std = spec.mean or IMAGENET_MEAN, spec.std or IMAGENET_STD
        self.resize_scale = spec.resize_scale
        original = spec.original_resolution
        self.steps: list[tuple[str, tuple[int, ...]]] = []  # "resize" or "center_crop", to a height and a width
        if spec.transform in ("image_resize", "image_resize_and_center_crop"):
            if spec.resize_scale is None:
                raise UserError(f"--transform {spec.transform} needs --resize_scale.")
            self.resize_scale = fitted_scale(spec, self.resolution)
            self.steps.append(("resize", tuple(int(side * self.resize_scale) for side in original or self.resolution)))
            if spec.transform == "image_resize_and_center_crop":
                self.steps.append(("center_crop", self.resolution))
        else:
            if original and min(original) != max(original):
                self.steps.append(("center_crop", (min(original), min(original))))
            self.steps.append(("resize", self.resolution))
        self._plain = pipeline_of(self.steps, mean, std)
        self._training = pipeline_of(self.steps, mean, std, self.resolution if spec.weak_augmentation else None)

    def __call__(self, x: Image.Image) -> Tensor:
        return self._plain(x)

    def for_training(self, x: Image.Image) -> Tensor:
        return self._training(x)


def pipeline_of(
    steps: Sequence[tuple[str, Sequence[int]]],
    mean: Sequence[float],
    std: Sequence[float],
    random_crop: Sequence[int] | None = None,
) -> Callable[[Image.Image], Tensor]:
    """From an `ImagePreprocess`'s `steps`. A random crop comes with a random flip."""
    from torchvision import transforms  # slow to import, and no text model needs it

    fixed = [
        partial(_resized, size=(width, height)) if name == "resize" else transforms.CenterCrop((height, width))
        for name, (height, width) in steps
    ]
    weak = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(random_crop)] if random_crop else []
    finish = partial(_normalised, mean=np.array(mean, np.float32), std=np.array(std, np.float32))
    return transforms.Compose([*fixed, *weak, finish])


def fitted_scale(spec: ModelSpec, resolution: Sequence[int]) -> float:
    """The --resize_scale under which the crop keeps its share of the image, and never reaches beyond it.

    The flag is relative to the dataset's own resolution, which need not be the model's.
    """
    assert spec.resize_scale is not None
    if spec.pads_crop or spec.transform != "image_resize_and_center_crop":
        return spec.resize_scale
    sides = list(zip(spec.original_resolution or resolution, resolution, strict=True))
    fits = all(int(side * spec.resize_scale) >= wanted for side, wanted in sides)
    if fits and spec.target_resolution:  # both were asked for, and mean what they do in WILDS
        return spec.resize_scale
    growth = max(wanted / side for side, wanted in sides)
    least = max((wanted + 0.5) / side for side, wanted in sides)
    return max(spec.resize_scale * growth, least)


@torch.no_grad()
def size_refusal(model: Classifier) -> str | None:
    """What the network says against images as its preprocessing gives them, if anything."""
    was_training = model.training
    try:
        model.eval()(model.preprocess(Image.new("RGB", (8, 8)))[None])
    except (ValueError, RuntimeError, AssertionError) as error:
        return first_line(error)
    finally:
        model.train(was_training)
    return None


def _normalised(image: Image.Image, mean: np.ndarray, std: np.ndarray) -> Tensor:
    """ToTensor and Normalize in one step, without their overhead, which dominates on small images."""
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(2, 0, 1)
    return torch.from_numpy((pixels.astype(np.float32, "C") / 255 - mean[:, None, None]) / std[:, None, None])


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if image.size == size else image.resize(size, Image.Resampling.BILINEAR)
