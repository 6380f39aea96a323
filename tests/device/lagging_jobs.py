"""Jobs that never sync by themselves: python lagging_jobs.py NAME:MODE:DATA...

Each runs in a fork, so that one import of torch serves all, and records into a folder of that name.
MODE is bare, blocking or no-sync, and DATA is good or the dataset row to spoil.
"""

import contextlib
import gc
import importlib
import itertools
import json
import os
import sys
import traceback

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import replay

ROWS, VOCABULARY = 240, 50
JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop, self.head = (
            nn.Embedding(VOCABULARY, 8),
            nn.Dropout(),
            nn.Linear(8, VOCABULARY),
        )
        self.register_buffer("order", torch.arange(8).flip(0))

    def forward(self, ids):
        return self.head(self.drop(self.embed(ids))[..., self.order]).mean(1)


def data(bad_id=None, bad_label=None, width=6):
    ids, labels = torch.randint(VOCABULARY, (ROWS, width)), torch.randint(VOCABULARY, (ROWS,))
    if bad_id is not None:
        ids[bad_id, 2] = VOCABULARY
    if bad_label is not None:
        labels[bad_label] = -1
    return ids, labels


def loader(*tensors, **options):
    return DataLoader(TensorDataset(*tensors), 4, **options)


def up(tensor):
    return tensor.cuda(non_blocking=True)


def learn(model, ids, labels):
    loss = F.cross_entropy(model(up(ids)), up(labels))
    loss.backward()
    return loss.detach()


@job
def plain(model, bad):
    return [learn(model, *batch) for batch in loader(*data(bad_id=bad))]


@job
def label(model, bad):
    return [learn(model, *batch) for batch in loader(*data(bad_label=bad), shuffle=True)]


@job
def no_loader(model, bad):
    ids, labels = data(bad_id=bad)
    return [learn(model, *batch) for batch in zip(ids.split(4), labels.split(4))]


@job
def device_batches(model, bad):
    return [learn(model, *batch) for batch in loader(*map(up, data(bad_id=bad)))]


@job
def window_with_gaps(model, bad):
    """It fetches ahead, skips batches, and calls the model twice on each of the others."""
    batches, losses = iter(loader(*data(bad_label=bad))), []
    while window := list(itertools.islice(batches, 16)):
        for ids, labels in window[::2]:
            with torch.no_grad():
                model(up(ids))
            losses.append(learn(model, ids, labels))
    return losses


@job
def side_stream(model, bad):
    side, losses, ready = torch.cuda.Stream(), [], None
    for batch in loader(*data(bad_id=bad), pin_memory=True):
        with torch.cuda.stream(side):
            coming = [up(tensor) for tensor in batch]
        if ready:
            losses.append(learn(model, *ready))
        torch.cuda.current_stream().wait_stream(side)
        ready = coming
    return losses


@job
def decoding(model, bad):
    """Without a cache, so only the ids show that a call continues its batch."""
    outputs = []
    with torch.inference_mode():
        for number, (ids, _) in enumerate(itertools.islice(loader(*data()), 10)):
            ids = up(ids)
            for position in range(20):
                weights = model.eval()(ids).softmax(-1)
                if bad is not None and (number, position) == (bad // 4, 17):
                    weights = weights / up((torch.arange(4) != bad % 4).float())[:, None]
                ids = torch.cat([ids, torch.multinomial(weights, 1)], 1)
            outputs.append(ids.sum().float())
    return outputs


@job
def wide_batches(model, bad):
    """More is in flight than the byte budget allows."""
    return [learn(model, *batch) for batch in loader(*data(bad_id=bad, width=1000))]


def syncs():
    return sys.modules["simgpu"].counts()["syncs"] if "simgpu" in sys.modules else 0


def run(spec):
    name, mode, row = spec.split(":")
    torch.manual_seed(0)
    model = Net().cuda()
    budget = {"max_bytes": 1 << 20} if name == "wide_batches" else {}
    recording = replay.capture(spec, keep=True, no_sync=mode == "no-sync", **budget)
    outside = syncs()
    with contextlib.nullcontext() if mode == "bare" else recording:
        inside = syncs()
        result = JOBS[name](model, None if row == "good" else int(row))
        added = syncs() - inside
    if (
        mode == "no-sync"
    ):  # the default mode also asks, at both ends of the block, whether the device is alive
        added = syncs() - outside
    result = torch.stack(result).tolist()
    with open(f"{spec}.json", "w") as file:
        json.dump({"syncs": added, "result": result}, file)


if __name__ == "__main__":
    for module in ("replay.notebook.block", "replay.record.session"):
        importlib.import_module(module)
    gc.freeze()

    for spec in sys.argv[1:]:
        if os.fork() == 0:
            try:
                run(spec)
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(0)
        os.wait()
