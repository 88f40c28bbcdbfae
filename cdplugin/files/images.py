"""Any saved image as upright RGB."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cdplugin.core.errors import UserError

MAX_PIXELS = 150_000_000
_MOST_CLASS_NUMBER = 100
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"]


def load_image(source: str | Path | bytes) -> Image.Image:
    """From a file, or from the bytes that a table holds of one."""
    return _read(source, upright_rgb)


def load_mask(source: str | Path | bytes) -> Image.Image:
    """A mask in any of the usual forms, as white on the subject and black elsewhere."""
    return _read(source, _black_and_white)


def _read(source: str | Path | bytes, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    path = "in the table" if isinstance(source, bytes) else source
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    too_large = UserError(f"The image {path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            return convert(image)
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"The image {path} cannot be read ({_cause(error)}). Replace it or remove its row.") from None


def load_as_wilds_does(path: str) -> Image.Image:
    """The pixels that a WILDS benchmark's own class gives, which ignores any rotation or transparency."""
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"The image {path} cannot be read ({_cause(error)}). Restore it, or download again.") from None


def _cause(error: Exception) -> object:
    if isinstance(error, Image.UnidentifiedImageError):
        return "it is in no known format"
    return getattr(error, "strerror", None) or error


def _black_and_white(mask: Image.Image) -> Image.Image:
    is_lossy, mask = mask.format == "JPEG", ImageOps.exif_transpose(mask)
    alpha = np.asarray(mask.convert("RGBA"))[..., 3] if mask.has_transparency_data else np.zeros(1)
    if alpha.min() < alpha.max():  # a cut-out
        values = alpha
    elif mask.mode in ("L", "I", "F") or mask.mode.startswith("I;16"):
        values = np.asarray(mask)
    else:
        values = np.asarray(mask.convert("RGB")).max(axis=2)
    # A palette or small numbers name classes, and any but 0 is a subject. Other values are shades of doubt.
    names_classes = mask.mode == "P" or (mask.mode != "F" and values.max() <= _MOST_CLASS_NUMBER)
    least = 0 if names_classes and not is_lossy and alpha.min() == alpha.max() else values.max() / 2
    return Image.fromarray((values > least).astype(np.uint8) * 255)


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip all but the darkest pixels to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
