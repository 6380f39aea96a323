"""Record a model call before it runs, and what it did once it has."""

from __future__ import annotations

import time
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from .. import torchapi
from ..frameworks.wrappers import split_of, unwrap
from ..store.filing.events import Called, Outlined
from ..store.filing.retention import FIRST_CALLS
from ..store.records import CallRecord, Setting
from ..store.writer import record_path
from . import context
from .audit import Audit
from .encode import Encoder
from .generators import random_states
from .hostcopy import dtype_name
from .model.fingerprint import Description
from .model.outlines import Outlines
from .model.registry import Member, Model, is_users_input
from .model.watch import State
from .model.weights import probe_weights
from .nan.trace import CallTrace
from .observer import RecordedCall
from .recorder import NO_TRAINER, Recorder


@dataclass(slots=True)
class Invocation:
    """A call that the job is about to make."""

    module: Module  # as the job holds it, wrappers and all
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    frame: FrameType | None
    grad: bool
    function: Any = (
        None  # a compiled function that runs the module, in place of the module's own call
    )
    graphed: bool = False  # a CUDA graph replays it


@dataclass(slots=True)
class RunningCall:
    """What is noted while a recorded call runs."""

    audit: Audit | None = None
    outlines: Outlines | None = None
    description: int | None = None  # the number of one that was made at this very call
    trace: CallTrace | None = None
    graphs_before: int | None = None  # how many had been compiled
    recorded: RecordedCall | None = None  # for an observer
    replica: int | None = None  # under DataParallel, the device of the thread that runs it


def record_call(recorder: Recorder, call: Invocation, wrapper: str | None) -> RunningCall | None:
    """None if it is no model's call. ``wrapper`` is the called module's `wrapper_kind`."""
    module = unwrap(call.module) if wrapper else call.module
    member = recorder.models.member(module)
    if member is None or not member.has_parameters:
        return None
    journal = recorder.journal
    if not journal.sent:  # it may have replaced another, and the models with it
        member = recorder.models.member(module) or member
    model = member.model
    graphs = torchapi.compiled_graphs()
    if graphs != recorder.graphs_explained:
        recorder.check_compiled()
    inputs = _by_name(member, call) if call.args else call.kwargs
    encoder = Encoder(journal.record_bytes, name_of=model.name_of)
    tree = encoder.encode(inputs)
    cache_is_filled = None
    if encoder.caches and not call.grad:
        cache_is_filled = any(map(_is_filled, encoder.caches))
    function = None if call.function is None else model.number_of(call.function)

    state = described = None
    if model.watch and encoder.classes <= model.input_classes:
        state = model.watch.look(is_decoding=bool(cache_is_filled))
    if state is None:
        state, described = _describe_if_needed(recorder, model, encoder.classes)
        member = recorder.models.member(module) or member
    changes, training = state or ([], module.training)
    settings = []
    for place, value in changes:
        settings.append(Setting(*place, encoder.encode_state(value)))
    pieces, tensors = encoder.plan()
    samples = []
    if not cache_is_filled:
        for probe in probe_weights([(slot.name, slot.tensor) for slot in model.probed]):
            samples.append(probe.blank)
            tensors.append(probe.values)
        if samples and recorder.gpu is None:
            recorder.note_device(tensors[-1].device)

    site = recorder.sites.of(call.frame)
    trainer_step, resumed_from = NO_TRAINER, None
    if site.trainer_depth is not None or recorder.trainers.engine:
        trainer_step = recorder.trainer_step(site, call.frame)
        resumed_from = recorder.trainers.resumed_from
    if described or recorder.has_new_loader:
        recorder.save_tokenizers(call.frame, search=described is not None)
    cuda_autocast = autocast = member.autocast
    if not autocast and torchapi.is_any_autocast_on():
        cuda_autocast = torchapi.autocast_dtype("cuda")
        autocast = cuda_autocast or torchapi.autocast_dtype("cpu")
    is_compiled = (
        wrapper == "OptimizedModule" or call.module.__dict__.get("_compiled_call_impl") is not None
    )
    record = CallRecord(
        model=None,
        target=member.name,
        function=function,
        inputs=tree,
        positional=len(call.args),
        state=settings,
        training=training,
        autocast=dtype_name(autocast) if autocast else None,
        autocast_on_cpu=not cuda_autocast or recorder.model_on_host,
        deterministic=torchapi.is_deterministic(),
        grad=call.grad,
        on_host=recorder.model_on_host,
        placed=True,
        split=split_of(call.module) if wrapper else None,
        compiled=call.function is not None or is_compiled,
        graphed=call.graphed,
        left_out=encoder.left_out,
        weights=samples,
        resumed_from=resumed_from,
        source=site.source,
        written=int(time.time()),
    )
    generators = random_states(recorder.gpu)
    event = Called(
        number=journal.calls,
        record=record,
        pieces=pieces,
        random_states=list(generators),
        description=model.description,
        module=id(module),
        training=module.training,
        generating=site.generating,
        cache_is_filled=cache_is_filled,
        trainer_step=trainer_step,
        loading=list(recorder.loading),
    )
    journal.calls += 1
    if described:
        recorder.sources.note_functions(described.functions)
        journal.send(described.event, [described.code, *described.tensors])
    journal.send(event, [*tensors, *generators.values()], behind=recorder.device)
    if described or site.is_new or site.cell != recorder.cell:
        recorder.save_sources(site)

    recorder.last_model = model
    recorder.calls_in_step += 1
    if not cache_is_filled:
        recorder.may_begin_step(id(module))
    running = RunningCall(
        description=model.description if described else None, graphs_before=graphs
    )
    if torchapi.CAN_TAP and not (record.compiled or call.graphed or model.description is None):
        may_audit = recorder.calls_in_step <= FIRST_CALLS and not recorder.settings.guard
        if described or (may_audit and recorder.audits.is_due(model.description, recorder.step)):
            running.audit = Audit(event.number, recorder.root, awaited=described is not None)
        if described:
            running.outlines = Outlines(model.names)
    if recorder.observer:
        model_file = record_path(journal.ring.folder, f"model-{record.model}")
        running.recorded = RecordedCall(record, journal.writer.last_blobs, model_file)
    elif not call.graphed and (call.grad or not cache_is_filled):
        running.trace = recorder.nan.call_began(member, event, inputs)
    return running


def _by_name(member: Member, call: Invocation) -> dict[str, Any]:
    names = member.arguments if call.function is None else context.positional_names(call.function)
    free = [name for name in names or () if name not in call.kwargs]
    return {
        free[n] if n < len(free) else f"arg{n}": value for n, value in enumerate(call.args)
    } | call.kwargs


def _is_filled(cache: Any) -> bool:
    try:
        length = cache.get_seq_length() if hasattr(type(cache), "get_seq_length") else len(cache)
    except Exception:
        return False
    return issubclass(type(length), torch.Tensor) or bool(
        length
    )  # a static cache keeps its length on the device


def _describe_if_needed(
    recorder: Recorder, model: Model, classes: set[type]
) -> tuple[State | None, Description | None]:
    """How the model differs from its description, which is made anew where it no longer holds."""
    new_classes = {cls for cls in classes - model.input_classes if is_users_input(cls)}
    model.input_classes |= classes
    state = model.watch.look() if model.watch and not new_classes else None
    if state is not None:
        return state, None
    description = recorder.models.redescribe(model)
    return (description.watch.look() if description else None), description


def call_ended(recorder: Recorder, running: RunningCall, returned: bool) -> None:
    audit = running.audit
    journal = recorder.journal
    was_compiled = recorder.note_compiled_model()
    if running.description is not None:
        outlines = list(running.outlines.found.values()) if running.outlines else []
        journal.send(Outlined(running.description, outlines))
    if audit is None or audit.is_void or was_compiled or recorder.settings.guard:
        return
    started = time.perf_counter()
    journal.send(audit.outline(returned))
    if returned:
        event, summaries = audit.with_values(recorder.device)
        if audit.awaited:
            journal.send(event, summaries)
        else:
            journal.send_later(event, summaries)
    recorder.audits.budget.spend(audit.seconds + time.perf_counter() - started)
