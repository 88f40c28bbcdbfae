"""Random search: which settings vary, over what ranges, and the draws."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from scipy.stats import qmc

from cdplugin.algorithms.base import Algorithm
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.core.exact_head import L2_PATH
from cdplugin.core.options import Range, convert, declared_ranges, is_range, is_whole, options_of
from cdplugin.runs.comparing import flattened, result_settings
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS, SGD_FLAGS
from cdplugin.runs.settings import has_linear_head, implied_flags
from cdplugin.sweeps.jobs import Flags, checkout_algorithms, config_of

Ranges = dict[str, Range]  # by setting: a flag, or one of its options, as in algorithm_kwargs.tau
# Runs that differ in one of these are not compared by their validation scores.
_NEVER_SEARCHED = (
    *("dataset_kwargs", "version", "split_scheme", "frac", "model", "preset", "freeze_featurizer"),
    *("solver", "wilds_dir", "val_metric", "val_metric_decreasing", "attribute_labels", "base", "max_cost"),
)
_IN_A_CHECKOUT = {
    "groupDRO": {"group_dro_step_size": Range("loguniform", [1e-3, 1e-1])},
    "IRM": {"irm_lambda": Range("loguniform", [0.1, 100])},
    "deepCORAL": {"coral_penalty_weight": Range("loguniform", [0.1, 10])},
    "DANN": {"dann_penalty_weight": Range("loguniform", [0.01, 1])},
}


def with_settings(flags: Flags, settings: Mapping[str, object]) -> dict[str, Any]:
    """The reverse of `flattened`: each setting is put in its place among `flags`."""
    changed = dict(flags)
    for name, value in settings.items():
        flag, _, option = name.partition(".")
        changed[flag] = {**changed.get(flag, {}), option: value} if option else value
    return changed


def values_and_ranges(settings: Flags, is_search: bool) -> tuple[dict[str, list[object]], Ranges]:
    """For each setting, the values that all get their own runs, or else the range to draw from."""
    grid, ranges = {}, {}
    for name, value in settings.items():
        if value == []:
            raise UserError(f"{name} is an empty list, which would leave no runs.")
        takes_a_list = name in FLAGS and FLAGS[name].is_list  # and so is tried with a list of lists
        is_several = isinstance(value, list) and (not takes_a_list or isinstance(value[0], list))
        if is_range(value) or (isinstance(value, dict) and "." not in name):
            ranges[name] = Range.read(name, value)
            if not is_search:
                raise UserError(f"{name} has a range, which only a search draws from. Add search = N.")
            _check_searchable(name, ranges[name], "Give a list.")
        elif is_several and is_search and _compete(name, value):
            ranges[name] = Range.read(name, value)
        else:
            grid[name] = value if is_several else [value]
    return grid, ranges


def own_ranges(flags: Flags) -> Ranges:
    """Those that the algorithm declares."""
    name, algorithm, ranges = flags["algorithm"], _algorithm(flags), {}
    if name in checkout_algorithms(flags):
        return _IN_A_CHECKOUT.get(name, {})
    if flags["dataset"] in registry.datasets:  # a range may depend on the length of the run
        flags = {**flags, "n_epochs": implied_flags(flags, algorithm.defaults)["n_epochs"]}
    options = options_of(algorithm)
    for key, declared in declared_ranges(algorithm.search_space, name, flags).items():
        if key not in options and key not in FLAGS and key not in CHECKOUT_ONLY:
            raise unknown(f"key in the search_space of {name},", key, [*options, *FLAGS])
        setting = f"algorithm_kwargs.{key}" if key in options else key
        _check_searchable(setting, declared, f"Take it out of the search_space of {name}.")
        ranges[setting] = declared
    return ranges


def search_space(flags: Flags, asked: Flags, own: Ranges, given: Ranges) -> Ranges:
    """The ranges that all methods share, then the algorithm's `own`, then the `given`.

    Of `flags`, those that the user `asked` for stay as they are.
    """
    fixed = set(flattened(asked))
    if "group_dro_step_size" in {*flags, *given}:
        fixed.add("algorithm_kwargs.step_size")
    space = {name: one for name, one in (_shared_ranges(flags) | own).items() if name not in fixed} | given
    if has_linear_head(flags):
        space = {name: one for name, one in space.items() if not one.only_when_fine_tuning}
    idle = SGD_FLAGS if flags.get("solver") == "exact" else ()
    return {name: one for name, one in space.items() if name.partition(".")[0] not in idle}


def options_without_a_range(flags: Flags, space: Ranges) -> list[str]:
    """The numeric options of a user's algorithm that are neither given nor searched."""
    options = {} if registry.algorithms.is_ours(flags["algorithm"]) else options_of(_algorithm(flags))
    numeric = [name for name, option in options.items() if type(option.default) in (int, float)]
    return [name for name in numeric if f"algorithm_kwargs.{name}" not in flattened(flags) | space]


def draws(flags: Flags, space: Ranges, n_draws: int) -> list[Flags]:
    """Distinct settings, of which the first is `flags` itself. There are fewer only if `space` has no more.

    Sobol points cover the ranges evenly, and a longer search begins with a shorter one's. Each setting's points are
    shifted by a hash of its name, since SciPy's own scrambling could change, and a stored search would begin anew.
    """
    if not space:
        return [flags]
    kinds = {name: flag.kind for name, flag in FLAGS.items()}
    kinds |= {f"algorithm_kwargs.{name}": option.annotation for name, option in options_of(_algorithm(flags)).items()}
    shifts = [zlib.crc32(name.replace(".", " ", 1).encode()) / 2**32 for name in space]
    points = (qmc.Sobol(len(space), scramble=False).random_base2((16 * n_draws).bit_length()) + shifts) % 1
    found = {_identity(flags): flags}
    for point in points.tolist():
        if len(found) == n_draws:
            break
        shares = zip(space, point, strict=True)
        drawn = with_settings(flags, {name: space[name].at(share, is_whole(kinds.get(name))) for name, share in shares})
        found.setdefault(_identity(drawn), drawn)
    return list(found.values())


def _identity(flags: Flags) -> str:
    """The same for a draw that happens to spell out the defaults."""
    return json.dumps(result_settings(config_of(flags).as_stored()), sort_keys=True)


def _algorithm(flags: Flags) -> type[Algorithm]:
    """One of WILDS's own has no options or defaults that are known here, and nor has the base class."""
    name = flags["algorithm"]
    return Algorithm if name in checkout_algorithms(flags) else registry.algorithms.load(name)


def _compete(setting: str, values: list[object]) -> bool:
    flag, are_words = setting.partition(".")[0], any(isinstance(value, str | bool) for value in values)
    return flag not in _NEVER_SEARCHED and not (flag == "algorithm_kwargs" and are_words)


def _check_searchable(setting: str, one: Range, remedy: str) -> None:
    if not _compete(setting, one.values):
        raise UserError(f"{setting} cannot be searched: its values make separate rows or boards. {remedy}")


def _shared_ranges(flags: Flags) -> Ranges:
    """Around the recipe of the run's own model, since no one range of rates suits every model."""
    if flags.get("solver") == "exact":
        return {"weight_decay": Range("loguniform", [min(L2_PATH), max(L2_PATH)])}
    if flags["dataset"] not in registry.datasets:  # only the checkout knows the recipe
        return {}
    recipe = implied_flags(flags, _algorithm(flags).defaults)
    lr, decay = (convert(recipe[name], float) for name in ("lr", "weight_decay"))
    decays = [decay / 10, decay * 10] if decay else [1e-6, 1e-3]
    if has_linear_head(flags) and recipe["optimizer"] == "AdamW":
        decays = [0.01, 100.0]  # a head needs a strong penalty, and AdamW multiplies it by the rate
    return {"lr": Range("loguniform", [lr / 10, lr * 10]), "weight_decay": Range("loguniform", decays)}
