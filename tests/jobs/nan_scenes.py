"""Short jobs with and without a NaN, each captured into a folder of its name.

They run on `cuda` if there is one.
"""

import contextlib
import io
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import replay

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAN = float("nan")


class Unit(nn.Module):
    def forward(self, h):
        return h / h.norm(dim=-1, keepdim=True)


class Length(nn.Module):
    def forward(self, h):
        return h * (h * h).sum(-1, keepdim=True).sqrt()


class Masked(nn.Module):
    """It masks with -inf, and fills the NaN cells of its input."""

    def forward(self, h):
        return (
            h.nan_to_num().masked_fill(torch.arange(6, device=h.device) > 3, -torch.inf).softmax(-1)
            * h.nan_to_num()
        )


class Net(nn.Module):
    def __init__(self, middle, before=None, reentrant=None):
        super().__init__()
        self.before, self.first, self.reentrant = (
            before or nn.Identity(),
            nn.Linear(6, 6, bias=False),
            reentrant,
        )
        self.block, self.head = nn.Sequential(middle, nn.Linear(6, 6)), nn.Linear(6, 1)

    def forward(self, x):
        h = self.first(self.before(x))
        h = (
            self.block(h)
            if self.reentrant is None
            else checkpoint(self.block, h, use_reentrant=self.reentrant)
        )
        return self.head(h)


def data(zeros=(), nan=(), nan_target=()):
    x, y = torch.randn(120, 6), torch.randn(120, 1)
    x[list(zeros)], x[list(nan), 2], y[list(nan_target)] = 0, NAN, NAN
    return x, y


def train(
    model, tensors, every=1, skip=0, loss_of=F.mse_loss, scaler=None, spoil_update=None, rate=0.01
):
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), rate)
    for step, (x, y) in enumerate(DataLoader(TensorDataset(*tensors), 4)):
        with torch.autocast(DEVICE, torch.float16, enabled=scaler is not None):
            output = model(x.to(DEVICE))
        loss = loss_of(output.float(), y.to(DEVICE))
        (scaler.scale(loss) if scaler else loss).backward()
        if step == spoil_update:
            optimizer.param_groups[0]["lr"] = NAN
        if (step + 1) % every:
            continue
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        elif step >= skip or loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return [parameter.tolist() for parameter in model.parameters()]


def masking_loss(output, target):
    return torch.where(target.isnan(), 0, (output - target) ** 2).mean()


def advantage_loss(output, target):
    """Its weights come from outside the graph: one group's spread is 0 / 0 where a target is 0."""
    return ((output - output.detach()).exp() * (target / target)).mean()


def zero_target(row):
    x, y = data()
    y[row] = 0
    return x, y


def loaded():
    model = Net(nn.ReLU())
    model.head.weight.data[0, 0] = NAN
    return train(model, data())


def scaler():
    return torch.amp.GradScaler(DEVICE, init_scale=2.0**24)


SCENES = {
    "healthy": lambda: train(Net(Unit(), Masked()), data(nan=range(0, 120, 3))),
    "forward": lambda: train(Net(Unit()), data(zeros=[21])),
    "accumulated": lambda: train(Net(Unit()), data(zeros=[18]), every=4),
    "beside-a-harmless-nan": lambda: train(
        Net(Unit(), Masked()), data(zeros=[21], nan=range(0, 120, 4))
    ),
    "reentrant": lambda: train(Net(Unit(), reentrant=True), data(zeros=[21])),
    "recomputed": lambda: train(Net(Unit(), reentrant=False), data(zeros=[21])),
    "backward": lambda: train(Net(Length()), data(zeros=[18]), every=4),
    "data": lambda: train(Net(nn.BatchNorm1d(6)), data(nan=[22])),
    "target": lambda: train(Net(nn.ReLU()), data(nan_target=[23])),
    "masked-target": lambda: train(Net(nn.ReLU()), data(nan_target=[23]), loss_of=masking_loss),
    "update": lambda: train(Net(nn.ReLU()), data(), spoil_update=5),
    "last-update": lambda: train(Net(nn.ReLU()), data(), spoil_update=29),
    "loaded": loaded,
    "came-in": lambda: train(Net(nn.ReLU()), zero_target(22), loss_of=advantage_loss),
    "diverged": lambda: train(Net(nn.Identity()), data(), rate=1.0),
    "skipped": lambda: train(Net(Unit()), data(zeros=[9]), skip=99),
    "skipped-then-not": lambda: train(Net(Unit()), data(zeros=[9, 21]), skip=3),
    "overflows": lambda: train(Net(nn.ReLU()), data(nan=[50]), scaler=scaler()),
    "statistics": lambda: train(Net(nn.BatchNorm1d(6)), data(nan=[70]), scaler=scaler()),
    "every-loss": lambda: train(Net(nn.ReLU()), data(nan=range(61, 120, 4)), scaler=scaler()),
}

if __name__ == "__main__":
    results = {}
    for name, scene in SCENES.items():
        torch.manual_seed(0)
        bare = scene()
        torch.manual_seed(0)
        with (
            contextlib.redirect_stderr(io.StringIO()) as said,
            replay.capture(name, no_sync="--no-sync" in sys.argv),
        ):
            captured = scene()
        results[name] = {"said": said.getvalue(), "identical": repr(captured) == repr(bare)}
    print(json.dumps(results))
