"""The subject of one image on the background of another."""

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from scipy.ndimage import maximum_filter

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
