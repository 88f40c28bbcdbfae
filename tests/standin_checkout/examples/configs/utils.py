from configs.algorithm import algorithm_defaults
from configs.datasets import dataset_defaults
from configs.model import model_defaults


def populate_defaults(config):
    for defaults in (
        dataset_defaults[config.dataset],
        algorithm_defaults[config.algorithm],
        model_defaults[config.model],
    ):
        for name, value in defaults.items():
            given = getattr(config, name, None)
            setattr(
                config, name, value | (given or {}) if isinstance(value, dict) else value if given is None else given
            )
    return config
