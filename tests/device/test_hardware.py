"""Jobs whose outcome only a real GPU can settle: NCCL, pinned memory, Triton, CUDA graphs,
allocators.

On the simulated device they are a rehearsal. It has no Triton, so `torch.compile` there only
traces.
"""

import os
import signal
import tempfile
import textwrap

import pytest
import torch

from tests.support import (
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    HAS_GPU,
    capture,
    picked,
    rows,
    run,
    script,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.wheel]
START = f"""
import gc, os, signal, sys, time, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
ids, labels = torch.randint(50, (96, 32)), torch.randint(3, (96,))

class Net(nn.Module):
    def __init__(self, table=nn.Embedding):
        super().__init__()
        self.embed, self.head = table(50, 64), nn.Linear(64, 3)

    def forward(self, ids):
        hidden = self.embed(ids)
        return self.head(hidden.mean(1) if hidden.dim() == 3 else hidden)

def train(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in DataLoader(TensorDataset(ids, labels), 4, **options):
        optimizer.zero_grad()
        F.cross_entropy(model(x.cuda(non_blocking=True)), y.cuda(non_blocking=True)).backward()
        optimizer.step()
    torch.cuda.synchronize()

def start_nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

def compiled(function, **options):
    return torch.compile(function, **(options if {HAS_GPU} else dict(backend="aot_eager")))
"""
BAD_ROW = 53
BAD_BATCH = 13


@pytest.fixture
def job(tmp_path):
    """Capture a job, whose stderr must show ``ending``. The empty string stands for success."""

    def run_it(body, *flags, ending="device-side assert", env=None):
        command = ["python", *DEVICE_RUNNER, script(tmp_path, START + textwrap.dedent(body))]
        environment = DEVICE_ENVIRONMENT | (env or {})
        done = capture(command, tmp_path, "--keep", *flags, env=environment)
        if ending not in done.stderr or bool(done.returncode) != bool(ending):
            bare = run(command, tmp_path, environment)  # which tells whether capture is to blame
            statuses = f"exit status {done.returncode} under capture, and {bare.returncode} without"
            pytest.fail(f"wanted {ending or 'success'}, got {statuses}\n{done.stderr[-3000:]}")
        return done

    return run_it


def assert_found(report, op):
    assert report["verdict"] == "reproduced", report["summary"]
    assert (picked(report["fault"], "op step"), rows(report)) == ((op, BAD_BATCH), [BAD_ROW])


def test_an_id_from_a_pinned_loader_with_workers(job, investigate):
    job("ids[53, 2] = 50; train(Net().cuda(), pin_memory=True, num_workers=1)")
    report = investigate().report()
    assert_found(report, "embedding")
    assert report["ended"] == "assert" and report["log"]["agrees"]
    assert report["ranks"][0]["gpu"]["uuid"].startswith("GPU-")


def test_a_label_under_nccl(job, investigate):
    job("start_nccl(); labels[53] = 3; train(nn.parallel.DistributedDataParallel(Net().cuda()))")
    assert_found(investigate().report(), "nll_loss")


FAR_BEHIND = """
    from torch.optim.optimizer import register_optimizer_step_pre_hook
    ids[53, 2] = 50
    model = Net().cuda()
    model(ids[:4].cuda())
    register_optimizer_step_pre_hook(lambda *_: torch.cuda._sleep(10**8))
    sys.excepthook = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    train(model, pin_memory=True)
"""


@pytest.mark.parametrize("spool", ["memory", "disk"])
def test_without_syncs_a_killed_job_keeps_the_batch_that_its_gpu_reached(job, investigate, spool):
    if spool == "disk":
        done = job(FAR_BEHIND, "--no-sync", ending="Assertion")
        assert (
            done.stderr.count("--no-sync is off") <= 1
        )  # a driver may refuse to pin a file on disk
    else:
        if not os.access("/dev/shm", os.W_OK):
            pytest.skip("it needs /dev/shm")
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            done = job(FAR_BEHIND, "--no-sync", "--spool", memory, ending="Assertion")
        assert "--no-sync is off" not in done.stderr
    assert done.returncode == -signal.SIGKILL
    report = investigate().report()
    assert (report["verdict"], rows(report)) == ("reproduced", [BAD_ROW]), report["summary"]
    assert report["batches"][-1]["step"] == report["fault"]["step"]


def test_the_guard_raises_in_place_of_the_assert(job, investigate):
    done = job("ids[53, 2] = 50; train(Net().cuda())", "--guard", ending="GuardError")
    assert "Assertion" not in done.stderr
    assert_found(investigate().report(), "embedding")


def test_an_assert_in_a_compiled_kernel(job, investigate):
    job("ids[53, 2] = 50; train(compiled(Net().cuda()))")
    report = investigate().report()
    assert_found(report, "embedding")
    assert report["log"]["agrees"]


def test_a_negative_id_is_a_fault_only_if_the_compiled_kernel_asserted(job, investigate):
    done = job("ids[95, 2] = -1; train(compiled(Net().cuda())); 1 / 0", ending="Error")
    report = investigate().report()
    if (
        "ZeroDivisionError" in done.stderr
    ):  # the id wrapped around, as Inductor has it before torch 2.13
        assert report["verdict"] != "reproduced", report["summary"]
    elif (
        torch.__version__ < "2.13" and not HAS_GPU
    ):  # it only traced, and so asserted where Inductor would not
        assert report["verdict"] != "not-reproduced", report["summary"]
    else:
        assert (report["verdict"], rows(report)) == ("reproduced", [95]), report["summary"]


HEALTHY = {
    "graphs of a forward": """
        model = Net(nn.EmbeddingBag).cuda()
        model.forward = compiled(model.forward, mode="reduce-overhead")
        train(model)
    """,
    "graphs of a module": "train(compiled(Net(nn.EmbeddingBag).cuda(), mode='reduce-overhead'))",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_capture_leaves_nothing_in_inductors_graph_pool(job, investigate, name):
    job(HEALTHY[name], ending="")
    assert investigate().report()["verdict"] in (
        "not-reproduced",
        "inconclusive",
    )  # graphs are never cleared


def test_an_id_given_to_a_graphed_callable(job, investigate):
    body = """
        model = torch.cuda.make_graphed_callables(Net().cuda(), (ids[:4].cuda(),))
        ids[53, 2] = 50
        train(model)
    """
    job(body)
    report = investigate().report()
    assert (report["verdict"], rows(report)) == ("reproduced", [BAD_ROW]), report["summary"]


def test_fsdp2_in_bfloat16(job, investigate):
    body = """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        start_nccl()
        model = Net().cuda()
        for part in (model.embed, model):
            fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        train(model)
        dist.destroy_process_group()
    """
    job(body, ending="")
    assert investigate().report()["verdict"] == "not-reproduced"


def test_the_birth_of_a_nan(job, investigate):
    body = """
        ids %= 49
        ids[53, 2] = 49
        model = Net().cuda()
        model.embed.register_forward_hook(lambda _, args, output: output / (args[0] != 49)[..., None])
        train(model)
    """
    job(body, ending="")
    born = investigate().report()["nan_origin"]
    assert (born["step"], rows(born)) == (BAD_BATCH, [BAD_ROW])


def test_a_forked_worker_frees_nothing_of_ours_on_the_device(job):
    """CUDA's own allocator aborts a forked process that frees a tensor."""
    body = """
        model = Net().cuda()
        for epoch in range(2):
            train(model, num_workers=1, worker_init_fn=lambda _: gc.collect())
    """
    done = job(body, ending="", env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert "CUDA error" not in done.stderr


def test_ops_that_cuda_runs_inside_others_are_no_difference(job, investigate):
    body = """
        model = Net().cuda()
        model.embed.register_forward_hook(lambda _, args, x: x + x.median() + x.flatten().topk(5000)[0].sum())
        train(model)
        1 / 0
    """
    job(body, ending="ZeroDivisionError")
    report = investigate().report()
    assert report["verdict"] == "not-reproduced", report["summary"]


def test_an_exception_is_not_held_up_by_a_busy_gpu(job):
    body = """
        train(Net().cuda())
        torch.cuda._sleep(6 * 10**10)  # half a minute
        started, hook = time.monotonic(), sys.excepthook

        def timed_hook(*error):
            hook(*error)
            print(time.monotonic() - started, flush=True)
            os._exit(1)

        sys.excepthook = timed_hook
        1 / 0
    """
    assert (
        float(job(body, ending="ZeroDivisionError").stdout) < 15
    )  # it did not wait for the kernel
