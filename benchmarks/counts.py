"""The Python calls, launches and syncs that capture adds to a training step and to a generated
token.

    python tests/simgpu/simgpu.py benchmarks/counts.py [LAYERS...]

It prints JSON, by mode and number of layers. A figure is that of the cheapest of twelve, from the
fourth on. That is the work that is never skipped: evidence is taken on a time budget, so any other
statistic would depend on the machine.
"""

from __future__ import annotations

import json
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import replay

NAMES = ("python_calls", "launches", "syncs")
UNCOUNTED = 3


class Meter:
    """A profile function that counts Python calls. `note` reads it, and the device's counters."""

    def __init__(self) -> None:
        self.calls = 0
        self.readings: list[list[int]] = []

    def __call__(self, frame: object, event: str, argument: object) -> None:
        self.calls += event == "call"

    def note(self, ids: Any = None, scores: Any = None) -> Any:
        """It is also a logits processor, which runs once for each token."""
        device = sys.modules["simgpu"].counts()
        self.readings.append([self.calls, device["launches"], device["syncs"]])
        return scores

    def cheapest(self) -> np.ndarray:
        return np.diff(self.readings[UNCOUNTED - 1 :], axis=0).min(0)


def training(model: Any, count: int) -> np.ndarray:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    meter = Meter()
    for step, (ids,) in enumerate(
        DataLoader(TensorDataset(torch.randint(128, (2 * (UNCOUNTED + count), 16))), 2)
    ):
        ids = ids.cuda()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == UNCOUNTED - 1:
            sys.setprofile(meter)
        meter.note()
    sys.setprofile(None)
    return meter.cheapest()


def generation(model: Any, count: int) -> np.ndarray:
    prompt = torch.randint(3, 128, (2, 8)).cuda()
    meter = Meter()
    length = {"min_new_tokens": UNCOUNTED + count, "max_new_tokens": UNCOUNTED + count}
    sys.setprofile(meter)
    model.eval().generate(
        prompt, do_sample=True, pad_token_id=0, logits_processor=[meter.note], **length
    )
    sys.setprofile(None)
    return meter.cheapest()


def main() -> None:
    transformers.logging.set_verbosity_error()
    torch.autograd.set_multithreading_enabled(
        False
    )  # so that the profiler sees hooks in the backward pass
    time.monotonic = time.perf_counter = (
        time.process_time
    )  # so that the time budgets do not see the machine's load
    results = {}
    for layers in map(int, sys.argv[1:] or (2, 32)):
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": layers,
            "num_attention_heads": 2,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=128, **sizes)
        ).cuda()
        bare = training(model, 2), generation(model, 2)
        for mode in ("default", "no-sync"):
            with (
                tempfile.TemporaryDirectory() as folder,
                replay.capture(folder, no_sync=mode == "no-sync"),
            ):
                recorded = training(model, 12), generation(model, 12)
            for name, without, with_capture in zip(("step", "token"), bare, recorded):
                results[f"{mode} {name} {layers}"] = dict(
                    zip(NAMES, (with_capture - without).tolist())
                )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
