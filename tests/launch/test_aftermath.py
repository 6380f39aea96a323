"""Nothing that happens around a job changes its status or costs its capture."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import replay
from replay.launch.run_folder import RunFolder
from replay.store.capture import open_capture
from replay.store.format import FIRST_HELPER
from replay.store.reader import read_record
from replay.store.records import EndRecord, GpuHealth, RaisedError, RankRecord
from replay.store.writer import write_record
from tests.support import CUDALIKE, capture, finish, run, script, start

ASSERT = "CUDA error: device-side assert triggered"
CLEAN = EndRecord(final=True, exception=None)


def raised(message, final=True):
    return EndRecord(final=final, exception=RaisedError("RuntimeError", message, []))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Makes a command that leaves a recorded rank and runs some shell code, without waiting for
    torch.
    """
    recorded = tmp_path_factory.mktemp("recorded")
    with replay.capture(recorded, keep=True):
        torch.nn.Embedding(3, 1)(torch.tensor([1]))
    (rank,) = recorded.glob("*/rank-*")
    return lambda then: [
        "sh",
        "-c",
        f"cp -r {rank} crash_dir/run-*/ 2>/dev/null || cp -r {rank} disk/run-*/; {then}",
    ]


def sabotaged(folder, patch):
    """`replay capture`, with a part of the world around it broken."""
    return [
        sys.executable,
        script(folder, f"import os\n{patch}\nfrom replay.cli import main\nmain()", "wrap.py"),
        "capture",
    ]


@pytest.mark.parametrize(
    ("processes", "crash"),
    [
        ([(0, CLEAN)], False),
        ([(0, None)], False),  # os._exit(0)
        ([(0, CLEAN), (0, CLEAN)], False),  # two stages of a script
        ([(0, raised("caught", final=False))], False),
        ([("superseded", None), (0, CLEAN)], False),
        ([(0, None), ("helper", None), ("helper", None)], False),
        ([(0, CLEAN), ("helper", raised(ASSERT, final=False))], True),
        ([(0, raised(ASSERT)), (1, CLEAN)], True),
        ([(0, raised(ASSERT, final=False))], True),  # aborted, under `|| true`
        ([(0, raised("CUBLAS_STATUS_EXECUTION_FAILED")), (0, CLEAN)], True),
        ([(0, CLEAN), (1, CLEAN)], True),  # it caught the error and called sys.exit(1)
        ([(0, CLEAN), (0, None), (0, CLEAN)], True),  # the second stage was killed and retried
    ],
)
def test_which_launches_hold_a_crash(tmp_path, processes, crash):
    folder = RunFolder(tmp_path, None, False)
    for number, (kind, end) in enumerate(processes):
        rank = folder.live / f"rank-00000-{number + FIRST_HELPER * (kind == 'helper')}"
        rank.mkdir()
        info = RankRecord(
            rank=0, superseded=kind == "superseded", restart=kind if isinstance(kind, int) else 0
        )
        write_record(str(rank / "rank.safetensors"), info.to_json())
        if end:
            write_record(str(rank / "end.safetensors"), end.to_json())
    assert folder.has_crash() is crash


def test_forked_helpers_leave_nothing_behind(tmp_path):
    source = """
import multiprocessing, torch
for _ in range(2):
    helper = multiprocessing.get_context("fork").Process(target=torch.nn.Linear(2, 2), args=(torch.ones(2),))
    helper.start()
    helper.join()
"""
    done = capture([sys.executable, script(tmp_path, source)], tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and not (tmp_path / "crash_dir").exists()


@pytest.mark.slow
def test_a_retry_with_stderr_in_files_keeps_the_assert(tmp_path, investigate):
    train = """
        import os, torch
        first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        print(torch.nn.Embedding(3, 1)(torch.tensor([7 if first else 1])).item())
    """
    torchrun = [
        "torchrun",
        "--standalone",
        "--max-restarts",
        "1",
        "--redirects",
        "3",
        "--log-dir",
        "logs",
    ]
    done = capture([*torchrun, CUDALIKE, script(tmp_path, train)], tmp_path)
    assert done.returncode == 0 and ASSERT not in done.stderr and "failed on the way" in done.stderr
    report = investigate().report()
    assert (report["fault"]["value"], report["ended"], report["attempts"]) == (7, "assert", 2)


@pytest.mark.parametrize(
    "patch",
    [
        # as for a job under sudo
        "def refuse(*_): raise PermissionError(1, 'not yours')\nos.kill = refuse",
        "import threading\ndef refuse(_): raise RuntimeError('no new "
        "thread')\nthreading.Thread.start = refuse",
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "import replay.launch.job as job; job.write_ending = lambda *_: 1 / 0",
        "import replay.analysis.diagnose as module; module.diagnose = lambda *_: exit(1)",
        "import replay.analysis.diagnose as module, time\n"
        "module.diagnose = lambda *_: (os.kill(os.getpid(), 15), time.sleep(600))",
    ],
    ids=[
        "cannot signal",
        "no threads",
        "SIGCHLD ignored",
        "bug",
        "SystemExit",
        "SIGTERM in the diagnosis",
    ],
)
def test_our_own_trouble_costs_neither_status_nor_capture(tmp_path, job, patch):
    flags = [] if "diagnose" in patch else ["--no-diagnose"]
    command = job(
        f"trap '' USR1; kill -USR1 $PPID; sleep 0.2; echo 'RuntimeError: {ASSERT}' >&2; exit 9"
    )
    done = run([*sabotaged(tmp_path, patch), *flags, *command], tmp_path)
    assert done.returncode == 9 and "Traceback" not in done.stderr and ASSERT in done.stderr
    assert len(open_capture([tmp_path / "crash_dir"]).batches) == 1


def test_signals_during_the_move_do_not_stop_it(tmp_path, job):
    patch = (
        "import pathlib\n"
        "def rename(*_):\n"
        "    [os.kill(os.getpid(), number) for number in (15, 2, 10)]\n"
        "    raise OSError(18, 'another file system')\n"
        "pathlib.Path.rename = rename"
    )
    done = run([*sabotaged(tmp_path, patch), "--spool", "disk", *job("exit 9")], tmp_path)
    assert done.returncode == 9 and not (tmp_path / "disk").exists()
    assert [record.status for record in open_capture([tmp_path / "crash_dir"]).jobs] == [9]
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "crash_dir").rglob("*")} == {
        0o700,
        0o600,
    }


def test_a_move_that_fails_leaves_the_spool_whole_and_no_half_copy(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = RunFolder(tmp_path / "shared", tmp_path / "disk", False)
    (folder.live / "record").write_text("evidence")
    monkeypatch.setattr(Path, "rename", full)
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError):
        folder.keep()
    assert (folder.live / "record").read_text() == "evidence" and not folder.final.exists()


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 0", 0), ("exit 9", 9), ("kill -TERM $$", -signal.SIGTERM)]
)
@pytest.mark.parametrize("streams", [">/dev/full 2>&1", ">&- 2>&-"])
def test_streams_that_cannot_be_written(tmp_path, job, streams, ending, status):
    command = [
        "sh",
        "-c",
        f'exec "$@" {streams}',
        "sh",
        "replay",
        "capture",
        "--keep",
        *job(ending),
    ]
    assert finish(start(command, tmp_path, {"PYTHONUNBUFFERED": ""})).returncode == status
    assert [record.status for record in open_capture([tmp_path / "crash_dir"]).jobs] == [status]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("nvml_driver.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return {"LD_LIBRARY_PATH": str(folder)}


def gpus_seen(folder, command, env):
    done = run(["replay", "capture", "--keep", *command], folder, env)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1), done.stderr
    (path,) = folder.glob("crash_dir/*/job-end.safetensors")
    return read_record(path).gpus


@pytest.mark.parametrize(
    ("fault", "gpus"),
    [
        ("none", [GpuHealth("GPU-1", "550.1", 2, True, [79])]),
        ("lost", [GpuHealth("GPU-1", "550.1", 2, True, None)]),
        ("crash", []),
        pytest.param("hang", [], marks=pytest.mark.slow),
    ],
)
def test_gpu_health_and_a_failing_driver(tmp_path, job, driver, fault, gpus):
    assert gpus_seen(tmp_path, job("true"), driver | {"NVML_FAULT": fault}) == gpus


@pytest.mark.slow
def test_the_old_nvidia_ml_py3(tmp_path, job, driver):
    old = tmp_path / "old"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", old, "nvidia-ml-py3==7.352.0"],
        check=True,
    )
    path = os.pathsep.join(filter(None, [str(old), os.environ.get("PYTHONPATH")]))
    gpus = gpus_seen(tmp_path, job("true"), driver | {"PYTHONPATH": path})
    assert gpus == [GpuHealth("GPU-1", "550.1", 2, None, [79])]
