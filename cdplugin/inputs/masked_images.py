"""Images with a mask of each one's subject."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from cdplugin.core.errors import UserError
from cdplugin.files.images import load_mask
from cdplugin.files.memory import FileMemory, stamp_of
from cdplugin.files.stored import FEATURE_CACHE
from cdplugin.inputs.deferred_image import DeferredImage
from cdplugin.inputs.image import IMAGE
from cdplugin.inputs.stored_images import StoredImages

_MOST_STRETCH = 0.03  # a mask may be a scaled copy, whose sides were rounded
log = logging.getLogger(__name__)


class MaskedImages:
    """Each row's image and mask. Making one checks every mask, unless the feature cache remembers that.

    `images` are files, or cells of a table. `shares` holds the part of each image that its subject covers.
    """

    def __init__(
        self, images: StoredImages | Sequence[str | bytes], masks: Sequence[str | bytes], root_dir: str | None = None
    ) -> None:
        self._images, self._masks = images, masks
        memory = FileMemory(Path(root_dir) / FEATURE_CACHE / "masks.json") if root_dir else None
        rows = tqdm(range(len(masks)), "Checking masks", unit=" rows", disable=None, delay=1)
        facts = [self._facts(row, memory).split() for row in rows]
        self.image_keys = [bytes.fromhex(key) for key, _, _ in facts]
        self.mask_keys = [bytes.fromhex(key) for _, key, _ in facts]
        self.shares = np.array([float(share) for _, _, share in facts])
        if memory and isinstance(images, StoredImages):
            memory.save()
            images.save()
        self._question_the_shares()

    @property
    def is_usable(self) -> np.ndarray:
        """Which rows have both a subject and a background."""
        return (self.shares > 0) & (self.shares < 1)

    def deferred(self, row: int) -> DeferredImage:
        return DeferredImage(row, self.image_keys[row], partial(self.image, row))

    def image(self, row: int) -> Image.Image:
        if isinstance(self._images, StoredImages):
            return self._images.read(row)
        return IMAGE.load(self._images[row])

    def mask(self, row: int) -> Image.Image:
        """White on the subject, and black elsewhere."""
        return load_mask(self._masks[row])

    def _facts(self, row: int, memory: FileMemory | None) -> str:
        """The image's key, the mask's key and the subject's share, as one line."""
        path = self._masks[row]
        if memory is None or not isinstance(path, str) or not isinstance(self._images, StoredImages):
            image = self.image(row)
            return self._checked(row, IMAGE.key(image), image)
        key, remembered = self._images.known_key(row), memory.recall(path)
        if key and remembered and remembered.startswith(key.hex()):
            return remembered
        stamp, facts = stamp_of(path), self._checked(row, *self._images.load(row))
        memory.note(path, stamp, facts)
        return facts

    def _checked(self, row: int, key: bytes, image: Image.Image) -> str:
        mask = self.mask(row)
        if abs(mask.width * image.height / (mask.height * image.width) - 1) > _MOST_STRETCH:
            name = self._masks[row] if isinstance(self._masks[row], str) else f"of row {row + 1}"
            raise UserError(
                f"The mask {name!s} has {mask.width} × {mask.height} pixels, and its image {image.width} × "
                f"{image.height}. A mask must have the shape of its upright image, at any scale."
            )
        return f"{key.hex()} {IMAGE.key(mask).hex()} {float(np.mean(np.asarray(mask) > 0))!r}"

    def _question_the_shares(self) -> None:
        if not self.is_usable.any():
            raise UserError("Every mask is of one colour, so none marks a subject. It must be bright on black.")
        if n_blank := int((~self.is_usable).sum()):
            log.warning("%d mask(s) are of one colour. Their rows are not edited, and lend no background.", n_blank)
        if (share := np.median(self.shares)) > 2 / 3:
            log.warning(
                "A typical mask is %.0f%% bright, and that part is taken for the subject. If it is the background, "
                "invert the masks.",
                100 * share,
            )
