"""What capture costs a training step: bare and wrapped blocks in alternating pairs, with bootstrap intervals.

python -m benchmarks.overhead [--gpu] [--seconds N] [WORKLOAD...]
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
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

Step = Callable[[], None]
TARGETS = {"narrow-llama": 3.0, "distilgpt2": 0.5}


def _training(model: torch.nn.Module, data: TensorDataset, size: int, loss: Callable[..., torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    device = next(model.parameters()).device
    loader = DataLoader(data, batch_size=size, sampler=[n % len(data) for n in range(size * 50_000)])
    batches: list[Iterator[list[torch.Tensor]]] = []

    def step() -> None:
        if not batches:  # made on first use, so that a wrapped step's iterator is one that capture has seen start
            batches.append(iter(loader))
        loss(*(tensor.to(device) for tensor in next(batches[0]))).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _narrow_llama(device: str) -> torch.nn.Module:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 32, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, **sizes)).to(device)


def _language(model: torch.nn.Module, size: int, length: int) -> Step:
    data = TensorDataset(torch.randint(128, (64, length)))
    return _training(model, data, size, lambda ids: model(input_ids=ids, labels=ids, use_cache=False).loss)


def _images(device: str) -> Step:
    config = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[16, 32, 64, 128], embedding_size=16, num_labels=10)
    model = transformers.ResNetForImageClassification(config).to(device)
    data = TensorDataset(torch.randn(32, 3, 224, 224), torch.randint(10, (32,)))
    return _training(model, data, 16, lambda images, labels: F.cross_entropy(model(images).logits, labels))


def _generation(model: torch.nn.Module) -> Step:
    prompt = torch.randint(128, (2, 8)).to(model.device)
    return lambda: model.eval().generate(prompt, do_sample=True, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)


def _distilgpt2(device: str) -> torch.nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).to(device)  # its shapes, random weights


WORKLOADS: dict[str, Callable[[str], Step]] = {
    "narrow-llama": lambda device: _language(_narrow_llama(device), 2, 16),
    "distilgpt2": lambda device: _language(_distilgpt2(device), 2, 64),
    "images": _images,
    "generation-narrow-llama": lambda device: _generation(_narrow_llama(device)),
    "generation-distilgpt2": lambda device: _generation(_distilgpt2(device)),
}


def _timed(step: Step, device: str) -> float:
    started = time.perf_counter()
    step()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


class TimedSession(Session):
    """Clocks the recorder itself, which resolves a cost that is smaller than the steps' noise."""

    seconds = 0.0

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        started = time.perf_counter()
        try:
            return super().safely(action, *args)
        finally:
            self.seconds += time.perf_counter() - started


@contextlib.contextmanager
def _hooked(session: Session) -> Iterator[None]:
    """One recorder lives through all pairs, as in a long job. Only its patches come and go."""
    patches = Patches()
    install_hooks(session, patches)
    try:
        yield
    finally:
        patches.undo()


def compare(step: Step, device: str, guard: bool, seconds: float) -> tuple[np.ndarray, np.ndarray, float]:
    """Each pair's bare and wrapped time, and the recorder's own time in a step.

    The first step of a block refills caches after the switch, and is not counted.
    """
    pairs: list[list[float]] = []
    with tempfile.TemporaryDirectory() as folder:
        session = TimedSession(Settings(folder, guard=guard))
        session.on = True
        with _hooked(session):
            block = max(1, min(5, round(0.2 / min(_timed(step, device) for _ in range(4)))))
        gc.collect(), gc.freeze()
        session.seconds = 0.0
        deadline = time.monotonic() + seconds
        while len(pairs) < 10 or time.monotonic() < deadline:
            times = [0.0, 0.0]
            for wrapped in (0, 1) if len(pairs) % 2 else (1, 0):
                with _hooked(session) if wrapped else contextlib.nullcontext():
                    times[wrapped] = float(
                        np.median([_timed(step, device) for _ in range(block + (block > 1))][-block:])
                    )
            pairs.append(times)
        if not session.on:
            raise RuntimeError("capture stopped, so the figures would be meaningless")
    return np.array(pairs)[:, 0], np.array(pairs)[:, 1], session.seconds / len(pairs) / (block + (block > 1))


def report(name: str, mode: str, bare: np.ndarray, wrapped: np.ndarray, recording: float = 0) -> None:
    extra = (wrapped / bare - 1) * 100
    resampled = np.median(np.random.default_rng(0).choice(extra, (4000, len(extra))), axis=1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    target = TARGETS.get(name) if mode == "capture" else None
    verdict = (
        ""
        if target is None
        else f"; target {target}%: " + ("met" if high <= target else "MISSED" if low > target else "unresolved")
    )
    print(
        f"{name:24} {mode:8} bare {np.median(bare) * 1e3:7.1f} ms, {np.median(extra):+.2f}% "
        f"(95% interval {low:+.2f} to {high:+.2f}, {len(extra)} pairs), "
        f"{recording * 1e3:.1f} ms in the recorder{verdict}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--seconds", type=float, default=50, help="for each comparison; thrice that for a target")
    parser.add_argument("--bare-only", action="store_true", help="print the median step time, and compare nothing")
    options = parser.parse_args()
    if options.gpu and not torch.cuda.is_available():
        sys.exit("There is no CUDA device here, so there is nothing to measure.")
    device = "cuda" if options.gpu else "cpu"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    for name in options.workloads:
        if options.bare_only:
            step = WORKLOADS[name](device)
            print(np.median([_timed(step, device) for _ in range(60)][10:]))
            continue
        for mode in ("capture", "guard") if options.gpu or name == "narrow-llama" else ("capture",):
            torch.manual_seed(0)
            seconds = options.seconds * (3 if name in TARGETS and mode == "capture" else 1)
            report(name, mode, *compare(WORKLOADS[name](device), device, mode == "guard", seconds))
        if options.gpu:  # CUDA reads this variable once, so each of these pairs is two processes
            command = [sys.executable, "-m", "benchmarks.overhead", "--gpu", "--bare-only", name]
            environments = [os.environ | {"CUDA_LAUNCH_BLOCKING": flag} for flag in "01"] * 5
            times = np.array([float(subprocess.check_output(command, env=env)) for env in environments])
            report(name, "blocking", times[::2], times[1::2])


if __name__ == "__main__":
    main()
