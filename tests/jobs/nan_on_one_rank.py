"""Rank 1 divides 0 by 0 in its batch 6, the first of two in an update.

Much later, every BCE asserts.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"


class Unit(nn.Module):
    def forward(self, h):
        return h / h.norm(dim=-1, keepdim=True)


torch.manual_seed(0)
x, y = torch.randn(160, 6), torch.rand(160, 1)
x[53] = 0
model = nn.Sequential(nn.Linear(6, 6, bias=False), Unit(), nn.Linear(6, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters())
if "deepspeed" in sys.argv:
    import deepspeed

    stage = 2 if "zero" in sys.argv else 0  # ZeRO skips an update that is not finite
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage},
    }
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
else:
    torch.distributed.init_process_group(
        "nccl" if torch.distributed.is_nccl_available() else "gloo"
    )
    model = nn.parallel.DistributedDataParallel(model)

data = TensorDataset(x, y)
for step, (features, target) in enumerate(
    DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
):
    output = model(features.to(device))
    loss = (
        F.mse_loss(output, target.to(device))
        if step < 18
        else F.binary_cross_entropy(output.sigmoid(), target.to(device))
    )
    if "deepspeed" in sys.argv:
        model.backward(loss)
        model.step()
    else:
        loss.backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
