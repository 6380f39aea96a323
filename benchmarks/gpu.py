"""What capture costs a 1B Llama on a GPU, beside CUDA_LAUNCH_BLOCKING=1: ``make bench-gpu``.

Each mode is a process of its own, as a user would start it. The bare job runs first and last, and
the gap between the two is the noise. A mode stops at 150 steps or 20 seconds, whichever comes
first. Without a GPU, a tiny model rehearses the modes on the simulated device, and no time is
shown.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import machine
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, HAS_GPU, why_no_simulated_device

JOB = Path(__file__).with_name("gpu_job.py")
SECONDS_FOR_A_MODE = 120
CAPTURE = [sys.executable, "-m", "replay", "capture", "--no-diagnose"]


def modes(spool: str) -> dict[str, tuple[list[str], dict[str, str]]]:
    """By name, the words in front of the job's command, and its environment."""
    return {
        "bare": ([], {}),
        "CUDA_LAUNCH_BLOCKING=1": ([], {"CUDA_LAUNCH_BLOCKING": "1"}),
        "capture": (CAPTURE, {}),
        "capture --no-sync": ([*CAPTURE, "--no-sync", "--spool", spool], {}),
        "capture --guard": ([*CAPTURE, "--guard"], {}),
        "bare, again": ([], {}),
    }


class NoFigures(Exception):
    """A mode gave no figures that can be trusted."""


def measure(prefix: list[str], environment: dict[str, str]) -> dict[str, float]:
    command = [*prefix, sys.executable, *DEVICE_RUNNER, str(JOB), "1b" if HAS_GPU else "tiny"]
    environment = os.environ | DEVICE_ENVIRONMENT | {"CUDA_LAUNCH_BLOCKING": "0"} | environment
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=folder, env=environment, text=True, **pipes) as job:
            try:
                output, errors = job.communicate(timeout=SECONDS_FOR_A_MODE)
            except subprocess.TimeoutExpired:
                job.terminate()  # which `replay capture` passes on to the job
                job.communicate()
                raise NoFigures(f"it took over {SECONDS_FOR_A_MODE} s") from None
    lines = errors.splitlines()
    if job.returncode:
        raised = [line for line in lines if "Error" in line[:60]]
        raise NoFigures(raised[-1][:160] if raised else f"exit status {job.returncode}")
    for line in lines:
        if (
            "capture stopped" in line
            or "--no-sync is off" in line
            or "nothing was recorded" in line
        ):
            raise NoFigures(line[:160])
    return json.loads(output.splitlines()[-1])


def row(figures: dict[str, float], bare: dict[str, float]) -> str:
    if not HAS_GPU:
        return f"ran {figures['steps']} steps"
    parts = []
    for part in ("early", "later"):
        extra = figures[part] / bare[part] - 1
        parts.append(f"{part} {figures[part] * 1e3:6.1f} ms ({extra:+6.1%})")
    parts.append(f"{figures['steps']} steps of {figures['tokens']} tokens")
    parts.append(f"peak {figures['peak'] / 2**20:.0f} MiB")
    parts.append(f"grew {figures['grown']} bytes")
    return ", ".join(parts)


def main() -> int:
    if not HAS_GPU and why_no_simulated_device():
        print(*machine.describe(), "There is no device to measure.", sep="\n")
        return 1
    started = time.monotonic()
    print(
        "--- make bench-gpu: paste this into a bug report ---",
        *machine.describe(),
        sep="\n",
        flush=True,
    )
    measured: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as spool:
        wanted = modes(spool)
        for name, mode in wanted.items():
            try:
                measured[name] = measure(*mode)
            except NoFigures as reason:
                print(f"{name:23} FAILED: {reason}", flush=True)
                if name == "bare":
                    break
            else:
                print(f"{name:23} {row(measured[name], measured['bare'])}", flush=True)
    print(f"took     {time.monotonic() - started:.0f} s")
    return int(len(measured) < len(wanted))


if __name__ == "__main__":
    sys.exit(main())
