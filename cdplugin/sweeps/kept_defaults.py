"""A sweep's folder keeps the defaults that it began with, so that its runs stay comparable when ours change."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cdplugin.core.errors import UserError
from cdplugin.core.options import Range
from cdplugin.core.user_code import loose_file
from cdplugin.runs.comparing import PATH_OPTIONS, flattened, result_settings
from cdplugin.runs.config import RunConfig, options_in
from cdplugin.runs.upgrade.sweeps import Defaults
from cdplugin.sweeps.jobs import Flags, code_of, config_of
from cdplugin.sweeps.search import Ranges, with_settings

Settings = dict[str, object]  # flat, as `flattened` gives them
_LEADING = ("solver", "infer_attribute")  # other defaults follow from these


class _Precedent(NamedTuple):
    """A method that has begun in the folder, beside what its flags come to today."""

    stored: Defaults
    config: RunConfig
    today: Settings


class KeptDefaults:
    """`stored` is the `defaults` of sweep.json, to which each new method adds its own."""

    def __init__(self, stored: list[Defaults]) -> None:
        self._stored = stored
        self._precedents: dict[int, _Precedent | None] = {}  # by position, once they are needed
        self.former: set[str] = set()  # in words, each default that is kept and is no longer ours

    def applied_to(self, flags: Flags) -> Settings:
        """`flags`, and the old value of each default that has changed since a like method here began."""
        config = config_of(flags)
        precedents = self._alike(flags, config)

        def former(name: str, today: object) -> object:
            for stored, theirs, their_today in precedents:
                applies = theirs.algorithm_name == config.algorithm_name or not name.startswith("algorithm_kwargs.")
                if applies and name in stored["settings"] and their_today.get(name, ...) == today:
                    return stored["settings"][name]
            return today

        changed, today = _changed_defaults(flags, former)
        self.former |= {f"{name.rpartition('.')[2]}={value}" for name, value in changed.items()}
        own = next((one.stored for one in precedents if flattened(one.stored["flags"]) == flattened(flags)), None)
        if own is None:
            self._stored.append(own := Defaults(flags=dict(flags), settings={}, ranges={}, code=code_of(config)))
        own["settings"] = today | changed | own["settings"]
        return with_settings(flags, changed)

    def ranges_for(self, flags: Flags, declared: Ranges) -> Ranges:
        """An algorithm's own ranges, as its search here began with them. Call `applied_to` first."""
        asked, ranges = flattened(flags) | {"solver": None}, dict(declared)  # a range may depend on any other flag
        alike = (one.stored for one in self._alike(flags, config_of(flags)))
        kept = [one["ranges"] for one in alike if flattened(one["flags"]) | {"solver": None} == asked]
        for name, today in declared.items():
            written = {today.kind: today.values}
            former = next((one[name] for one in kept if name in one), None)
            if former is None:
                kept[0][name] = written
            elif former != written:
                ranges[name] = Range.read(name, former)
                self.former.add(f"the range of {name.rpartition('.')[2]}")
        return ranges

    def _alike(self, flags: Flags, config: RunConfig) -> list[_Precedent]:
        """Those with the same data and model. The same algorithm comes first, and then the fewest other flags."""
        alike, typed = [], flattened(flags)
        for position, stored in enumerate(self._stored):
            if _files_of(stored["flags"]) <= _files_of(flags):  # any other file would have to be imported
                if position not in self._precedents:
                    self._precedents[position] = _precedent(stored)
                if (one := self._precedents[position]) and _scope(one.config) == _scope(config):
                    alike.append(one)

        def distance(one: _Precedent) -> tuple[bool, int]:
            other = flattened(one.stored["flags"])
            n_different = sum(typed.get(key) != other.get(key) for key in typed | other)
            return one.config.algorithm_name != config.algorithm_name, n_different

        return sorted(alike, key=distance)


def _precedent(stored: Defaults) -> _Precedent | None:
    """None if its flags no longer make a run, or if the user has edited its code, which may hold defaults too."""
    with suppress(UserError):
        config = config_of(stored["flags"])
        if stored["code"].items() <= code_of(config).items():
            stored["code"] = code_of(config)
            return _Precedent(stored, config, _changed_defaults(stored["flags"], stored["settings"].get)[1])
    return None


def _changed_defaults(flags: Flags, former: Callable[[str, object], object]) -> tuple[Settings, Settings]:
    """The defaults that `former` replaces, and today's value of each default, given those replaced before it."""
    changed, today, left = Settings(), Settings(), _left_to_default(flags)
    while name := next((name for name in (*_LEADING, *left) if name in left and name not in today), None):
        today[name] = left[name]
        if (value := former(name, today[name])) not in (today[name], None):
            changed[name] = value
            left = _left_to_default(with_settings(flags, changed))
    return changed, today


def _left_to_default(flags: Flags) -> Settings:
    config, typed = config_of(flags), flattened(flags)
    settings = flattened(result_settings(config.as_stored()))
    return {name: settings[name] for name in our_defaults(config) if name in settings and name not in (*typed, "seed")}


def our_defaults(config: RunConfig) -> list[str]:
    """The settings that a default of ours chose. A checkout has its own defaults for its own flags."""
    if config.wilds_dir:
        return [name for name in config.defaulted if "." in name or name == "infer_attribute"]
    return [name for name in config.defaulted if name != "wilds_dir"]


def _scope(config: RunConfig) -> tuple[object, ...]:
    options = config.given_options("dataset_kwargs")
    files = [Path(str(options[key])).name for key in PATH_OPTIONS if key in options]
    settings = result_settings({"algorithm": "", "dataset_kwargs": options})
    rest = {**options_in(settings, "dataset_kwargs"), "val_flipped": None}
    return config.dataset_name, files, rest, config.version, config.split_scheme, config.model_name


def _files_of(flags: Flags) -> set[Path]:
    names = (str(flags.get(part)) for part in ("algorithm", "dataset", "model"))
    return {file for name in names if ":" in name and (file := loose_file(name))}
