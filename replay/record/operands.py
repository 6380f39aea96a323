"""Record an asserting op's operands before it launches.

An operand that is in range leaves its lowest and highest value. One that breaks its rule leaves a
finding, its values and the lines that made it.
"""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torchapi
from ..cuda.limit import Limit, describe_breach
from ..cuda.rules import OpRule
from ..errors import GuardError
from ..frameworks.callsite import (
    caller_of_op,
    calls_scatter,
    could_be_one_hot,
    library_caller,
    running_modules,
)
from ..frameworks.wrappers import named_modules, unwrap
from ..jsonform import to_json
from ..results.finding import Extremes, Site
from ..store.filing.events import Breached, Measured, Passed
from ..store.records import FaultRecord, TappedOp, Where
from ..torchapi import Args, Kwargs
from . import context
from .encode import FLOAT_SHARE
from .measuring import describe_operand, fault_tensors, gather, pieces_of, read_extremes, row_flags
from .model.weights import non_finite_weights, parameter_slots
from .rank_writer import RankWriter
from .recorder import Recorder
from .sources import CallSite, frame_at

_FAULT_SHARE = 4  # each tensor of a fault takes at most one part in so many of the process's bytes
_MAX_WEIGHT_NAMES = 1000


class Caller(NamedTuple):
    """Who called an op: the module's name, the user's line, and the library's function."""

    module: str | None
    source: str | None
    library: str | None


def readable_limits(
    recorder: Recorder, rule: OpRule, args: Args, kwargs: Kwargs, frame: FrameType
) -> tuple[str, list[Limit]]:
    """Return the op's name as the user called it, and its limits if it can assert."""
    op = rule.rule.op
    # Beside a GPU, an op on host tensors raises an ordinary error. In a CPU job, all ops count.
    can_assert = recorder.model_on_host or not context.has_gpu()
    for argument in args[:2]:
        if issubclass(type(argument), Tensor) and not argument.is_cpu:
            if argument.is_meta:
                return op, []
            can_assert = True
    limits = []
    for limit in rule.limits(args, kwargs) if can_assert else ():
        if torchapi.has_plain_data(limit.operand):
            limits.append(limit)
    looks_like_one_hot = op == "scatter" and limits and could_be_one_hot(op, args)
    if looks_like_one_hot and not calls_scatter(caller_of_op(frame)):
        limits[0].operand = limits[0].operand.squeeze(-1)
        return "one_hot", limits
    return op, limits


def check_limits(
    recorder: Recorder,
    op: str,
    limits: list[Limit],
    frame: FrameType,
    where: Where,
    caller: Caller | None = None,
    arguments: Args = (),
) -> GuardError | None:
    """Record an op's operands. Under the guard, returns the error to raise in its place.

    ``caller`` is given where the stack no longer shows it.
    """
    if not limits:
        return None
    has_begun = recorder.opened is not None
    site = recorder.sources.site_of(frame)
    if recorder.settings.no_sync and not (limits[0].operand.is_cpu and limits[-1].operand.is_cpu):
        writer = recorder.opened or recorder.writer
        if not writer.may_block:
            _send_unjudged(recorder, writer, op, limits, site, frame, where, caller)
            return None
    passed: list[TappedOp] = []
    breach = None
    for limit, (lowest, highest) in zip(limits, read_extremes(limits)):
        if not (limit.low <= lowest and highest <= limit.high):
            breach = limit, Extremes(lowest, highest)
            break
        width = limit.operand.shape[-1] if limit.operand.dim() else None
        row = op, limit.name, site.source, limit.bound, 1, lowest, highest, width, where == "model"
        passed.append(tuple.__new__(TappedOp, row))  # its own constructor is a Python call
    if not has_begun or where == "loader":
        passed = []
    if passed:
        writer = recorder.opened or recorder.writer
        writer.send(Passed(recorder.site_of_op(site, frame, where), passed))
        if site.is_new or site.cell != recorder.cell:
            recorder.save_sources(site)
    if recorder.observer:
        recorder.observer.op_checked(where, passed)
    if breach is None:
        return None
    limit, extremes = breach
    with torchapi.may_sync():
        if caller is None:
            recorder.sources.note_fault(caller_of_op(frame), op, limit, extremes, arguments)
            caller = locate(recorder, frame)
        _send_breach(recorder, op, limit, limits, extremes, frame, where, caller)
    fault = recorder.writer.event_writer.last_fault
    refuses = recorder.settings.guard and not limit.unchecked
    return _guard_error(fault, recorder.writer.rank) if fault and refuses else None


def _send_unjudged(
    recorder: Recorder,
    writer: RankWriter,
    op: str,
    limits: list[Limit],
    site: CallSite,
    frame: FrameType,
    where: Where,
    caller: Caller | None,
) -> None:
    """Under --no-sync, record operands whose values are still on the device.

    Whether they are in range will show when the bytes land, so all that a breach needs goes along.
    """
    if caller is None and (site.in_module or site.caller_depth):
        caller = locate(recorder, frame_at(frame, site.caller_depth))
    gathered = []
    chunks: list[Tensor] = []
    pieces: list[Tensor] = []
    key: list[object] = [op, caller, id(recorder.last_model), writer.log.record_bytes]
    for limit in limits:
        operand = limit.operand
        budget = writer.log.record_bytes // (FLOAT_SHARE if operand.is_floating_point() else 1)
        values, own_chunks, own_pieces = gather(limit, limits, budget)
        gathered.append((limit, values, own_chunks, own_pieces))
        chunks += own_chunks
        pieces += own_pieces.values()
        key += limit.name, limit.low, limit.high, limit.ignore
        key += operand.shape, operand.dtype, values.shape
    if site.op_key != key:  # a line's op is nearly always as it was the last time
        site.op_key = key
        module, source, site.library = caller or (None, site.source, library_caller(frame))
        site.operands = [
            describe_operand(*each, Site(op, module, source, each[0].name)) for each in gathered
        ]
    op_site = recorder.site_of_op(site, frame, where)
    writer.send(Measured(op_site, site.operands, site.generating, site.library), chunks + pieces)
    if site.is_new or site.cell != recorder.cell:
        recorder.save_sources(site)


def locate(recorder: Recorder, frame: FrameType) -> Caller:
    """Return the caller of the op that ``frame`` is running."""
    frame = caller_of_op(frame)
    members = map(recorder.models.member, map(unwrap, running_modules(frame)))
    module = next((member.name for member in members if member), None)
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
    """Record an operand that breaks ``limit``, which is one of its op's ``limits``."""
    finding = describe_breach(limit, extremes, Site(op, caller.module, caller.source, limit.name))
    writer = recorder.writer
    bad_weights = None
    # Only the model that ran last is sure to be in memory.
    root = recorder.last_model.root() if recorder.last_model else None
    may_read_weights = writer.may_block or recorder.model_on_host
    if not extremes.are_finite and root is not None and may_read_weights:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            bad_weights = non_finite_weights(parameter_slots(named_modules(root)))
    if writer.may_block and not limit.unchecked:
        writer.catch_up()  # the device is about to die
    offenders = limit.offenders()
    rows = row_flags(offenders, offenders.shape[:1])
    tensors = fault_tensors(limit, limits, writer.log.allowance // _FAULT_SHARE, rows)
    site = recorder.sources.site_of(frame)
    op_site = recorder.site_of_op(site, frame, where)
    names = bad_weights and bad_weights[:_MAX_WEIGHT_NAMES]
    event = Breached(op_site, finding, pieces_of(tensors), site.generating, caller.library, names)
    writer.send(event, list(tensors.values()))
    recorder.save_sources(site)
    if writer.may_block and not limit.unchecked:
        recorder.nan.op_would_assert(limit.operand)


def _guard_error(fault: FaultRecord, rank: int) -> GuardError:
    finding = fault.finding
    module = "outside the model"
    if finding.module is not None:
        module = f"in {finding.module or 'the model'}"
    message = (
        f"{finding.op} would trigger a device-side assert: {finding.describe_value()}\n"
        f"  rank {rank}, batch {fault.step}, {module}, called from {finding.source}\n"
        "  The op was not launched, so the CUDA context is alive. "
        "`replay diagnose` names the sample and a fix."
    )
    # A dict, since the job may hold two copies of this package, and no class is the same in both.
    facts = {"rank": rank, "step": fault.step, "phase": fault.phase, **to_json(finding.brief)}
    return GuardError(message, facts)
