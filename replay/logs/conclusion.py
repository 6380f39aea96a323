"""Draw an Explanation from the evidence. People paste it into tickets, so it holds no secret."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from ..cuda import usual_causes as usual
from ..cuda.failures import Failure
from ..cuda.kernels import causes_of, triton_bound
from ..cuda.usual_causes import UsualCause
from ..store.secrets import (
    REDACTED,
    SHORTEST_SECRET,
    reads_as_words,
    redact,
    secrets_in_environment,
    secrets_in_text,
)
from ..text import printable
from .causes import FaultClues, rank_causes
from .evidence import LogEvidence, SeenCpuException, Sighting
from .explanation import Blame, CodeLine, CpuTwin, Explanation, Position
from .frames import Frame, asserting_ops_in, is_misleading, own_frames, raising_frame

_MOST_POSITIONS_SHOWN = 16
_MOST_PLACES_SHOWN = 8
# Most telling first. An exception, a timeout and a lost peer come after these.
_PRECEDENCE: tuple[Failure, ...] = (
    "assert",
    "hardware",
    "illegal-access",
    "trap",
    "out-of-memory",
    "time-limit",
    "library",
)
_REMARKS: dict[Failure, str] = {
    "trap": "ROCm prints this line for a device-side assert, often with nothing else. "
    "Other faults in a kernel print it too, such as code built for another GPU. "
    "Despite its wording, it does not show faulty hardware.",
    "peer": "This process only lost a peer. The cause is in the log of the rank that died first.",
}
_SETS_UP = re.compile(r"\.(?:to|cuda)\(|manual_seed|empty_cache|from_pretrained")


def conclude(evidence: LogEvidence, notes: Sequence[str] = ()) -> Explanation:
    """Return what the evidence shows, with no credential in anything that it quotes."""
    secrets = secrets_in_environment() | evidence.launch.secrets()
    # A secret that the log names in one place may be quoted bare in another.
    for value in secrets_in_text("\n".join(evidence.passages())):
        if len(value) >= SHORTEST_SECRET and not reads_as_words(value):
            secrets.add(value)
    return _redacted(_explain(evidence, notes, secrets), secrets)


def _explain(evidence: LogEvidence, notes: Sequence[str], secrets: set[str]) -> Explanation:
    result = Explanation(xids=sorted(evidence.xids), in_notebook=evidence.launch.in_notebook)
    result.notes = [printable(note) for note in notes]
    kind = failure_kind(evidence)
    if kind is None:
        return result
    result.failure = "exception" if kind in ("library", "trap", "peer") else kind
    result.failure_line = printable(evidence.sightings[kind].text)
    result.is_device_assert = kind == "assert"
    result.may_hide_assert = kind in ("library", "trap")
    _describe_ranks(evidence, kind, result)
    on_cpu = evidence.cpu_exception if kind in ("assert", "library", "trap", "exception") else None
    if _was_on_gpu(result) or on_cpu:
        _describe_kernel(evidence, result)
        twin = _describe_cpu_exception(on_cpu, result) if on_cpu else None
        _describe_traceback(evidence, twin, result)
        _describe_causes(evidence, twin, result)
        _describe_launch(evidence, secrets, result)
    if kind == "assert" and "hardware" in evidence.sightings:
        result.notes.append(
            "The log also shows a hardware error, which can corrupt valid indices. Check the GPU."
        )
    if kind in _REMARKS:
        result.notes.append(_REMARKS[kind])
    return result


def failure_kind(evidence: LogEvidence) -> Failure | None:
    """Return the failure that the others in the log follow from, or None if there is none."""
    seen = evidence.sightings
    exception = seen.get("exception")
    timeout = seen.get("timeout")
    # An exception on one rank makes the others time out, and a timeout raises exceptions: the first
    # is the cause.
    last: tuple[Failure, ...] = ("exception", "timeout", "peer")
    if exception and timeout and timeout.file == exception.file and timeout.order < exception.order:
        last = ("timeout",)
    return next((kind for kind in _PRECEDENCE + last if kind in seen), None)


def _describe_ranks(evidence: LogEvidence, kind: Failure, result: Explanation) -> None:
    kinds: tuple[Failure, ...] = (kind,)
    if kind in ("assert", "trap"):
        kinds += ("library",)
    ranks = evidence.ranks.reporting(*kinds)
    result.ranks = ranks or evidence.ranks.named_by_launcher(kind) or None
    result.ranks_from_launcher = bool(result.ranks and not ranks)
    places = evidence.ranks.places(*kinds)
    if any(" " in place for place in places):
        shown = ", ".join(places[:_MOST_PLACES_SHOWN])
        result.notes.append(
            f"The server names the ranks that failed {shown}. "
            "Its TP numbers may not be global ranks."
        )


def _describe_kernel(evidence: LogEvidence, result: Explanation) -> None:
    asserts = evidence.asserts
    line = asserts.first
    kernel = asserts.kernel
    if line is None:
        return
    result.ops = list(kernel.ops)
    result.kernel = printable(line.kernel) if line.kernel else None
    result.condition = printable(line.condition)
    result.assert_lines = asserts.count
    result.other_kernels = [printable(name) for name in asserts.kernel_names if name != line.kernel]
    result.bound = triton_bound(line)
    if kernel.remark:
        result.notes.append(kernel.remark)
    locator = kernel.locator
    if locator and asserts.positions:
        lowest = sorted(asserts.positions)[:_MOST_POSITIONS_SHOWN]
        result.position = Position(
            locator.noun, lowest, len(asserts.positions), locator.exact, locator.meaning
        )


def _describe_cpu_exception(seen: SeenCpuException, result: Explanation) -> CpuTwin | None:
    """Return its description, or None if it is of another fault than the kernel's."""
    error, sighting = seen
    ops = list(error.ops)
    if sighting.frames:
        called = asserting_ops_in(raising_frame(sighting.frames))
        ops = [op for op in ops if op in called] or ops
    result.cpu_twin = CpuTwin(
        printable(sighting.text), ops, error.value, error.bound, _blame(sighting)
    )
    if error.caveat:
        result.notes.append(error.caveat)
    if result.ops and not set(ops) & set(result.ops):
        result.notes.append(
            "The CPU's exception is from another op than the assert line: these may be two faults."
        )
        return None
    result.ops.sort(key=lambda op: op not in ops)
    return result.cpu_twin


def _describe_traceback(evidence: LogEvidence, twin: CpuTwin | None, result: Explanation) -> None:
    if not _was_on_gpu(result):
        if twin and twin.blamed:
            result.blamed = twin.blamed
            result.traceback_misleading = False
        return
    traceback = evidence.traceback
    if traceback is None:
        if evidence.lacks_first_traceback:
            result.notes.append(
                "The first traceback is cut off. Those chained to it only show the job cleaning up."
            )
        elif evidence.tracebacks.has_lost_frames:
            result.notes.append(
                "No error ends the log's traceback. Check that its lines are all there, in order."
            )
        return
    result.blamed = _blame(traceback)
    if traceback.is_cut:
        result.notes.append(
            "The traceback stops before its exception, so its innermost lines may be missing."
        )
    if traceback.is_cut or not result.is_device_assert:
        return
    frame = raising_frame(traceback.frames)
    result.traceback_misleading = is_misleading(
        frame,
        traceback.text,
        result.ops or (twin.ops if twin else []),
        in_backward=any(word in (result.kernel or "") for word in ("backward", "updateGradInput")),
        blocking=evidence.launch.blocking,
    )
    if result.traceback_misleading is False and not twin:
        suspects = asserting_ops_in(frame)
        result.ops.sort(key=lambda op: op not in suspects)
    if result.in_notebook and result.blamed and _SETS_UP.search(result.blamed.source):
        result.notes.append(
            "After an assert, every CUDA call fails until a restart. "
            "An earlier cell may be at fault."
        )


def _describe_causes(evidence: LogEvidence, twin: CpuTwin | None, result: Explanation) -> None:
    clues = FaultClues(
        warned_of_length=evidence.warned_of_length,
        nan_metrics=evidence.metrics.names,
        has_server_ranks=bool(evidence.ranks.places("assert", "library")),
    )
    if twin and evidence.cpu_exception:
        error, sighting = evidence.cpu_exception
        clues.frames = sighting.frames
        clues.is_exact = True
        clues.op = twin.ops[0]
        clues.value = twin.value
        tiers = [_causes_for(clues.op, error.ops, error.causes)]
    else:
        clues.frames = evidence.traceback.frames if evidence.traceback else []
        clues.is_exact = evidence.launch.blocking and result.traceback_misleading is False
        clues.op = next(iter(result.ops), None)
        tiers = _cuda_tiers(evidence, clues)
    result.causes, notes = rank_causes(tiers, clues)
    result.notes += notes
    if _was_on_gpu(result):
        is_rocm = "trap" in evidence.sightings
        result.causes.append(usual.ROCM_HARDWARE if is_rocm else usual.HARDWARE)


def _cuda_tiers(evidence: LogEvidence, clues: FaultClues) -> list[Sequence[UsualCause]]:
    """Return the causes of an assert in groups, of which an earlier one is likelier."""
    kernel = evidence.asserts.kernel
    if clues.op:
        return [_causes_for(clues.op, kernel.ops, kernel.causes), kernel.causes]
    if evidence.asserts.first:
        return [kernel.causes]
    called = sorted(asserting_ops_in(raising_frame(clues.frames))) if clues.frames else []
    tiers: list[Sequence[UsualCause]] = [causes_of(op) for op in called]
    if not clues.is_exact:
        tiers.append(usual.COMMON)
    return tiers


def _causes_for(op: str, ops: Sequence[str], causes: Sequence[UsualCause]) -> Sequence[UsualCause]:
    """Return the causes of one of a kernel's ``ops``. Its ``causes`` are those of the first."""
    if op == ops[0]:
        return causes
    return causes_of(op) or causes


def _describe_launch(evidence: LogEvidence, secrets: set[str], result: Explanation) -> None:
    launcher = evidence.launch.launcher()
    result.launcher = launcher.name if launcher else None
    result.capture_command = evidence.launch.capture_command(secrets)
    if REDACTED in result.capture_command:
        result.notes.append(
            "The job's command held a secret. Put it back before you run the one below."
        )
    result.notes += evidence.launch.advice()


def _was_on_gpu(result: Explanation) -> bool:
    return result.is_device_assert or result.may_hide_assert


def _blame(sighting: Sighting) -> Blame | None:
    if not sighting.frames:
        return None
    raising = raising_frame(sighting.frames)
    *callers, shown = own_frames(sighting.frames) or [raising]
    users = [frame for frame in callers if not frame.is_installed]
    return Blame(
        **vars(_place(shown)),
        error=printable(sighting.text),
        inside=None if raising is shown else _place(raising),
        user=_place(users[-1]) if users and shown.is_installed else None,
        callers=[_place(frame) for frame in reversed(callers)],
    )


def _place(frame: Frame) -> CodeLine:
    return CodeLine(
        printable(frame.file), frame.line, printable(frame.source), printable(frame.function)
    )


def _redacted(value: Any, secrets: set[str], field: str = "") -> Any:
    """Return a value without these secrets, and any that its text shows by name or shape."""
    if field == "capture_command":
        return value  # its words were redacted before they were quoted
    if isinstance(value, str):
        return redact(value, secrets, is_code=field in ("source", "check"))
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if dataclasses.is_dataclass(value):
        fields = {name: _redacted(item, secrets, name) for name, item in vars(value).items()}
        return type(value)(**fields)  # type: ignore[misc]
    return value
