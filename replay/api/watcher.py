"""`%replay on`: record every cell, and show the diagnosis below one that asserts.

One attempt spans the cells up to a crash, since a batch may be fetched in one cell and used in the next.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import traceback
from collections.abc import Iterator
from typing import Any, ClassVar

from ..cuda.failures import classify, is_device_failure
from ..errors import GuardError, ReplayError
from ..launch.run_folder import RunFolder
from ..store.capture import open_capture
from .device import device_error
from .explain import explain
from .recording import (
    RESTART,
    Options,
    Recording,
    outer_session,
    say,
    say_already_dead,
    say_saved,
    what_ended_it,
)


class CellWatcher:
    active: ClassVar[CellWatcher | None] = None

    def __init__(self, shell: Any, options: Options) -> None:
        self.options, self._shell = options, shell
        self._process = (
            os.getpid()
        )  # a forked child inherits this object, and must leave the folder alone
        self._recording: Recording | None = None
        self._found_dead = False  # when the running cell began
        self._lent: RunFolder | None = None  # a block in the running cell recorded its failure here

    def start(self) -> None:
        CellWatcher.active = self
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        atexit.register(self.step_aside)
        self.resume()

    def stop(self) -> None:
        CellWatcher.active = None
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._shell.events.unregister("post_run_cell", self._after_cell)
        atexit.unregister(self.step_aside)
        self.step_aside()

    def step_aside(self) -> None:
        """End the attempt, so that a block with its own options can record."""
        if self._recording is not None and os.getpid() == self._process:
            self._finish(self._recording, self._recording.catch_up())

    def resume(self, failed: RunFolder | None = None) -> None:
        """``failed`` holds the attempt of a block that has just failed."""
        self._lent, self._found_dead = failed, False  # a block says so itself
        if (
            self._recording is None
            and outer_session() is None
            and device_error(self.options.no_sync) is None
        ):
            self._recording = Recording.start(self.options)

    def _finish(self, recording: Recording, failure: BaseException | None) -> bool:
        """Returns whether the attempt stays."""
        self._recording = None
        return recording.finish(failure, self.options.keep) == "kept"

    def _before_cell(self, info: Any = None) -> None:
        if self._recording is not None and not self._recording.is_running:
            self.step_aside()
        self.resume()
        self._found_dead = (
            self._recording is None and device_error(self.options.no_sync) is not None
        )

    def _after_cell(self, result: Any = None) -> None:
        with _quietly():
            self._judge_cell(getattr(result, "error_in_exec", None))

    def _judge_cell(self, raised: BaseException | None) -> None:
        if self._found_dead:
            if is_device_failure(raised):
                say_already_dead("this cell")
            return
        on_device = (
            self._recording.catch_up() if self._recording else device_error(self.options.no_sync)
        )
        has_a_report = (
            _is_an_assert(raised) or _is_refused_by_a_model(raised) or _is_out_of_memory(raised)
        )
        if self._lent is not None and (on_device or has_a_report):
            _show_diagnosis(self._lent, on_device is not None)
        elif self._recording is not None:
            self._settle(self._recording, raised, on_device)

    def _settle(
        self, recording: Recording, raised: BaseException | None, on_device: BaseException | None
    ) -> None:
        """An attempt goes on only while it holds nothing that could be taken for a later cell's crash."""
        has_faults, is_refused = recording.folder.has_faults(), _is_refused_by_a_model(raised)
        is_in_child = recording.has_other_processes and _is_an_assert(raised)
        is_fatal = on_device or is_in_child or _is_out_of_memory(raised)
        if is_fatal or (raised and has_faults) or (is_refused and recording.is_on_host):
            self._show_crash(recording, what_ended_it(raised, on_device), on_device is not None)
        elif is_refused:  # a model on the CPU beside a GPU: its traceback is exact, and nothing would have asserted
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
                "replay: no torch.nn.Module and no DataLoader was called, so there is only the error to go by."
            )
            display(explain(failure))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """IPython would show a failure of ours as the cell's own, and make it the last exception."""
    try:
        yield
    except Exception as error:
        say(f"replay: could not look at this cell: {type(error).__name__}: {error}")


def _is_an_assert(error: BaseException | None) -> bool:
    """For a cell that left the context alive: the guard came first, or the assert was a forked process's."""
    return isinstance(error, GuardError) or (
        isinstance(error, Exception) and explain(error).is_device_assert
    )


def _is_out_of_memory(error: BaseException | None) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    symptom = classify(str(error))
    return symptom is not None and symptom.kind == "out-of-memory"


def _is_refused_by_a_model(error: BaseException | None) -> bool:
    """Whether a module on the CPU raised over data that a GPU would assert on."""
    if not isinstance(error, Exception):
        return False
    homes = (
        frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    return (
        any(home.startswith("torch.nn.modules.") for home in homes)
        and explain(error).cpu_twin is not None
    )


def _show_diagnosis(folder: RunFolder, is_dead: bool) -> None:
    from IPython.display import display

    from .crash import Crash

    restart = f"{RESTART} " if is_dead else ""
    say(f"replay: {restart}Diagnosing the last batches; replay.load() opens them later.")
    try:
        display(Crash(open_capture([folder.final]), trust=False).diagnose())
    except ReplayError as error:
        say(f"replay: {error}")
    except KeyboardInterrupt:
        say_saved(folder, is_dead=False)
