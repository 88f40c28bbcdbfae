"""Options are the keyword-only parameters of a class or function, checked against their annotations."""

import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cdplugin.core.errors import UserError, unknown


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    open_low: bool = False

    def holds(self, value: float) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        return math.isfinite(value) and above and value <= self.high

    def __str__(self) -> str:
        low = f"above {self.low:g}" if self.open_low else f"at least {self.low:g}"
        return low if self.high == math.inf else f"{low} and at most {self.high:g}"


Probability = Annotated[float, Range(0, 1)]
Share = Annotated[float, Range(0, 1, open_low=True)]
Positive = Annotated[float, Range(0, open_low=True)]
NonNegative = Annotated[float, Range(0)]
Count = Annotated[int, Range(1)]
Index = Annotated[int, Range(0, 2**32 - 1)]


def options_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def checked_options(
    target: Callable[..., Any], given: Mapping[str, Any], owner: str, also: Sequence[str] = ()
) -> dict[str, Any]:
    """`given`, converted to the annotated types. Values that equal their default are left out."""
    options = options_of(target)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())
    checked = {}
    for name, value in given.items():
        if name in options:
            try:
                checked[name] = convert(value, options[name].annotation)
            except ValueError as error:
                raise UserError(f"Option {name} of {owner} {error}.") from None
            if checked[name] == options[name].default:
                del checked[name]
        elif takes_any:
            checked[name] = literal(value)
        else:
            raise unknown(f"{owner} option", name, [*options, *also])
    for name, option in options.items():
        if option.default is option.empty and name not in checked:
            raise UserError(f"{owner} needs the option {name}=...")
    return checked


def checked_with_common(
    target: Callable[..., Any], common: Callable[..., Any], given: Mapping[str, Any], owner: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`given`, checked and divided between `target` and the options that all of its kind take."""
    shared = options_of(common)
    own = checked_options(target, {k: v for k, v in given.items() if k not in shared}, owner, also=list(shared))
    return own, checked_options(common, {k: v for k, v in given.items() if k in shared}, owner)


def convert(value: Any, annotation: Any) -> Any:
    """Raises ValueError with a phrase such as "must be a number, not 'x'"."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        kinds = [kind for kind in arguments if kind is not NoneType]
        if value is None:
            return None
        if not isinstance(value, str) and len(kinds) > 1:
            return value
        for kind in kinds[:-1]:
            with suppress(ValueError):
                return convert(value, kind)
        return convert(value, kinds[-1])
    if origin is Annotated:
        number = convert(value, arguments[0])
        if isinstance(arguments[1], Range) and not arguments[1].holds(number):
            raise ValueError(f"must be {arguments[1]}, not {value}")
        return number
    if origin is Literal:
        for candidate in (value, literal(value)):
            if candidate in arguments:
                return arguments[arguments.index(candidate)]
        raise ValueError(f"must be one of {', '.join(map(str, arguments))}, not {value!r}")
    if annotation is str:
        return str(value)
    parsed = literal(value)
    if annotation is bool and not isinstance(parsed, bool):
        raise ValueError(f"must be true or false, not {value!r}")
    if annotation in (int, float):
        is_number = isinstance(parsed, int | float) and not isinstance(parsed, bool) and math.isfinite(parsed)
        if not is_number or (annotation is int and parsed != int(parsed)):
            raise ValueError(f"must be {'a whole number' if annotation is int else 'a number'}, not {value!r}")
        return annotation(parsed)
    return parsed


def literal(value: Any) -> Any:
    """What a typed word stands for: a number (1e-3 too), a truth value, a [list], or else itself."""
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "none": None}
    if value.lower() in words:
        return words[value.lower()]
    for parse in (int, float):
        try:
            return parse(value)
        except ValueError:
            continue
    if value.startswith(("[", "(")):
        try:
            return json.loads(f"[{value[1:-1]}]")
        except ValueError:
            pass
    return value


def import_named(target: str) -> Any:
    """The object named `module:attribute`. The module may lie in the working directory."""
    module, _, attribute = target.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise UserError(f"Cannot load {target!r} as module:name: {error}.") from None
