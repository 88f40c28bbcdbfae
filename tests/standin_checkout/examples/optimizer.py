from transformers import AdamW  # gone from transformers, as in a real checkout


def optimizer_for(model, config):
    return AdamW(model.parameters(), lr=config.lr)
