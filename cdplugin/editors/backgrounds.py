"""The editor that puts an image's subject on another row's background."""

import hashlib
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from scipy.ndimage import maximum_filter

from cdplugin.core.errors import UserError, listing
from cdplugin.core.rows import Column, Rows
from cdplugin.data.images import DeferredImage
from cdplugin.data.kinds import IMAGE
from cdplugin.data.masks import MaskedImages
from cdplugin.editors.base import Editor, OneOutcomeEditor

VERSION = 1  # part of every composite's key: raise it with any change to the pixels
_MARGIN = 0.02  # of the longer side: a mask misses feathers and shadows, so a little more is removed


def composite(subject: Image.Image, mask: Image.Image, scene: Image.Image, scene_mask: Image.Image) -> Image.Image:
    """It has the size of `subject`. The scene is scaled to cover that, and loses its own subject."""
    scene, scene_mask = _covering(scene, subject.size), _covering(_at_size(scene_mask, scene.size), subject.size)
    reach = max(1, round(_MARGIN * max(subject.size)))
    hole = maximum_filter(np.asarray(scene_mask) > 0, size=2 * reach + 1)
    background = Image.fromarray(_filled(np.asarray(scene), hole))
    soft_edge = _at_size(mask, subject.size).filter(ImageFilter.BoxBlur(max(subject.size) / 500))
    return Image.composite(subject, background, soft_edge)


def _covering(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return ImageOps.fit(image, size, Image.Resampling.BILINEAR)


def _at_size(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    return mask.resize(size, Image.Resampling.NEAREST)


def _filled(pixels: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Each line of the hole is a mirror image of what lies beside it, which keeps textures and the horizon."""
    if hole.all():
        return np.full_like(pixels, 127)
    filled, is_whole_line = pixels.copy(), np.asarray(hole.all(axis=1))
    for line in np.flatnonzero(hole.any(axis=1) & ~is_whole_line):
        filled[line] = pixels[line, _mirrored(hole[line])]
    return filled[_mirrored(is_whole_line)]


def _mirrored(is_gap: np.ndarray) -> np.ndarray:
    """For each position, the one to copy: itself outside the gaps, and its reflection in the nearer edge within."""
    source = np.arange(len(is_gap))
    kept, gaps = source[~is_gap], source[is_gap]
    after = np.searchsorted(kept, gaps)  # these three are positions in `kept`
    left, right = np.maximum(after - 1, 0), np.minimum(after, len(kept) - 1)
    edge = np.where(np.abs(gaps - kept[left]) <= np.abs(kept[right] - gaps), left, right)
    # Counting among the kept positions passes over other gaps. At the border of the image, the count turns round.
    reflected = (edge - (gaps - kept[edge])) % (2 * len(kept))
    source[gaps] = kept[np.minimum(reflected, 2 * len(kept) - 1 - reflected)]
    return source


_NO_LENDER = -1


class BackgroundEditor(OneOutcomeEditor):
    """For each row and context, one row of that context and of the same split lends its background.

    A row's own context is no exception, so both members of a pair have seams and a filled hole.
    """

    inputs = IMAGE
    follows_attribute = True
    reveals_context = True
    edits_own_context = True
    reads_attribute_labels = True

    def __init__(self, images: MaskedImages, rows: Rows, splits: np.ndarray) -> None:
        if not rows.has_few_contexts or len(rows.z.values) < 2:
            raise UserError(
                "masks= moves each subject between the values of an attribute, so it needs one with a few named "
                f"values, such as land and water. This one has {listing(rows.z.values, 5)}."
            )
        self._images, self._z = images, rows.z.codes
        may_lend = images.is_usable if rows.is_known is None else images.is_usable & rows.is_known
        self._lenders = np.full((len(rows), len(rows.z.values)), _NO_LENDER)
        for number, split in enumerate(np.unique(splits)):
            borrowers = np.flatnonzero((splits == split) & images.is_usable)
            for target in range(len(rows.z.values)):
                pool = np.flatnonzero((splits == split) & may_lend & (self._z == target))
                rng = np.random.default_rng([number, target])
                self._lenders[borrowers, target] = _drawn(_with_small_subjects(pool, images.shares), borrowers, rng)
        self.digest = hashlib.sha256(b"".join(images.mask_keys) + self._lenders.tobytes()).hexdigest()

    @classmethod
    def build(cls, argument: str, z: Column | None) -> Editor:
        raise UserError(
            "The background editor needs a mask of each image, and an attribute that names its background. "
            "Add masks=FOLDER to waterbirds or table, or --masks and --attribute to an audit."
        )

    def input_of(self, row: int, get_input: Callable[[int], Image.Image]) -> Image.Image:
        """The row's untouched image, marked so that this editor knows it again."""
        return self._images.deferred(row)

    def context_of(self, x: Image.Image) -> int:
        return int(self._z[_row_of(x)])

    def edit(self, x: Image.Image, target: int) -> Image.Image | None:
        row = _row_of(x)
        lender = int(self._lenders[row, target])
        if lender == _NO_LENDER:
            return None
        parts = [keys[one] for one in (row, lender) for keys in (self._images.image_keys, self._images.mask_keys)]
        key = hashlib.blake2b(b"".join([bytes([VERSION]), *parts]), digest_size=16).digest()
        return DeferredImage(row, key, partial(self._composite, row, lender))

    def _composite(self, row: int, lender: int) -> Image.Image:
        images = self._images
        return composite(images.image(row), images.mask(row), images.image(lender), images.mask(lender))


def _row_of(x: Image.Image) -> int:
    if not isinstance(x, DeferredImage) or x.row is None:
        raise UserError(
            "The background editor finds an image's mask by its row, so it takes only the images that its dataset "
            "gives. Call it before any other change to the image."
        )
    return x.row


def _with_small_subjects(pool: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The half of the rows that leaves the smaller holes to fill."""
    return pool[np.argsort(shares[pool], kind="stable")][: max(2, len(pool) // 2)]


def _drawn(pool: np.ndarray, borrowers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A lender for each borrower. It is never the borrower itself, whose hole its own subject would hide."""
    if not len(pool):
        return np.full(len(borrowers), _NO_LENDER)
    places = rng.integers(len(pool), size=len(borrowers))
    lenders = np.where(pool[places] == borrowers, pool[(places + 1) % len(pool)], pool[places])
    return np.where(lenders == borrowers, _NO_LENDER, lenders)
