"""`%replay on`: record every cell, and show the diagnosis below one that asserts.

One attempt spans the cells up to a crash, since a batch may be fetched in one cell and used in the
next.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import traceback
from collections.abc import Iterator
from typing import Any, ClassVar

from ..api.explain import explain
from ..cuda.failures import classify, is_device_failure
from ..errors import GuardError, ReplayError
from ..inprocess import outer_session, say
from ..launch.run_folder import RunFolder
from ..store.capture import open_capture
from ..text import error_line
from .recording import (
    RESTART,
    Recording,
    RecordingOptions,
    device_error,
    say_already_dead,
    say_saved,
    what_ended_it,
)


class CellWatcher:
    """The hooks around each cell, and the attempt that they are recording."""

    active: ClassVar[CellWatcher | None] = None

    def __init__(self, shell: Any, options: RecordingOptions) -> None:
        self.options = options
        self._shell = shell
        # A forked child inherits this object, and must leave the folder alone.
        self._process = os.getpid()
        self._recording: Recording | None = None
        self._found_dead = False  # when the running cell began
        self._failed_block: RunFolder | None = None  # where a block of this cell left its failure

    def start(self) -> None:
        CellWatcher.active = self
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        atexit.register(self.end_attempt)
        self.resume()

    def stop(self) -> None:
        CellWatcher.active = None
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        atexit.unregister(self.end_attempt)
        self.end_attempt()

    def end_attempt(self) -> None:
        """End the attempt, so that a block with its own options can record."""
        if self._recording is not None and os.getpid() == self._process:
            self._finish(self._recording, self._recording.catch_up())

    def resume(self, failed: RunFolder | None = None) -> None:
        """Record again, if CUDA lives. ``failed`` is the attempt of a block that just failed."""
        self._failed_block = failed
        self._found_dead = False  # a block says so itself
        is_recorded = self._recording is not None or outer_session() is not None
        if not is_recorded and not self._device_error():
            self._recording = Recording.start(self.options)

    def _device_error(self) -> BaseException | None:
        return device_error(self.options.no_sync)

    def _finish(self, recording: Recording, failure: BaseException | None) -> bool:
        """End the attempt, and return whether it is kept."""
        self._recording = None
        return recording.finish(failure, self.options.keep) == "kept"

    def _before_cell(self, info: Any = None) -> None:
        if self._recording is not None and not self._recording.is_running:
            self.end_attempt()
        self.resume()
        self._found_dead = self._recording is None and self._device_error() is not None

    def _after_cell(self, result: Any = None) -> None:
        with _quietly():
            self._judge_cell(getattr(result, "error_in_exec", None))

    def _judge_cell(self, raised: BaseException | None) -> None:
        if self._found_dead:
            if is_device_failure(raised):
                say_already_dead("this cell")
            return
        on_device = self._recording.catch_up() if self._recording else self._device_error()
        if self._failed_block is not None and (on_device or _has_a_report(raised)):
            _show_diagnosis(self._failed_block, on_device is not None)
        elif self._recording is not None:
            self._settle(self._recording, raised, on_device)

    def _settle(
        self, recording: Recording, raised: BaseException | None, on_device: BaseException | None
    ) -> None:
        """End the attempt, unless it holds nothing that could pass for a later cell's crash."""
        has_faults = recording.folder.has_faults()
        is_refused = _is_refused_by_a_model(raised)
        is_in_child = recording.has_other_processes and _is_an_assert(raised)
        is_fatal = on_device or is_in_child or _is_out_of_memory(raised)
        if is_fatal or (raised and has_faults) or (is_refused and recording.is_on_host):
            self._show_crash(recording, what_ended_it(raised, on_device), on_device is not None)
        elif is_refused:
            # A model on the CPU beside a GPU: its traceback is exact, and nothing would assert.
            self._finish(recording, None)
        elif has_faults or recording.has_other_processes or not recording.is_running:
            if self._finish(recording, raised):
                say_saved(recording.folder, is_dead=False)
        else:
            recording.pause()

    def _show_crash(
        self, recording: Recording, failure: BaseException | None, is_dead: bool
    ) -> None:
        from IPython.display import display

        if self._finish(recording, failure):
            _show_diagnosis(recording.folder, is_dead)
        else:
            say(
                "replay: no torch.nn.Module and no DataLoader was called, "
                "so there is only the error to go by."
            )
            display(explain(failure))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """IPython would show a failure of ours as the cell's own, and make it the last exception."""
    try:
        yield
    except Exception as error:
        say(f"replay: could not look at this cell: {error_line(error)}")


def _is_an_assert(error: BaseException | None) -> bool:
    """Return whether the guard stopped an assert, or a forked process met one."""
    if isinstance(error, GuardError):
        return True
    return isinstance(error, Exception) and explain(error).is_device_assert


def _has_a_report(error: BaseException | None) -> bool:
    """Return whether a diagnosis can explain an error that left CUDA alive."""
    return _is_an_assert(error) or _is_refused_by_a_model(error) or _is_out_of_memory(error)


def _is_out_of_memory(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    symptom = classify(str(error))
    return symptom is not None and symptom.kind == "out-of-memory"


def _is_refused_by_a_model(error: BaseException | None) -> bool:
    """Return whether a module on the CPU raised over data that a GPU would assert on."""
    if not isinstance(error, Exception):
        return False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if (frame.f_globals.get("__name__") or "").startswith("torch.nn.modules."):
            return explain(error).cpu_twin is not None
    return False


def _show_diagnosis(folder: RunFolder, is_dead: bool) -> None:
    from IPython.display import display

    from ..api.crash import Crash

    restart = f"{RESTART} " if is_dead else ""
    say(f"replay: {restart}Diagnosing the last batches; replay.load() opens them later.")
    try:
        display(Crash(open_capture([folder.final]), trust=False).diagnose())
    except ReplayError as error:
        say(f"replay: {error}")
    except KeyboardInterrupt:
        say_saved(folder, is_dead=False)
