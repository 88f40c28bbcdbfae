algorithm_defaults = {"ERM": {"train_loader": "standard", "uniform_over_groups": False}}
