"""The batch script of docs/clusters.md, as printed, in front of the real torchrun."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from replay.store.capture import open_capture
from tests.support import (
    CUDALIKE,
    JOBS,
    ROOT,
    SILENT_DEATH,
    finish,
    free_port,
    picked,
    rows,
    script,
    start,
)

DOC = (ROOT / "docs" / "clusters.md").read_text()
RECIPE = re.search(r"## Slurm\n+```sh\n(.*?)```", DOC, re.DOTALL)[1]
OPTIONS = dict(re.findall(r"^#SBATCH --([\w-]+)=(\S+)", RECIPE, re.MULTILINE))
LONG_JOB = """
    import os, pathlib, signal, sys, time, torch
    def checkpoint(*_):
        pathlib.Path(f"saved-{os.environ['RANK']}").touch()
        sys.exit()
    if os.environ.get("WANTS_WARNING"):
        signal.signal(signal.SIGUSR1, checkpoint)
    pathlib.Path(f"pid-{os.environ['RANK']}").write_text(str(os.getpid()))
    model = torch.nn.Embedding(9, 2)
    for step in range(4000):
        model(torch.tensor([step % 9]))
        pathlib.Path(f"step-{os.environ['RANK']}").touch()
        time.sleep(0.05)
"""


def submit(folder, recipe=RECIPE, nodes=OPTIONS["nodes"], env=None):
    """Does sbatch's part, with a job id whose port is free.

    Returns the process and the capture's directory.
    """
    (folder / "job.sh").write_text(recipe)
    (folder / "disk").mkdir()
    busy = {connection.laddr.port for connection in psutil.net_connections() if connection.laddr}
    job = next(job for job in range(free_port() % 9000, 10000) if 20000 + job not in busy)
    slurm = {
        "PATH": f"{Path(__file__).parent / 'slurm'}:{os.environ['PATH']}",
        "SLURM_JOB_ID": str(job),
        "SLURM_NNODES": nodes,
        "SLURM_JOB_NODELIST": ",".join(["127.0.0.1"] * int(nodes)),
        "SLURM_GPUS_ON_NODE": "1",
        "TMPDIR": str(folder / "disk"),
    }
    return start(["bash", "job.sh"], folder, slurm | (env or {})), folder / f"crash-{job}"


def wait_for(condition, job=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        assert job is None or job.poll() is None, job.communicate()
        time.sleep(0.05)


def send(folder, number, descendants):
    """Slurm signals a step's tasks or all their processes, as the site has chosen."""
    tasks = [psutil.Process(int(pid)) for pid in (folder / "tasks").read_text().split()]
    if descendants:
        tasks += [child for task in tasks for child in task.children(recursive=True)]
    for process in tasks:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(
    "descendants", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tasks", "all"]
)
def test_the_job_runs_until_its_time_limit_and_every_spool_is_moved(tmp_path, descendants):
    script(tmp_path, LONG_JOB)
    job, directory = submit(tmp_path)
    wait_for(lambda: len(list(tmp_path.glob("step-*"))) == 2, job)
    if "signal" in OPTIONS:
        send(tmp_path, signal.Signals["SIG" + OPTIONS["signal"].partition("@")[0]], descendants)
    time.sleep(0.5)
    assert job.poll() is None
    send(tmp_path, signal.SIGTERM, descendants)
    done = finish(job)
    assert done.returncode and done.stderr.count("the last batches are saved") == 2
    assert "capture stopped" not in done.stderr and "still running" not in done.stderr
    assert not list(tmp_path.glob("disk/replay-*/*"))
    capture = open_capture([directory])
    assert [(rank.number, rank.problems) for rank in capture.ranks] == [(0, []), (1, [])]
    assert [record.received for record in capture.jobs] == [["SIGTERM"]] * 2


@pytest.mark.slow
def test_an_assert_on_one_node_is_diagnosed(tmp_path, investigate):
    arguments = [CUDALIKE, str(JOBS / "parallel.py"), "ddp"]
    script(tmp_path, f"import os, sys; os.execv(sys.executable, [sys.executable, *{arguments}])")
    job, directory = submit(tmp_path, env=SILENT_DEATH)
    assert finish(job).returncode
    report = investigate(directory).report()
    assert (picked(report["fault"], "rank module value"), rows(report)) == ((1, "embed", 51), [21])


@pytest.mark.slow
def test_the_documented_option_lets_a_script_have_its_warning(tmp_path):
    option = re.search(r"`(--signals-to-handle \S+)`", DOC)[1]
    script(tmp_path, LONG_JOB)
    job, _ = submit(
        tmp_path, RECIPE.replace("torchrun ", f"torchrun {option} "), "1", {"WANTS_WARNING": "1"}
    )
    wait_for((tmp_path / "step-0").exists, job)
    send(tmp_path, signal.SIGUSR1, descendants=False)
    assert "still running" not in finish(job).stderr and (tmp_path / "saved-0").exists()


@pytest.mark.slow
def test_the_spool_stays_under_ranks_that_outlive_torchrun(tmp_path):
    script(tmp_path, LONG_JOB)
    job, directory = submit(tmp_path, nodes="1")
    wait_for((tmp_path / "step-0").exists, job)
    rank = psutil.Process(int((tmp_path / "pid-0").read_text()))
    try:
        send(tmp_path, signal.SIGUSR1, descendants=False)
        assert job.wait(60) == 128 + signal.SIGUSR1
        copied = open_capture([directory]).batches[-1].step
        time.sleep(1)
    finally:
        rank.kill()
    said = finish(job).stderr
    assert f"still running ({rank.pid})" in said and "capture stopped" not in said
    assert open_capture([tmp_path / "disk"]).batches[-1].step > copied
