"""Keep the files that the job deletes or overwrites, so that a mere check loses none.

A file is set aside before it may change, and let go after the job if it turns out not to have.
Python tells of a change before it happens, wherever the file lies (`job/files.py`). A shell or a
C library does not, so the files in and around the job's folder are also set aside before the launch.

A hard link is enough against deletion, and costs nothing. Only a copy survives an overwrite in place.
"""

from __future__ import annotations

import collections
import contextlib
import filecmp
import hashlib
import itertools
import json
import os
import shutil
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .scratch import COLLECTED, LAUNCHED, Scratch

LARGEST_PRECAUTION = 64 << 20  # bytes of a file that is copied although nothing may happen to it
_PRECAUTION_BYTES = 256 << 20
_PRECAUTION_SECONDS = 5.0
_ENTRIES_A_FOLDER = 1000
_REBUILT_FOLDERS = frozenset(("__pycache__", ".triton", ".nv", "torch_extensions"))
_INSTALLED_FOLDERS = frozenset(("site-packages", "dist-packages", "node_modules"))


class KeptFile(NamedTuple):
    path: str
    copy: (
        str | None
    )  # None where it was changed in place, unseen, and was too large for a precaution


def is_worth_keeping(path: str) -> bool:
    """False for devices, locks, and what compilers make anew."""
    parts = path.split(os.sep)
    if parts[1] in ("proc", "sys") or path.endswith(".lock"):
        return False
    return not any(part in _REBUILT_FOLDERS or part.startswith("torchinductor_") for part in parts)


def _signature(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class Keeper:
    """Several processes may set the same file aside. The first one wins."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._launched = scratch.marked_at(LAUNCHED)

    def was_there(self, path: str, status: os.stat_result) -> bool:
        """Whether a file of this name is older than the job."""
        return self._is_untouched(status) or os.path.exists(self._place(path, "json"))

    def _is_untouched(self, status: os.stat_result) -> bool:
        in_the_future = (
            time.time_ns() + 60 * 10**9
        )  # as an archive or another clock may date a file
        return self._launched is None or not self._launched <= status.st_mtime_ns < in_the_future

    def _place(self, path: str, kind: str) -> str:
        """Its name is meaningless, so that a job which searches its folder for data finds none here."""
        return self._scratch.path(
            f"file-{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}-{kind}"
        )

    def set_aside(self, path: str, status: os.stat_result, by_copy: bool) -> None:
        """Raises OSError if there is no room."""
        if not self._is_untouched(status) or os.path.exists(self._place(path, "copy")):
            return
        if by_copy or not self.link(path, status):
            self._copy(path, status)

    def link(self, path: str, status: os.stat_result) -> bool:
        """Set it aside by a hard link, if that can be had."""
        if not self._is_untouched(status):
            return False
        try:
            os.link(path, self._place(path, "link"))
        except FileExistsError:
            return True
        except OSError:
            return False
        self._note(path, status)
        return True

    def _copy(self, path: str, status: os.stat_result) -> None:
        draft = self._place(path, f"{os.getpid()}-{threading.get_ident()}")
        try:
            shutil.copy2(path, draft)
            if _signature(os.stat(path)) == _signature(
                status
            ):  # otherwise another rank has kept and changed it
                os.replace(draft, self._place(path, "copy"))
                self._note(path, status)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    def _note(self, path: str, status: os.stat_result) -> None:
        with (
            contextlib.suppress(FileExistsError),
            open(self._place(path, "json"), "x", encoding="utf-8") as file,
        ):
            json.dump([path, _signature(status)], file)

    def take_precautions(self, roots: Iterable[str], skipped: str) -> None:
        """Set aside the files in and under ``roots``, the nearest first, as far as the budget goes."""
        room = min(_PRECAUTION_BYTES, shutil.disk_usage(self._scratch.folder).free // 20)
        deadline = time.monotonic() + _PRECAUTION_SECONDS
        outputs = [os.fstat(descriptor) for descriptor in (1, 2)]
        for path, status in _nearest_files(roots, skipped):
            if time.monotonic() > deadline:
                return
            if any(os.path.samestat(status, output) for output in outputs):
                continue
            with contextlib.suppress(OSError):
                if status.st_size <= min(room, LARGEST_PRECAUTION):
                    self.set_aside(path, status, by_copy=True)
                    room -= status.st_size
                else:
                    self.link(path, status)

    def collect(self, destination: str) -> list[KeptFile]:
        """Once the job has ended: move the earlier state of each file that changed into ``destination``."""
        kept = []
        for name in os.listdir(self._scratch.folder):
            if not name.endswith("-json"):
                continue
            try:
                with open(self._scratch.path(name), encoding="utf-8") as file:
                    path, signature = json.load(file)
            except (
                ValueError
            ):  # the job was ended as it set the file aside, and so before the change
                continue
            earlier = self._earlier_state(path, signature)
            if _is_unchanged(path, signature, earlier):
                continue
            copy = None if earlier is None else _kept_path(path, destination)
            if earlier and copy:
                os.makedirs(os.path.dirname(copy), 0o700, exist_ok=True)
                os.rename(earlier, copy)
            kept.append(KeptFile(path, copy))
        self._scratch.mark(COLLECTED)
        return sorted(kept)

    def _earlier_state(self, path: str, signature: list[int]) -> str | None:
        copy = self._place(path, "copy")
        link = self._place(path, "link")
        if os.path.exists(copy):
            return copy
        return link if os.path.exists(link) and _signature(os.stat(link)) == signature else None


def _is_unchanged(path: str, signature: list[int], earlier: str | None) -> bool:
    try:
        if _signature(os.stat(path)) == signature:
            return True
        return earlier is not None and filecmp.cmp(earlier, path, shallow=False)
    except OSError:
        return False


def _kept_path(path: str, destination: str) -> str:
    """The suffix hides it from the real run, if that reads every `*.jsonl` under its folder."""
    relative = os.path.relpath(path)
    if relative.startswith(os.pardir + os.sep):
        relative = os.path.join("elsewhere", path.lstrip(os.sep))
    return os.path.join(destination, relative + ".kept")


def _nearest_files(roots: Iterable[str], skipped: str) -> Iterator[tuple[str, os.stat_result]]:
    """Breadth first, past hidden folders and installed packages."""
    waiting = collections.deque(dict.fromkeys(map(os.path.realpath, roots)))
    seen = {os.path.realpath(skipped)}
    while waiting:
        path = waiting.popleft()
        if path in seen or not is_worth_keeping(path):
            continue
        seen.add(path)
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                yield path, status
            elif stat.S_ISDIR(status.st_mode) and not os.path.exists(
                os.path.join(path, "pyvenv.cfg")
            ):
                with os.scandir(path) as entries:
                    for entry in itertools.islice(entries, _ENTRIES_A_FOLDER):
                        is_foreign = entry.name.startswith(".") or entry.name in _INSTALLED_FOLDERS
                        if not (is_foreign and entry.is_dir()):
                            waiting.append(entry.path)
