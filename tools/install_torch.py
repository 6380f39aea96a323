"""Install a CPU build of torch: ``python install_torch.py torch==VERSION INDEX``.

On Linux, the default build is for CUDA. It takes several GB, and the simulated device cannot use
it. So this asks for the CPU build where pip looks anyway, then at INDEX, and only then gives in.
"""

from __future__ import annotations

import subprocess
import sys


def install(*arguments: str, quietly: bool = False) -> bool:
    """Whether pip succeeded. torch's own requirements come later, with the project's."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *arguments]
    return subprocess.run(command, capture_output=quietly, check=False).returncode == 0


def main(wanted: str, index: str) -> bool:
    if sys.platform != "linux" or "==" not in wanted or "+" in wanted:
        return install(wanted)
    cpu_build = f"{wanted}+cpu"
    if install(cpu_build, quietly=True):
        return True
    print(f"Fetching {cpu_build} from {index}", flush=True)
    if install(cpu_build, "--index-url", index, "--retries", "1"):
        return True
    print(
        "Taking the default build. If it is for CUDA, the tests on the simulated device will skip."
    )
    return install(wanted)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
