"""No command writes over what it reads, or leaves half of a file in place of a whole one."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from .errors import ReplayError


def refuse_overwrite(
    output: Path, inputs: Iterable[Path] = (), captures: Iterable[Path] = ()
) -> None:
    """Raise if ``output`` is, under any name, an input, a file in an input folder or a record.

    A new file harms nothing, and neither does a report that is kept beside a capture's runs.
    """
    try:
        target = output.stat()
    except OSError:
        return
    records = [folder for capture in captures for folder in _record_folders(capture)]
    for source in (*inputs, *records):
        if _holds(source, output, target):
            raise ReplayError(
                f"writing {output} would replace input that is read from {source}. "
                "Choose another file."
            )


def _record_folders(capture: Path) -> set[Path]:
    """Return the runs' folders. DIR may hold them, be one or a rank of one, or hold nodes."""
    if capture.resolve().name.startswith("rank-"):
        return {capture.resolve().parent}
    patterns = ("rank-*", "*/rank-*", "*/*/rank-*")
    return {rank.parent for pattern in patterns for rank in capture.glob(pattern)}


def _holds(source: Path, output: Path, target: os.stat_result) -> bool:
    if not source.is_dir():
        return _is_same(source, target)
    folder = source.stat()
    parents = [*output.resolve().parents, output.absolute().parent]
    if any(_is_same(parent, folder) for parent in parents):
        return True
    # A link in the folder may lead to it.
    files = (Path(parent, name) for parent, _, names in os.walk(source) for name in names)
    return any(_is_same(file, target) for file in files)


def _is_same(path: Path, status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), status)
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of ``path`` only if the block succeeds."""
    if path.exists() and not path.is_file():  # a pipe or a device has nothing to keep whole
        yield path
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".replay-{secrets.token_hex(6)}.tmp")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            target.open("ab").close()  # a read-only file must stay as it is
            shutil.copymode(target, draft)
        yield draft
        draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_report(path: Path, text: str) -> None:
    """Write ``text`` to ``path``, or raise and leave an older file whole."""
    try:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise ReplayError(f"cannot write {path}: {error.strerror}. Choose another file.") from None
