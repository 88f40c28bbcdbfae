"""Section 5 of the augmentation paper: a sheet that names the context to assume, for people or a language model."""
