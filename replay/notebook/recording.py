"""One attempt that is recorded from inside a running process, and what the user is told of it."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import socket
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..cuda.failures import is_device_failure
from ..errors import ReplayError
from ..inprocess import say
from ..launch.run_folder import RunFolder
from ..report.occasion import describe_occasion
from ..store.capture import occasion_of, open_capture
from ..store.format import STOPPED_WARNING
from ..store.latest import latest_directory, remember_directory
from ..store.settings import DEFAULT_DIR, DEFAULT_LAST, DEFAULT_MAX_BYTES, Settings
from ..text import error_line

if TYPE_CHECKING:
    from ..record.recorder import Recorder
    from ..record.session import Session


Fate = Literal["kept", "discarded", "empty"]


RESTART = "The CUDA context is dead: restart the kernel before you use the GPU again."


_PATIENCE = 60.0


def device_error(no_sync: bool = False) -> BaseException | None:
    """Return the error that every CUDA call now raises, or None while the context is alive.

    No context is created. The GPU finishes its queue first, since an assert may lie in it.
    ``no_sync`` waits for that by polling.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    from ..record.hostcopy import wait_until

    try:
        if not torch.cuda.is_initialized():
            torch.cpu.synchronize()
        elif not torch.cuda.is_current_stream_capturing():
            in_use = list(filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
            for index in in_use or [torch.cuda.current_device()]:
                if no_sync:
                    wait_until(torch.cuda.current_stream(index).query, _PATIENCE)
                else:
                    torch.cuda.synchronize(index)
    except Exception as error:
        return error.with_traceback(None) if is_device_failure(error) else None
    return None


@dataclass(frozen=True)
class RecordingOptions:
    """The arguments of `replay.capture`."""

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
    """An attempt that is being recorded, and its folder."""

    folder: RunFolder
    session: Session

    @classmethod
    def start(cls, options: RecordingOptions) -> Recording | None:
        """None, after a warning, if recording cannot begin."""
        from ..record.session import Session

        folder = None
        try:
            folder = RunFolder(options.directory, None, options.share)
            # Now, since the kernel may die without leaving the block.
            remember_directory(folder.directory)
            session = Session(options.settings(folder.live))
            session.start()
        except Exception as error:
            say(f"{STOPPED_WARNING} {error_line(error)}. Training goes on.")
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
        """Wait for the GPU, and for the records that are on their way from it.

        Returns its error if it is dead.
        """
        error = device_error(self.session.settings.no_sync)
        if self.is_running and error is None:
            self.session.safely(lambda recorder: recorder.opened and recorder.opened.catch_up())
        return error

    def pause(self) -> None:
        """Mark what was recorded so far as having ended well.

        Any later record outdates the mark.
        """
        self.session.safely(lambda recorder: recorder.ended(None, False))

    def finish(self, failure: BaseException | None, keep: bool) -> Fate:
        """End the attempt. Nothing here touches a tensor, so a dead context does not matter."""
        # With its folder deleted, it has nothing to write and nothing to warn of.
        self.session.on = self.is_running
        with contextlib.suppress(Exception):
            self.session.finish(failure)
        fate: Fate = "empty"
        if self.folder.has_batches():
            if keep or failure is not None or self.folder.has_faults():
                return "kept"
            fate = "discarded"
        self.folder.discard()
        return fate


def _adopt_iterators(recorder: Recorder) -> None:
    """Follow iterators that were made earlier, such as a loader's with persistent workers."""
    from ..torchapi import LoaderIterator

    classes = [LoaderIterator]
    for cls in classes:
        classes += cls.__subclasses__()
    for iterator in gc.get_referrers(*classes):
        if issubclass(type(iterator), LoaderIterator):
            with contextlib.suppress(AttributeError):  # its constructor failed
                recorder.iterators.adopt(iterator)


def what_ended_it(
    raised: BaseException | None, on_device: BaseException | None
) -> BaseException | None:
    """Return the true failure. An assert shows late: as another error, or not at all."""
    if on_device is None or (raised is not None and "device-side assert" in str(raised)):
        return raised
    return on_device


def say_already_dead(what: str) -> None:
    """Say that ``what`` goes unrecorded, and where the earlier crash can be read."""
    earlier = "replay.explain() explains the error that killed it."
    with contextlib.suppress(ReplayError, OSError):
        capture = open_capture([latest_directory()])
        occasion = describe_occasion(occasion_of(capture), with_age=True)
        earlier += f" replay.load() still opens the capture of {occasion}."
    say(
        f"replay: CUDA was already dead before {what}, so nothing is recorded: "
        f"restart the kernel. {earlier}"
    )


def say_saved(folder: RunFolder, is_dead: bool) -> None:
    restart = f"{RESTART} " if is_dead else ""
    # By its own folder, since a later run in the directory would be the one that a bare load()
    # opens.
    code = f"replay.load({json.dumps(str(folder.final), ensure_ascii=False)}).diagnose()"
    say(f"replay: the last batches are saved in {folder.directory}. {restart}Next: {code}")


def say_already_recorded(session: Session) -> None:
    say(
        "replay: this process is already being recorded, "
        f"into {os.path.dirname(session.settings.run_dir)}."
    )
