"""The batch is laid out time first, and the model reads its length from axis 1. That is the batch size, 24, against 16 positions."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.out = nn.Embedding(30, 8), nn.Embedding(16, 8), nn.Linear(8, 1)

    def forward(self, src):
        batch_size, src_len = src.shape
        pos = torch.arange(src_len, device=src.device).repeat(batch_size, 1)
        return self.out(self.words(src) + self.places(pos))


sentences = [torch.randint(1, 30, (3 + n % 7,)) for n in range(48)]
model = Encoder().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for src in DataLoader(sentences, 24, collate_fn=lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=FIXED)):
    loss = model(src.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
