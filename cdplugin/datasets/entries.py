"""What is known of a registered dataset before it is built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cdplugin.core import registry

Flags = Mapping[str, object]


@dataclass(frozen=True)
class DatasetEntry:
    """A dataset's class or function, with the optional attributes that it declares."""

    build: Callable[..., Any]
    defaults: Flags | Callable[[Flags], Flags]  # a function is given the dataset's options
    presets: Mapping[str, Flags]
    scheme_defaults: Callable[[str], Flags] | None
    is_wilds_benchmark: bool

    @classmethod
    def named(cls, name: str) -> "DatasetEntry":
        build = registry.datasets.load(name, "WILDS's other datasets run under --wilds_dir.")
        return cls(
            build,
            getattr(build, "defaults", {}),
            getattr(build, "presets", {}),
            getattr(build, "scheme_defaults", None),
            getattr(build, "is_wilds_benchmark", False),
        )

    def flags(self, options: Flags, split_scheme: str) -> Flags:
        """The flags that the dataset trains with unless others are typed."""
        flags = self.defaults(options) if callable(self.defaults) else self.defaults
        return {**flags, **self.scheme_defaults(split_scheme)} if self.scheme_defaults else flags
