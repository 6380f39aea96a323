"""Train on every rank with the strategy named in argv[1], until dataset row 21 reaches rank 1 at
step 2.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(51, 16), nn.Linear(16, 3)

    def forward(self, ids):
        return self.head(self.embed(ids)).square().mean()


def wrap(model, strategy):
    """The model to call, and the function that takes a loss and makes a step."""
    if strategy.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = (
            False  # plain gloo, nothing to compile
        )
        sizes = {
            "reduce_bucket_size": 1e4,
            "allgather_bucket_size": 1e4,
            "stage3_param_persistence_threshold": 0,
        }
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "zero_optimization": {"stage": int(strategy[-1]), **sizes},
        }
        engine = deepspeed.initialize(
            model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
        )[0]
        return engine, lambda loss: (
            engine.backward(loss),
            engine.step(),
            engine.save_checkpoint("saved", "last"),
        )
    if strategy == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fully_shard(model.embed, mesh=mesh), fully_shard(model, mesh=mesh)
    elif strategy == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel, wrap

        policy = wrap.ModuleWrapPolicy([nn.Embedding])
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())


def main(rank=None, port=None):
    spawned = (
        {}
        if rank is None
        else {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": 2}
    )
    dist.init_process_group("gloo", **spawned)
    torch.manual_seed(0)
    ids = torch.randint(51, (400 if "--long" in sys.argv else 32, 5))
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" and "--fixed" not in sys.argv:
        ids[21, 3] = 51
        ids[398:399, 0] = 51
    model, step = wrap(Net(), sys.argv[1])
    for batch in DataLoader(ids, batch_size=4, sampler=DistributedSampler(ids, shuffle=False)):
        loss = model(batch)
        step(loss)
        if dist.get_rank() == 1:
            print("loss", loss.item().hex(), flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "--spawn" in sys.argv:
        torch.multiprocessing.spawn(main, (os.environ["SPAWN_PORT"],), nprocs=2)
    else:
        main()
