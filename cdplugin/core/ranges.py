"""A range of values for a search, as sweep files and algorithms write it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from cdplugin.core.errors import UserError

_KINDS = ("loguniform", "uniform", "choices")
_DIGITS = 3


def is_range(value: object) -> bool:
    return isinstance(value, dict) and any(kind in value for kind in _KINDS)


@dataclass(frozen=True)
class Range:
    """`values` are the two ends, or the choices."""

    kind: str
    values: list[Any]
    only_when_fine_tuning: bool = False

    @classmethod
    def read(cls, name: str, written: Any) -> Self:
        """From {"uniform": [1, 2]} and the like. A plain list gives choices."""
        table = dict(written) if isinstance(written, dict) else {"choices": written}
        only = table.pop("only", None)
        if only not in (None, "fine-tuning"):
            raise UserError(f'The range of {name} can be only = "fine-tuning", but not {only!r}.')
        if len(table) != 1 or not is_range(table):
            raise UserError(
                f"The range of {name} must be one of {{loguniform = [LOW, HIGH]}}, {{uniform = [LOW, HIGH]}} and "
                f"{{choices = [A, B]}}, not {written!r}."
            )
        ((kind, values),) = table.items()
        if not isinstance(values, list | tuple) or not values:
            raise UserError(f"The {kind} of {name} must be a list that is not empty, not {values!r}.")
        if kind != "choices":
            are_numbers = all(type(value) in (int, float) and math.isfinite(value) for value in values)
            if len(values) != 2 or not are_numbers or values[0] >= values[1]:
                raise UserError(f"The {kind} range of {name} must be two numbers, the lower first, not {values!r}.")
            if kind == "loguniform" and values[0] <= 0:
                raise UserError(f"The loguniform range of {name} must lie above 0. Use uniform to include 0.")
        return cls(kind, list(values), only is not None)

    def at(self, share: float, is_whole: bool) -> Any:
        """The value below which lies this share of the range, rounded so that it can be read and typed."""
        if self.kind == "choices":
            return self.values[int(share * len(self.values))]
        low, high = self.values
        if is_whole:  # so that each end is drawn as often as its neighbour
            low, high = math.ceil(low), math.floor(high) + 1
        value = low + (high - low) * share if self.kind == "uniform" else low * (high / low) ** share
        return int(value) if is_whole else min(max(float(f"{value:.{_DIGITS}g}"), low), high)


def declared_ranges(search_space: Any, algorithm: str, flags: Mapping[str, Any]) -> dict[str, Range]:
    """An algorithm's `search_space`, which may be a function of the flags that are fixed."""
    written = search_space(flags) if callable(search_space) else search_space
    if not isinstance(written, Mapping):
        raise UserError(
            f'The search_space of {algorithm} must be a dict, such as {{"lr": {{"loguniform": [1e-5, 1e-3]}}}}.'
        )
    for key, one in written.items():
        if isinstance(one, tuple) and len(one) == 2:
            raise UserError(
                f"{key} in the search_space of {algorithm} may be a range or two choices. "
                f'Say which, as in {{"loguniform": {list(one)}}} or {{"choices": {list(one)}}}.'
            )
    return {key: Range.read(f"{key} in the search_space of {algorithm}", one) for key, one in written.items()}
