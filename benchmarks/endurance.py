"""Disk, memory and file handles over a long run: python -m benchmarks.endurance [STEPS]"""

from __future__ import annotations

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import replay


def main() -> None:
    steps = int(sys.argv[1]) if sys.argv[1:] else 100_000
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 4), torch.nn.Linear(4, 50))
    data = [torch.randint(50, (8 + n % 23,)) for n in range(1000)]
    loader = DataLoader(data, 4, shuffle=True, collate_fn=torch.nn.utils.rnn.pad_sequence)
    step, started = 0, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, replay.capture(folder):
        while step < steps:
            for ids in loader:
                torch.nn.functional.cross_entropy(
                    model(ids).flatten(0, 1), ids.flatten()
                ).backward()
                step += 1
                if step in (steps // 100, steps // 10, steps):
                    files = [
                        path.stat().st_size for path in Path(folder).rglob("*") if path.is_file()
                    ]
                    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                    print(
                        f"step {step:7}: {len(files)} files, {sum(files) / 1024:.0f} KB on disk, "
                        f"peak {memory:.1f} MB, {len(os.listdir('/dev/fd'))} handles, "
                        f"{time.monotonic() - started:.0f} s",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
