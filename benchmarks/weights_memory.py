"""Peak memory of `replay diagnose --weights` for a Llama of the 70B's width, from a sparse file of
zeros.

python -m benchmarks.weights_memory [LAYERS]
"""

from __future__ import annotations

import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import replay

_WIDTH = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}


def write_zeros(model: torch.nn.Module, path: Path) -> int:
    """Writes a safetensors file that takes no disk. Returns the bytes of its tensors."""
    header, size = {}, 0
    for name, tensor in model.state_dict().items():
        end = size + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, end]}
        size = end
    head = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(head).to_bytes(8, "little") + head)
        file.truncate(file.tell() + size)
    return size


def main() -> None:
    layers = int(sys.argv[1]) if sys.argv[1:] else 12  # the 70B has 80
    with torch.device("meta"):
        config = transformers.LlamaConfig(vocab_size=128256, num_hidden_layers=layers, **_WIDTH)
        model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    with tempfile.TemporaryDirectory() as scratch:
        size = write_zeros(model, Path(scratch, "model.safetensors"))
        with (
            replay.capture(Path(scratch, "crash_dir"), keep=True),
            contextlib.suppress(RuntimeError),
        ):
            model(torch.tensor([[1, 2]]))
        start = time.perf_counter()
        command = [
            "replay",
            "diagnose",
            "--json",
            "--timeout",
            "3000",
            "--weights",
            "model.safetensors",
        ]
        report = json.loads(
            subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.PIPE).stdout
        )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10
    print(
        f"{size / 1e9:.0f} GB of weights: {time.perf_counter() - start:.0f} s, "
        f"and {peak / 1e9:.1f} GB at the peak"
    )
    print(report["verdict"], report["weights"]["checkpoint"], report["not_checked"])


if __name__ == "__main__":
    main()
