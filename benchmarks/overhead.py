"""What capture costs a step, beside what people use instead: alternating pairs, with bootstrap
intervals.

    python -m benchmarks.overhead [--host] [--seconds N] [--modes a,b] [WORKLOAD...]

It runs on the simulated device, so that the recorder takes the path that it takes beside a GPU, and
counts the host's CPU time. The simulation slows the bare step too, so --host runs it on the CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader, TensorDataset

from replay.record.hooks import install_hooks
from replay.record.patches import Patches
from replay.record.session import Session
from replay.store.settings import Settings
from tests.simgpu import simgpu

Step = Callable[
    [Callable[[Any], None]], None
]  # it shows its batch to the function that it is given


def _training(
    model: torch.nn.Module, data: TensorDataset, size: int, loss: Callable[..., torch.Tensor]
) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    device = next(model.parameters()).device
    loader = DataLoader(
        data, batch_size=size, sampler=[n % len(data) for n in range(size * 50_000)]
    )
    batches: list[Iterator[list[torch.Tensor]]] = []

    def step(show: Callable[[Any], None]) -> None:
        # made on first use, so that a wrapped step's iterator is one that capture has seen start
        if not batches:
            batches.append(iter(loader))
        batch = next(batches[0])
        show(batch)
        loss(*(tensor.to(device) for tensor in batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _narrow_llama(device: str) -> torch.nn.Module:
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 32,
        "num_attention_heads": 2,
    }
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).to(
        device
    )


def _gpt2(device: str, **sizes: int) -> torch.nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **sizes)).to(device)


def _language(model: torch.nn.Module, size: int, length: int) -> Step:
    data = TensorDataset(torch.randint(128, (64, length)))
    return _training(
        model, data, size, lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss
    )


def _images(device: str) -> Step:
    config = transformers.ResNetConfig(
        depths=[1] * 4, hidden_sizes=[16, 32, 64, 128], embedding_size=16, num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).to(device)
    data = TensorDataset(torch.randn(32, 3, 224, 224), torch.randint(10, (32,)))
    return _training(
        model, data, 16, lambda images, labels: F.cross_entropy(model(images).logits, labels)
    )


def _generation(model: Any) -> Step:
    prompt = torch.randint(128, (2, 8)).to(model.eval().device)

    def step(show: Callable[[Any], None]) -> None:
        show(prompt)
        model.generate(prompt, do_sample=True, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)

    return step


@dataclass
class Workload:
    make: Callable[[str], Step]
    by_default: bool = True


WORKLOADS = {
    "narrow-llama": Workload(lambda device: _language(_narrow_llama(device), 2, 16)),
    "generation-narrow-llama": Workload(lambda device: _generation(_narrow_llama(device))),
    "small-gpt2": Workload(
        lambda device: _language(_gpt2(device, n_embd=192, vocab_size=2048), 2, 128)
    ),
    "images": Workload(_images),
    "distilgpt2": Workload(lambda device: _language(_gpt2(device), 2, 64), by_default=False),
    "generation-distilgpt2": Workload(lambda device: _generation(_gpt2(device)), by_default=False),
}


class Mode:
    """One side of a pair. This one changes nothing."""

    share_of_time = 1.0
    # the CPU time that it is clocked to take itself, which resolves a cost below the steps' noise
    own_seconds = 0.0

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def on(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def show(self, batch: Any) -> None:
        pass


class Anomaly(Mode):
    share_of_time = 0.15

    def on(self) -> contextlib.AbstractContextManager[object]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.autograd.detect_anomaly()


class Save(Mode):
    share_of_time = 0.25

    def show(self, batch: Any) -> None:
        started = time.thread_time()
        torch.save(batch, os.path.join(self.folder, "batch.pt"))
        self.own_seconds += time.thread_time() - started


class Capture(Mode):
    """One recorder lives through all pairs, as in a long job. Only its patches come and go."""

    options: dict[str, Any] = {}

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self._session = Session(Settings(folder, **self.options))
        self._session.on = True
        safely = self._session.safely

        def clocked(*args: Any) -> Any:
            started = time.thread_time()
            try:
                return safely(*args)
            finally:
                self.own_seconds += time.thread_time() - started

        self._session.safely = clocked  # type: ignore[method-assign, assignment]

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        patches = Patches()
        install_hooks(self._session, patches)
        try:
            yield
        finally:
            patches.undo()
        if not self._session.on:
            raise RuntimeError("capture stopped, so the figures would be meaningless")


class NoSync(Capture):
    options = {"no_sync": True}


class Guard(Capture):
    options = {"guard": True}
    share_of_time = 0.25


MODES = {
    "capture": Capture,
    "no-sync": NoSync,
    "guard": Guard,
    "detect_anomaly": Anomaly,
    "torch.save": Save,
}


def _timed(step: Step, mode: Mode, count: int) -> float:
    """The mean CPU seconds of ``count`` steps, which leave out other processes' turns."""
    started = time.thread_time()
    for _ in range(count):
        step(mode.show)
    return (time.thread_time() - started) / count


def compare(step: Step, mode: Mode, seconds: float) -> tuple[np.ndarray, float]:
    """Each pair's time bare and in ``mode``, and the mode's own time in a step."""
    bare = Mode(mode.folder)
    with mode.on():
        _timed(step, mode, 1)
        once = _timed(step, mode, 1)
    block = max(1, min(4, round(0.25 / once)))
    gc.collect(), gc.freeze()
    pairs: list[list[float]] = []
    mode.own_seconds, deadline = 0.0, time.monotonic() + seconds * mode.share_of_time
    while len(pairs) < 5 or time.monotonic() < deadline:
        times = {}
        for side in (bare, mode) if len(pairs) % 2 else (mode, bare):
            with side.on():
                _timed(step, side, 1)  # which refills Python's caches after the switch
                times[side] = _timed(step, side, block)
        pairs.append([times[bare], times[mode]])
    return np.array(pairs), mode.own_seconds / len(pairs) / (block + 1)


def report(name: str, mode: str, pairs: np.ndarray, own_seconds: float = 0) -> None:
    extra = (pairs[:, 1] / pairs[:, 0] - 1) * 100
    resampled = np.median(np.random.default_rng(0).choice(extra, (4000, len(extra))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    bare = float(np.median(pairs[:, 0]))
    line = (
        f"{name:24} {mode:15} {1 + np.median(extra) / 100:.4f}x of {bare * 1e3:6.1f} ms: "
        f"{np.median(extra):+.2f}%"
    )
    line += f" (95% interval {low:+.2f} to {high:+.2f}, {len(extra)} pairs)"
    if own_seconds:
        line += f", {own_seconds * 1e3:.2f} ms or {own_seconds / bare:.2%} of its own"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "workloads",
        nargs="*",
        default=[name for name, load in WORKLOADS.items() if load.by_default],
    )
    parser.add_argument(
        "--host", action="store_true", help="run on the CPU, without the simulated device"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=24,
        help="for each comparison with capture; the rest get less",
    )
    parser.add_argument(
        "--modes", default="capture,no-sync,detect_anomaly,torch.save", help=",".join(MODES)
    )
    options = parser.parse_args()
    if not options.host:
        simgpu.install()
        torch.autograd.set_multithreading_enabled(
            False
        )  # so that this thread's clock sees the backward pass
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for name in options.workloads:
        for mode in options.modes.split(","):
            torch.manual_seed(0)
            step = WORKLOADS[name].make("cpu" if options.host else "cuda")
            with tempfile.TemporaryDirectory() as folder:
                report(name, mode, *compare(step, MODES[mode](folder), options.seconds))


if __name__ == "__main__":
    main()
