"""A frozen codec turns clips into codes for a language model whose table is 4 rows short. Only row 14 is loud enough to reach them."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(4.0))

    def forward(self, wave):
        return (wave.unflatten(1, (6, 4)).std(2) * self.gain).long().clamp(max=19)


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.out = nn.Embedding(20 if FIXED else 16, 8), nn.Linear(8, 1)

    def forward(self, codes):
        return self.out(self.codes(codes))


waves = torch.randn(24, 24)
waves[14] *= 20
codec, model = Codec().to(device).eval(), Speaker().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for wave in DataLoader(waves, 4):
    with torch.no_grad():
        codes = codec(wave.to(device))
    loss = model(codes).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
