"""Whatever predicts: a finished run, a Hugging Face classifier or a function."""
