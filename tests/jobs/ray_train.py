"""The recipe of docs/clusters.md on the real Ray Train: ``ray_train.py SIMGPU``.

Two workers train on the simulated device until dataset row 21 reaches rank 1 at step 2.
"""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

# Ray stays on loopback, and reports nothing. It reads these at import.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import replay


def train(config):
    torch.manual_seed(0)
    ids = torch.randint(51, (32, 5))
    ids[21, 3] = 51
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Embedding(51, 16), nn.Linear(16, 3)).cuda()
    )
    for batch in DataLoader(ids, 4, sampler=DistributedSampler(ids, shuffle=False)):
        loss = model(batch.cuda()).square().mean()
        loss.backward()
        loss.item()


def train_loop_per_worker(config):
    runpy.run_path(config["simgpu"])["install"]()
    with replay.capture(config["crash_dir"]):
        train(config)


# Ray's API server asks the clouds' metadata addresses where it runs, even with usage statistics
# off.
with mock.patch("ray._private.node.Node.start_api_server"):
    ray.init(
        address="local",
        num_cpus=4,
        num_gpus=0,
        object_store_memory=100 << 20,
        _temp_dir=os.environ["RAY_TMPDIR"],
    )
here = Path.cwd()
TorchTrainer(
    train_loop_per_worker,
    train_loop_config={"simgpu": sys.argv[1], "crash_dir": str(here / "crash_dir")},
    scaling_config=ScalingConfig(num_workers=2),
    run_config=RunConfig(storage_path=str(here / "results")),
).fit()
