"""Compare scans for a vocabulary fault with the work that they cannot avoid, then scan ten times
the rows.

A Parquet file of token ids is held against pyarrow's read of it, and raw text against the
tokenizer's batch time.

python benchmarks/scan.py [--data tokens text] [--rows 1000000] [--text-rows 10000] [--scale 10]
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

VOCABULARY = 32_000
TOKENIZER, ADDED_TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "<tool_call>"
MOST_TIMES_SLOWER = {"tokens": 2.0, "text": 1.5}
MOST_MEMORY_GROWTH = 1.25


def write_tokens(path: Path, options: argparse.Namespace, copies: int) -> dict[str, float]:
    """Ragged token ids alone: a second column would slow the read but not the scan."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    lengths = random.integers(options.tokens // 2, options.tokens * 3 // 2 + 1, options.rows)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    ids = random.integers(0, VOCABULARY, offsets[-1], dtype=np.int32)
    planted = offsets[:-1][:: options.offender_every]
    ids[planted] = VOCABULARY
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, ids)})
    with pq.ParquetWriter(path, table.schema) as writer:
        for _ in range(copies):
            writer.write_table(table, row_group_size=options.group_rows)
    return {"hits": len(planted) * copies}


def baseline_tokens(path: Path) -> dict[str, float]:
    import pyarrow.dataset  # noqa: F401  (read_table imports it on first use, which is not reading)
    import pyarrow.parquet as pq

    start = time.perf_counter()
    pq.read_table(path)
    return {"seconds": time.perf_counter() - start}


def scan_tokens(path: Path) -> dict[str, float]:
    import pyarrow.compute  # noqa: F401  (imports are left out of both timings)

    import replay.scan.formats.parquet  # noqa: F401
    from replay.scan.criterion import Criterion
    from replay.scan.files import FileScan, ScanOptions

    criterion = Criterion("range", ("input_ids",), VOCABULARY - 1)
    start = time.perf_counter()
    hits = sum(map(len, FileScan([path], [criterion], ScanOptions())))
    return {"seconds": time.perf_counter() - start, "hits": hits}


def load_tokenizer() -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([ADDED_TOKEN])
    return tokenizer


def write_text(path: Path, options: argparse.Namespace, copies: int) -> dict[str, float]:
    """Prose from Python's own help, and beside it the capture of a job that holds the tokenizer."""
    import random
    from pydoc_data.topics import topics

    import torch

    import replay

    words, draw = " ".join(topics.values()).split(), random.Random(0)
    rows = options.text_rows * copies
    with path.open("w") as file:
        for row in range(rows):
            start = draw.randrange(len(words))
            text = " ".join(words[start : start + draw.randint(50, 250)])
            print(
                json.dumps({"text": text if row % options.offender_every else text + ADDED_TOKEN}),
                file=file,
            )
    tokenizer = load_tokenizer()
    with replay.capture(path.with_name("crash"), keep=True):
        torch.nn.Embedding(len(tokenizer), 1)(torch.tensor([0]))
    return {"hits": len(range(0, rows, options.offender_every))}


def baseline_text(path: Path) -> dict[str, float]:
    """The tokenizer's own library on text that is already in memory, in batches of the size that
    `map` uses.
    """
    backend = load_tokenizer().backend_tokenizer
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    start = time.perf_counter()
    for at in range(0, len(texts), 1000):
        backend.encode_batch(texts[at : at + 1000])
    return {"seconds": time.perf_counter() - start}


def scan_text(path: Path) -> dict[str, float]:
    """This includes loading the tokenizer from the capture, and reading the file."""
    from replay.scan.criterion import Criterion
    from replay.scan.files import FileScan, ScanOptions
    from replay.store.capture import open_capture

    start = time.perf_counter()
    criterion = Criterion("range", ("input_ids",), 49151)
    scan = FileScan([path], [criterion], ScanOptions(), open_capture([path.with_name("crash")]))
    hits = sum(len(found) for found in scan)
    return {"seconds": time.perf_counter() - start, "hits": hits}


WRITERS = {"write_tokens": write_tokens, "write_text": write_text}
READERS = {job.__name__: job for job in (baseline_tokens, scan_tokens, baseline_text, scan_text)}


def in_fresh_process(job: str, path: Path, copies: int = 1) -> dict[str, float]:
    command = [sys.executable, __file__, *sys.argv[1:], "--job", job, str(path), str(copies)]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def show_best(runs: Iterable[dict[str, float]], label: str) -> dict[str, float]:
    best = min(runs, key=lambda run: run["seconds"])
    print(f"{label:44}{best['seconds']:7.2f} s{best['megabytes']:7.0f} MB")
    return best


def compare(data: str, options: argparse.Namespace) -> bool:
    """Print the figures for one kind of data, and return whether they are within their limits."""
    name, rows, rival = {
        "tokens": ("tokens.parquet", options.rows, "pyarrow reads"),
        "text": ("text.jsonl", options.text_rows, "the tokenizer encodes"),
    }[data]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        planted = in_fresh_process(f"write_{data}", path)["hits"]
        pairs = [
            (in_fresh_process(f"baseline_{data}", path), in_fresh_process(f"scan_{data}", path))
            for _ in range(3)
        ]
        baseline = show_best((pair[0] for pair in pairs), f"{rival} {rows:,} rows of {data}")
        small = show_best((pair[1] for pair in pairs), f"replay scans {rows:,} rows")
        planted_large = in_fresh_process(f"write_{data}", path, options.scale)["hits"]
        large = show_best(
            [in_fresh_process(f"scan_{data}", path)], f"replay scans {rows * options.scale:,} rows"
        )
    slower, growth = small["seconds"] / baseline["seconds"], large["megabytes"] / small["megabytes"]
    all_found = (small["hits"], large["hits"]) == (planted, planted_large)
    print(f"time: {slower:.2f}x (at most {MOST_TIMES_SLOWER[data]})")
    print(f"memory: {growth:.2f}x at {options.scale}x the rows (at most {MOST_MEMORY_GROWTH})")
    print(f"found exactly the planted offenders: {all_found}")
    return all_found and slower <= MOST_TIMES_SLOWER[data] and growth <= MOST_MEMORY_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", nargs="+", choices=list(MOST_TIMES_SLOWER), default=list(MOST_TIMES_SLOWER)
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--text-rows", type=int, default=10_000)
    parser.add_argument("--tokens", type=int, default=64, help="mean tokens in a row")
    parser.add_argument(
        "--scale", type=int, default=10, help="the larger file has this many times the rows"
    )
    parser.add_argument("--offender-every", type=int, default=1000)
    parser.add_argument("--group-rows", type=int, help="rows in a row group (default: pyarrow's)")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job, path, copies = options.job[0], Path(options.job[1]), int(options.job[2])
        result = WRITERS[job](path, options, copies) if job in WRITERS else READERS[job](path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(json.dumps({**result, "megabytes": peak / 1e6}))
        return 0
    passed = [compare(data, options) for data in options.data]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
