"""Jobs on `cuda`: on a real GPU where there is one, and on the simulated device otherwise."""

import textwrap

import pytest

from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, capture, script

START = """
import os, signal, sys, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
ids, labels = torch.randint(50, (24, 6)), torch.randint(3, (24,))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(50, 8), nn.Dropout(), nn.Linear(8, 3)

    def forward(self, ids):
        return self.head(self.drop(self.embed(ids))).mean(1)

def train(model, **options):
    for x, y in DataLoader(TensorDataset(ids, labels), 4, **options):
        loss = F.cross_entropy(model(x.cuda()), y.cuda())
        loss.backward()
        print(loss.item())
"""


@pytest.fixture
def command_for(tmp_path):
    """The command that runs ``body`` after `START`."""

    def make(body):
        return ["python", *DEVICE_RUNNER, script(tmp_path, START + textwrap.dedent(body))]

    return make


@pytest.fixture
def on_device(command_for, tmp_path):
    """Capture a job into the `folder` fixture."""

    def run(body, *flags, env=None):
        return capture(
            command_for(body), tmp_path, "--keep", *flags, env=DEVICE_ENVIRONMENT | (env or {})
        )

    return run
