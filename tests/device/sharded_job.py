"""Train a model that is sharded over the ranks: ``sharded_job.py fsdp2|tensor-parallel FAULT``.

The fault is ``id``, ``label`` or ``none``, and lies in dataset row 21.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, ids):
        hidden = self.embed(ids)
        hidden = hidden + self.down(self.up(hidden).relu())
        return self.head(hidden).mean(1)


strategy, fault = sys.argv[1:]
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
ids = torch.randint(50, (32, 6))
labels = torch.randint(4, (32,))
if fault == "id":
    ids[21, 3] = 50
if fault == "label":
    labels[21] = 4
data = TensorDataset(ids, labels)

model = Net().cuda()
if strategy == "fsdp2":
    for part in (model.embed, model.up, model.down, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    sampler = DistributedSampler(data, shuffle=False)
else:
    plan = {
        "embed": ColwiseParallel(output_layouts=Replicate()),
        "up": ColwiseParallel(),
        "down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    sampler = None  # every rank sees every batch

optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(data, 4, sampler=sampler):
    loss = F.cross_entropy(model(x.cuda()), y.cuda())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == mesh.size() - 1:
        print("loss", loss.item().hex(), flush=True)
dist.destroy_process_group()
