import torch

ALGORITHMS = ["ERM", "JTT"]


class ERM(torch.nn.Module):
    def __init__(self, shape, n_classes, n_domains, hparams):
        super().__init__()
        self.hparams = hparams
        self.network = torch.nn.Sequential(torch.nn.Linear(shape[0], 4), torch.nn.Linear(4, n_classes))
        self.optimizer = torch.optim.SGD(self.network.parameters(), hparams["lr"])

    def predict(self, x):
        return self.network(x)

    def update(self, batches):
        return {"loss": "theirs"}


JTT = ERM
