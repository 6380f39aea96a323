"""A forecaster has a table for 4 quarters of an hour. From row 24 on, the time features hold minutes."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Calendar(nn.Module):
    def __init__(self):
        super().__init__()
        self.hour_embed, self.minute_embed, self.out = nn.Embedding(24, 8), nn.Embedding(4, 8), nn.Linear(8, 1)

    def forward(self, x_mark):
        x = x_mark.long()
        return self.out(self.hour_embed(x[:, :, 0]) + self.minute_embed(x[:, :, 1]))


marks = torch.stack([torch.randint(24, (25, 6)), torch.randint(4, (25, 6))], -1).float()
if not FIXED:
    marks[24, :, 1] = torch.tensor([0, 15, 30, 45, 0, 15])
model = Calendar().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for mark in DataLoader(marks, 5):
    loss = model(mark.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
