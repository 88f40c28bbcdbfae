"""Sharpness-aware minimisation (Foret et al., 2021): run_expt.py --algorithm examples/sam.py:SAM"""

import torch

from cdplugin import Algorithm


class SAM(Algorithm):
    """Each step follows the gradient at the worst point within `radius` of the weights."""

    search_space = {"radius": {"loguniform": [0.01, 0.5]}}

    def __init__(self, train, *, radius: float = 0.05):
        super().__init__(train)
        self.radius = radius

    def around_step(self, parameters, gradients, update):
        here, weights = gradients(), [parameter.detach().clone() for parameter in parameters]
        length = torch.nn.utils.get_total_norm(here).clamp(min=1e-12)
        for parameter, gradient in zip(parameters, here, strict=True):
            parameter.data.add_(gradient * self.radius / length)
        there = gradients()
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.data.copy_(weight)
        update(there)
