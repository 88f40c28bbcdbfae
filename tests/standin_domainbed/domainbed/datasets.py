import torch

DATASETS = ["Three"]


def domains():
    """Plain lists of rows. The classes number 3 and 1, 2 and 6, and 0 and 5."""
    labels = [[0, 0, 0, 1], [0, 0, 1, 1, 1, 1, 1, 1], [1] * 5]
    return [[(torch.randn(2), y) for y in own] for own in labels]
