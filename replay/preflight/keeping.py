"""Keep the files that the job deletes or overwrites, so that a mere check loses none.

A file is set aside before it may change, and let go after the job if it turns out not to have.
Python tells of a change before it happens, wherever the file lies (`job/files.py`). A shell or a C
library does not, so the files in and around the job's folder are also set aside before the launch.

A hard link is enough against deletion, and costs nothing. Only a copy survives an overwrite in
place. So a small file is copied in advance, and a large one once a writer opens it (`leases.py`).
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
from pathlib import Path

from .leases import Leases
from .scratch import COLLECTED, LAUNCHED, Scratch

_LARGEST_PRECAUTION = 64 << 20  # bytes of a file that is copied although nothing may happen to it
_LARGEST_ON_DEMAND = 2 << 30  # what a slow disk copies while the kernel holds a writer back
_PRECAUTION_BYTES = 256 << 20
_PRECAUTION_SECONDS = 5.0
_ENTRIES_A_FOLDER = 1000
_FUTURE_NANOSECONDS = 60 * 10**9  # a file that is dated so far ahead is no work of the job's
_REBUILT_FOLDERS = frozenset(("__pycache__", ".triton", ".nv", "torch_extensions"))
_INSTALLED_FOLDERS = frozenset(("site-packages", "dist-packages", "node_modules"))


def is_worth_keeping(path: str) -> bool:
    """False for devices, locks, and what compilers make anew."""
    parts = path.split(os.sep)
    if parts[1] in ("proc", "sys") or path.endswith(".lock"):
        return False
    return not any(part in _REBUILT_FOLDERS or part.startswith("torchinductor_") for part in parts)


def _signature(status: os.stat_result) -> list[int]:
    """What tells that a file has changed, without reading it."""
    return [status.st_ino, status.st_size, status.st_mtime_ns]


class OutputKeeper:
    """One process's access to the files that are set aside. Where several race, the first wins."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._launched = scratch.marked_at(LAUNCHED)
        self._leases = Leases()

    def was_there(self, path: str, status: os.stat_result) -> bool:
        """Whether a file of this name is older than the job."""
        return self._is_untouched(status) or os.path.exists(self._place(path, "json"))

    def _is_untouched(self, status: os.stat_result) -> bool:
        """Whether the job has not written to it. An archive may date a file in the future."""
        if self._launched is None:
            return True
        return not self._launched <= status.st_mtime_ns < time.time_ns() + _FUTURE_NANOSECONDS

    def _place(self, path: str, kind: str) -> str:
        """Where a file's link, copy or note lies.

        The name is meaningless, so that a job which searches its folder for data finds none here.
        """
        digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        return self._scratch.path(f"file-{digest}-{kind}")

    def set_aside(self, path: str, status: os.stat_result, by_copy: bool) -> None:
        """Keep the file's present state. Raises OSError if there is no room."""
        if not self._is_untouched(status) or os.path.exists(self._place(path, "copy")):
            return
        if by_copy or not self._link(path, status):
            self._copy(path, status, source=path)

    def before_update(self, path: str, status: os.stat_result) -> None:
        """Keep a file that Python opens for writing, but neither empties nor starts anew."""
        if status.st_size <= _LARGEST_PRECAUTION:
            self.set_aside(path, status, by_copy=True)
        else:  # as for a mapped file of tokens, which is seldom written to
            self._link(path, status)
            Path(self._place(path, "update")).touch()

    def _link(self, path: str, status: os.stat_result) -> bool:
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

    def _copy(self, path: str, status: os.stat_result, source: str) -> None:
        draft = self._place(path, f"{os.getpid()}-{threading.get_ident()}")
        try:
            shutil.copy2(source, draft)
            # Another rank may have kept and changed it meanwhile.
            if _signature(os.stat(source)) == _signature(status):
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
        """Set aside the files under ``roots``, the nearest first, as far as the budget goes."""
        room = min(_PRECAUTION_BYTES, shutil.disk_usage(self._scratch.folder).free // 20)
        deadline = time.monotonic() + _PRECAUTION_SECONDS
        outputs = [os.fstat(descriptor) for descriptor in (1, 2)]
        for path, status in _nearest_files(roots, skipped):
            if time.monotonic() > deadline:
                return
            if any(os.path.samestat(status, output) for output in outputs):
                continue
            with contextlib.suppress(OSError):
                if status.st_size <= min(room, _LARGEST_PRECAUTION):
                    self.set_aside(path, status, by_copy=True)
                    room -= status.st_size
                else:
                    self._link(path, status)
                    self._leases.take(path)

    def admit_writers(self) -> str | None:
        """Copy each file that a writer is waiting for, and let the writer go on.

        Returns a file that cannot be kept. Its writer still waits, and must be ended.
        """
        for path, source in self._leases.wanted().items():
            if not self._keep_for_writer(path, source):
                return path
            self._leases.release(path)
        return None

    def _keep_for_writer(self, path: str, source: str) -> bool:
        """Copy the file if that can be done, and return whether its writer may go on."""
        if os.path.exists(self._place(path, "copy")):
            return True
        room = min(_LARGEST_ON_DEMAND, shutil.disk_usage(self._scratch.folder).free // 2)
        with contextlib.suppress(OSError):
            status = os.stat(source)
            if status.st_size <= room:
                self._copy(path, status, source)
                return True
        return os.path.exists(self._place(path, "update"))

    def stop_holding_writers(self) -> None:
        self._leases.release_all()

    def collect(self, destination: str) -> dict[str, str | None]:
        """Move the earlier state of each changed file into ``destination``, once the job has ended.

        Returns where each one is now, or None for a file that was lost.
        """
        kept: dict[str, str | None] = {}
        for path, signature in self._notes():
            earlier = self._earlier_state(path, signature)
            if _is_unchanged(path, signature, earlier):
                continue
            kept[path] = None
            if earlier:
                kept[path] = copy = _kept_path(path, destination)
                os.makedirs(os.path.dirname(copy), 0o700, exist_ok=True)
                os.rename(earlier, copy)
        self._scratch.mark(COLLECTED)
        return kept

    def _notes(self) -> Iterator[tuple[str, list[int]]]:
        """The path and signature of each file that was set aside."""
        for name in os.listdir(self._scratch.folder):
            if not name.endswith("-json"):
                continue
            try:
                with open(self._scratch.path(name), encoding="utf-8") as file:
                    path, signature = json.load(file)
            except ValueError:  # the job was ended as it wrote this, and so before the change
                continue
            yield path, signature

    def _earlier_state(self, path: str, signature: list[int]) -> str | None:
        copy = self._place(path, "copy")
        link = self._place(path, "link")
        if os.path.exists(copy):
            return copy
        if os.path.exists(link) and _signature(os.stat(link)) == signature:
            return link
        return None


def _is_unchanged(path: str, signature: list[int], earlier: str | None) -> bool:
    try:
        if _signature(os.stat(path)) == signature:
            return True
        return earlier is not None and filecmp.cmp(earlier, path, shallow=False)
    except OSError:
        return False


def _kept_path(path: str, destination: str) -> str:
    """Where a file is kept. The suffix hides it from a real run that reads every `*.jsonl`."""
    relative = os.path.relpath(path)
    if relative.startswith(os.pardir + os.sep):
        relative = os.path.join("elsewhere", path.lstrip(os.sep))
    return os.path.join(destination, relative + ".kept")


def _nearest_files(roots: Iterable[str], skipped: str) -> Iterator[tuple[str, os.stat_result]]:
    """The files in and under ``roots``, breadth first."""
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
            elif stat.S_ISDIR(status.st_mode):
                waiting.extend(_own_entries(path))


def _own_entries(folder: str) -> Iterator[str]:
    """A folder's first entries, without hidden folders and installed packages."""
    if os.path.exists(os.path.join(folder, "pyvenv.cfg")):
        return
    with os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _ENTRIES_A_FOLDER):
            is_foreign = entry.name.startswith(".") or entry.name in _INSTALLED_FOLDERS
            if not (is_foreign and entry.is_dir()):
                yield entry.path
