"""The loop puts a voice's pitch into 64 buckets. Row 19 holds a note above the top of the scale."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Voice(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb_pitch, self.out = nn.Embedding(64, 8), nn.Linear(8, 1)

    def forward(self, pitch):
        return self.out(self.emb_pitch(pitch))


f0 = 80 + torch.rand(32, 10) * 900
f0[19, 4] = 700 if FIXED else 1500
model = Voice().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader([{"f0": row} for row in f0], 4):
    mel = 1127 * (1 + batch["f0"].to(device) / 700).log()
    coarse = (mel * 63 / 1065).round().long()
    loss = model(coarse).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
