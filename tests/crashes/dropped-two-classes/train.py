"""The loop replaces labels with a null class at random. With two classes and four rows, little else tells its value from a sample's."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.body = nn.Embedding(3 if FIXED else 2, 8), nn.Linear(8, 8)

    def forward(self, x, y):
        return self.body(x + self.classes(y))


model = Denoiser().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in DataLoader(TensorDataset(torch.randn(96, 8), torch.randint(2, (96,))), 4):
    y[torch.rand(4) < 0.04] = 2
    loss = model(x.to(device), y.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
