"""Each rule against the device's own kernel, on both sides of its bound.

Only a real GPU makes this a test of the rules. The simulated device asserts where the CPU raises,
so there it shows that the probes work, and leaves out those on which the two are known to differ.
"""

import json
import os
from pathlib import Path

import pytest

from replay.cuda.table import RULES
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, HAS_GPU, ROOT, finish, start

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("bounds")]
PROBES = Path(__file__).with_name("probes.py")
OPS = [op for op, rule in RULES.items() if rule.kernels]
LANES = 4 if HAS_GPU else 1  # a real context takes most of a second to start
NOT_SIMULATED = ("repeat_interleave", "sparse_compressed_tensor")
# Whether a GPU checks these depends on its generation.
ON_SOME_GPUS = ("_grouped_mm", "_scaled_grouped_mm")


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probes")
    environment = DEVICE_ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that no import starts CUDA before the forks
    }
    lanes = []
    for lane in range(LANES):
        with open(folder / f"{lane}.log", "w") as log:  # the assert lines would fill a pipe
            command = ["python", *DEVICE_RUNNER, PROBES, f"{lane}.jsonl", lane, LANES]
            lanes.append(start(command, folder, environment, stderr=log))
    for lane, process in enumerate(lanes):
        assert finish(process).returncode == 0, (folder / f"{lane}.log").read_text()[-2000:]
    return [
        json.loads(line)
        for path in folder.glob("*.jsonl")
        for line in path.read_text().splitlines()
    ]


def is_simulated(probe):
    return (
        probe["cpu_agrees"]
        and probe["op"] not in NOT_SIMULATED
        and "SparseTensor" not in probe["error"]
    )


def agrees(probe):
    if probe["predicted"] == "unchecked":  # the kernel reads what it finds, which may not be mapped
        return probe["did"] in ("passes", "faults")
    if probe["predicted"] == "passes" and not probe["cpu_agrees"]:
        return probe["did"] in ("passes", "refuses")  # an error on the host is no assert
    return probe["did"] == probe["predicted"]


def described(probe):
    return "{call} with {values}: the rule says {predicted}, the kernel {did} {error}".format(
        **probe
    )


@pytest.mark.parametrize("op", OPS)
def test_the_kernel_asserts_where_the_rule_says_and_only_there(probes, op):
    own = [probe for probe in probes if probe["op"] == op]
    if not HAS_GPU:
        own = list(filter(is_simulated, own))
    if not own and not HAS_GPU:
        pytest.skip("only a real GPU has this kernel's check")
    wrong = [described(probe) for probe in own if not agrees(probe)]
    assert not wrong, "; ".join(wrong)


def test_every_rule_is_probed_on_both_sides(probes):
    passing = {probe["op"] for probe in probes if probe["predicted"] == "passes"}
    breaking = {probe["op"] for probe in probes if probe["predicted"] in ("asserts", "unchecked")}
    assert set(OPS) - passing == set()
    assert set(OPS) - breaking <= set(ON_SOME_GPUS if HAS_GPU else ())
