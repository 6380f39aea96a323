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
from ..store.records import CallRecord, Setting, WeightSample
from ..store.writer import record_path
from ..torchapi import Args, Kwargs, dtype_name
from .audit import Audit, Outlines
from .context import random_states
from .encode import Encoder
from .model.fingerprint import ModelDescription
from .model.registry import Model, ModelMember, is_users_input, positional_names
from .model.watch import ModelState
from .model.weights import probe_weights
from .nan.trace import CallTrace
from .observer import RecordedCall
from .recorder import NO_TRAINER, Recorder


@dataclass(slots=True)
class Invocation:
    """A call that the job is about to make."""

    module: Module  # as the job holds it, wrappers and all
    args: Args
    kwargs: Kwargs
    frame: FrameType | None
    grad: bool
    function: Any = None  # a compiled function that runs the module, in place of its own call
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
    """Put a call's inputs, and the model's state at the call, on the disk.

    Returns None if the module is no model. ``wrapper`` is the module's `wrapper_kind`.
    """
    module = unwrap(call.module) if wrapper else call.module
    member = recorder.models.member(module)
    if member is None or not member.has_parameters:
        return None
    writer = recorder.writer
    if not writer.sent:  # a new writer comes with a new registry of models
        member = recorder.models.member(module) or member
    model = member.model
    graphs = torchapi.compiled_graphs()
    if graphs != recorder.graphs_explained:
        recorder.check_compiled()

    # The inputs.
    inputs = _by_name(member, call) if call.args else call.kwargs
    encoder = Encoder(writer.log.record_bytes, name_of=model.name_of)
    tree = encoder.encode(inputs)
    cache_is_filled = None
    if encoder.caches and not call.grad:
        cache_is_filled = any(map(_is_filled, encoder.caches))
    function = None if call.function is None else model.number_of(call.function)

    # How the model differs from its description, and a few of its weights.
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
    samples: list[WeightSample] = []
    if not cache_is_filled:
        samples, probed = probe_weights([(slot.name, slot.tensor) for slot in model.probed])
        tensors += probed
        if samples and recorder.gpu is None:
            recorder.note_device(tensors[-1].device)

    # Where in the job the call is, and under which settings it runs.
    site = recorder.sources.site_of(call.frame)
    trainer_step = NO_TRAINER
    resumed_from = None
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
        call.function is not None
        or wrapper == "OptimizedModule"
        or call.module.__dict__.get("_compiled_call_impl") is not None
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
        compiled=is_compiled,
        graphed=call.graphed,
        left_out=encoder.left_out,
        weights=samples,
        resumed_from=resumed_from,
        source=site.source,
        written=int(time.time()),
    )
    generators = random_states(recorder.gpu)
    event = Called(
        number=writer.calls,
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
    writer.calls += 1
    if described:
        recorder.sources.note_functions(described.functions)
        writer.send(described.event, [described.code, *described.tensors])
    writer.send(event, [*tensors, *generators.values()], behind=recorder.device)
    if described or site.is_new or site.cell != recorder.cell:
        recorder.save_sources(site)

    # What is to be noted while it runs.
    recorder.last_model = model
    audits = recorder.audits
    audits.calls_in_step += 1
    if not cache_is_filled:
        audits.may_begin_step(id(module))
    running = RunningCall(graphs_before=graphs)
    if described:
        running.description = model.description
    ops_are_visible = torchapi.CAN_TAP and not is_compiled and not call.graphed
    if ops_are_visible and model.description is not None:
        may_audit = audits.calls_in_step <= FIRST_CALLS and not recorder.settings.guard
        if described or (may_audit and audits.is_due(model.description)):
            running.audit = Audit(event.number, recorder.root, awaited=described is not None)
        if described:
            running.outlines = Outlines(model.names)
    if recorder.observer:
        model_file = record_path(writer.ring.folder, f"model-{record.model}")
        running.recorded = RecordedCall(record, writer.event_writer.last_blobs, model_file)
    elif not call.graphed and (call.grad or not cache_is_filled):
        running.trace = recorder.nan.call_began(member, event, inputs)
    return running


def _by_name(member: ModelMember, call: Invocation) -> dict[str, Any]:
    """Return all of a call's arguments by their names."""
    names = member.arguments if call.function is None else positional_names(call.function)
    free = [name for name in names or () if name not in call.kwargs]
    inputs = {}
    for number, value in enumerate(call.args):
        inputs[free[number] if number < len(free) else f"arg{number}"] = value
    return inputs | call.kwargs


def _is_filled(cache: Any) -> bool:
    """Whether a key-value cache holds earlier tokens, so that the call decodes a further one."""
    try:
        length = cache.get_seq_length() if hasattr(type(cache), "get_seq_length") else len(cache)
    except Exception:
        return False
    # A static cache keeps its length on the device, where reading it would be a sync.
    return issubclass(type(length), torch.Tensor) or bool(length)


def _describe_if_needed(
    recorder: Recorder, model: Model, classes: set[type]
) -> tuple[ModelState | None, ModelDescription | None]:
    """Return how the model differs from its description, and a new description if one was due."""
    new_classes = {cls for cls in classes - model.input_classes if is_users_input(cls)}
    model.input_classes |= classes
    state = model.watch.look() if model.watch and not new_classes else None
    if state is not None:
        return state, None
    description = recorder.models.redescribe(model)
    return (description.watch.look() if description else None), description


def call_ended(recorder: Recorder, running: RunningCall, returned: bool) -> None:
    """Record the outlines and the audit of a call that has returned or raised."""
    audit = running.audit
    writer = recorder.writer
    recorder.check_compiled("compiled-model")
    if running.description is not None:
        outlines = list(running.outlines.found.values()) if running.outlines else []
        writer.send(Outlined(running.description, outlines))
    if audit is None or audit.is_void or recorder.settings.guard:
        return
    if "compiled-model" in writer.info.blind_spots:  # its code may have run ops unseen
        return
    started = time.perf_counter()
    writer.send(audit.without_values(returned))
    if returned:
        event, summaries = audit.with_values(recorder.device)
        if audit.awaited:
            writer.send(event, summaries)
        else:
            writer.send_later(event, summaries)
    recorder.audits.budget.spend(audit.seconds + time.perf_counter() - started)
