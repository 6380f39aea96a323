"""Run the installed `replay` command as a user would."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
CRASHES = ROOT / "tests" / "crashes"
JOBS = ROOT / "tests" / "jobs"
CUDALIKE = str(CRASHES / "cudalike.py")
SIMGPU = str(ROOT / "tests" / "simgpu" / "simgpu.py")
SAMPLE = ROOT / "captures" / "llama-pad-token"
JOB_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
}
SILENT_DEATH = {
    "CUDALIKE_DEATH": "kill",
    "CUDALIKE_QUIET": "1",
    "SIMGPU_DEATH": "kill",
    "SIMGPU_QUIET": "1",
}
# What runs a job on `cuda`: a real GPU where there is one, and the simulated device otherwise.
HAS_GPU = torch.cuda.is_available()
DEVICES = torch.cuda.device_count() if HAS_GPU else int(os.environ.get("SIMGPU_DEVICES", 2))
DEVICE_RUNNER = [] if HAS_GPU else [SIMGPU]
_ALL_DEVICES = ",".join(map(str, range(DEVICES)))
DEVICE_ENVIRONMENT = {
    # A scheduler may have given us only some of the machine's GPUs.
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", _ALL_DEVICES)
    if HAS_GPU
    else _ALL_DEVICES,
    "SIMGPU_DEVICES": str(DEVICES),
    "DS_ACCELERATOR": "cuda",
    "USE_HUB_KERNELS": "0",
}
simulated_only = pytest.mark.skipif(
    HAS_GPU, reason="it needs the simulated device's counters or switches"
)
needs_hub = pytest.mark.skipif(
    os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads from the model hub"
)
two_devices = pytest.mark.skipif(DEVICES < 2, reason="it needs 2 GPUs")


def why_no_simulated_device():
    """What keeps this machine from running it, or None."""
    if torch.version.cuda or torch.version.hip:
        return (
            "the simulated device needs a CPU build of torch, "
            f"and {torch.__version__} is a build for GPUs"
        )
    if sys.platform != "linux":
        return "the simulated device needs Linux"
    if not shutil.which("g++"):
        return "the simulated device needs g++"
    return None


def skip_without_its_device(command, env=None):
    """Skip the test if its job needs the simulated device, or a GPU for each rank, and this machine
    has none.
    """
    line = " ".join(map(str, command))
    reason = why_no_simulated_device()
    if reason and SIMGPU in line:
        pytest.skip(reason)
    ranks = re.search(r"--nproc[_-]per[_-]node[= ](\d+)", line)
    is_on_device = DEVICE_ENVIRONMENT.items() <= (env or {}).items()
    if is_on_device and ranks and int(ranks[1]) > DEVICES:
        pytest.skip(f"it needs {ranks[1]} GPUs")


def start(command, cwd, env=None, **options):
    skip_without_its_device(command, env)
    options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        **options,
    }
    environment = {**os.environ, **JOB_ENVIRONMENT, **(env or {})}
    words = [str(word) for word in command]
    return subprocess.Popen(
        words,
        cwd=cwd,
        env=environment,
        text=True,
        errors="replace",
        start_new_session=True,
        **options,
    )


def finish(process, text=None, timeout=400):
    try:
        out, err = process.communicate(text, timeout=timeout)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(command, cwd, env=None, text=None):
    return finish(
        start(command, cwd, env, stdin=subprocess.DEVNULL if text is None else subprocess.PIPE),
        text,
    )


def capture(command, cwd, *flags, env=None):
    done = run(["replay", "capture", "--no-diagnose", *flags, *command], cwd, env)
    assert "capture stopped" not in done.stderr, done.stderr
    return done


def diagnose(cwd, *arguments, env=None):
    done = run(["replay", "diagnose", "--json", *arguments], cwd, env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def script(folder, source, name="train.py"):
    (folder / name).write_text(textwrap.dedent(source))
    return name


def python_with_only_torch(folder):
    """Make an environment with torch and what torch needs, and return its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    needed = ("torch", "torchgen", "torch-*", "typing_extensions.py", "sympy", "mpmath", "nvidia")
    for pattern in needed:
        for path in Path(torch.__file__).parents[1].glob(pattern):
            (site / path.name).symlink_to(path)
    return folder / "bin/python"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def copy_case(name, folder, runner="its own"):
    """Copy a crash case into ``folder``.

    Returns its case.json, and its command with ``runner`` before the script.
    """
    shutil.copytree(CRASHES / name, folder, dirs_exist_ok=True)
    case = json.loads((folder / "case.json").read_text())
    launch = [
        f"--master_port={free_port()}" if word.startswith("--master_port") else word
        for word in case["launch"]
    ]
    if runner == "its own":
        runner = SIMGPU if case.get("device") == "simgpu" else CUDALIKE
    at = launch.index("train.py")
    return case, [*launch[:at], *([runner] if runner else []), *launch[at:]]


def rows(report):
    return [sample["dataset_index"] for sample in report["samples"]]


def picked(mapping, keys):
    return tuple(mapping[key] for key in keys.split())
