"""Images with a mask of the subject, and where each mask is found."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from cdplugin.core.errors import UserError, listing
from cdplugin.data.examples import image_cells
from cdplugin.data.images import DeferredImage, FileMemory, StoredImages, load_mask, stamp_of
from cdplugin.data.kinds import IMAGE
from cdplugin.data.layouts import IMAGE_SUFFIXES
from cdplugin.data.stored import FEATURE_CACHE
from cdplugin.data.tables import Table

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


def masks_of_table(table: Table, masks: str, images: Sequence[str | bytes]) -> Sequence[str | bytes]:
    """`table` must have been read with `masks` as an optional column."""
    if table.matches.get(masks):
        column = table.matches[masks][0]
        return image_cells(table.complete([], [column]), column)
    paths = [cell for cell in images if isinstance(cell, str)]
    if len(paths) < len(images):
        raise UserError(f"The images lie within the table, so masks={masks} must be one of its columns, and is not.")
    return masks_in_folder(masks, paths)


def masks_in_folder(folder: str, images: Sequence[str]) -> list[str]:
    """A mask has its image's name with any extension, and may lie in subfolders of the same names."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise UserError(f"masks={folder} is neither a column nor a folder. A folder has a mask named after each image.")
    files: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for directory, _, names in os.walk(root, followlinks=True):
        for path in (Path(directory, name) for name in sorted(names)):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                files[path.relative_to(root).with_suffix("").parts].append(path)
    found = [_mask_of(Path(image), files) for image in images]
    if lacking := [image for image, mask in zip(images, found, strict=True) if mask is None]:
        raise UserError(
            f"{folder} has no mask for {len(lacking):,} of {len(images):,} images, such as {listing(lacking, 2)}. "
            "A mask has the name of its image, with any extension, and lies in the same subfolder or in none."
        )
    owners: dict[Path | None, str] = {}
    for image, mask in zip(images, found, strict=True):
        if os.path.abspath(owner := owners.setdefault(mask, image)) != os.path.abspath(image):
            raise UserError(f"{mask} could be the mask of {owner} or of {image}. Put the masks in the same subfolders.")
    return list(map(str, found))


def _mask_of(image: Path, files: dict[tuple[str, ...], list[Path]]) -> Path | None:
    """The file whose path within the folder is the longest end of the image's path."""
    parts = image.with_suffix("").parts
    for start in range(len(parts)):
        if candidates := files.get(parts[start:]):
            same_name = [path for path in candidates if path.name == image.name]
            if len(candidates) > 1 and not same_name:
                raise UserError(f"{listing(list(map(str, candidates)))} could each be the mask of {image}. Keep one.")
            return (same_name or candidates)[0]
    return None
