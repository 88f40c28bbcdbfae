algorithms = ["ERM"]
models = ["their_model"]
