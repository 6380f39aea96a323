"""The recipe in docs/guard.md: under --guard, all ranks skip a batch that would assert on any of
them.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import replay

dist.init_process_group("gloo")
torch.manual_seed(0)
ids = torch.randint(51, (32, 5))
ids[21, 3] = 51
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(51, 4), nn.Linear(4, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step, batch in enumerate(
    DataLoader(ids, batch_size=4, sampler=DistributedSampler(ids, shuffle=False))
):
    failed = torch.zeros((), device=batch.device)
    try:
        loss = model(batch).mean()
    except replay.GuardError:
        failed += 1
    dist.all_reduce(failed)
    if failed:
        print(f"skipped {step}\n", end="")
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"weights {sum(p.sum() for p in model.parameters()).item().hex()}\n", end="")
dist.destroy_process_group()
