"""Open the debugger at the failing op.

This is the one place where a replay runs in the caller's process.
"""

from __future__ import annotations

import builtins
import contextlib
import linecache
import pdb
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

import torch

from ..analysis.causes.study import FaultStudy
from ..analysis.investigation import Investigation
from ..analysis.naming import describe_fault
from ..analysis.survey.verdicts import Fault
from ..errors import ReplayError
from ..frameworks.callsite import is_replay_frame, is_user_frame
from ..frameworks.cells import is_cell, running_shell, split_place
from ..frameworks.libraries import package_of
from ..shadow.checkpoint import Checkpoint
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.ledger import WouldAssert
from ..shadow.model.inputs import recorded_values, tensors_of
from ..shadow.model.rebuild import rebuild
from ..shadow.protocol import Request
from ..shadow.run import Task, run_call
from ..store.records import CallRecord, SourceLine
from ..text import printable

_NOT_REACHED = (
    "the replay did not reach the fault in this process. Try `replay diagnose --pdb` in a terminal."
)
_LAST_LINE = 1_000_000


def debug_fault(investigation: Investigation) -> None:
    """Say what failed, and open the debugger there."""
    study = investigation.study
    if study is None:
        raise ReplayError(
            "no fault was reproduced, so there is no op to stop at. "
            "The diagnosis says what was checked."
        )
    fault = study.fault
    finding = study.finding
    lines = study.sources.lines
    holds = "so this frame holds only that and the DataLoader's `batch`."
    if finding.unchecked:
        # No replay stops at such an op, and its operand is known only as a part of the batch.
        operand = torch.tensor(study.source.values) if study.source else None
        entries, values = _recorded_frame(fault, operand, lines)
        hint = f"It comes from the batch, {holds}"
    elif fault.recorded:
        operand = tensors_of(fault.recorded.blobs()).get("operand")
        entries, values = _recorded_frame(fault, operand, lines)
        hint = f"It was recorded, not replayed, {holds}"
    elif fault.call:
        entries, values = _replayed_frames(investigation, fault, fault.call)
        hint = "`up` and `down` lead through the model. Weights and activations have no values."
    else:
        raise ReplayError(_NOT_REACHED)
    print(printable(f"{finding.site.describe()}: {describe_fault(study, finding)}"))
    print(printable(f"`p operand` shows {_operand_name(study)} as {finding.op} got it. {hint}"))
    names = {name: getattr(finding, name) for name in ("op", "bound", "value", "position")}
    # As builtins, these names are known in every frame, and change none.
    with _added(vars(builtins), names | values), _added(linecache.cache, _listings(lines)):
        debugger = _debugger()
        debugger.reset()
        debugger.interaction(None, _joined(entries))


@contextlib.contextmanager
def _added(table: dict[str, Any], entries: dict[str, Any]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this never empties the table, which other threads are reading."""
    before = {key: table[key] for key in entries if key in table}
    table.update(entries)
    try:
        yield
    finally:
        for key in entries:
            table.pop(key, None)
        table.update(before)


def _operand_name(study: FaultStudy) -> str:
    source = study.source
    return source.name if source and source.is_direct else f"the {study.finding.operand}"


def _entries(traceback: TracebackType | None) -> list[TracebackType]:
    entries = []
    while traceback is not None:
        entries.append(traceback)
        traceback = traceback.tb_next
    return entries


def _joined(entries: list[TracebackType]) -> TracebackType | None:
    joined = None
    for entry in reversed(entries):
        joined = TracebackType(joined, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return joined


def _replayed_frames(
    investigation: Investigation, fault: Fault, call: CallRecord
) -> tuple[list[TracebackType], dict[str, Any]]:
    """Return the model's frames at the op, without ours and torch's plumbing, and the operand."""
    capture = investigation.capture
    rank = capture.rank(fault.batch.rank)
    model = rank.model(call.model or "")
    task = Task(Request.as_recorded(call, rank, capture.world_size), call.blobs())
    shadow = rebuild(model, investigation.trust)
    if fault.weights:
        checkpoint = Checkpoint(fault.weights, model, investigation.trust, shadow.modules)
        task.checkpoint = checkpoint.for_call(call)
    run = run_call(shadow, task, Guesses())
    if not isinstance(run.stopped_by, WouldAssert) or run.ledger.failed is None:
        raise ReplayError(_NOT_REACHED)
    entries = _entries(run.stopped_by.__traceback__)
    entries = [entry for entry in entries if not is_replay_frame(entry.tb_frame)]
    models = [entry for entry in entries if _is_the_models(entry.tb_frame)]
    return models or entries, {"operand": run.ledger.failed.operand}


def _is_the_models(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" or not _is_torch(frame)


def _recorded_frame(
    fault: Fault, operand: torch.Tensor | None, lines: list[SourceLine]
) -> tuple[list[TracebackType], dict[str, Any]]:
    """A frame that stands at the user's line. Their code does not run."""
    file, number = split_place(fault.source or "") or ("the training loop", 1)
    functions = (line.function for line in lines if (line.file, line.number) == (file, number))
    code = compile("raise WouldAssert", file, "exec")
    code = code.replace(co_firstlineno=number, co_name=next(functions, "<module>"))
    values = {
        "operand": operand,
        "batch": recorded_values(fault.batch.fetches[0]) if fault.batch.fetches else None,
    }
    try:
        exec(code, {"WouldAssert": WouldAssert, "__name__": "__main__"}, values)
    except WouldAssert as stop:
        return _entries(stop.__traceback__)[1:], values
    raise ReplayError(_NOT_REACHED)


def _listings(lines: list[SourceLine]) -> dict[str, Any]:
    """Entries for `linecache`, for the cells, and for files that are gone or edited.

    Lines not kept are blank.
    """
    by_file: dict[str, dict[int, str]] = defaultdict(dict)
    for line in lines:
        if 0 < line.number < _LAST_LINE:
            by_file[line.file][line.number] = line.text
    listings = {}
    for file, kept in by_file.items():
        linecache.checkcache(file)
        on_disk = {number: linecache.getline(file, number).rstrip() for number in kept}
        if is_cell(file) or on_disk != kept:
            listing = [f"{printable(kept.get(number, ''))}\n" for number in range(1, max(kept) + 1)]
            listings[file] = 0, None, listing, file  # without a time, no file can outdate it
    return listings


def _debugger() -> pdb.Pdb:
    base: Any = pdb.Pdb
    if running_shell():
        from IPython.core.debugger import Pdb

        base = Pdb

    class AtTheUsersFrame(base):
        """A debugger that starts in the innermost frame of the user's own code."""

        def get_stack(self, *args: Any) -> tuple[list[tuple[FrameType, int]], int]:
            stack, last = super().get_stack(*args)
            own = [n for n, (frame, _) in enumerate(stack) if is_user_frame(frame)]
            outside_torch = [n for n, (frame, _) in enumerate(stack) if not _is_torch(frame)]
            return stack, (own or outside_torch or [last])[-1]

        def canonic(self, filename: str) -> str:
            return filename if filename in linecache.cache else super().canonic(filename)

    return AtTheUsersFrame()


def _is_torch(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) in ("torch", "contextlib")
