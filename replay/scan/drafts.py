"""Write a file or a folder so that it appears whole, or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import ReplayError


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a path with the same name, which takes the place of ``path`` if the block succeeds."""
    target = Path(os.path.realpath(path))
    with writing(path):
        if target.is_file():
            target.open("ab").close()  # a read-only file should fail now, not after the work
        holder = tempfile.mkdtemp(".tmp", ".replay-", target.parent)
    try:
        draft = Path(holder, path.name or target.name)
        yield draft
        with writing(path):
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into one line that names ``path``."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        remedy = "Choose a place in a writable folder with space."
        raise ReplayError(f"cannot write {path}: {reason}. {remedy}") from None
