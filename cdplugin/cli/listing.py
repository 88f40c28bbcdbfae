"""cdplugin list."""

import inspect
from typing import Any, Literal, get_args, get_origin

from cdplugin.cli.command import add_command
from cdplugin.core import registry
from cdplugin.core.options import options_of

_KINDS = ["algorithms", "datasets", "models", "metrics", "sweeps"]


def add_to(commands: Any) -> None:
    add_command(commands, "list", print_listing).add_argument("kind", nargs="?", choices=_KINDS)


def print_listing(kind: str | None) -> None:
    """Show what is registered, with its options."""
    print(_listing([kind] if kind else _KINDS))


def _listing(kinds: list[str]) -> str:
    from cdplugin.datasets.loading import with_counterfactuals
    from cdplugin.models.building import pretrained_model, with_common_options
    from cdplugin.sweeps.sweep_file import INSTALLED

    also: dict[str, dict[str, Any]] = {
        "datasets": {"(every dataset)": with_counterfactuals},
        "models": {"(any other name)": pretrained_model, "(every model)": with_common_options},
    }
    blocks = []
    for kind in kinds:
        if kind == "sweeps":
            blocks.append("Sweeps\n  " + ", ".join(INSTALLED))
            continue
        known = getattr(registry, kind)
        entries = {name: known.load(name) for name in known.targets} | also.get(kind, {})
        blocks.append("\n".join([kind.capitalize(), *(_entry(name, target) for name, target in entries.items())]))
    return "\n\n".join(blocks)


def _entry(name: str, target: Any) -> str:
    summary = (inspect.getdoc(target) or "").partition("\n")[0]
    options = "  ".join(map(_option, options_of(target).values()))
    return f"  {name}: {summary}" + (f"\n      {options}" if options else "")


def _option(option: inspect.Parameter) -> str:
    if option.default is option.empty:
        return f"{option.name}=REQUIRED"
    others = get_args(option.annotation) if get_origin(option.annotation) is Literal else ()
    default = "" if option.default is None else option.default
    if isinstance(default, bool):
        default = str(default).lower()
    return f"{option.name}=" + "|".join(map(str, dict.fromkeys([default, *others])))
