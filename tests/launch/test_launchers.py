"""Real launchers and sharding strategies.

Lightning and the deepspeed launcher also run in test_crashes.py.
"""

import os
import shlex
import sys

import pytest

import replay
from tests.support import (
    CUDALIKE,
    JOBS,
    SILENT_DEATH,
    capture,
    diagnose,
    finish,
    free_port,
    picked,
    rows,
    run,
    start,
)

JOB = [CUDALIKE, JOBS / "parallel.py"]
TORCHRUN = ["torchrun", "--standalone", "--nproc_per_node=2"]


def assert_found(report):
    assert picked(report["fault"], "rank step module value bound") == (1, 2, "embed", 51, 51)
    assert (rows(report), report["not_checked"]) == ([21], [])
    assert [rank["role"] for rank in report["ranks"]] == ["bystander", "faulty"]


def losses(done):
    return [line for line in done.stdout.splitlines() if line.startswith("loss")]


LAUNCHES = {
    "fsdp2": lambda port: [*TORCHRUN, *JOB, "fsdp2"],
    "fsdp1": lambda port: [*TORCHRUN, *JOB, "fsdp1"],
    "zero1": lambda port: [
        "deepspeed",
        "--num_gpus=2",
        "--master_addr=127.0.0.1",
        f"--master_port={port}",
        *JOB,
        "zero1",
    ],
    "accelerate": lambda port: [
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
        *JOB,
        "ddp",
    ],
    "spawn": lambda port: ["python", *JOB, "ddp", "--spawn"],
    "shell": lambda port: [
        "sh",
        "-c",
        f"python -c 'import torch; torch.nn.Linear(1, 1)(torch.ones(1))' && cd / && "
        f"{shlex.join(map(str, [*TORCHRUN, *JOB, 'ddp']))}",
    ],
}


SLOW_LAUNCHES = ("fsdp1", "shell", "zero1", "spawn")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_LAUNCHES)) for name in LAUNCHES],
)
def test_launchers(name, tmp_path, investigate):
    port = free_port()
    assert capture(
        LAUNCHES[name](port), tmp_path, env=SILENT_DEATH | {"SPAWN_PORT": str(port)}
    ).returncode
    assert_found(investigate().report())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero2", pytest.param("zero3", marks=pytest.mark.wheel)])
def test_zero_losses_are_unchanged_and_its_checkpoint_serves_as_weights(
    strategy, tmp_path, investigate
):
    command = [*TORCHRUN, *JOB, strategy]
    bare, wrapped = (
        run(command, tmp_path, SILENT_DEATH),
        capture(command, tmp_path, env=SILENT_DEATH),
    )
    assert losses(bare) == losses(wrapped) and len(losses(bare)) == 2
    assert bare.returncode == wrapped.returncode
    report = investigate(weights=tmp_path / "saved").report()
    assert_found(report)
    assert report["fault"]["global_step"] == 3
    assert picked(report["weights"]["checkpoint"], "same missing") == (True, [])


@pytest.mark.slow
@pytest.mark.wheel
@pytest.mark.parametrize(
    "folders", [("crash_dir", "crash_dir"), ("node0", "node1")], ids=["shared", "separate"]
)
def test_two_nodes_merge_without_clocks(folders, tmp_path):
    node = [
        "torchrun",
        "--nnodes=2",
        "--nproc_per_node=1",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    commands = [
        [
            "replay",
            "capture",
            "--no-diagnose",
            "--dir",
            folder,
            "--spool",
            f"disk{n}",
            *node,
            f"--node_rank={n}",
            *JOB,
            "ddp",
        ]
        for n, folder in enumerate(folders)
    ]
    assert all(
        finish(process).returncode
        for process in [start(command, tmp_path, SILENT_DEATH) for command in commands]
    )
    assert not list(tmp_path.glob("disk*"))
    for path in (tmp_path / folders[1]).rglob("*"):
        os.utime(path, (0, 0))
    assert_found(diagnose(tmp_path, *set(folders)))
    if folders[0] != folders[1]:
        alone = diagnose(tmp_path, "node0")
        assert alone["verdict"] == "inconclusive" and "rank 1" in alone["summary"]


def test_a_restart_that_succeeds_keeps_the_first_crash_apart(tmp_path, folder, investigate):
    done = capture(
        [*TORCHRUN, "--max_restarts=3", *JOB, "ddp"],
        tmp_path,
        env=SILENT_DEATH | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
    )
    assert done.returncode == 0, done.stderr
    report = investigate().report()
    assert_found(report)
    assert (report["attempt"], report["attempts"]) == (1, 2) and report["ended"] != "success"
    assert len(replay.load(folder, attempt=2).batches) == 8


def test_all_ranks_skip_together_under_the_guard(tmp_path, investigate):
    done = capture([*TORCHRUN, CUDALIKE, JOBS / "skip_together.py"], tmp_path, "--guard")
    lines = sorted(done.stdout.splitlines())
    assert done.returncode == 0 and lines[:2] == ["skipped 2"] * 2 and lines[2] == lines[3]
    assert rows(investigate().report()) == [21]


@pytest.mark.parametrize("trainer", [pytest.param("sft", marks=pytest.mark.slow), "dpo"])
def test_trl(trainer, tmp_path, investigate):
    done = capture(
        ["python", CUDALIKE, JOBS / "trl_trainers.py", trainer], tmp_path, env=SILENT_DEATH
    )
    assert done.returncode == -9, done.stderr
    report = investigate().report()
    assert picked(report["fault"], "module token") == ("model.embed_tokens", "<new>")
    assert (rows(report), report["not_checked"]) == ([9], [])


def test_settings_pass_deepspeeds_export_filter_and_do_not_outlive_the_capture(tmp_path):
    from deepspeed.launcher.runner import EXPORT_ENVS

    from replay.launch.job import job_environment
    from replay.store.settings import Settings

    ours = job_environment(Settings(str(tmp_path / "a b;c"))).items() - os.environ.items()
    assert ours and all(
        name.startswith(tuple(EXPORT_ENVS)) and shlex.quote(value) == value for name, value in ours
    )

    capture(
        [
            "sh",
            "-c",
            "env > saved; (echo MINE=1; env | grep ^PYTHON_REPLAY_CAPTURE) > .deepspeed_env",
        ],
        tmp_path,
    )
    assert (tmp_path / ".deepspeed_env").read_text() == "MINE=1\n"
    stale = dict(
        line.split("=", 1)
        for line in (tmp_path / "saved").read_text().splitlines()
        if line.startswith("PYTHON")
    )
    later = run(
        [sys.executable, "-c", "import torch; torch.nn.Linear(1, 1)(torch.ones(1))"],
        tmp_path,
        stale,
    )
    assert (later.returncode, later.stderr, (tmp_path / "crash_dir").exists()) == (0, "", False)
