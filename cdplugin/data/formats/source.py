"""Former names, kept until their callers have moved."""

# ruff: noqa
from cdplugin.data.formats import Reading as _Reading


class Reading(_Reading):
    def __init__(self, encoding=None, has_header=True, finds_every_key=False, **others):  # type: ignore
        super().__init__(
            encoding, has_header, finds_every_key=finds_every_key, **{"as_written": finds_every_key, **others}
        )
