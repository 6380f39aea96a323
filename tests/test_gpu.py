"""The real CUDA path. Each job runs in a process of its own, since an assert ruins the context."""

import json

import pytest
import torch

import replay
from tests.support import CRASHES, capture, copy_case, diagnose, picked, rows, run, script

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
ON_GPU = {
    "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(min(torch.cuda.device_count(), 2)))),
    "DS_ACCELERATOR": "cuda",
}
START = """
    import sys, torch
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Dropout(), torch.nn.Linear(8, 3)).cuda()
    ids = torch.randint(50, (16, 6))
"""


@pytest.mark.parametrize(
    "name",
    ["bert-long-text-eval", "ddp-rotary-cache", "one-based-labels-workers", "gnn-batched-edges", "tts-stop-token-nan"],
)
def test_a_real_assert(name, tmp_path):
    done = capture(copy_case(name, tmp_path, runner=None)[1], tmp_path, env=ON_GPU)
    expect, report = json.loads((CRASHES / name / "case.json").read_text())["expect"], diagnose(tmp_path)
    assert done.returncode and report["ended"] == "assert" and report["log"]["agrees"]
    assert picked(report["fault"], "module op value") == picked(expect, "module op value")
    assert rows(report) == expect["rows"]
    assert report["ranks"][0]["gpu"]["uuid"].startswith("GPU-")


def test_training_is_bit_identical(tmp_path):
    body = "print([model(batch.cuda()).sum().item() for batch in ids.split(4)], torch.cuda.get_rng_state().tolist())"
    command = ["python", script(tmp_path, f"{START}    {body}")]
    assert run(command, tmp_path, ON_GPU).stdout == capture(command, tmp_path, "--guard", env=ON_GPU).stdout != ""


def test_one_blocking_copy_a_call_and_one_an_op(folder):
    model, ids = torch.nn.Bilinear(4, 4, 3).cuda(), torch.zeros(2, dtype=torch.long).cuda()
    x, y = torch.ones(2, 4).cuda(), torch.ones(2, 4).cuda()
    with replay.capture(folder):
        model(x, y)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchroniz") as copies:
                torch.nn.functional.cross_entropy(model(x, y), ids)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(copies) == 2


def test_an_assert_that_surfaces_in_our_copy_is_the_jobs_own(tmp_path):
    body = "good = ids.cuda(); model(good); model(good + 50); model(good)"
    done = capture(["python", script(tmp_path, f"{START}    {body}")], tmp_path, env=ON_GPU)
    assert done.returncode and "device-side assert" in done.stderr
    assert diagnose(tmp_path)["fault"]["step"] == 1


def test_the_context_survives_the_guard(tmp_path):
    body = """import contextlib, replay
    with contextlib.suppress(replay.GuardError): model(ids.cuda() + 50)
    print(model(ids.cuda()).cpu().shape)"""
    assert (
        "[16, 6, 3]"
        in capture(["python", script(tmp_path, f"{START}    {body}")], tmp_path, "--guard", env=ON_GPU).stdout
    )


def test_nothing_is_copied_during_graph_capture(tmp_path):
    body = """static = ids.cuda(); model.eval()(static); graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph): out = model(static)[static[:1, 0] % 16]
    graph.replay(); print(out.cpu().shape)"""
    assert capture(["python", script(tmp_path, f"{START}    {body}")], tmp_path, "--keep", env=ON_GPU).returncode == 0
    assert "CUDA graphs" in diagnose(tmp_path)["summary"]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_data_parallel_is_recorded_once_before_it_is_scattered(tmp_path):
    body = "ids[13, 2] = 50; torch.nn.DataParallel(model)(ids.cuda()).sum().item()"
    capture(["python", script(tmp_path, f"{START}    {body}")], tmp_path, env=ON_GPU)
    assert diagnose(tmp_path)["fault"]["position"] == [13, 2]
