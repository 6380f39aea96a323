"""Crash a real two-rank job, and diagnose it.

It needs no GPU: `cudalike.py` makes the CPU fail as CUDA does.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import CRASHES, JOB_ENVIRONMENT

COMMAND = ["torchrun", "--standalone", "--nproc_per_node=2", "cudalike.py", "train.py"]


def crash(work: Path) -> Path:
    """Run Llama under Trainer and ZeRO-3 in ``work`` until it asserts, and return the capture."""
    shutil.copy(CRASHES / "llama-pad-token-deepspeed" / "train.py", work)
    shutil.copy(CRASHES / "cudalike.py", work)
    print(f"$ replay capture {' '.join(COMMAND)}", flush=True)
    command, environment = (
        ["replay", "capture", "--no-diagnose", *COMMAND],
        os.environ | JOB_ENVIRONMENT,
    )
    job = subprocess.run(
        command, cwd=work, env=environment, capture_output=True, text=True, check=False
    )
    asserted = [line for line in job.stderr.splitlines() if "device-side assert triggered" in line]
    if not asserted:
        sys.exit(
            f"{job.stderr}\nThe job did not reach its assert. Its first run downloads a tokenizer."
        )
    print(
        *[line for line in job.stdout.splitlines() if "'loss'" in line][-2:],
        "...",
        asserted[0],
        sep="\n",
    )
    return work / "crash_dir"


def main() -> int:
    with tempfile.TemporaryDirectory() as work:
        crash(Path(work))
        print("\n$ replay diagnose crash_dir", flush=True)
        return subprocess.run(["replay", "diagnose", "crash_dir"], cwd=work, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
