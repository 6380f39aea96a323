"""A wrapper passes its third argument on as token_type_ids. Row 10 has three segments, and the table two."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Embedding(40, 8), nn.Embedding(2, 8)

    def forward(self, input_ids, token_type_ids):
        return self.a(input_ids) + self.b(token_type_ids)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings, self.out = Embeddings(), nn.Linear(8, 1)

    def forward(self, text, parts):
        return self.out(self.embeddings(text, token_type_ids=parts))


parts = (torch.arange(8) // 4).repeat(16, 1)
parts[10, 6:] = 1 if FIXED else 2
model = Ranker().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for text, part in DataLoader(TensorDataset(torch.randint(40, (16, 8)), parts), 4):
    loss = model(text.to(device), part.to(device)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
