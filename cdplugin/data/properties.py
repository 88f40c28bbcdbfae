"""The named properties of images and texts, and where one is cut into two values."""

import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import regex
from PIL import Image
from scipy.stats import chi2

from cdplugin.core.errors import UserError, listing, unknown
from cdplugin.data.examples import Examples
from cdplugin.data.kinds import IMAGE, TEXT, TEXT_PAIR, InputKind
from cdplugin.data.spellings import folded
from cdplugin.data.words import length_of, words_of

_LONGEST_SIDE = 256  # pixels. A larger image is measured at about the size at which a model sees it.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SMALLEST_SHARE, _BY_CHANCE = 0.02, 1e-4


class Property(NamedTuple):
    """A number that any input of some kind has. `low` and `high` say what its two ends are like."""

    kind: InputKind
    measure: Callable[[Any], float]  # of a text, a pair or `Pixels`
    low: str
    high: str
    unit: str = ""


class Pixels:
    """An image's colours and grey levels, from 0 to 1."""

    def __init__(self, image: Image.Image) -> None:
        self.width, self.height = image.size
        if (scale := _LONGEST_SIDE / max(image.size)) < 1:
            size = max(1, round(self.width * scale)), max(1, round(self.height * scale))
            image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
        self.image = image
        self.colours = np.array([np.asarray(band) for band in image.split()], np.float32) / 255
        self.grey = np.einsum("c,chw->hw", _LUMA, self.colours)


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def _blur(x: Pixels) -> float:
    """How well each step in grey level foretells the next, which neither brightness nor contrast changes."""
    steps = [np.diff(x.grey, axis=axis) for axis in (0, 1)]
    bends = sum(np.square(np.diff(step, axis=axis)).sum() for axis, step in enumerate(steps))
    return 1 - _ratio(bends, 2 * sum(np.square(step).sum() for step in steps))


def _hue(x: Pixels) -> float:
    """Of the mean colour. The circle is cut at magenta, which is rare, so that all reds stay together."""
    red, green, blue = x.colours.mean(axis=(1, 2), dtype=float)
    return (math.degrees(math.atan2(3**0.5 * (green - blue), 2 * red - green - blue)) + 60) % 360 - 60


def _share_of(part: str, whole: str = r"\S") -> Callable[[str], float]:
    others, rest = regex.compile(f"[^{part}]+"), regex.compile(f"[^{whole}]+")
    return lambda text: _ratio(len(others.sub("", text)), len(rest.sub("", text)))


def _overlap(pair: tuple[str, str]) -> float:
    first, second = ({word for word in words_of(text) if word[0].isalnum()} for text in pair)
    return _ratio(len(first & second), len(second))


PROPERTIES = {
    "brightness": Property(IMAGE, lambda x: float(x.grey.mean()), "dark", "bright"),
    "contrast": Property(IMAGE, lambda x: _ratio(x.grey.std(), x.grey.mean()), "flat", "contrasty"),
    "blur": Property(IMAGE, _blur, "sharp", "blurry"),
    "size": Property(IMAGE, lambda x: math.sqrt(x.width * x.height), "small", "large", " pixels"),
    "aspect": Property(IMAGE, lambda x: x.width / x.height, "tall", "wide"),
    "saturation": Property(
        IMAGE, lambda x: _ratio(np.ptp(x.colours, axis=0).sum(), x.colours.max(axis=0).sum()), "grey", "colourful"
    ),
    "hue": Property(IMAGE, _hue, "red or yellow", "green or blue", " degrees"),
    "length": Property(TEXT, length_of, "short", "long", " words"),
    "capitals": Property(TEXT, _share_of(r"\p{Lu}", r"\p{L}"), "few capitals", "many capitals"),
    "punctuation": Property(TEXT, _share_of(r"\p{P}"), "little punctuation", "much punctuation"),
    "digits": Property(TEXT, _share_of(r"\p{Nd}"), "few digits", "many digits"),
    "overlap": Property(TEXT_PAIR, _overlap, "few shared words", "many shared words"),
}


def names_for(*kinds: InputKind) -> list[str]:
    return [name for name, one in PROPERTIES.items() if one.kind in kinds]


def of_images(examples: Examples, measure: Callable[[Pixels], Any]) -> list[Any]:
    """For each row, whose image is read once."""
    # Reading an image changes the warning filters for a moment, and threads would not put them back in order.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda row: measure(Pixels(examples.input_at(row))), range(len(examples))))


def measured(examples: Examples, option: str) -> np.ndarray:
    """`option` is a property's name. With a pair of texts, COLUMN:NAME measures that column alone."""
    assert examples.inputs is not None
    (field, _, name), kind, columns = option.rpartition(":"), examples.inputs.kind, examples.inputs.columns
    if not (own := names_for(kind, *[TEXT] * (kind is TEXT_PAIR))):
        raise UserError("attribute_property measures images or texts. For features, name a column as the attribute.")
    if name not in own:
        raise unknown(f"property of {kind.name.replace('_', ' ')}s,", name, own)
    one = PROPERTIES[name]
    if field and one.kind is not TEXT:
        raise UserError(f"{name} is no property of one text. Give attribute_property={name}.")
    if field and folded(field) not in map(folded, columns):
        raise UserError(f"attribute_property={option} must name one text column ({listing(columns)}), or none.")
    if one.kind is IMAGE:
        return np.array(of_images(examples, one.measure))
    sides = zip(*map(examples.uncut.texts, [field] if field else columns), strict=True)
    return np.array(list(map(one.measure, sides if one.kind is TEXT_PAIR else map(" ".join, sides))), float)


def best_cut(numbers: np.ndarray, y: np.ndarray | None = None) -> float | None:
    """Where the two sides differ most in their labels `y`, by the chi-squared statistic.

    Without labels, or where no cut stands out from chance, it is the middle. None means that all numbers are equal.
    """
    values, place = np.unique(numbers.round(6), return_inverse=True)
    if len(values) < 2:
        return None
    share = np.bincount(place).cumsum()[:-1] / len(place)
    best = int(np.abs(share - 0.5).argmin())
    if y is not None:
        statistic = np.zeros(len(share))
        for label in (labels := np.unique(y)):
            below = np.bincount(place[y == label], minlength=len(values)).cumsum()
            statistic += (below[:-1] - below[-1] * share) ** 2 / (below[-1] * share * (1 - share))
        statistic[np.minimum(share, 1 - share) < _SMALLEST_SHARE] = 0
        if statistic.max() > chi2.isf(_BY_CHANCE, len(labels) - 1):
            best = int(statistic.argmax())
    return _short_number(*values[best : best + 2].tolist())


def _short_number(low: float, high: float) -> float:
    """One that is easy to read, and lies well between the two. Between neighbouring whole numbers it is the lower."""
    middle, room = (low + high) / 2, (high - low) / 4
    if high - low == 1 and low.is_integer():
        return low
    return next(short for digits in range(9) if abs((short := round(middle, digits)) - middle) <= room)
