def _hparams(algorithm, dataset, seed):
    return {"lr": (0.1, 0.2), "class_balanced": (False, False)}


def default_hparams(algorithm, dataset):
    return {name: values[0] for name, values in _hparams(algorithm, dataset, 0).items()}
