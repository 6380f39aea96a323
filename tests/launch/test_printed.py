"""What a crashed job prints keeps opening that job, and a report that cannot be written costs
nothing.
"""

import json
import re
import resource
import shlex
import sys

import pytest
import torch

import replay
from replay.cuda.failures import is_device_failure
from replay.store.capture import open_capture
from tests.models import Lookup, token_loader, train
from tests.support import (
    CUDALIKE,
    DEVICE_ENVIRONMENT,
    SAMPLE,
    SILENT_DEATH,
    SIMGPU,
    finish,
    run,
    script,
    start,
)

JOB = """
import sys, torch
rows = int(sys.argv[1])
model = torch.nn.Embedding(rows, 2)
for ids in torch.utils.data.DataLoader(torch.tensor([[1, 2], [3, rows]])):
    print(model(ids).sum().item())
"""


def test_printed_commands_open_their_job_after_another_has_run(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"input": [7]}\n{"input": [12]}\n')
    job = [sys.executable, CUDALIKE, script(tmp_path, JOB)]
    said = run(["replay", "capture", "--dir=-runs here", *job, 5], tmp_path).stderr
    run(["replay", "capture", "--dir=-runs here", "--no-diagnose", *job, 10], tmp_path)
    diagnose = re.search(r"`(replay diagnose .*)`", said)[1]
    scan = said.splitlines()[-1].replace("YOUR_DATA", "data.jsonl")
    assert (
        json.loads(run([*shlex.split(diagnose), "--json"], tmp_path).stdout)["fault"]["bound"] == 5
    )
    assert len(json.loads(run([*shlex.split(scan), "--json"], tmp_path).stdout)["samples"]) == 2


def fail_in_a_block(folder, capsys):
    """Returns the code that the block says to run next."""
    with pytest.raises(ZeroDivisionError), replay.capture(folder):
        train(Lookup(), token_loader())
        print(1 / 0)
    return capsys.readouterr().err.partition("Next: ")[2].strip()


def test_a_launchs_folder_brings_the_other_nodes_of_its_job_and_no_others(
    folder, capsys, monkeypatch
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "0101":
        monkeypatch.setenv("RANK", rank)
        printed = fail_in_a_block(folder, capsys)
    launches = sorted(folder.iterdir())
    assert printed == f'replay.load("{launches[3]}").diagnose()'
    for number, launch in enumerate(launches):
        capture = open_capture([launch])
        first = number - number % 2
        assert [rank.folder.parent for rank in capture.ranks] == launches[first : first + 2]
        assert capture.attempts == 1


def with_little_room(command, folder, **options):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    return finish(start(command, folder, preexec_fn=limit, **options))


def test_a_report_that_cannot_be_written_leaves_the_older_one_whole(tmp_path):
    (tmp_path / "report.html").write_text("the older report")
    done = with_little_room(["replay", "diagnose", SAMPLE, "--html", "report.html"], tmp_path)
    assert done.returncode == 2 and re.fullmatch(
        r"replay: cannot write report.html: .*\n", done.stderr
    )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the older report"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_full_standard_output_gives_one_line(tmp_path, flags):
    (tmp_path / "log").write_text("RuntimeError: CUDA error: device-side assert triggered\n")
    with open("/dev/full", "w") as full:
        done = finish(start(["replay", "explain", "log", *flags], tmp_path, stdout=full))
    assert done.returncode == 2 and re.fullmatch(
        r"replay: cannot write the output: No space.*\n", done.stderr
    )


def test_a_kill_before_anything_has_landed_is_not_blamed_on_the_job(tmp_path):
    source = """
        import os, signal, torch
        torch.nn.Linear(2, 2).cuda()(torch.ones(2, device="cuda"))
        os.kill(os.getpid(), signal.SIGKILL)
    """
    environment = {**DEVICE_ENVIRONMENT, **SILENT_DEATH, "SIMGPU_LAG": "100000"}
    done = run(
        ["replay", "capture", "--no-sync", sys.executable, SIMGPU, script(tmp_path, source)],
        tmp_path,
        environment,
    )
    assert done.returncode == -9 and "no process called" not in done.stderr
    assert "nothing was recorded" in done.stderr and "--no-sync" in done.stderr


class Talkative(RuntimeError):
    def __str__(self):
        raise AssertionError("the job's own code ran")


@pytest.mark.parametrize(
    ("error", "is_failure"),
    [
        (RuntimeError("CUDA error: device-side assert triggered"), True),
        (RuntimeError("CUDA driver error: device-side assert triggered"), True),
        (RuntimeError("HIP error: an illegal memory access was encountered"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), True),
        (RuntimeError("CUDA driver error: out of memory"), False),
        (torch.cuda.OutOfMemoryError("CUDA out of memory."), False),
        (ValueError("CUDA error"), False),
        (Talkative("CUDA error"), False),
        (None, False),
    ],
)
def test_which_errors_are_the_devices_own(error, is_failure):
    assert is_device_failure(error) is is_failure
