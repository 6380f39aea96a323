import contextlib
import os
import re
import shlex
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

import replay
from replay.shadow.client import ReplayClient
from replay.store.capture import open_capture
from tests.reports import Investigation

_REFUSAL = re.compile(
    r"out of (range|bounds|DATA bounds)|between 0 and 1|ones in mask|Class values|probability tensor"
    r"|invalid multinomial|valid range|would trigger a device-side assert"
)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # The model hub's cache stays where it was, so that tokenizers are fetched once.
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    (home / "cache").mkdir()
    os.makedirs(
        os.path.join(cache, "simgpu"), exist_ok=True
    )  # and so does the simulated device, built once
    (home / "cache" / "simgpu").symlink_to(os.path.join(cache, "simgpu"))
    os.environ.update(
        REPLAY_KEY_FILE=str(home / "key"), XDG_CACHE_HOME=str(home / "cache"), OMP_NUM_THREADS="1"
    )


def pytest_report_header():
    return f"replay: {Path(replay.__file__).parent}"


@pytest.fixture(scope="session", autouse=True)
def commands(tmp_path_factory):
    """Make the commands that tests type run this Python, whatever is on PATH or installed."""
    folder = tmp_path_factory.mktemp("bin")
    targets = {entry.name: entry.value for entry in metadata.entry_points(group="console_scripts")}
    targets["replay"] = "replay.cli:main"
    installed = Path(sysconfig.get_path("scripts"))
    for name in ("replay", "torchrun", "accelerate"):
        if name in targets and not (installed / name).exists():
            module, function = targets[name].split(":")
            code = f"import sys; from {module} import {function}; sys.exit({function}())"
            (folder / f"{name}_command.py").write_text(code)
            _write_command(folder / name, sys.executable, str(folder / f"{name}_command.py"))
    if not (installed / "python").exists():
        _write_command(folder / "python", sys.executable)
    os.environ["PATH"] = os.pathsep.join([str(folder), str(installed), os.environ["PATH"]])


def _write_command(path, *words):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    path.chmod(0o755)


@pytest.fixture(scope="session")
def client(private_home):
    """One replay process for all tests, so that each does not wait for torch to import."""
    with contextlib.closing(ReplayClient()) as shared:
        yield shared


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "crash_dir"


@pytest.fixture
def investigate(client, folder):
    client.start()  # again if a test closed it, and before this one can change the environment
    return lambda path=folder, **options: Investigation(
        open_capture([path]), client=client, **options
    )


@pytest.fixture
def record(folder, capsys):
    """Capture a function in this process.

    The CPU's own complaint about bad data ends it, and is not kept.
    """

    def run(job, **options):
        with replay.capture(folder, keep=True, **options):
            try:
                job()
            except (IndexError, RuntimeError) as error:
                if not _REFUSAL.search(str(error)):
                    raise  # the job died early, and a verdict on it would mean nothing
        for ending in folder.glob("*/*/end.safetensors"):
            ending.unlink()
        assert "capture stopped" not in (said := capsys.readouterr().err), said

    return run


@pytest.fixture
def report_of(record, investigate):
    def run(job, show_text=False, **options):
        record(job, **options)
        return investigate().report(show_text)

    return run
