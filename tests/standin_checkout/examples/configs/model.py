model_defaults = {}
