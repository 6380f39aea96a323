"""Watch what each Python process of the job does to files. It starts before the job's own code.

While the job runs, a file that it is about to delete or overwrite is kept first. Once it is
cancelled only its datasets run, further than the job took them, and such a change halts the
preflight.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import socket
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

from ...store.settings import Settings
from ..keeping import OutputKeeper, is_worth_keeping
from ..scratch import CANCELLED, Scratch

FileChange = Literal["delete", "replace", "overwrite", "append"]
_SENDS = frozenset(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "socket.connect"))
_WATCHED = _SENDS | {
    "open",
    "os.remove",
    "os.rename",
    "os.truncate",
    "shutil.rmtree",
    "sqlite3.connect",
}
_DATA_SUFFIXES = (
    ".bin",
    ".npy",
    ".jsonl",
    ".csv",
    ".tsv",
    ".parquet",
    ".arrow",
    ".txt",
    ".json",
    ".gz",
    ".zst",
)
_MODEL_FILES = ("pytorch_model", "tokenizer", "vocab", "merges", "config")
_MOST_DATA_FILES = 256
_NAMED_DATA_FILES = 4
_GIVE_A_COPY = "give `replay.preflight(model, loader)` a loader that leaves its files alone"


class _Thread(threading.local):
    """What one thread is doing."""

    is_looking = False  # our own work on files raises the same events


class FileWatch:
    """An audit hook that keeps the files which this process is about to change."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.on_output: Callable[[], None] = lambda: None  # before anything leaves the process
        self.on_halt: Callable[[], None] = lambda: None
        self._read: dict[str, None] = {}  # files that may be its data
        self._keeper = OutputKeeper(scratch)
        self._thread = _Thread()

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _WATCHED or self._thread.is_looking:
            return
        if event in _SENDS:
            self.on_output()
        elif event == "open":
            self._opened(args[0], args[2])
        elif event == "os.remove":
            if args[1] in (None, -1):  # otherwise it is part of a tree, of which we have heard
                self.changing(args[0], "delete")
        elif event == "os.rename":
            self.changing(args[0], "delete", is_move=True)
            self.changing(args[1], "replace")
        elif event == "shutil.rmtree":
            self.changing(args[0], "delete")
        else:
            self.changing(args[0], "append" if event == "sqlite3.connect" else "overwrite")

    def _opened(self, target: Any, flags: int) -> None:
        is_write_only = flags & os.O_WRONLY
        if is_write_only or flags & os.O_RDWR:
            writes_from_the_start = is_write_only and not flags & (os.O_APPEND | os.O_EXCL)
            overwrites = flags & os.O_TRUNC or writes_from_the_start
            self.changing(target, "overwrite" if overwrites else "append")
        if is_write_only or len(self._read) >= _MOST_DATA_FILES:
            return
        path = _path_of(target) or ""
        is_elsewhere = not path.startswith((sys.prefix, self.scratch.run_dir))
        if path.endswith(_DATA_SUFFIXES) and is_elsewhere:
            self._read[path] = None

    def changing(self, target: Any, change: FileChange, is_move: bool = False) -> None:
        """Keep what is at ``target``, which is a path or anything else that can be written to."""
        path = _path_of(target)
        if path is None:
            return
        if change in ("overwrite", "append"):
            path = os.path.realpath(path)
        else:  # a link itself is what changes
            folder, name = os.path.split(path)
            path = os.path.join(os.path.realpath(folder), name)
        if path.startswith(self.scratch.run_dir + os.sep) or not is_worth_keeping(path):
            return
        self.on_output()
        if change == "delete" and (self.scratch.run_dir + os.sep).startswith(path + os.sep):
            what = (
                f"the job was about to remove {os.path.relpath(path)}, "
                "which holds the preflight's own folder"
            )
            self.scratch.halt(what, "give --dir a folder outside it")
        self._thread.is_looking = True
        try:
            for each in _files_at(path, whole_tree=change == "delete"):
                self._before_change(each, change, is_move)
        finally:
            self._thread.is_looking = False

    def _before_change(self, path: str, change: FileChange, is_move: bool) -> None:
        try:
            status = os.lstat(path)
        except OSError:
            return
        if not stat.S_ISREG(status.st_mode) or not os.path.isdir(self.scratch.folder):
            return
        if self._is_cancelled() and self._would_lose(path, status, change):
            self.on_halt()
            verb = "overwrite"
            if change == "delete":
                verb = "move" if is_move else "delete"
            what = f"reading on would have made the job {verb} {os.path.relpath(path)}"
            self.scratch.halt(what, _GIVE_A_COPY)
        if is_move:
            return
        try:
            if change == "append":
                self._keeper.before_update(path, status)
            else:
                self._keeper.set_aside(path, status, by_copy=change == "overwrite")
        except (FileNotFoundError, PermissionError):
            pass  # another rank has kept and deleted it, or the job cannot read it either
        except OSError as error:
            what = (
                f"the job was about to change {os.path.relpath(path)}, "
                f"which could not be kept ({error.strerror})"
            )
            self.scratch.halt(what, "give --dir a folder with room for it")

    def _is_cancelled(self) -> bool:
        pids = os.getpid(), os.getppid()  # a loader's worker goes by the process that started it
        return any(self.scratch.marked_at(f"{CANCELLED}{pid}") for pid in pids)

    def _would_lose(self, path: str, status: os.stat_result, change: FileChange) -> bool:
        """Return whether a change loses data. To tidy up what the job itself made does not."""
        if change == "append":
            return False
        if self._keeper.was_there(path, status):
            return True
        is_temporary = os.path.dirname(path) == os.path.realpath(os.environ.get("TMPDIR", "/tmp"))
        return change != "delete" and status.st_size > 0 and not is_temporary

    def likeliest_data(self) -> list[str]:
        """Return the largest file that was read and is no model's, and a few of its kind."""
        sizes = {}
        for path in self._read:
            if os.path.basename(path).startswith(_MODEL_FILES) or "site-packages" in path:
                continue
            with contextlib.suppress(OSError):
                sizes[path] = os.path.getsize(path)
        ranked = sorted(sizes, key=sizes.__getitem__, reverse=True)
        suffix = os.path.splitext(ranked[0])[1] if ranked else ""
        return [path for path in ranked if path.endswith(suffix)][:_NAMED_DATA_FILES]

    def watch_writer(self, owner: Any, name: str, keyword: str) -> None:
        """Wrap a function that writes natively to the path in its second argument."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def write(*args: Any, **kwargs: Any) -> Any:
            self.on_output()
            self.changing(args[1] if len(args) > 1 else kwargs.get(keyword), "overwrite")
            return original(*args, **kwargs)

        setattr(owner, name, write)


def _path_of(target: Any) -> str | None:
    if not isinstance(target, (str, bytes, os.PathLike)):
        return None
    with contextlib.suppress(OSError):  # the current folder may be gone
        return os.path.abspath(os.fsdecode(target))
    return None


def _files_at(path: str, whole_tree: bool) -> list[str]:
    if not whole_tree or os.path.islink(path) or not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]


@functools.cache
def watch_files() -> FileWatch | None:
    """Start this process's watch.

    None where the environment is left over from an earlier preflight.
    """
    settings = Settings.from_environment()
    scratch = Scratch(settings.run_dir)
    has_ended = settings.host == socket.gethostname() and not os.path.isdir(scratch.folder)
    if not settings.preflight or has_ended:
        return None
    os.makedirs(scratch.folder, 0o700, exist_ok=True)  # another node may not share the folder
    watch = FileWatch(scratch)
    sys.addaudithook(watch.audit)
    return watch


def watch_safetensors() -> None:
    if watch := watch_files():
        watch.watch_writer(sys.modules["safetensors"], "serialize_file", "filename")


@contextlib.contextmanager
def open_files_shut(own_folder: str) -> Iterator[None]:
    """In this block, what is written to a file that is open already goes nowhere.

    No event tells of such a write.
    """
    with contextlib.ExitStack() as restore:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):
                _shut(descriptor, own_folder, restore)
        yield


def _shut(descriptor: int, own_folder: str, restore: contextlib.ExitStack) -> None:
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    name = f"/dev/fd/{descriptor}"
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    if not is_file or access == os.O_RDONLY or os.path.realpath(name).startswith(own_folder):
        return
    if access == os.O_WRONLY:
        stand_in = os.open(os.devnull, os.O_WRONLY)
    else:
        stand_in = os.open(name, os.O_RDONLY)
    restore.callback(os.close, stand_in)
    os.lseek(stand_in, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    saved = os.dup(descriptor)
    restore.callback(os.close, saved)
    restore.callback(os.dup2, saved, descriptor)
    os.dup2(stand_in, descriptor)
