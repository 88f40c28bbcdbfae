"""What an algorithm declares: checked before training, and worded for leaderboards."""

import logging

from cdplugin.algorithms.arguments import TrainingSummary
from cdplugin.algorithms.base import Algorithm
from cdplugin.core import registry
from cdplugin.core.errors import UserError, unknown
from cdplugin.runs.config import Options, RunConfig
from cdplugin.runs.flags import CHECKOUT_ONLY, FLAGS
from cdplugin.training.hooks import HOOKS, own_function, own_hook

# Each requirement, with what it costs a user. Features cost nothing; `Step` checks the model for them.
_ON_A_BOARD = {
    "features": (),
    "train_attribute": ("attribute labels",),
    "val_attribute": ("attribute labels", "validation data"),
    "editor": ("an editor",),
}
log = logging.getLogger(__name__)


def build_algorithm(train: TrainingSummary, config: RunConfig) -> Algorithm:
    algorithm_class = registry.algorithms.load(config.algorithm)
    algorithm = checked_algorithm(algorithm_class, config.algorithm, train, config.algorithm_kwargs)
    _warn_of_likely_mistakes(algorithm, config)
    return algorithm


def checked_algorithm(
    algorithm_class: type[Algorithm], name: str, train: TrainingSummary, options: Options
) -> Algorithm:
    _check(algorithm_class, name, train)
    algorithm = algorithm_class(train, **options)
    if "_modules" not in vars(algorithm):
        raise UserError(f"The __init__ of {name} must begin with super().__init__(train).")
    _check(algorithm, name, train)  # its options may have changed what it requires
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
            "editor=names, editor=identity, editor=words:FILE, editor=rewrites:FILE or editor=module:function. Images "
            "get one from masks=FOLDER, and a table can also mark its pairs with pair=COLUMN."
        )


def _warn_of_likely_mistakes(algorithm: Algorithm, config: RunConfig) -> None:
    name = config.algorithm
    for key in algorithm.defaults:
        if key not in FLAGS and key not in CHECKOUT_ONLY:
            log.warning("The defaults of %s name %r, which is no flag of run_expt.py and does nothing.", name, key)
    is_declared = "train_attribute" in algorithm.requires or "attribute labels" in algorithm.needs
    if not is_declared and _loss_names_the_attribute(algorithm):
        log.warning(
            'The loss of %s seems to read z or group, but its requires lacks "train_attribute". Add that, or boards '
            "will count it among the methods that train without attribute labels.",
            name,
        )
    overrides_a_hook = any(getattr(type(algorithm), hook) is not getattr(Algorithm, hook) for hook in HOOKS)
    if type(algorithm) is not Algorithm and not overrides_a_hook and not algorithm.defaults:
        log.warning("%s overrides none of the hooks (%s), so it trains as ERM.", name, ", ".join(HOOKS))
    if config.freeze_featurizer and "features" in algorithm.requires and own_hook(algorithm, "objective"):
        log.warning("--freeze_featurizer fixes the features, so a penalty of %s on them alone changes nothing.", name)


def _loss_names_the_attribute(algorithm: Algorithm) -> bool:
    """As far as the names in its own code tell."""
    hooks = filter(None, (own_function(type(algorithm), name) for name in ("loss", "objective")))
    return any({"z", "group"} & set(hook.__code__.co_names) for hook in hooks)
