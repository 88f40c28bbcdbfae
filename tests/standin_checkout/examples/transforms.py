def initialize_transform(transform_name, config, dataset, is_training, additional_transform_name=None):
    raise NotImplementedError("the stand-in has no models of its own")
