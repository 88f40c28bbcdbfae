"""Every kind of input, and how to tell which one is meant."""

from collections.abc import Mapping

from cdplugin.core.errors import UserError
from cdplugin.inputs.base import InputKind
from cdplugin.inputs.features import FEATURES
from cdplugin.inputs.image import IMAGE
from cdplugin.inputs.text import TEXT
from cdplugin.inputs.text_pair import TEXT_PAIR

KINDS: Mapping[str, InputKind] = {kind.name: kind for kind in (TEXT, TEXT_PAIR, IMAGE, FEATURES)}


def find_kind(x: object) -> InputKind | None:
    """None for what only a checkout's own datasets hold, such as graphs."""
    return next((kind for kind in KINDS.values() if kind.holds(x)), None)


def kind_of(x: object) -> InputKind:
    kind = find_kind(x)
    if kind is None:
        raise UserError(
            "Inputs must be texts or PIL images, tuples of two texts, or NumPy vectors, "
            f"but this dataset holds a {type(x).__name__}."
        )
    return kind


def kind_for_transform(transform: str | None) -> InputKind:
    """A dataset's default --transform tells its kind before it is loaded. Without one, it is taken for text."""
    return next((kind for kind in KINDS.values() if str(transform).startswith(kind.transform_prefixes)), TEXT)
