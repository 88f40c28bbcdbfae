"""A sweep's folder keeps the defaults that it began with, so that its runs stay comparable when ours change."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cdplugin.core.errors import UserError, listing
from cdplugin.core.options import Range
from cdplugin.core.user_code import loose_file
from cdplugin.runs.comparing import PATH_OPTIONS, flattened, result_settings
from cdplugin.runs.config import RunConfig
from cdplugin.sweeps.job_checks import code_of, config_of
from cdplugin.sweeps.search import Place

Flags = Mapping[str, Any]
_LEADING = ("solver", "infer_attribute")  # other defaults follow from these


class _Precedent(NamedTuple):
    """One entry of sweep.json's `defaults`, beside what its flags come to today."""

    stored: dict[str, Any]
    config: RunConfig
    today: dict[str, Any]


class KeptDefaults:
    """`stored` is the `defaults` of sweep.json, to which each new method adds its own."""

    def __init__(self, stored: list[dict[str, Any]]) -> None:
        self.stored = stored
        self._read: dict[int, _Precedent | None] = {}  # by position
        self._kept: dict[str, None] = {}

    def applied_to(self, flags: Flags) -> dict[str, Any]:
        """`flags`, and the old value of each default that has changed since a like method here began."""
        config = config_of(flags)
        precedents = self._alike(flags, config)

        def former(setting: str, today: Any) -> Any:
            for one in precedents:
                is_of_another = setting.startswith("algorithm_kwargs.") and not _has_algorithm(one, config)
                if setting in one.stored["settings"] and one.today.get(setting, ...) == today and not is_of_another:
                    return one.stored["settings"][setting]
            return today

        kept, today = _with_former(flags, former)
        changed = {name: value for name, value in flattened(kept).items() if name in today}
        self._kept |= dict.fromkeys(f"{name.rpartition('.')[2]}={value}" for name, value in changed.items())
        own = next((one.stored for one in precedents if one.stored["flags"] == flags), None)
        if own is None:
            self.stored.append(own := {"flags": dict(flags), "settings": {}, "ranges": {}, "code": code_of(config)})
        own["settings"] = today | changed | own["settings"]
        return kept

    def ranges_for(self, flags: Flags, declared: Mapping[Place, Range]) -> dict[Place, Range]:
        """An algorithm's own ranges, as its search here began with them. Call `applied_to` first."""
        config, ranges = config_of(flags), dict(declared)
        asked = flattened(flags) | {"solver": None}  # a range may depend on any other flag
        stored = (one.stored for one in self._alike(flags, config))
        precedents = [one for one in stored if flattened(one["flags"]) | {"solver": None} == asked]
        for place, today in declared.items():
            name = ".".join(place)
            former = next((one["ranges"][name] for one in precedents if name in one["ranges"]), None)
            if former is None:
                precedents[0]["ranges"][name] = {today.kind: today.values}
            elif former != {today.kind: today.values}:
                ranges[place] = Range.read(name, former)
                self._kept[f"the range of {place[-1]}"] = None
        return ranges

    def notes(self, folder: Path) -> list[str]:
        note = (
            f"The sweep in {folder} began under other defaults, and keeps them: {listing(list(self._kept))}. "
            "For the current ones, choose another --out."
        )
        return [note] if self._kept else []

    def _alike(self, flags: Flags, config: RunConfig) -> list[_Precedent]:
        """Those with the same data and model. The same algorithm comes first, and then the fewest other flags."""
        alike, typed = [], flattened(flags)
        for position, stored in enumerate(self.stored):
            if _file_of(stored["flags"]) not in (None, _file_of(flags)):  # it would have to be imported
                continue
            if position not in self._read:
                self._read[position] = _precedent(stored)
            if (one := self._read[position]) and _scope(one.config) == _scope(config):
                alike.append(one)

        def distance(one: _Precedent) -> tuple[bool, int]:
            other = flattened(one.stored["flags"])
            return not _has_algorithm(one, config), sum(typed.get(key) != other.get(key) for key in typed | other)

        return sorted(alike, key=distance)


def _precedent(stored: dict[str, Any]) -> _Precedent | None:
    """None if its flags no longer make a run, or if the user has edited its code, which may hold defaults too."""
    with suppress(UserError):
        config = config_of(stored["flags"])
        if stored["code"].items() <= code_of(config).items():
            stored["code"] = code_of(config)
            return _Precedent(stored, config, _with_former(stored["flags"], stored["settings"].get)[1])
    return None


def _with_former(flags: Flags, former: Callable[[str, Any], Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`flags` with each default that `former` replaces, and today's value of every default."""
    kept, today, left = dict(flags), dict[str, Any](), _left_to_default(flags)
    while waiting := [name for name in (*_LEADING, *left) if name in left and name not in today]:
        name = waiting[0]
        today[name] = left[name]
        if (value := former(name, today[name])) not in (today[name], None):
            flag, _, option = name.partition(".")
            kept[flag] = {**kept.get(flag, {}), option: value} if option else value
            left = _left_to_default(kept)
    return kept, today


def _left_to_default(flags: Flags) -> dict[str, Any]:
    config, typed = config_of(flags), flattened(flags)
    settings = flattened(result_settings(config.as_stored()))
    names = [name for name in config.defaulted if name in settings and name not in (*typed, "seed", "wilds_dir")]
    if config.wilds_dir:  # which has its own defaults for its own flags
        names = [name for name in names if "." in name or name == "infer_attribute"]
    return {name: settings[name] for name in names}


def _scope(config: RunConfig) -> tuple[Any, ...]:
    options = config.given_options("dataset_kwargs")
    files = [Path(options[key]).name for key in PATH_OPTIONS if key in options]
    rest = result_settings({"algorithm": "", "dataset_kwargs": options})["dataset_kwargs"] | {"val_flipped": None}
    return config.dataset, files, rest, config.version, config.split_scheme, config.model, config.freeze_featurizer


def _has_algorithm(precedent: _Precedent, config: RunConfig) -> bool:
    return precedent.config.algorithm_name == config.algorithm_name


def _file_of(flags: Flags) -> Path | None:
    return loose_file(flags["algorithm"]) if ":" in flags["algorithm"] else None
