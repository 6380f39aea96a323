"""Remember where `replay.capture` last kept a capture, so that `replay.load()` finds it after a kernel restart."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ..errors import ReplayError
from .settings import DEFAULT_DIR


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "replay")


def _pointers() -> list[Path]:
    """One for this working folder, so that notebooks do not get each other's captures, and one for anywhere."""
    return [cache_folder() / f"latest-{hashlib.sha256(os.getcwdb()).hexdigest()[:16]}", cache_folder() / "latest"]


def remember_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        for pointer in _pointers():
            pointer.write_bytes(os.fsencode(directory))


def _last_written(directory: Path) -> float | None:
    return max((rank.stat().st_mtime for rank in directory.glob("run-*/rank-*")), default=None)


def latest_directory() -> Path:
    here, anywhere = ([Path(os.fsdecode(pointer.read_bytes()))] if pointer.is_file() else [] for pointer in _pointers())
    for candidates in ([Path(DEFAULT_DIR), *here], anywhere):
        found = [(written, path) for path in candidates if (written := _last_written(path)) is not None]
        if found:
            return max(found)[1]
    raise ReplayError(f"there is no {DEFAULT_DIR} here, and no earlier capture is known. Give load() the directory.")
