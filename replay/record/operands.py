"""Record an asserting op's operands before it launches: a line if they are in range, everything if not."""

from __future__ import annotations

import contextlib
import itertools
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torchapi
from ..cuda.limit import Limit, describe_breach, measure
from ..cuda.rules import OpRule
from ..errors import GuardError
from ..finding import Extremes, Site
from ..frameworks.callsite import (
    caller_of_op,
    calls_scatter,
    could_be_one_hot,
    library_caller,
    running_modules,
)
from ..frameworks.wrappers import unwrap
from ..jsonform import to_json
from ..store.filing.events import Breached, Measured, Passed
from ..store.records import FaultRecord, TappedOp, Where
from . import context
from .decoding import generation_on_stack
from .encode import FLOAT_SHARE
from .hostcopy import may_sync
from .landing import Parcel
from .measuring import measure_on_device, pieces_of
from .model.weights import non_finite_weights
from .recorder import Recorder


class Caller(NamedTuple):
    module: str | None
    source: str | None
    library: str | None


def check_op(
    recorder: Recorder, rule: OpRule, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType, where: Where
) -> GuardError | None:
    """Returns the error to raise in place of the op, under the guard."""
    op, limits = readable_limits(recorder, rule, args, kwargs, frame)
    return check_limits(recorder, op, limits, frame, where, arguments=args)


def readable_limits(
    recorder: Recorder, rule: OpRule, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
) -> tuple[str, list[Limit]]:
    """The op as the user called it, and its limits if it can assert."""
    op = rule.rule.op
    if not _runs_on_device(recorder, args):
        return op, []
    limits = [limit for limit in rule.limits(args, kwargs) if torchapi.has_plain_data(limit.operand)]
    if limits and could_be_one_hot(op, args) and not calls_scatter(caller_of_op(frame)):
        op, limits[0].operand = "one_hot", limits[0].operand.squeeze(-1)
    return op, limits


def check_limits(
    recorder: Recorder,
    op: str,
    limits: list[Limit],
    frame: FrameType,
    where: Where,
    caller: Caller | None = None,
    arguments: tuple[Any, ...] = (),
) -> GuardError | None:
    """``caller`` is given where the stack no longer shows it."""
    if not limits:
        return None
    has_begun = recorder.opened is not None
    is_on_device = not all(limit.operand.is_cpu for limit in limits)
    if is_on_device and recorder.settings.no_sync and not recorder.journal.may_block:
        _send_unjudged(recorder, op, limits, frame, where, caller or locate(recorder, frame))
        return None
    with may_sync():
        measured = list(zip(limits, measure(limits)))
        passing = list(itertools.takewhile(lambda pair: pair[0].allowed.covers(*pair[1]), measured))
        if passing and has_begun and where != "loader":
            _send_passed(recorder, op, passing, frame, where)
        if len(passing) == len(measured):
            return None
        limit, extremes = measured[len(passing)]
        if caller is None:
            recorder.sources.note_fault(caller_of_op(frame), op, limit, extremes, arguments)
        _send_breach(recorder, op, limit, limits, extremes, frame, where, caller or locate(recorder, frame))
    fault = recorder.journal.clerk.last_fault
    refuses = recorder.settings.guard and not limit.unchecked
    return _guard_error(fault, recorder.journal.rank) if fault and refuses else None


def _runs_on_device(recorder: Recorder, args: tuple[Any, ...]) -> bool:
    """Beside a GPU, an op on host tensors raises an ordinary error. In a job that runs on the CPU, all ops count."""
    if any(isinstance(arg, Tensor) and not arg.is_cpu for arg in args[:2]):
        return not any(isinstance(arg, Tensor) and arg.is_meta for arg in args[:2])
    return recorder.model_on_host or not context.has_gpu()


def _send(recorder: Recorder, parcel: Parcel) -> None:
    journal = recorder.journal
    journal.send(parcel)
    step = journal.steps.current
    recorder.sources.save(journal, step.number if step and not journal.is_behind else recorder.position.step + 1)


def _send_passed(
    recorder: Recorder, op: str, passing: list[tuple[Limit, Extremes]], frame: FrameType, where: Where
) -> None:
    event = Passed(recorder.site_of_op(frame, where), [])
    for limit, seen in passing:
        width = limit.operand.shape[-1] if limit.operand.dim() else None
        event.ops.append(TappedOp(op, limit.name, event.site.source, limit.bound, 1, *seen, width, where == "model"))
    _send(recorder, Parcel(event))


def _send_unjudged(
    recorder: Recorder, op: str, limits: list[Limit], frame: FrameType, where: Where, caller: Caller
) -> None:
    """Whether they are in range will show when the numbers land, so all that a breach needs goes along."""
    event = Measured(recorder.site_of_op(frame, where), [], generation_on_stack(frame), caller.library)
    numbers: list[Tensor] = []
    pieces: list[Tensor] = []
    for limit in limits:
        budget = recorder.settings.record_bytes // (FLOAT_SHARE if limit.operand.is_floating_point() else 1)
        site = Site(op, caller.module, caller.source, limit.name)
        operand, own_numbers, own_pieces = measure_on_device(limit, limits, site, budget)
        event.operands.append(operand)
        numbers += own_numbers
        pieces += own_pieces
    _send(recorder, Parcel(event, [*numbers, *pieces]))


def locate(recorder: Recorder, frame: FrameType) -> Caller:
    frame = caller_of_op(frame)
    running = (unwrap(module) for module in running_modules(frame))
    names = (recorder.models.name_of(module) for module in running)
    module = next((name for name in names if name is not None), None)
    return Caller(module, recorder.sources.place_of(frame), library_caller(frame))


def _send_breach(
    recorder: Recorder,
    op: str,
    limit: Limit,
    limits: list[Limit],
    extremes: Extremes,
    frame: FrameType,
    where: Where,
    caller: Caller,
) -> None:
    finding = describe_breach(limit, extremes, Site(op, caller.module, caller.source, limit.name))
    bad_weights = None
    if not extremes.are_finite and (recorder.journal.may_block or recorder.model_on_host):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            parameters = [entry for model in recorder.models.all() for entry in model.parameters()]
            bad_weights = non_finite_weights(parameters)[:1000]
    if recorder.journal.may_block and not limit.unchecked:
        recorder.journal.catch_up()  # the device is about to die
    offenders = limit.offenders()
    pieces, tensors = pieces_of(limit, limits, offenders, offenders.shape[:1], recorder.settings.max_bytes // 4)
    site = recorder.site_of_op(frame, where)
    event = Breached(site, finding, pieces, generation_on_stack(frame), caller.library, bad_weights)
    _send(recorder, Parcel(event, tensors))
    if recorder.journal.may_block and not limit.unchecked:
        recorder.nan.op_would_assert(recorder, limit.operand)


def _guard_error(fault: FaultRecord, rank: int) -> GuardError:
    finding = fault.finding
    module = "outside the model" if finding.module is None else f"in {finding.module or 'the model'}"
    message = (
        f"{finding.op} would trigger a device-side assert: {finding.describe_value()}\n"
        f"  rank {rank}, batch {fault.step}, {module}, called from {finding.source}\n"
        "  The op was not launched, so the CUDA context is alive. `replay diagnose` names the sample and a fix."
    )
    # A dict, since the job may hold two copies of this package, and no class is the same in both.
    facts = {"rank": rank, "step": fault.step, "phase": fault.phase, **to_json(finding.brief)}
    return GuardError(message, facts)
