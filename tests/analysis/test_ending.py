"""A failure that is no assert is reported as what it is."""

import pytest

from replay.launch.job import JobExit, write_ending
from replay.report.terminal import plain_text
from replay.store.reader import read_record
from replay.store.records import GpuHealth
from replay.store.settings import Settings
from replay.store.writer import write_record
from tests.models import Lookup, token_loader, train
from tests.support import picked

ASSERT = "RuntimeError: CUDA error: device-side assert triggered\n"
KERNEL = (
    "/pytorch/aten/src/ATen/native/cuda/{}: block: [0,0,0], thread: "
    "[0,0,0] Assertion `{}` failed.\n"
)
LOOKUP = KERNEL.format("Indexing.cu:1553: indexSelectLargeIndex", "srcIndex < srcSelectDimSize")
LOSS = KERNEL.format(
    "Loss.cu:245: nll_loss_forward_reduce_cuda_kernel_2d", "t >= 0 && t < n_classes"
)


@pytest.fixture
def ended_with(record, folder, investigate):
    def run(status, log="", bad=(), gpu=None, **evidence):
        record(lambda: train(Lookup(), token_loader(bad)))
        (run_dir,) = folder.iterdir()
        write_ending(Settings(str(run_dir)), ["job"], JobExit(status, log.encode(), **evidence))
        (path,) = run_dir.glob("*/rank.safetensors")
        write_record(str(path), read_record(path).to_json() | {"gpu": gpu})
        return investigate().report()

    return run


@pytest.mark.parametrize(
    ("status", "log", "evidence", "ended", "detail"),
    [
        (0, "", {}, "success", ""),
        (-9, "", {}, "signal", "SIGKILL"),
        (-9, "", {"oom_kills": 1}, "out-of-memory", "kernel killed"),
        (
            1,
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n",
            {},
            "out-of-memory",
            "2 GiB",
        ),
        (
            -15,
            "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO "
            "TIME LIMIT ***\n",
            {},
            "signal",
            "time limit",
        ),
        (3, "", {}, "unknown", "status 3"),
    ],
)
def test_endings(ended_with, status, log, evidence, ended, detail):
    report = ended_with(status, log, **evidence)
    assert picked(report, "verdict ended") == ("not-reproduced", ended)
    assert detail in (report["ended_detail"] or "")
    assert "GPU" not in plain_text(report.value)


def test_innocent_data_points_at_the_gpu_without_declaring_it(ended_with):
    gpu = {"index": 0, "name": "NVIDIA H100", "uuid": "GPU-1234", "driver": None}
    health = {
        "uuid": "GPU-1234",
        "driver": "570.1",
        "new_ecc_errors": 2,
        "row_remap_failed": None,
        "xids": [48],
    }
    report = ended_with(-6, LOOKUP + ASSERT, gpu=gpu, gpus=[GpuHealth(**health)])
    assert (report["verdict"], report["fault"]["rank"]) == ("not-reproduced", 0)
    text = " ".join(plain_text(report.value).split())
    for fact in (
        "embedding x6",
        "GPU-1234, driver 570.1",
        "ECC errors: 2",
        "[48]",
        "None is proven",
        "dcgmi diag",
    ):
        assert fact in text


def test_a_kernel_that_nothing_checked_is_inconclusive(ended_with):
    assert ended_with(-6, LOSS + ASSERT)["verdict"] == "inconclusive"


@pytest.mark.parametrize(("line", "agrees"), [(LOOKUP, True), (LOSS, False)])
def test_the_log_is_compared_with_the_replay(ended_with, line, agrees):
    assert ended_with(-6, line + ASSERT, bad=[5])["log"]["agrees"] is agrees
