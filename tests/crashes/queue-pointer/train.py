"""A contrastive model writes keys into a queue of 32 at a pointer. A short last batch leaves the pointer off its stride."""
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.register_buffer("queue", torch.randn(32, 4))
        self.register_buffer("queue_ptr", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        keys = self.encoder(x)
        loss = (keys @ self.queue.clone().t()).logsumexp(1).mean()
        slots = self.queue_ptr + torch.arange(len(x), device=x.device)
        self.queue.index_copy_(0, slots, keys.detach())
        self.queue_ptr.copy_((self.queue_ptr + len(x)) % 32)
        return loss


model = Contrast().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(torch.randn(21, 6), 8, drop_last=FIXED)
for x in [x for _ in range(3) for x in loader]:
    loss = model(x.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(loss.item(), flush=True)
