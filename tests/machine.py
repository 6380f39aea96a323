"""What a bug report needs to know of the machine. It names no host, user or path."""

import platform
import subprocess
from importlib import metadata

import torch

from replay.version import __version__
from tests.support import DEVICES, HAS_GPU, ROOT, why_no_simulated_device


def _output_of(*command):
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return done.stdout.partition("\n")[0].strip()


def _version_of(distribution):
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "absent"


def _device():
    if HAS_GPU:
        card = torch.cuda.get_device_properties(0)
        driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        size = f"{card.total_memory >> 30} GiB"
        return (
            f"{DEVICES} x {card.name}, {size}, capability {card.major}.{card.minor}, "
            f"driver {driver}"
        )
    if reason := why_no_simulated_device():
        return f"none: torch sees no GPU, and {reason}"
    return "simulated: this torch is a CPU build, so nothing here ran on a GPU"


def describe():
    """A line for each of replay, the device and the stack."""
    commit = _output_of("git", "rev-parse", "--short", "HEAD")
    libraries = f"torch {torch.__version__}, transformers {_version_of('transformers')}"
    return [
        f"replay   {__version__}, commit {commit}",
        f"device   {_device()}",
        f"stack    Python {platform.python_version()}, {libraries}, "
        f"{platform.system()} {platform.machine()}",
    ]
