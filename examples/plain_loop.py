"""Prior correction in a plain PyTorch loop. The second feature is a shortcut."""

import torch

from cdplugin import PriorCorrectedLoss

torch.manual_seed(0)
y = torch.randint(2, (5000,))
z = torch.where(torch.rand(5000) < 0.9, y, 1 - y)
x = torch.stack([2.0 * y - 1 + torch.randn(5000), 2.0 * z - 1], dim=1)

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
criterion = PriorCorrectedLoss(y, z)  # in place of CrossEntropyLoss()
for _ in range(500):
    loss = criterion(model(x), y, z)  # now with z
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

signal, shortcut = (model.weight[1] - model.weight[0]).tolist()
print(f"Weight on the signal {signal:.2f} (ideal 2), on the shortcut {shortcut:.2f} (ideal 0)")
