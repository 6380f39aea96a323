import signal
import subprocess
import sys

import pytest

from replay.frameworks import launchers


def test_a_global_rank_comes_before_a_task_number_and_a_local_rank():
    assert launchers.RANK_VARIABLES == (
        "RANK",
        "OMPI_COMM_WORLD_RANK",
        "PMI_RANK",
        "SLURM_PROCID",
        "LOCAL_RANK",
    )


def test_the_job_variables_keep_their_order():
    """Captures store a digest of their values."""
    stored = (
        "MASTER_ADDR",
        "MASTER_PORT",
        "TORCHELASTIC_RUN_ID",
        "SLURM_JOB_ID",
        "SLURM_RESTART_COUNT",
    )
    assert stored == launchers.JOB_VARIABLES


def test_signals_come_in_the_order_of_the_log():
    log = (
        "ProcessExitedException: process 1 terminated with signal SIGSEGV\n"
        "api.py:869] failed (exitcode: -6) local_rank: 2\n"
        "api.py:869] failed (exitcode: 1) local_rank: 3\n"
        "[rank: 1] Child process with PID 7 terminated with code -11.\n"
        "['python', '-u', 'a.py'] exits with return code = -9\n"
        "mpirun noticed that process rank 7 with PID 0 on node n4 exited on signal 7 (Bus error).\n"
    )
    assert launchers.signals_reported(log) == ["SIGSEGV", "6", "11", "9", "7"]


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM])
def test_statuses_that_stand_for_a_signal(number):
    as_deepspeed = subprocess.run(
        [sys.executable, "-S", "-c", f"import sys; sys.exit(-{int(number)})"]
    ).returncode
    assert launchers.signal_behind(as_deepspeed) == launchers.signal_behind(128 + number) == number


def test_other_statuses_stand_for_none():
    assert {launchers.signal_behind(status) for status in (0, 1, 2, 127, 255)} == {None}
