"""A run chooses its own solver. A sweep only shares out flags that were given to methods of both kinds."""

from collections.abc import Mapping
from typing import Any

from cdplugin.core import registry
from cdplugin.core.errors import listing
from cdplugin.core.options import Range
from cdplugin.runs.flags import SGD_FLAGS
from cdplugin.runs.solvers import obstacle_to_exact
from cdplugin.sweeps.job_checks import config_of, is_of_the_checkout
from cdplugin.sweeps.search import Place


def with_fitting_flags(flags: Mapping[str, Any], ranges: Mapping[Place, Range], notes: list[str]) -> dict[str, Any]:
    """The flags of one method, without those that its solver would refuse. `notes` gets what the user should know."""
    for_sgd = [name for name in SGD_FLAGS if name in flags or (name,) in {place[:1] for place in ranges}]
    plain = {name: value for name, value in flags.items() if name not in (*SGD_FLAGS, "solver")}
    if flags.get("solver", "exact") != "exact" or not (for_sgd or "solver" in flags):
        return dict(flags)
    if config_of(plain).solver != "exact":
        if "solver" in flags:
            algorithm = registry.algorithms.load("ERM" if is_of_the_checkout(flags) else flags["algorithm"])
            obstacle = obstacle_to_exact(algorithm, config_of(plain).as_stored())
            notes.append(f"{flags['algorithm']} trains by SGD and not with --solver exact: {obstacle}.")
        return {name: value for name, value in flags.items() if name != "solver"}
    if "solver" in flags:
        notes += [f"{name} applies only to the runs that train by SGD, and not to the exact ones." for name in for_sgd]
        return plain | {"solver": "exact"}
    notes.append(
        f"With {listing(for_sgd)}, linear heads train by SGD. To fit them exactly where the method allows, "
        "add --solver exact."
    )
    return {**flags, "solver": "sgd"}  # a search's first draw may have none of these flags
