"""Images as tensors, by the same steps as WILDS's transforms of the same names."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor
from torchvision import transforms

from cdplugin.errors import UserError
from cdplugin.models.base import ModelSpec, Preprocess

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImagePreprocess(Preprocess):
    def __init__(
        self,
        spec: ModelSpec,
        default_resolution: Sequence[int],
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        spec.require("image")
        self.resolution = tuple(spec.target_resolution or default_resolution)
        original, steps = spec.original_resolution, []
        if spec.transform in ("image_resize", "image_resize_and_center_crop"):
            if spec.resize_scale is None:
                raise UserError(f"--transform {spec.transform} needs --resize_scale.")
            steps.append(transforms.Resize([int(side * spec.resize_scale) for side in original or self.resolution]))
            if spec.transform == "image_resize_and_center_crop":
                steps.append(transforms.CenterCrop(self.resolution))
        else:
            if original and min(original) != max(original):
                steps.append(transforms.CenterCrop(min(original)))
            steps.append(transforms.Resize(self.resolution))
        weak = [transforms.RandomHorizontalFlip(), transforms.RandomCrop(self.resolution)]
        finish = [transforms.ToTensor(), transforms.Normalize(mean, std)]
        self._plain = transforms.Compose([*steps, *finish])
        self._training = transforms.Compose([*steps, *weak, *finish]) if spec.weak_augmentation else self._plain

    def __call__(self, x: Image.Image) -> Tensor:
        return self._plain(x)

    def for_training(self, x: Image.Image) -> Tensor:
        return self._training(x)
