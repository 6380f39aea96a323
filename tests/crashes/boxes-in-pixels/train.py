"""The loss turns box centres into cells in the loop. Row 13 gives its centre in pixels, and not as a fraction."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


def cell_targets(boxes, scores):
    grid = scores.size(2)
    cells = (boxes * grid).long()
    wanted = torch.zeros_like(scores)
    wanted[torch.arange(len(boxes), device=boxes.device), cells[:, 1], cells[:, 0]] = 1
    return wanted


boxes = torch.rand(32, 2) * 0.99
if not FIXED:
    boxes[13] = torch.tensor([11.0, 17.0])
model = nn.Conv2d(3, 1, 4, stride=4).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for images, centres in DataLoader(TensorDataset(torch.rand(32, 3, 24, 24), boxes), 8):
    scores = model(images.to(device))[:, 0]
    loss = F.binary_cross_entropy_with_logits(scores, cell_targets(centres.to(device), scores))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
