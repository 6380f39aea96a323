"""One attempt that is recorded from inside a running process."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..errors import ReplayError
from ..launch.run_folder import RunFolder
from ..report.occasion import describe_occasion
from ..store.capture import open_capture
from ..store.format import STOPPED_WARNING
from ..store.latest import latest_directory, remember_directory
from ..store.occasion import occasion_of
from ..store.settings import DEFAULT_DIR, DEFAULT_LAST, DEFAULT_MAX_BYTES, Settings
from ..text import printable
from .device import device_error

if TYPE_CHECKING:
    from ..record.recorder import Recorder
    from ..record.session import Session

Fate = Literal["kept", "discarded", "empty"]
RESTART = "The CUDA context is dead: restart the kernel before you use the GPU again."


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Options:
    directory: Path = Path(DEFAULT_DIR)
    last: int = DEFAULT_LAST
    guard: bool = False
    keep: bool = False
    max_bytes: int = DEFAULT_MAX_BYTES
    share: bool = False
    no_sync: bool = False

    def __post_init__(self) -> None:
        if self.last < 1 or self.max_bytes < 1 << 20:
            raise ReplayError(
                "a capture needs last >= 1 and max_bytes >= 2**20. Raise the one that is lower."
            )

    def settings(self, run_dir: Path) -> Settings:
        host = socket.gethostname()
        return Settings(
            str(run_dir), self.last, self.max_bytes, self.guard, self.share, host, self.no_sync
        )


@dataclass
class Recording:
    folder: RunFolder
    session: Session

    @classmethod
    def start(cls, options: Options) -> Recording | None:
        """None, after a warning, if recording cannot begin."""
        from ..record.session import Session

        folder = None
        try:
            folder = RunFolder(options.directory, None, options.share)
            remember_directory(
                folder.directory
            )  # now, since the kernel may die without leaving the block
            session = Session(options.settings(folder.live))
            session.start()
        except Exception as error:
            say(f"{STOPPED_WARNING} {type(error).__name__}: {error}. Training goes on.")
            if folder:
                folder.discard()
            return None
        session.safely(_adopt_iterators)
        return cls(folder, session)

    @property
    def is_running(self) -> bool:
        return self.session.on and self.folder.live.is_dir()

    @property
    def is_on_host(self) -> bool:
        """Whether the job runs without a GPU."""
        return self.session.recorder.model_on_host

    @property
    def has_other_processes(self) -> bool:
        own = self.session.recorder.opened
        return any(
            own is None or str(rank) != own.ring.folder for rank in self.folder.live.glob("rank-*")
        )

    def catch_up(self) -> BaseException | None:
        """Wait for the GPU, and for the records that are on their way from it. Returns its error if it is dead."""
        error = device_error(self.session.settings.no_sync)
        if self.is_running and error is None:
            self.session.safely(lambda recorder: recorder.opened and recorder.opened.catch_up())
        return error

    def pause(self) -> None:
        """Mark what was recorded so far as having ended well. Any later record outdates the mark."""
        self.session.safely(lambda recorder: recorder.ended(None, False))

    def finish(self, failure: BaseException | None, keep: bool) -> Fate:
        """Nothing here touches a tensor, so a dead context does not matter."""
        self.session.on = (
            self.is_running
        )  # with its folder deleted, it has nothing to write and nothing to warn of
        with contextlib.suppress(Exception):
            self.session.finish(failure)
        fate: Fate = "empty"
        if self.folder.has_batches():
            fate = (
                "kept" if keep or failure is not None or self.folder.has_faults() else "discarded"
            )
        if fate != "kept":
            self.folder.discard()
        return fate


def _adopt_iterators(recorder: Recorder) -> None:
    """Iterators that were made earlier, such as the one that a loader keeps for its persistent workers."""
    from ..torchapi import LoaderIterator

    classes = [LoaderIterator]
    for cls in classes:
        classes += cls.__subclasses__()
    for iterator in gc.get_referrers(*classes):
        if issubclass(type(iterator), LoaderIterator):
            with contextlib.suppress(AttributeError):  # its constructor failed
                recorder.trails.adopt(iterator)


def what_ended_it(
    raised: BaseException | None, on_device: BaseException | None
) -> BaseException | None:
    """An assert is reported late: as some other error, or not at all before the code ends."""
    if on_device is None or (raised is not None and "device-side assert" in str(raised)):
        return raised
    return on_device


def say_already_dead(what: str) -> None:
    """``what`` is the code that went unrecorded."""
    earlier = "replay.explain() explains the error that killed it."
    with contextlib.suppress(ReplayError, OSError):
        capture = open_capture([latest_directory()])
        occasion = describe_occasion(occasion_of(capture), with_age=True)
        earlier += f" replay.load() still opens the capture of {occasion}."
    say(
        f"replay: CUDA was already dead before {what}, so nothing is recorded: restart the kernel. {earlier}"
    )


def say_saved(folder: RunFolder, is_dead: bool) -> None:
    restart = f"{RESTART} " if is_dead else ""
    # By its own folder, since a later run in the directory would be the one that a bare load() opens.
    code = f"replay.load({json.dumps(str(folder.final), ensure_ascii=False)}).diagnose()"
    say(f"replay: the last batches are saved in {folder.directory}. {restart}Next: {code}")


def outer_session() -> Session | None:
    """The session that is recording this process."""
    if "torch" not in sys.modules:
        return None
    from ..record.session import active_session

    return active_session()


def say_already_recorded(session: Session) -> None:
    say(
        f"replay: this process is already being recorded, into {os.path.dirname(session.settings.run_dir)}."
    )


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Our own passes over a loader or a model are no part of the job that is being recorded."""
    session = outer_session()
    if session is None or session.thread.busy:
        yield
        return
    session.thread.busy = True
    try:
        yield
    finally:
        session.thread.busy = False
