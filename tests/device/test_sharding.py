"""FSDP2 and tensor parallelism under the real torchrun, on two ranks, or on one where there is one
GPU.
"""

import re
from pathlib import Path

import pytest

from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, DEVICES, capture, picked, rows, run

pytestmark = pytest.mark.gpu
RANKS = min(DEVICES, 2)
JOB = Path(__file__).with_name("sharded_job.py")


def command(strategy, fault):
    return [
        "torchrun",
        "--standalone",
        f"--nproc_per_node={RANKS}",
        *DEVICE_RUNNER,
        JOB,
        strategy,
        fault,
    ]


def losses(done):
    """gloo and NCCL may print too, in any order."""
    return re.findall(r"loss (0x\S+)", done.stdout)


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize("strategy", ["fsdp2", "tensor-parallel"])
def test_a_healthy_job_has_the_same_losses_and_is_cleared(strategy, tmp_path, investigate):
    bare = run(command(strategy, "none"), tmp_path, DEVICE_ENVIRONMENT)
    captured = capture(command(strategy, "none"), tmp_path, "--keep", env=DEVICE_ENVIRONMENT)
    assert (bare.returncode, captured.returncode) == (0, 0), bare.stderr + captured.stderr
    assert losses(bare) and losses(captured) == losses(bare)
    report = investigate().report()
    assert report["verdict"] == "not-reproduced", report["summary"]
    assert len(report["ranks"]) == RANKS


@pytest.mark.parametrize(
    ("strategy", "fault"),
    [
        ("fsdp2", "id"),
        ("tensor-parallel", "id"),
        pytest.param("fsdp2", "label", marks=pytest.mark.slow),
        pytest.param("tensor-parallel", "label", marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_traced_to_its_row(strategy, fault, tmp_path, investigate):
    assert capture(command(strategy, fault), tmp_path, env=DEVICE_ENVIRONMENT).returncode
    report = investigate().report()
    assert picked(report, "verdict ended") == ("reproduced", "assert"), report["summary"]
    expected = {"id": ("embed", "embedding", 50, 50), "label": (None, "nll_loss", 4, 4)}[fault]
    assert picked(report["fault"], "module op value bound") == expected
    assert rows(report) == [21] and report["log"]["agrees"]
    if strategy == "fsdp2":
        assert report["fault"]["rank"] == 21 % RANKS
