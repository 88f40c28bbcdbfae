dataset_defaults = {}
split_defaults = {}
