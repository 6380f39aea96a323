"""The model takes lists of item ids, and pads them itself. One list of row 9 holds item 50 of 50."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Session(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.out = nn.Embedding(50, 8), nn.Linear(8, 1)

    def forward(self, histories):
        width = max(map(len, histories))
        padded = torch.tensor([history + [0] * (width - len(history)) for history in histories], device=device)
        return self.out(self.items(padded).mean(1))


histories = [torch.randint(0, 50, (2 + n % 4,)).tolist() for n in range(16)]
histories[9][2] = 49 if FIXED else 50
model = Session().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in DataLoader(histories, 4, collate_fn=list):
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
