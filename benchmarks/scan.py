"""Compare a scan for a vocabulary fault with pyarrow's read of the same Parquet file, then scan ten times the rows.

python benchmarks/scan.py [--rows 1000000] [--tokens 64] [--scale 10] [--offender-every 1000]
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VOCABULARY = 32_000
MOST_TIMES_SLOWER = 2.0
MOST_MEMORY_GROWTH = 1.25


def write(path: Path, options: argparse.Namespace, copies: int) -> dict[str, float]:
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


def read(path: Path) -> dict[str, float]:
    import pyarrow.dataset  # noqa: F401  (read_table imports it on first use, which is not reading)
    import pyarrow.parquet as pq

    start = time.perf_counter()
    pq.read_table(path)
    return {"seconds": time.perf_counter() - start}


def scan(path: Path) -> dict[str, float]:
    import pyarrow.compute  # noqa: F401  (imports are left out of both timings)

    import replay.scan.arrow  # noqa: F401
    from replay.scan.criterion import Criterion
    from replay.scan.files import scan_file

    start = time.perf_counter()
    hits = sum(len(chunk.hits) for chunk in scan_file(path, Criterion("range", ("input_ids",), VOCABULARY - 1)))
    return {"seconds": time.perf_counter() - start, "hits": hits}


def in_fresh_process(job: str, path: Path, copies: int = 1) -> dict[str, float]:
    command = [sys.executable, __file__, *sys.argv[1:], "--job", job, str(path), str(copies)]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))


def measure(job: str, path: Path, repeats: int, label: str) -> dict[str, float]:
    best = min((in_fresh_process(job, path) for _ in range(repeats)), key=lambda run: run["seconds"])
    print(f"{label:32}{best['seconds']:7.2f} s{best['megabytes']:7.0f} MB")
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=64, help="mean tokens in a row")
    parser.add_argument("--scale", type=int, default=10, help="the larger file has this many times the rows")
    parser.add_argument("--offender-every", type=int, default=1000)
    parser.add_argument("--group-rows", type=int, help="rows in a row group (default: pyarrow's)")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job, path, copies = options.job[0], Path(options.job[1]), int(options.job[2])
        result = write(path, options, copies) if job == "write" else {"read": read, "scan": scan}[job](path)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps({**result, "megabytes": peak / 1e6}))
        return 0

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.parquet")
        planted = in_fresh_process("write", path)["hits"]
        baseline = measure("read", path, 3, f"pyarrow reads {options.rows:,} rows")
        small = measure("scan", path, 3, f"replay scans {options.rows:,} rows")
        in_fresh_process("write", path, options.scale)
        large = measure("scan", path, 1, f"replay scans {options.rows * options.scale:,} rows")
    slower, growth = small["seconds"] / baseline["seconds"], large["megabytes"] / small["megabytes"]
    all_found = (small["hits"], large["hits"]) == (planted, planted * options.scale)
    print(f"time: {slower:.2f}x pyarrow's (at most {MOST_TIMES_SLOWER})")
    print(f"memory: {growth:.2f}x at {options.scale}x the rows (at most {MOST_MEMORY_GROWTH})")
    print(f"found exactly the planted offenders: {all_found}")
    return 0 if all_found and slower <= MOST_TIMES_SLOWER and growth <= MOST_MEMORY_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
