"""Remember where `replay.capture` last kept a capture, so that `replay.load()` finds it after a kernel restart."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ..errors import ReplayError
from .capture import is_paused
from .settings import DEFAULT_DIR

_DIRECTORIES_KEPT = 8


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "replay")


def _pointers() -> list[Path]:
    """One for this working folder, so that notebooks do not get each other's captures, and one for anywhere."""
    return [
        cache_folder() / f"latest-{hashlib.sha256(os.getcwdb()).hexdigest()[:16]}",
        cache_folder() / "latest",
    ]


def _directories_in(pointer: Path) -> list[Path]:
    return (
        [Path(os.fsdecode(name)) for name in pointer.read_bytes().split(b"\0") if name]
        if pointer.is_file()
        else []
    )


def remember_directory(directory: Path) -> None:
    """Earlier ones stay known, since this one may never hold a crash."""
    with contextlib.suppress(OSError):
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        for pointer in _pointers():
            others = [
                known
                for known in _directories_in(pointer)
                if known != directory and os.path.isdir(known)
            ]
            pointer.write_bytes(
                b"\0".join(map(os.fsencode, [directory, *others][:_DIRECTORIES_KEPT]))
            )


def latest_directory() -> Path:
    here, anywhere = map(_directories_in, _pointers())
    for directories in ([Path(DEFAULT_DIR), *here], anywhere):
        ranks = [rank for directory in directories for rank in directory.glob("run-*/rank-*")]
        ranks.sort(key=os.path.getmtime, reverse=True)
        if ranks:
            return next((rank for rank in ranks if not is_paused(rank)), ranks[0]).parent.parent
    raise ReplayError(
        f"there is no {DEFAULT_DIR} here, and no earlier capture is known. Give load() the directory."
    )
