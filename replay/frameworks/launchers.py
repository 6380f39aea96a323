"""All that varies by launcher. To support another, add one entry to LAUNCHERS.

This is imported inside users' jobs, so the patterns stay strings until something reads a log. Their
named groups are:

    rank      a global rank
    label     a task number or a local rank, which is the global rank only in some jobs
    process   a pid, a pod or a host
    script    the user's script
    signal    a signal's number or name
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Launcher:
    """A program that starts a job's processes, or that passes on their output."""

    name: str

    # How it is typed.
    program: tuple[str, ...] = ()  # the words before a script, if it is put in front of one
    advice: str = ""  # where `replay capture` goes, if not in front of the whole command

    # What it sets in each process's environment.
    rank_variables: tuple[str, ...] = ()
    local_rank_variables: tuple[str, ...] = ()
    size_variables: tuple[str, ...] = ()
    job_variables: tuple[str, ...] = ()  # the same on every node of one attempt
    restart_variables: tuple[str, ...] = ()

    # How it ends.
    saw_signal: str = ""  # its report of a process that a signal killed
    signal_statuses: dict[int, int] = field(default_factory=dict)  # signals, by its exit status
    own_errors: tuple[str, ...] = ()  # exceptions that only repeat that a process failed

    # How it shows in a log.
    keywords: tuple[str, ...] = ()  # lower case, no digits; a line without any may never be read
    sign: str = ""  # a line that only it prints
    own_frames: str = ""  # the files of its own process
    job_frames: str = ""  # the files of a library that is usually started with it
    prefixes: tuple[str, ...] = ()  # what it puts before each line of a process
    log_path: str = ""  # the path of one process's own log
    introduces: str = ""  # a line that ties a process to a rank
    exited: str = ""  # a process failed, other than by the SIGTERM that stops the survivors
    quotes: str = ""  # what follows is about this rank
    quoted_exited: str = ""  # the quoted rank failed
    root_cause: str = ""  # the next quoted rank failed first
    quote_end: str = ""


# Where a log shows several, the first one started the others. The first rank variable that is set
# wins, too.
LAUNCHERS = (
    Launcher(
        "accelerate",
        program=("accelerate", "launch"),
        keywords=("accelerate launch",),
        sign=r"not passed to `?accelerate launch",
        own_frames=r"accelerate[/\\]commands[/\\]",
    ),
    Launcher(
        "deepspeed",
        program=("deepspeed",),
        saw_signal=r"return code = -(?P<signal>\d{1,3})",
        signal_statuses={241: 15, 245: 11, 247: 9, 250: 6},  # it passes -signal to sys.exit
        keywords=("deepspeed.launcher", "return code"),
        sign=r"(?:-m deepspeed\.launcher\.launch (?:--\S{1,2000} ){0,20}|'-u', ')"
        r"(?P<script>[^\s']{1,400}\.py)(?= |$|', '--local_rank=)"
        r"|sigkill_handler\] .{0,2000}exits with return code",
        own_frames=r"deepspeed[/\\]launcher[/\\]",
        job_frames=r"deepspeed[/\\]runtime[/\\]",
    ),
    Launcher(
        "torchrun",
        program=("torchrun",),
        rank_variables=("RANK",),
        local_rank_variables=("LOCAL_RANK",),
        size_variables=("WORLD_SIZE",),
        job_variables=("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
        restart_variables=("TORCHELASTIC_RESTART_COUNT",),
        saw_signal=r"failed \(exitcode: -(?P<signal>\d{1,3})\)",
        own_errors=("ChildFailedError", "SignalException"),
        keywords=("(local_rank:", "exitcode", "root cause", "=====", ".py failed"),
        sign=r"(?:^\s{0,8}|= )(?P<script>\S{1,400}\.py) FAILED(?:\s{0,8}$| -| Failures)"
        r"|failed \(exitcode: ",
        own_frames=r"distributed[/\\](?:run|launch)\.py",
        job_frames=r"torch[/\\](?:nn[/\\]parallel[/\\]distributed\.py|distributed[/\\]fsdp[/\\])",
        prefixes=(r"\[(?:default|trainer|worker)(?P<label>\d{1,4})\]:",),
        log_path=r"attempt_\d+/(?P<label>\d{1,4})/[^/]+$",
        quotes=r"rank\s{1,8}: (?P<rank>\d{1,7}) \(local_rank: (?P<label>\d{1,7})\)",
        quoted_exited=r"exitcode\s{1,8}: (?!-15\b)-?\d",
        root_cause=r"Root Cause \(",
        quote_end=r"^\s{0,8}=====",
    ),
    Launcher(
        "Lightning",
        program=("python",),  # it starts the other ranks itself
        saw_signal=r"terminated with code -(?P<signal>\d{1,3})",
        own_errors=("SIGTERMException",),
        keywords=("terminated with",),
        own_frames=r"lightning\w{0,7}[/\\](?:\w{1,10}[/\\])?strategies[/\\]",
        exited=r"\[rank: (?P<rank>\d{1,7})\] Child process with PID \d{1,9} "
        r"terminated with code (?!-15)",
    ),
    Launcher(
        "torch.multiprocessing",
        program=("python",),
        saw_signal=r"terminated with signal (?P<signal>SIG[A-Z0-9]{1,10})",
        own_errors=("ProcessExitedException", "ProcessRaisedException"),
        keywords=("terminated with",),
        own_frames=r"torch[/\\]multiprocessing[/\\]spawn\.py",
        exited=r"process (?P<rank>\d{1,7}) terminated with (?:signal (?!SIGTERM)|exit code)",
        quotes=r"Process (?P<rank>\d{1,7}) terminated with the following error",
    ),
    Launcher(
        "Ray",
        program=("python",),
        keywords=("world_rank",),
        own_frames=r"[/\\]ray[/\\](?:train|air|_private)[/\\]",
        prefixes=(r"\((?:[\w.:-]{1,80} )?pid=(?P<process>\d{1,9})(?:, ip=[\w.:]{1,45})?\)",),
        introduces=r"pid=(?P<process>\d{1,9})\) world_rank=(?P<rank>\d{1,7})",
    ),
    Launcher(
        "mpirun",
        advice="On several nodes, put `replay capture --` after mpirun and its options, "
        "so that every node records.",
        rank_variables=("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
        saw_signal=r"on node \S{1,100} exited on signal (?P<signal>\d{1,3})",
        keywords=("noticed that",),
        sign=r"(?:mpirun|mpiexec|prterun) noticed that",
        prefixes=(
            r"\[(?:\d{1,9},)?(?:mpirank:)?(?P<label>\d{1,7})(?:,[\w.-]{1,60})?\]<std(?:err|out)>:",
        ),
        exited=r"noticed that process rank (?P<label>\d{1,7}) with PID .{0,200} "
        r"exited on signal (?!15\b)",
    ),
    Launcher(
        "srun",
        advice="Put `replay capture --` after srun and its options, so that every node records.",
        rank_variables=("SLURM_PROCID",),
        job_variables=("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        keywords=("srun:",),
        sign=r"\bsrun: ",
        prefixes=(r"(?P<label>\d{1,6}):(?= |$)",),
        log_path=r"(?:^|/)\d+_(?P<label>\d{1,6})_log\.(?:err|out)$",  # as submitit names it
        exited=r"srun: error: \S{1,100} task (?P<label>\d{1,7}): "
        r"(?:Exited with|Aborted|Out Of Memory|Segmentation)",
    ),
    Launcher(
        "pdsh",
        prefixes=(
            r"(?P<process>[a-z][a-z.-]{0,40}\d[a-z\d.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}):(?= )",
        ),
    ),
    Launcher("kubectl", prefixes=(r"\[(?P<process>pod/[\w./-]{1,300})\]",)),
    Launcher("Compose", prefixes=(r"(?P<process>[a-z][\w.-]{0,80}[-_]\d{1,4}) {1,40}\|",)),
    Launcher("shell", signal_statuses={130: 2, 134: 6, 137: 9, 139: 11, 143: 15}),
)


def _of_all(setting: str) -> tuple[str, ...]:
    return tuple(name for launcher in LAUNCHERS for name in getattr(launcher, setting))


RANK_VARIABLES = _of_all("rank_variables") + _of_all("local_rank_variables")
SIZE_VARIABLES = _of_all("size_variables")
JOB_VARIABLES = _of_all("job_variables")
RESTART_VARIABLES = _of_all("restart_variables")
OWN_ERRORS = _of_all("own_errors")


def signals_reported(log: str) -> list[str]:
    """Return the signals that a launcher saw kill a process, in order, as "9" or "SIGKILL"."""
    patterns = [launcher.saw_signal for launcher in LAUNCHERS if launcher.saw_signal]
    reports = [report for pattern in patterns for report in re.finditer(pattern, log)]
    return [report["signal"] for report in sorted(reports, key=lambda report: report.start())]


def signal_behind(status: int) -> int | None:
    """Return the signal that a launcher or a shell means by this exit status, or None."""
    for launcher in LAUNCHERS:
        if status in launcher.signal_statuses:
            return launcher.signal_statuses[status]
    return None
