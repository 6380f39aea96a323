"""Remember where `replay.capture` kept its captures, for `replay.load()` after a kernel restart."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from ..errors import ReplayError
from .capture import is_paused
from .settings import DEFAULT_DIR

_DIRECTORIES_KEPT = 8


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "replay")


def _pointers() -> list[Path]:
    """Return the files that list captures: that of this working folder, then that of all folders.

    The first keeps notebooks from getting each other's captures.
    """
    here = hashlib.sha256(os.getcwdb()).hexdigest()[:16]
    return [_cache_folder() / f"latest-{here}", _cache_folder() / "latest"]


def _directories_in(pointer: Path) -> list[Path]:
    if not pointer.is_file():
        return []
    return [Path(os.fsdecode(name)) for name in pointer.read_bytes().split(b"\0") if name]


def remember_directory(directory: Path) -> None:
    """Put a directory first in the lists. Earlier ones stay, since it may never hold a crash."""
    with contextlib.suppress(OSError):
        _cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        for pointer in _pointers():
            earlier = filter(os.path.isdir, _directories_in(pointer))
            kept = list(dict.fromkeys([directory, *earlier]))[:_DIRECTORIES_KEPT]
            pointer.write_bytes(b"\0".join(map(os.fsencode, kept)))


def latest_directory() -> Path:
    """Return the directory of the latest capture, preferring one that was made in this folder."""
    here, anywhere = map(_directories_in, _pointers())
    for directories in ([Path(DEFAULT_DIR), *here], anywhere):
        ranks = [rank for directory in directories for rank in directory.glob("run-*/rank-*")]
        ranks.sort(key=os.path.getmtime, reverse=True)
        if ranks:
            return next((rank for rank in ranks if not is_paused(rank)), ranks[0]).parent.parent
    raise ReplayError(
        f"there is no {DEFAULT_DIR} here, and no earlier capture is known. "
        "Give load() the directory."
    )
