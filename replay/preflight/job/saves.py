"""Keep a job that has hardly trained from saving: over the user's checkpoints, beside them, or to anywhere else.

The usual ways to save are skipped, and the job goes on. Any other way to change a file that was there ends the job.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ...frameworks.schedules import SAVING_METHODS
from ...record.patches import Patches

_CACHES = ("__pycache__", ".cache", ".triton", ".nv")
_LEAVES_THE_MACHINE = ("subprocess.Popen", "os.system", "socket.connect")
_WATCHED = frozenset(("open", "os.mkdir", "os.remove", "os.rename", "os.truncate", *_LEAVES_THE_MACHINE))


def _path_of(target: Any) -> str | None:
    return os.path.realpath(os.fsdecode(target)) if isinstance(target, (str, bytes, os.PathLike)) else None


class SaveBarrier:
    def __init__(self, own_folder: str, is_in_the_loop: Callable[[], bool], end_job: Callable[[str], NoReturn]) -> None:
        """``is_in_the_loop`` is false in a model, in a loader and in our own code."""
        self.has_trained = False  # before that, a job prepares its data and its folders as it always does
        self.has_skipped = False  # from then on, what it would send out is no result
        self._is_in_the_loop, self._end_job = is_in_the_loop, end_job
        self._made = {os.path.realpath(own_folder)}
        self._scratch = os.path.join(own_folder, f"unsaved-{os.getpid()}")
        self._unsaved: set[str] = set()
        self._silenced: set[tuple[str, str | None]] = set()
        self._patches = Patches()

    def install(self) -> None:
        self._patches.wrap(torch.serialization, "save", functools.partial(self._saver, "f"))
        torch.save = torch.serialization.save
        with contextlib.suppress(ImportError):
            import safetensors

            saver = self._saver("filename", safetensors.serialize_file)
            for name in ("safetensors", "safetensors.torch"):
                if hasattr(sys.modules.get(name), "serialize_file"):
                    vars(sys.modules[name])["serialize_file"] = saver
        sys.addaudithook(self._audit)

    def raise_it(self) -> None:
        """At each model call: libraries are imported as the job goes."""
        if not self.has_trained:
            self.has_trained = True
            for owner in (builtins, io):
                self._patches.wrap(owner, "open", self._opener)
            for name in ("replace", "rename"):
                self._patches.wrap(os, name, self._mover)
            for owner, name in ((os, "remove"), (shutil, "rmtree")):
                self._patches.wrap(owner, name, self._remover)
        for module, cls, names in SAVING_METHODS:
            holder = sys.modules.get(module)
            holder = holder if cls is None else getattr(holder, cls, None)
            if holder is not None and (module, cls) not in self._silenced:
                self._silenced.add((module, cls))
                for name in filter(functools.partial(hasattr, holder), names.split()):
                    self._patches.wrap(holder, name, lambda original: lambda *args, **kwargs: None)

    def _is_the_users(self, path: str | None) -> bool:
        """Whether it was there before this process, and is no cache."""
        if path is None or not os.path.exists(path) or path.endswith(".lock"):
            return False
        parts = path.split(os.sep)
        if parts[1] in ("dev", "proc", "sys") or any(p in _CACHES or p.startswith("torchinductor_") for p in parts):
            return False
        return not any(os.sep.join(parts[:length]) in self._made for length in range(2, len(parts) + 1))

    def _saver(self, keyword: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def save(*args: Any, **kwargs: Any) -> Any:
            path = _path_of(args[1] if len(args) > 1 else kwargs.get(keyword))
            if path and (self._is_the_users(path) or (self.has_trained and self._is_in_the_loop())):
                self._unsaved.add(path)
                return None
            return original(*args, **kwargs)

        return save

    def _opener(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if "w" in mode and self._is_in_the_loop() and self._is_the_users(_path_of(file)):
                file = self._scratch
            return original(file, mode, *args, **kwargs)

        return open

    def _mover(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def move(src: Any, dst: Any, **kwargs: Any) -> None:
            source, target = _path_of(src), _path_of(dst)
            is_refused = source in self._unsaved or self._is_the_users(source) or self._is_the_users(target)
            if not (is_refused and self._is_in_the_loop()):
                original(src, dst, **kwargs)
            elif source and os.path.isfile(source) and not self._is_the_users(source):
                os.unlink(source)

        return move

    def _remover(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def remove(path: Any, *args: Any, **kwargs: Any) -> None:
            target = _path_of(path)
            if not (self._is_in_the_loop() and (target in self._unsaved or self._is_the_users(target))):
                original(path, *args, **kwargs)

        return remove

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _WATCHED or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if event in _LEAVES_THE_MACHINE:
            is_local = event == "socket.connect" and not isinstance(args[1], tuple)
            if self.has_skipped and not is_local and self._may_end():
                self._end_job("it was about to start a command or to open a connection")
            return
        if event == "os.remove" and args[1] not in (None, -1):
            return  # within a tree that `_remover` has let go
        paths = [path for path in map(_path_of, args[: 2 if event == "os.rename" else 1]) if path]
        only_adds = event == "os.mkdir" or (event == "open" and args[2] & (os.O_APPEND | os.O_EXCL))
        for path in paths:
            if not os.path.lexists(path):
                self._made.add(path)
                continue
            is_change = not only_adds and (event == "os.rename" or not os.path.isdir(path))  # O_TMPFILE opens a folder
            if is_change and self.has_trained and self._may_end() and self._is_the_users(path):
                self._end_job(f"it was about to change {os.path.relpath(path)}")

    def _may_end(self) -> bool:
        return threading.current_thread() is threading.main_thread() and self._is_in_the_loop()
