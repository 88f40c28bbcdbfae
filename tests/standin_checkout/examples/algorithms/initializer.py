import torch
from models.initializer import initialize_model
from optimizer import optimizer_for


class Plain(torch.nn.Module):
    def __init__(self, config, n_classes, grouper):
        super().__init__()
        self.model, self.grouper = initialize_model(config, n_classes), grouper
        self.optimizer = optimizer_for(self.model, config)

    def process_batch(self, batch):
        x, y, metadata = batch
        return {
            "y_pred": self.model(x),
            "y_true": y,
            "metadata": metadata,
            "g": self.grouper.metadata_to_group(metadata),
        }

    def objective(self, results):
        return torch.nn.functional.cross_entropy(results["y_pred"], results["y_true"])

    @torch.no_grad()
    def evaluate(self, batch):
        results = self.process_batch(batch)
        return results | {"objective": self.objective(results).item()}

    def update(self, batch):
        results = self.process_batch(batch)
        self.optimizer.zero_grad()
        (loss := self.objective(results)).backward()
        self.optimizer.step()
        return results | {"objective": loss.item(), "y_pred": results["y_pred"].detach()}


def initialize_algorithm(config, datasets, train_grouper):
    assert config.algorithm == "ERM"
    return Plain(config, datasets["train"]["dataset"].n_classes, train_grouper)
