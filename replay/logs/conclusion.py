"""Draw an Explanation from the evidence."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..cuda import usual_causes as usual
from ..cuda.failures import Failure
from ..cuda.kernels import causes_of, triton_bound
from ..cuda.usual_causes import Cause
from ..store.secrets import REDACTED
from ..text import printable
from .blame import asserting_ops_in, is_misleading, own_frames, raising_frame
from .causes import Trail, rank_causes
from .evidence import Evidence, SeenTwin, Sighting
from .explanation import Blame, CpuTwin, Ended, Explanation, Place, Position
from .frames import Frame
from .redaction import secrets_in, without_secrets

_MOST_POSITIONS_SHOWN = 16
_MOST_PLACES_SHOWN = 8
# Most telling first. An exception, a timeout and a lost peer come after these.
_PRECEDENCE: tuple[Failure, ...] = (
    *("assert", "hardware", "illegal-access", "trap"),
    *("out-of-memory", "time-limit", "library"),
)
_SETS_UP = re.compile(r"\.(?:to|cuda)\(|manual_seed|empty_cache|from_pretrained")


def conclude(evidence: Evidence, notes: Sequence[str] = ()) -> Explanation:
    """Return what the evidence shows, with no credential in anything that it quotes."""
    secrets = secrets_in(evidence.passages()) | evidence.launch.secrets()
    return without_secrets(_explain(evidence, notes, secrets), secrets)


def _explain(evidence: Evidence, notes: Sequence[str], secrets: set[str]) -> Explanation:
    result = Explanation(xids=sorted(evidence.xids), in_notebook=evidence.launch.in_notebook)
    result.notes = [printable(note) for note in notes]
    kind = failure_kind(evidence)
    if kind is None:
        return result
    result.failure = _as_reported(kind)
    result.failure_line = printable(evidence.sightings[kind].text)
    result.is_device_assert = kind == "assert"
    result.may_hide_assert = kind in ("library", "trap")
    _describe_ranks(evidence, kind, result)
    twin = evidence.twin if kind in ("assert", "library", "trap", "exception") else None
    if result.is_device_assert or result.may_hide_assert or twin:
        _describe_kernel(evidence, result)
        twin = _describe_twin(twin, result)
        _describe_traceback(evidence, twin, result)
        _describe_causes(evidence, twin, result)
        _describe_launch(evidence, secrets, result)
    result.notes += _remarks(evidence, kind)
    return result


def failure_kind(evidence: Evidence) -> Failure | None:
    """Return the failure that the others in the log follow from, or None if there is none."""
    seen = evidence.sightings
    for kind in _PRECEDENCE:
        if kind in seen:
            return kind
    exception, timeout = seen.get("exception"), seen.get("timeout")
    # An exception on one rank makes the others time out, and a timeout raises exceptions: the first is the cause.
    if exception and timeout and timeout.file == exception.file and timeout.order < exception.order:
        return "timeout"
    if exception:
        return "exception"
    if timeout:
        return "timeout"
    return "peer" if "peer" in seen else None


def _as_reported(kind: Failure) -> Ended:
    if kind in ("library", "trap", "peer"):
        return "exception"
    return kind


def _describe_ranks(evidence: Evidence, kind: Failure, result: Explanation) -> None:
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
            f"The server names the ranks that failed {shown}. Its TP numbers may not be global ranks."
        )


def _describe_kernel(evidence: Evidence, result: Explanation) -> None:
    asserts = evidence.asserts
    line, kernel = asserts.first, asserts.kernel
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
    if kernel.locator and asserts.positions:
        lowest = sorted(asserts.positions)[:_MOST_POSITIONS_SHOWN]
        locator = kernel.locator
        result.position = Position(
            locator.noun, lowest, len(asserts.positions), locator.exact, locator.meaning
        )


def _describe_twin(twin: SeenTwin | None, result: Explanation) -> SeenTwin | None:
    """Return the twin, unless it is of another fault than the kernel's."""
    if twin is None:
        return None
    error, sighting = twin
    ops = list(error.twin.ops)
    if sighting.frames:
        called = asserting_ops_in(raising_frame(sighting.frames))
        ops = [op for op in ops if op in called] or ops
    result.cpu_twin = CpuTwin(
        printable(sighting.text), ops, error.value, error.bound, _blame(sighting)
    )
    if error.twin.caveat:
        result.notes.append(error.twin.caveat)
    if result.ops and not set(ops) & set(result.ops):
        result.notes.append(
            "The CPU's exception is from another op than the assert line: these may be two faults."
        )
        return None
    result.ops.sort(key=lambda op: op not in ops)
    return twin


def _describe_traceback(evidence: Evidence, twin: SeenTwin | None, result: Explanation) -> None:
    traceback = evidence.traceback
    twin_ops = result.cpu_twin.ops if twin and result.cpu_twin else []
    if _is_twin_alone(result):
        if result.cpu_twin and result.cpu_twin.blamed:
            result.blamed, result.traceback_misleading = result.cpu_twin.blamed, False
        return
    if traceback is None:
        if evidence.lacks_first_traceback:
            result.notes.append(
                "The first traceback is cut off. Those chained to it only show the job cleaning up."
            )
        elif evidence.stacks.has_lost_frames:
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
        result.ops or twin_ops,
        in_backward=any(word in (result.kernel or "") for word in ("backward", "updateGradInput")),
        blocking=evidence.launch.blocking,
    )
    if result.traceback_misleading is False and not twin:
        suspects = asserting_ops_in(frame)
        result.ops.sort(key=lambda op: op not in suspects)
    if result.in_notebook and result.blamed and _SETS_UP.search(result.blamed.source):
        result.notes.append(
            "After an assert, every CUDA call fails until a restart. An earlier cell may be at fault."
        )


def _describe_causes(evidence: Evidence, twin: SeenTwin | None, result: Explanation) -> None:
    if twin and result.cpu_twin:
        op = result.cpu_twin.ops[0]
        tiers = [_causes_for(op, twin.error.twin.ops, twin.error.twin.causes)]
        trail = Trail(twin.sighting.frames, True, op, twin.error.value, evidence.warned_of_length)
    else:
        frames = evidence.traceback.frames if evidence.traceback else []
        is_exact = evidence.launch.blocking and result.traceback_misleading is False
        tiers = _cuda_tiers(evidence, result, frames, is_exact)
        trail = Trail(
            frames, is_exact, next(iter(result.ops), None), None, evidence.warned_of_length
        )
    is_server = bool(evidence.ranks.places("assert", "library"))
    trail = replace(trail, nan_metrics=evidence.metrics.names, has_server_ranks=is_server)
    result.causes, notes = rank_causes(tiers, trail)
    result.notes += notes
    if not _is_twin_alone(result):
        result.causes.append(
            usual.ROCM_HARDWARE if "trap" in evidence.sightings else usual.HARDWARE
        )


def _cuda_tiers(
    evidence: Evidence, result: Explanation, frames: Sequence[Frame], is_exact: bool
) -> list[Sequence[Cause]]:
    kernel = evidence.asserts.kernel
    if result.ops:
        return [_causes_for(result.ops[0], kernel.ops, kernel.causes), kernel.causes]
    if evidence.asserts.first:
        return [kernel.causes]
    called = sorted(asserting_ops_in(raising_frame(frames))) if frames else []
    tiers: list[Sequence[Cause]] = [causes_of(op) for op in called]
    if not is_exact:
        tiers.append(usual.COMMON)
    return tiers


def _causes_for(op: str, ops: Sequence[str], causes: Sequence[Cause]) -> Sequence[Cause]:
    """A kernel's or a twin's causes are those of its likeliest op. Another of its ops has its own."""
    if op == ops[0]:
        return causes
    return causes_of(op) or causes


def _describe_launch(evidence: Evidence, secrets: set[str], result: Explanation) -> None:
    launcher = evidence.launch.launcher()
    result.launcher = launcher.name if launcher else None
    result.capture_command = evidence.launch.capture_command(secrets)
    if REDACTED in result.capture_command:
        result.notes.append(
            "The job's command held a secret. Put it back before you run the one below."
        )
    result.notes += evidence.launch.advice()


def _remarks(evidence: Evidence, kind: Failure) -> list[str]:
    if kind == "assert" and "hardware" in evidence.sightings:
        return [
            "The log also shows a hardware error, which can corrupt valid indices. Check the GPU."
        ]
    if kind == "trap":
        return [
            "ROCm prints this line for a device-side assert, often with nothing else. Other faults in a kernel print "
            "it too, such as code built for another GPU. Despite its wording, it does not show faulty hardware."
        ]
    if kind == "peer":
        return [
            "This process only lost a peer. The cause is in the log of the rank that died first."
        ]
    return []


def _is_twin_alone(result: Explanation) -> bool:
    return not result.is_device_assert and not result.may_hide_assert


def _blame(sighting: Sighting) -> Blame | None:
    if not sighting.frames:
        return None
    raising = raising_frame(sighting.frames)
    *callers, shown = own_frames(sighting.frames) or [raising]
    users = [frame for frame in callers if not frame.is_installed]
    place = _place(shown)
    return Blame(
        place.file,
        place.line,
        place.source,
        printable(sighting.text),
        place.function,
        inside=None if raising is shown else _place(raising),
        user=_place(users[-1]) if users and shown.is_installed else None,
        callers=[_place(frame) for frame in reversed(callers)],
    )


def _place(frame: Frame) -> Place:
    return Place(
        printable(frame.file), frame.line, printable(frame.source), printable(frame.function)
    )
