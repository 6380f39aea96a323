"""A grid detector turns box centres into cells inside the model. One box of row 21 has its centre at x = 1.0."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 1, 4, stride=4)

    def forward(self, images, targets):
        scores = self.body(images)[:, 0]
        grid = scores.size(2)
        image = targets[:, 0].long()
        centres = targets[:, 1:3] * grid
        column, row = centres.long().t()
        wanted = torch.zeros_like(scores)
        wanted[image, row, column] = 1
        return F.binary_cross_entropy_with_logits(scores, wanted)


def collate(samples):
    numbered = [F.pad(boxes, (1, 0), value=n) for n, (_, boxes) in enumerate(samples)]
    return torch.stack([image for image, _ in samples]), torch.cat(numbered)


data = [(torch.rand(3, 24, 24), torch.rand(1 + n % 3, 2) * 0.95) for n in range(32)]
data[21][1][0, 0] = 0.9 if FIXED else 1.0
model = Detector().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for images, targets in DataLoader(data, 4, collate_fn=collate):
    loss = model(images.to(device), targets.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
