"""Options are the keyword-only parameters of a class or function, checked against their annotations."""

import inspect
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from annotated_types import Interval

from cdplugin.core.errors import UserError, unknown

Modality = Literal["text", "text_pair", "image", "features"]
PriorKind = Literal["paper", "balanced"]
DEFAULT_PRIOR: PriorKind = "balanced"
ContextSource = Literal["auto", "exact", "columns", "learned", "recorded"]
Contexts = Literal["sample", "likely"]
TOGGLE = "toggle-words"  # an editor. With its hyphen, it cannot be the module of a module:function.
Missing = Literal["error", "drop"]
ExportFormat = Literal["huggingface", "onnx"]
Keep = Literal["best", "all", "none"]
PER_STEP_SCHEDULES = ("linear_schedule_with_warmup", "cosine_schedule_with_warmup")
METRIC_OF_RULE = {"worst_group": "acc_wg", "average": "acc_avg"}  # the other rules go by each run's own
RULES = {
    "val_metric": "Each method's epoch and options were chosen by its validation metric.",
    "worst_group": "Each method's epoch and options were chosen by validation worst-group accuracy.",
    "average": "Each method's epoch and options were chosen by validation average accuracy.",
    "last_epoch": "Each method is at its last epoch, with the options whose validation score is best there.",
}


Probability = Annotated[float, Interval(ge=0, le=1)]
Share = Annotated[float, Interval(gt=0, le=1)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Count = Annotated[int, Interval(ge=1)]
Index = Annotated[int, Interval(ge=0, le=2**32 - 1)]

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def options_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def checked_options(
    target: Callable[..., Any], given: Mapping[str, object], owner: str, also: Sequence[str] = ()
) -> dict[str, object]:
    """`given`, converted to the annotated types. Values that equal their default are left out."""
    options, parameters = options_of(target), inspect.signature(target).parameters
    checked = {}
    for name, value in given.items():
        if name in options:
            try:
                value = convert(value, options[name].annotation)
            except ValueError as error:
                raise UserError(f"Option {name} of {owner} {error}.") from None
            if hasattr(value, "shape") or value != options[name].default:  # a table would compare cell by cell
                checked[name] = value
        elif any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            checked[name] = literal(value)
        else:
            is_positional = name in parameters and not options
            hint = f"To make {name} an option, put * before it among the parameters." if is_positional else ""
            raise unknown(f"{owner} option", name, [*options, *also], hint)
    for name, option in options.items():
        if option.default is option.empty and name not in checked:
            raise UserError(f"{owner} needs the option {name}=...")
    return checked


def with_defaults(target: Callable[..., Any], options: Mapping[str, object]) -> dict[str, object]:
    """`options`, and each other one whose default is a word, a truth value or a number. A run stores these."""
    defaults = {name: option.default for name, option in options_of(target).items()}
    simple = {name: value for name, value in defaults.items() if type(value) in (str, bool, int, float)}
    finite = {name: value for name, value in simple.items() if isinstance(value, str) or math.isfinite(value)}
    return finite | dict(options)


def checked_with_common(
    target: Callable[..., Any], common: Callable[..., Any], given: Mapping[str, object], owner: str
) -> tuple[dict[str, object], dict[str, object]]:
    """`given`, checked and divided between `target` and the options that all of its kind take."""
    shared = options_of(common)
    own = checked_options(target, {k: v for k, v in given.items() if k not in shared}, owner, also=list(shared))
    return own, checked_options(common, {k: v for k, v in given.items() if k in shared}, owner)


def is_whole(annotation: Any) -> bool:
    """Whether an option of this type takes whole numbers."""
    while get_args(annotation) and (get_origin(annotation) is Annotated or NoneType in get_args(annotation)):
        annotation = get_args(annotation)[0]
    return annotation is int


def convert(value: Any, annotation: Any) -> Any:
    """A typed word or a Python value as `annotation` wants it.

    Raises ValueError with a phrase such as "must be a number, not 'x'".
    """
    value = plain(value)
    if get_origin(annotation) not in (Union, UnionType):
        return _validated(value, annotation)
    kinds = [kind for kind in get_args(annotation) if kind is not NoneType]
    if value is None or (len(kinds) > 1 and str in kinds and not isinstance(value, str)):
        return value
    for kind in kinds[:-1]:
        with suppress(ValueError):
            return _validated(value, kind)
    words = get_args(kinds[0]) if len(kinds) > 1 and get_origin(kinds[0]) is Literal else ()
    try:
        return _validated(value, kinds[-1])
    except ValueError as error:
        raise ValueError(f"{error}; it may also be {', '.join(map(str, words))}" if words else error) from None


def _validated(value: Any, annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError  # --help does without it

    base = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    choices = get_args(base) if get_origin(base) is Literal else ()
    if base is str:
        return as_word(value)
    meant = value if value in choices else literal(value)
    if not choices and base not in (bool, int, float):
        return meant  # an option of any other type is its owner's to check
    if base is int and isinstance(meant, float) and meant.is_integer():  # such as 1e3
        meant = int(meant)
    rules = ConfigDict(strict=not choices, allow_inf_nan=False)
    try:
        return TypeAdapter(annotation, config=rules).validate_python(meant)
    except ValidationError as error:
        limits = error.errors()[0].get("ctx", {})
    for key, words in _BOUNDS.items():
        if key in limits:
            raise ValueError(f"must be {words} {limits[key]:.10g}, not {value}")
    wanted = f"one of {', '.join(map(str, choices))}" if choices else _TYPE_NAMES[base]
    raise ValueError(f"must be {wanted}, not {value!r}")


def plain(value: object) -> object:
    """A path, a device or a NumPy scalar, as JSON can store it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__name__ == "device":  # torch's, which --help must not import
        return str(value).removeprefix("cuda:")
    if not hasattr(value, "item") or getattr(value, "ndim", None) != 0:
        return value
    return float(str(value)) if type(value).__name__ == "float32" else value.item()  # 0.6, not 0.60000002


def storable(option: str, value: object) -> object:
    """As a run stores it, so that a resumed run notices any change. An array becomes a list."""

    def listed(part: object) -> object:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if not hasattr(part, "tolist"):
            raise TypeError(f"not a {type(part).__name__}")
        return part.tolist()

    try:
        return json.loads(json.dumps(plain(value), default=listed))
    except TypeError as error:
        raise ValueError(f"{option} must hold numbers, texts, lists or dicts, which a run can store: {error}") from None


def as_word(value: object) -> str:
    """As it would be typed."""
    return json.dumps(value) if isinstance(value, bool | list | dict) else str(value)


def literal(value: Any) -> Any:
    """What a typed word stands for: a number (1e-3 too), a truth value, a [list], or else itself."""
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "none": None}
    if value.lower() in words:
        return words[value.lower()]
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    with suppress(ValueError):
        return json.loads(f"[{value[1:-1]}]") if value.startswith(("[", "(")) else value
    return value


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


def declared_ranges(search_space: Any, algorithm: str, flags: Mapping[str, object]) -> dict[str, Range]:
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
