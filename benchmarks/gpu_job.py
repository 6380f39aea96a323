"""The job that `benchmarks.gpu` times: ``gpu_job.py 1b|tiny``. It prints its figures as JSON.

The model has the shape of Llama 3.2 1B, untied. It trains in bfloat16, and waits for the
GPU only between the windows that are timed.
"""

from __future__ import annotations

import itertools
import json
import sys
import time

import torch
import transformers
from torch.utils.data import DataLoader

SECONDS = 20
WARM_UP, EARLY, BETWEEN, LATER = (
    10,
    40,
    60,
    40,
)  # steps; capture does the most in a job's first ones
SMALL_GPU_BYTES = 30 << 30


def main(size: str) -> None:
    is_tiny = size == "tiny"
    shrink = 64 if is_tiny else 1
    config = transformers.LlamaConfig(
        vocab_size=128256 // shrink,
        hidden_size=2048 // shrink,
        intermediate_size=8192 // shrink,
        num_hidden_layers=1 if is_tiny else 16,
        num_attention_heads=8 if is_tiny else 32,
        num_key_value_heads=8,
    )
    length = 2048 // shrink
    if torch.cuda.get_device_properties(0).total_memory < SMALL_GPU_BYTES:
        length //= 4
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    rows = torch.randint(config.vocab_size, (2 * (WARM_UP + EARLY + BETWEEN + LATER), length))
    batches = iter(DataLoader(rows, 2, pin_memory=True))

    def seconds_a_step(steps: int) -> float:
        started = time.perf_counter()
        for ids in itertools.islice(batches, steps):
            ids = ids.cuda(non_blocking=True)
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps

    seconds_a_step(WARM_UP // 2)
    affordable = SECONDS / seconds_a_step(WARM_UP // 2)
    share = 0.05 if is_tiny else min(1, affordable / (EARLY + BETWEEN + LATER))
    early, between, later = (max(2, round(steps * share)) for steps in (EARLY, BETWEEN, LATER))
    figures = {"steps": WARM_UP + early + between + later, "early": seconds_a_step(early)}
    seconds_a_step(between)
    allocated = torch.cuda.memory_allocated()
    figures["later"] = seconds_a_step(later)
    figures["grown"] = torch.cuda.memory_allocated() - allocated
    figures["peak"] = torch.cuda.max_memory_allocated()
    print(json.dumps(figures | {"tokens": 2 * length}))


if __name__ == "__main__":
    main(sys.argv[1])
