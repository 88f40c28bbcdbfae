from torch.utils.data import DataLoader


def InfiniteDataLoader(dataset, weights, batch_size):
    """Its one batch holds the last rows."""
    return DataLoader(dataset, batch_sampler=[range(len(dataset) - batch_size, len(dataset))])
