"""Captures of a job with Llama-2-70B's shapes and dynamic padding, on any number of ranks."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from replay.store.capture import open_capture
from replay.store.reader import read_record
from replay.store.tree import Tree, tensor_nodes
from replay.store.writer import Blob, claim_rank_folder, record_path, write_record
from tests.support import capture

ROWS, VOCABULARY = 4, 32000
BAD_CELL = (2, 137)
# The weights are broadcast zeros, so they fit in memory, and the job is killed before it multiplies
# any.
_SCRIPT = """
import os, signal, sys, torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=32000, hidden_size=8192, intermediate_size=28672, num_hidden_layers=int(sys.argv[1]),
                     num_attention_heads=64, num_key_value_heads=8, max_position_embeddings=4096)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
model.model.rotary_emb = type(model.model.rotary_emb)(config)
for module in model.modules():
    for name, weight in list(module.named_parameters(recurse=False)):
        setattr(module, name, torch.nn.Parameter(torch.zeros((), dtype=torch.bfloat16).expand(weight.shape)))

def die(module, args):
    if module is model.model.embed_tokens:
        os.kill(os.getpid(), signal.SIGKILL)

torch.nn.modules.module.register_module_forward_pre_hook(die)
rows = [{"input_ids": ids, "attention_mask": ids * 0 + 1, "labels": ids + 0} for ids in torch.randint(32000, (4, 200))]
for batch in DataLoader(rows, batch_size=4):
    model(**batch, use_cache=sys.argv[2] == "True")
"""


def record_template(work: Path, layers: int, use_cache: bool = False) -> Path:
    """A real capture of one call."""
    work.mkdir()
    (work / "train.py").write_text(_SCRIPT)
    capture([sys.executable, "train.py", layers, use_cache], work)
    return work / "crash_dir"


def _padded_batch(length: int, draw: np.random.Generator) -> dict[str, np.ndarray]:
    ends = np.array([length, *draw.integers(length // 2, length, ROWS - 1)])
    mask = np.arange(length) < ends[:, None]
    ids = draw.integers(VOCABULARY, size=mask.shape) * mask
    return {
        "input_ids": ids,
        "attention_mask": mask.astype("int64"),
        "labels": np.where(mask, ids, -100),
    }


def _filled(tree: Tree, batch: dict[str, np.ndarray]) -> tuple[Tree, dict[str, Blob]]:
    tree, blobs = copy.deepcopy(tree), {}
    for path, node in tensor_nodes(tree):
        values = batch[path[-1]].astype(node.get("stored", node["dtype"]))
        node["shape"] = list(values.shape)
        blobs[node["key"]] = Blob.of(str(values.dtype), values.shape, values.tobytes())
    return tree, blobs


def multiply(
    template: Path, target: Path, lengths: list[Iterable[int]], faulty: bool = True
) -> Path:
    """A rank for each entry of ``lengths``.

    Every batch has ids of its own, and the very last has a bad label.
    """
    (rank,) = open_capture([template]).ranks
    (call,), (fetch,) = rank.batches[0].calls, rank.batches[0].fetches
    model, state, draw = rank.model(call.model), call.blobs(), np.random.default_rng(0)
    described, code = model.to_json(), model.blobs()
    info = read_record(rank.folder / "rank.safetensors").to_json() | {"world_size": len(lengths)}
    for number, own_lengths in enumerate(map(list, lengths)):
        folder = claim_rank_folder(str(target / "run-0001-bench"), number, share=False)
        write_record(record_path(folder, "rank"), info | {"rank": number})
        write_record(record_path(folder, f"model-{call.model}"), described, code)
        for step, length in enumerate(own_lengths):
            batch = _padded_batch(int(length), draw)
            if faulty and (number, step) == (len(lengths) - 1, len(own_lengths) - 1):
                batch["labels"][BAD_CELL] = VOCABULARY
            first = ROWS * (step * len(lengths) + number)
            tree, blobs = _filled(fetch.batch, batch)
            fetched = {
                "number": step,
                "seq": 2 * step,
                "indices": list(range(first, first + ROWS)),
                "samples": None,
            }
            write_record(
                record_path(folder, f"slot-{2 * step}"),
                fetch.to_json() | fetched | {"batch": tree},
                blobs,
            )
            tree, blobs = _filled(call.inputs, batch)
            called = {"step": step, "seq": 2 * step + 1, "fetches": [[step, True]], "inputs": tree}
            write_record(
                record_path(folder, f"slot-{2 * step + 1}"), call.to_json() | called, state | blobs
            )
    return target
