"""Compare a preflight's pass over a loader with a pass that does nothing, then read ten times the
batches.

The two take turns: a job under `replay preflight`, and this process with the same loader. The
dataset notes the CPU time at the fifth batch and at the last, so the time of a preflight includes a
full replay for each new shape. No loader has workers.

python -m benchmarks.preflight [--data text images tensors] [--batches 4000] [--pairs 3]
"""

from __future__ import annotations

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

VOCABULARY, ROWS = 1000, 2000
ABOUT = {
    "text": "a 32-layer Llama; a tokenizer pads 8 texts of 20 to 256 words",
    "images": "a convolution, with the loss in the loop; 32 images of 3x64x64 are flipped and scaled",
    "tensors": "the same Llama; 8 ready tensors of 128 ids are stacked, "
    "which is the least that a loader can do",
}
MARK = "measured "


class Repeated(Dataset):
    """Prints the CPU time of a pass, less its first four batches, and the process's peak memory in
    MB.
    """

    def __init__(self, batch_size: int, batches: int, sample: Callable[[int], Any]) -> None:
        self._size = batch_size * batches
        self._first = 4 * batch_size
        self._sample = sample
        self._reads = 0
        self.seconds = 0.0

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        self._reads += 1
        if self._reads == self._first + 1:
            self.seconds = time.process_time()
        elif self._reads == self._size:
            self.seconds = time.process_time() - self.seconds
            if "--job" in sys.argv:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                print(MARK + json.dumps([self.seconds, peak]), flush=True)
        return self._sample(index % ROWS)


def text_loader(batches: int) -> DataLoader:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0")
    random = np.random.default_rng(0)
    texts = [
        " ".join(f"w{n}" for n in random.integers(2, VOCABULARY, random.integers(20, 257)))
        for _ in range(ROWS)
    ]

    def collate(samples: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(samples, padding=True, return_token_type_ids=False, return_tensors="pt")
        return {
            **batch,
            "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100),
        }

    data = Repeated(8, batches, texts.__getitem__)
    return DataLoader(
        data, 8, shuffle=True, collate_fn=collate, generator=torch.Generator().manual_seed(0)
    )


def images_loader(batches: int) -> DataLoader:
    pixels = np.random.default_rng(0).integers(0, 256, (ROWS, 3, 64, 64), dtype=np.uint8)
    return DataLoader(
        Repeated(32, batches, lambda n: (torch.from_numpy(pixels[n]).flip(-1) / 255, n % 10)), 32
    )


def tensors_loader(batches: int) -> DataLoader:
    rows = list(torch.randint(VOCABULARY, (ROWS, 128)))
    return DataLoader(
        Repeated(8, batches, lambda n: {"input_ids": rows[n], "labels": rows[n].clone()}), 8
    )


LOADERS = {"text": text_loader, "images": images_loader, "tensors": tensors_loader}


def step_for(data: str) -> Callable[[Any], torch.Tensor]:
    if data == "images":
        net = nn.Sequential(nn.Conv2d(3, 4, 8, stride=8), nn.Flatten(), nn.Linear(256, 10))
        return lambda batch: F.cross_entropy(net(batch[0]), batch[1])
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 32,
        "num_attention_heads": 2,
    }
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))
    return lambda batch: llama(**batch).loss


def job(data: str, batches: int) -> None:
    step = step_for(data)
    for batch in LOADERS[data](batches):
        step(batch).backward()


def plain_pass(data: str, batches: int) -> float:
    loader = LOADERS[data](batches)
    for _ in loader:
        pass
    return loader.dataset.seconds


def preflight_pass(data: str, batches: int) -> tuple[float, int]:
    """The seconds, and the job's peak memory in MB."""
    arguments = [Path(__file__).resolve(), "--job", "--data", data, "--batches", str(batches)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "replay", "preflight", sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    if done.returncode:
        raise SystemExit(done.stderr + done.stdout)
    return tuple(json.loads(done.stderr.partition(MARK)[2].splitlines()[0]))


def compare(data: str, batches: int, pairs: int) -> None:
    times = [(plain_pass(data, batches), preflight_pass(data, batches)[0]) for _ in range(pairs)]
    ratios = [drained / plain for plain, drained in times]
    plain, drained = (1e6 * statistics.median(side) / batches for side in zip(*times))
    print(f"{data}: {ABOUT[data]}")
    print(f"  {batches:,} batches: {plain:.0f} us a batch bare, {drained:.0f} us drained")
    print(
        f"  {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f} in "
        f"{pairs} pairs)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", nargs="*", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--batches", type=int, default=4000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument(
        "--no-memory", action="store_true", help="leave out the two passes that compare peak memory"
    )
    parser.add_argument("--job", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.job:
        return job(options.data[0], options.batches)
    for data in options.data:
        compare(data, options.batches, options.pairs)
    if not options.no_memory:
        few, many = (preflight_pass("tensors", options.batches * times)[1] for times in (1, 10))
        print(
            f"peak memory: {few} MB after {options.batches:,} batches, "
            f"{many} MB after ten times as many"
        )


if __name__ == "__main__":
    main()
