"""Record one block of code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..inprocess import outer_session, say
from ..launch.run_folder import RunFolder
from ..store.settings import DEFAULT_DIR, DEFAULT_LAST, DEFAULT_MAX_BYTES
from .recording import (
    Recording,
    RecordingOptions,
    device_error,
    say_already_dead,
    say_already_recorded,
    say_saved,
    what_ended_it,
)
from .watcher import CellWatcher


@contextlib.contextmanager
def capture(
    dir: str | os.PathLike[str] = DEFAULT_DIR,
    *,
    last: int = DEFAULT_LAST,
    guard: bool = False,
    keep: bool = False,
    max_bytes: int = DEFAULT_MAX_BYTES,
    share: bool = False,
    no_sync: bool = False,
) -> Iterator[None]:
    """Record the block, as `replay capture` records a job. The arguments are that command's flags.

    Processes forked inside the block, as by `notebook_launcher`, are recorded too. Every patch is
    undone on exit.
    """
    with recorded(RecordingOptions(Path(dir), last, guard, keep, max_bytes, share, no_sync)):
        yield


@contextlib.contextmanager
def recorded(options: RecordingOptions) -> Iterator[None]:
    watcher = CellWatcher.active
    if watcher:
        watcher.end_attempt()
    recording = _start(options)
    failed = None
    raised: BaseException | None = None
    try:
        yield
    except BaseException as error:
        raised = error
        raise
    finally:
        with contextlib.suppress(Exception):
            if recording:
                failed = _close(recording, raised, options.keep)
            if watcher and watcher is CellWatcher.active:
                watcher.resume(failed)
        del raised  # it refers to this frame, and through its traceback to the job's tensors


def _start(options: RecordingOptions) -> Recording | None:
    if session := outer_session():
        say_already_recorded(session)
        return None
    if device_error(options.no_sync):
        say_already_dead("this code ran")
        return None
    return Recording.start(options)


def _close(recording: Recording, raised: BaseException | None, keep: bool) -> RunFolder | None:
    """End the attempt, and return its folder if that holds a failure."""
    on_device = recording.catch_up()
    failure = what_ended_it(raised, on_device)
    fate = recording.finish(failure, keep)
    if fate == "empty":
        say("replay: nothing was recorded: the block called no torch.nn.Module and no DataLoader.")
    if failure is None or fate != "kept":
        return None
    say_saved(recording.folder, is_dead=on_device is not None)
    return recording.folder
