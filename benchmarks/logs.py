"""Time `replay explain` and take its peak memory on huge logs, at a quarter of the size and at the
full size.

python benchmarks/logs.py [--megabytes 1000] [--shapes training one-line ...]
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_MEGABYTES = 100
MOST_SLOWDOWN = 1.5  # per byte, from the small log to the large one

ASSERT = (
    b"../aten/src/ATen/native/cuda/Indexing.cu:1146: indexSelectLargeIndex: block: [517,0,0], thread: [64,0,0] "
    b"Assertion `srcIndex < srcSelectDimSize` failed.\n"
)
CRASH = ASSERT + (
    b'[rank3]: Traceback (most recent call last):\n[rank3]:   File "train.py", line 9, in <module>\n'
    b"[rank3]:     total += loss.item()\n[rank3]: RuntimeError: CUDA error: device-side assert triggered\n"
)
STEP = b"\x1b[32m 41%|####      | 4100/10000 [12:01<17:18, 5.68it/s]\x1b[0m\r{'loss': 1.2207, 'lr': 1.8e-05}\n"
WARNING = b"[rank0]: /srv/net.py:12: UserWarning: torch.cuda.amp.autocast is deprecated\n"


def in_journal(log: bytes) -> bytes:
    return b"".join(
        b"Mar 01 10:00:00 gpu-07 python[4242]: %s\n" % line for line in log.splitlines()
    )


def as_records(log: bytes) -> bytes:
    records = (
        {"time": "2026-03-01T10:00:00Z", "stream": "stderr", "log": line.decode()}
        for line in log.splitlines()
    )
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


# What fills the log, and the crash that ends it.
SHAPES = {
    "training": (STEP * 200 + WARNING, CRASH),
    "one-line": (
        (STEP * 2000 + WARNING).translate(bytes.maketrans(b"\r\n", b"  ")),
        CRASH.replace(b"\n", b" "),
    ),
    "asserts": (ASSERT, CRASH),
    "prefixed": (in_journal(STEP * 200 + WARNING), in_journal(CRASH)),
    "json-lines": (as_records(STEP * 200 + WARNING), as_records(CRASH)),
}


def write_log(path: Path, shape: str, megabytes: float) -> None:
    filler, crash = SHAPES[shape]
    piece = filler * (250_000 // len(filler))
    with path.open("wb") as log:
        while log.tell() < megabytes * 1e6:
            log.write(piece)
        log.write(crash)


def explain(path: Path) -> tuple[float, float]:
    """CPU seconds, which other work on the machine disturbs less than wall time, and peak
    megabytes.
    """
    command = [sys.executable, "-m", "replay", "explain", str(path), "--json"]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, stdout=output)
        _, _, usage = os.wait4(process.pid, 0)
        output.seek(0)
        result = json.load(output)
    if (result["ops"][:1], result["ranks"], result["traceback_misleading"]) != (
        ["embedding"],
        [3],
        True,
    ):
        sys.exit(f"wrong answer: {result}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    ) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job.log")
        for shape in options.shapes:
            seconds_per_megabyte = []
            for size in (options.megabytes / 4, options.megabytes):
                write_log(path, shape, size)
                seconds, peak = explain(path)
                seconds_per_megabyte.append(seconds / size)
                passed &= peak < MOST_MEGABYTES
                print(
                    f"{shape:10}{size:7.0f} MB log{seconds:8.1f} CPU s{peak:6.0f} MB peak",
                    flush=True,
                )
            passed &= seconds_per_megabyte[1] <= MOST_SLOWDOWN * seconds_per_megabyte[0]
    print(f"linear time and under {MOST_MEGABYTES} MB: {passed}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
