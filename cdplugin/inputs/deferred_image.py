"""An image that is known by its key before its pixels exist, so that a run on cached features reads no file."""

from collections.abc import Callable
from typing import Any

from PIL import Image


class DeferredImage(Image.Image):
    """An RGB image of a dataset's `row`. Like one that PIL has just opened, it gets its pixels on first use."""

    # What is left of them after pickling, which keeps the pixels alone.
    row: int | None = None
    unread_key: bytes | None = None
    _make: Callable[[], Image.Image] | None = None

    def __init__(self, row: int, key: bytes, make: Callable[[], Image.Image]) -> None:
        super().__init__()
        self._mode = "RGB"
        self.row, self.unread_key, self._make = row, key, make

    @property
    def size(self) -> tuple[int, int]:
        self.load()
        return self._size

    def load(self) -> Any:
        if self._make is not None:
            made = self._make()
            self.im, self._size = made.im, made.size
            self._make = self.unread_key = None  # whoever has the pixels may draw on them
        return super().load()
