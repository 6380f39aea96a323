"""The launchers' table, against what the real launchers print."""

import pytest

from replay.logs import explain_paths
from tests.logs.pieces import ERROR, explain
from tests.support import free_port, run

pytestmark = pytest.mark.slow

JOB = f"""
import os, time
if os.environ["RANK"] == "1":
    raise RuntimeError({ERROR.partition(": ")[2]!r})
time.sleep(60)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    return tmp_path


def test_torchruns_summary_and_log_folder(folder):
    options = ["--nproc-per-node=2", f"--master-port={free_port()}", "--tee=3", "--log-dir=logs"]
    done = run(["torchrun", *options, "job.py"], folder)
    result = explain(done.stdout + done.stderr)
    assert (result.ranks, result.capture_command) == ([1], "replay capture -- torchrun job.py")
    assert explain_paths([folder / "logs"]).ranks == [1]


def test_deepspeeds_own_lines(folder):
    done = run(
        ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "job.py", "--lr", "1"], folder
    )
    result = explain(done.stdout + done.stderr)
    assert (result.is_device_assert, result.capture_command) == (
        True,
        "replay capture -- deepspeed job.py",
    )
