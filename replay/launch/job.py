"""Start the job with the recorder on its path, wait for it, and write down how it ended."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from ..home import BOOT_FOLDER
from ..store.records import GpuHealth, JobRecord
from ..store.secrets import redact, secrets_in_command, secrets_in_environment
from ..store.settings import PREFLIGHT_VARIABLE, VARIABLE, Settings
from ..store.writer import Blob, record_path, write_record
from .health import GpuWatch, oom_kills
from .relay import Relay
from .signals import Forwarder


@dataclass
class JobExit:
    """How a job ended, as its parent saw it."""

    status: int  # negative for a signal
    log: bytes
    received: list[str] = field(default_factory=list)  # signals that were handed on
    oom_kills: int | None = None
    gpus: list[GpuHealth] = field(default_factory=list)


class CannotStart(Exception):
    """The command never ran."""

    def __init__(self, error: OSError) -> None:
        super().__init__(error.strerror)
        self.status = 127 if isinstance(error, FileNotFoundError) else 126  # as in a shell


def job_environment(settings: Settings | None) -> dict[str, str]:
    """Return our own environment, with what starts the recorder if there are ``settings``."""
    environment = dict(os.environ)
    if settings is None:
        return environment
    environment |= _variables_of(settings)
    paths = filter(None, [BOOT_FOLDER, os.environ.get("PYTHONPATH")])
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    spec = importlib.util.find_spec("cloudpickle")
    if spec and spec.origin:  # for a job whose interpreter has none
        environment["PYTHON_REPLAY_CLOUDPICKLE"] = spec.origin
    return environment


def _variables_of(settings: Settings) -> dict[str, str]:
    """Return the environment variables that belong to this one launch."""
    variables = {VARIABLE: settings.encode()}
    if settings.preflight:
        # The value tells a job that has only torch where to find what the checks need.
        specs = filter(None, map(importlib.util.find_spec, ("numpy", "safetensors")))
        folders = {str(Path(spec.origin).parent.parent) for spec in specs if spec.origin}
        variables[PREFLIGHT_VARIABLE] = os.pathsep.join(sorted(folders))
    return variables


def run_job(command: list[str], settings: Settings | None) -> JobExit:
    """Run the job to its end, and return how it ended.

    Raises only CannotStart: once the job runs, a failure of ours costs evidence and no more.
    """
    with contextlib.closing(Forwarder()) as forwarder:
        gpus = GpuWatch()
        kills_before = oom_kills()
        relay = Relay()
        try:
            job = start_job(command, settings, relay)
            forwarder.attach(job)
            status = job.wait()
        finally:
            relay.finish()
            health = gpus.finish()
    if settings is not None:
        forget_exported(settings)
    ending = JobExit(status, relay.tail.text(), forwarder.received, gpus=health)
    kills = oom_kills()
    if kills is not None and kills_before is not None:
        ending.oom_kills = kills - kills_before
    return ending


def start_job(
    command: list[str], settings: Settings | None, relay: Relay
) -> subprocess.Popen[bytes]:
    environment = job_environment(settings)
    stdout = relay.stdout
    if settings is not None and settings.preflight:  # our stdout is for the report alone
        stdout = 2 if relay.stderr is None else relay.stderr
    try:
        return subprocess.Popen(
            command, env=environment, stdout=stdout, stderr=relay.stderr, close_fds=False
        )
    except OSError as error:
        raise CannotStart(error) from error
    finally:
        relay.handed_over()


def write_ending(settings: Settings, command: list[str], ending: JobExit) -> None:
    """Write the job's record: its command, its status and the end of its log, without secrets."""
    secrets = secrets_in_command(command) | secrets_in_environment()
    record = JobRecord(
        command=[redact(word, secrets) for word in command],
        status=ending.status,
        received=ending.received,
        oom_kills=ending.oom_kills,
        gpus=ending.gpus,
    )
    log = redact(ending.log.decode(errors="replace"), secrets).encode(errors="replace")
    path = record_path(settings.run_dir, "job-end")
    write_record(path, record.to_json(), {"log": Blob.raw(log)}, settings.share)


def forget_exported(settings: Settings) -> None:
    """Take this launch's variables out of `.deepspeed_env`.

    Accelerate copies the environment into that file, where they would override the next capture's.
    """
    ours = {f"{name}={value}".encode() for name, value in _variables_of(settings).items()}
    path = Path(".deepspeed_env")
    with contextlib.suppress(OSError):
        lines = path.read_bytes().splitlines(keepends=True)
        if any(line.strip() in ours for line in lines):
            path.write_bytes(b"".join(line for line in lines if line.strip() not in ours))
