from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cdplugin import UserError
from cdplugin.data import images


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (4, 4), 100), "grey.png", (100, 100, 100)),
        (Image.fromarray(np.full((4, 4), 100 * 256, np.uint16)), "deep.png", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "print.jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
    ],
)
def test_modes(image, name, expected):
    image.save(name)
    assert images.load_image(name).getpixel((1, 1)) == pytest.approx(expected, abs=2)


def test_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("phone.jpg", exif=exif)
    assert images.load_image("phone.jpg").size == (4, 8)


def test_unreadable_and_oversized_images_are_named(monkeypatch):
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:500])
    with pytest.raises(UserError, match=r"cut\.png cannot be read"):
        images.load_image("cut.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UserError, match="limit of 1,000 pixels"):
        images.load_image("whole.png")
