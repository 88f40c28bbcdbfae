def initialize_model(config, d_out, is_featurizer=False):
    raise NotImplementedError("the stand-in has no models of its own")
