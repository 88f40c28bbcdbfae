"""What an algorithm declares that it requires: checked before it is built, and worded for leaderboards."""

from cdplugin.algorithms.arguments import TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.runs.config import RunConfig

# Each requirement, with what it costs a user. Features cost nothing; `Step.build` checks the model for them.
_ON_A_BOARD = {
    "features": (),
    "train_attribute": ("attribute labels",),
    "val_attribute": ("attribute labels", "validation data"),
    "editor": ("an editor",),
}


def build_algorithm(train: TrainingSummary, config: RunConfig) -> Algorithm:
    algorithm_class = registry.algorithms.load(config.algorithm)
    _check(algorithm_class, config.algorithm, train)
    algorithm = algorithm_class(train, **config.algorithm_kwargs)
    _check(algorithm, config.algorithm, train)  # its options may have changed what it requires
    return algorithm


def needs_of(algorithm: Algorithm) -> list[str]:
    words = [word for name, costs in _ON_A_BOARD.items() if name in algorithm.requires for word in costs]
    return list(dict.fromkeys([*words, *algorithm.needs]))


def _check(algorithm: Algorithm | type[Algorithm], name: str, train: TrainingSummary) -> None:
    if isinstance(algorithm.requires, str):
        raise UserError(f"The requires of {name} must be a set, such as {{{algorithm.requires!r}}}.")
    for requirement in algorithm.requires:
        if requirement not in _ON_A_BOARD:
            raise unknown(f"requirement of {name},", str(requirement), _ON_A_BOARD)
    if "editor" in algorithm.requires and train.editor is None:
        raise UserError(
            f"{name} needs an editor, and this dataset has none. Supply one with --dataset_kwargs editor=gender, "
            "editor=words:FILE, editor=rewrites:FILE or editor=module:function; a table can also mark its pairs "
            "with pair=COLUMN."
        )
