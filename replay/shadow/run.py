"""One pass through a shadow model: its setup, which a preflight shares, and a recorded call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import torchapi
from ..store.records import CallRecord, Gpu
from ..store.tree import leaves
from ..store.writer import Blob
from .checkpoint import Checkpoint
from .derivation.history import History
from .device.cluster import pretend_cluster
from .device.cuda_calls import pretend_cuda
from .device.fake_cuda import FakeCudaMode
from .device.wrappers import shares_of
from .edits import Edit
from .engine.dispatch import Engine
from .engine.guesses import Guesses
from .engine.ledger import Ledger, WouldAssert
from .engine.shapes import tensors_in
from .engine.sparing import ValuesNeeded
from .engine.tape import Tape
from .kernels.launches import launches_skipped
from .model.edits import edit_inputs, edit_model
from .model.inputs import Decoder, input_tensors
from .model.rebuild import Shadow
from .model.state import apply_state, host_random_state, surroundings
from .prepared_model import prepared
from .protocol import Request, Stop
from .stops import describe_stop


@dataclass
class Task:
    """A request, with what it refers to loaded."""

    request: Request
    blobs: dict[str, Blob]
    checkpoint: Checkpoint | None = None

    def inputs(self) -> dict[str, Tensor]:
        return input_tensors(self.request.call.inputs, self.blobs)


@dataclass(eq=False)
class Pass:
    ledger: Ledger
    guesses: Guesses
    tape: Tape
    stopped_by: BaseException | None = None
    stop: Stop | None = None  # why it did not reach its end, if that was not the fault
    skipped_dropout: bool = False
    drew_on_host: bool = False  # from Python's or NumPy's generator
    used_filler: bool = False
    repeated_layers: int = 0
    first_non_finite: str | None = None
    output_shapes: list[tuple[int, ...]] = field(default_factory=list)
    history: History | None = None  # only where a derivation was asked for


P = TypeVar("P", bound=Pass)


class JobPlace(NamedTuple):
    """Where the job runs. Without a GPU, it runs on the host."""

    gpu: Gpu | None
    rank: int = 0
    world_size: int = 1
    is_only_rank: bool = False  # no other rank's batches will meet this pass's tape


class Running(NamedTuple):
    """A pass that is under way. An op is part of it only while both modes are entered."""

    run: Pass
    engine: Engine
    stage: FakeCudaMode


def prepare_pass(run: Pass, place: JobPlace, zeroes_empty: bool) -> Running:
    """With ``zeroes_empty``, `torch.empty` holds zeros, and not a filler that no rule allows."""
    gpu_index = (place.gpu and place.gpu.index) or 0
    engine = Engine(run.ledger, run.guesses, run.tape, place.gpu is None, gpu_index)
    engine.zeroes_empty = zeroes_empty
    torchapi.load_meta_kernels()
    return Running(run, engine, FakeCudaMode(engine))


@contextlib.contextmanager
def shadow_pass(running: Running, place: JobPlace) -> Iterator[None]:
    """Pretend the job's device and cluster. Whatever ends the block early is kept in the pass."""
    run = running.run
    asker_of_rank = Tape({}) if place.is_only_rank else run.tape
    try:
        with (
            pretend_cuda(place.gpu),
            pretend_cluster(asker_of_rank, place.rank, place.world_size),
            launches_skipped(running.engine),
        ):
            yield
    except WouldAssert as fault:
        run.stopped_by = fault
    except (Exception, SystemExit) as error:
        run.stopped_by = error
        run.stop = describe_stop(error)
    if run.stop and running.engine.has_spared:
        raise ValuesNeeded
    run.skipped_dropout = running.stage.skipped_dropout
    run.used_filler = running.engine.used_filler
    run.tape.finish()


@contextlib.contextmanager
def at_call(
    running: Running,
    shadow: Shadow,
    call: CallRecord,
    decoder: Decoder,
    blobs: dict[str, Blob],
    edits: tuple[Edit, ...] = (),
    job_error: str | None = None,
) -> Iterator[Callable[..., Any]]:
    """Put the model into its state at a call, and yield what was called. Afterwards it is as it was.

    ``blobs`` has the call's random states. What ``decoder`` has decoded is placed as it was in the job.
    """
    run, engine, _ = running
    with prepared(shadow).serving(engine, call, job_error) as skipper:
        apply_state(shadow, call, decoder)
        edit_model(shadow, edits)
        engine.placement.put(
            (t for t in shadow.constants if id(t) not in shadow.on_host), on_device=True
        )
        for tensor, on_device in decoder.placed:
            engine.placement.put([tensor], on_device or not call.placed)
        with surroundings(shadow, call, blobs), _watch_outputs(shadow, engine, run):
            generators = host_random_state()
            try:
                yield (
                    shadow.modules[call.target]
                    if call.function is None
                    else shadow.steps[call.function]
                )
            finally:
                run.drew_on_host |= generators != host_random_state()
                run.repeated_layers += skipper.skipped


def sparing_first(
    shadows: list[Shadow], guesses: Guesses, run_once: Callable[[Guesses, bool], P]
) -> P:
    """Run a pass that may spare large masks, and another that does not if it raises ValuesNeeded."""
    models = list(map(prepared, shadows))
    if models and all(model.may_spare for model in models):
        with contextlib.suppress(ValuesNeeded):
            return run_once(guesses, True)
        for model in models:
            model.may_spare = False
        guesses = Guesses(guesses.forced, guesses.lean, guesses.seed)
    return run_once(guesses, False)


def run_call(shadow: Shadow, task: Task, guesses: Guesses, zeroes_empty: bool = False) -> Pass:
    def run_once(guesses: Guesses, may_spare: bool) -> Pass:
        return _run_once(shadow, task, guesses, zeroes_empty, may_spare)

    return sparing_first([] if task.checkpoint else [shadow], guesses, run_once)


def _run_once(
    shadow: Shadow, task: Task, guesses: Guesses, zeroes_empty: bool, may_spare: bool
) -> Pass:
    request, call = task.request, task.request.call
    tree, tensors = edit_inputs(call.inputs, task.inputs(), request.edits)
    run = Pass(Ledger(shadow.names, request.stop_at_fault), guesses, Tape(tensors))
    place = JobPlace(
        None if call.on_host else request.gpu or Gpu(), request.rank, request.world_size
    )
    running = prepare_pass(run, place, zeroes_empty)
    engine = running.engine
    engine.may_spare = may_spare
    if task.checkpoint:
        engine.load_weight = task.checkpoint.load_for
        run.tape.abandon()
    with shadow_pass(running, place):
        decoder = Decoder(tensors, shadow.find_class, modules=shadow.modules)
        inputs = list(decoder.decode(tree).items())
        arguments = (
            tuple(value for _, value in inputs[: call.positional]),
            dict(inputs[call.positional :]),
        )
        model = at_call(
            running, shadow, call, decoder, task.blobs, request.edits, request.job_error
        )
        if request.derive:
            run.history = History(engine, shadow.modules, request.derive.user_lines)
        observed = run.history.observing(dict(inputs)) if run.history else contextlib.nullcontext()
        with model as target, observed, engine, running.stage:
            for args, kwargs in shares_of(arguments, call.split, engine.placement):
                outputs = tensors_in(target(*args, **kwargs))
                run.output_shapes = [tuple(tensor.shape) for tensor in outputs[:8]]
        if run.history:
            run.history.outputs = outputs
    if guesses or run.stop or run.drew_on_host or any(leaf.is_numpy for leaf in leaves(tree)):
        run.tape.reusable = False
    return run


@contextlib.contextmanager
def _watch_outputs(shadow: Shadow, engine: Engine, run: Pass) -> Iterator[None]:
    """With real weights, note the first module whose output is not finite."""

    def look(module: torch.nn.Module, _inputs: object, output: object) -> None:
        with torchapi.unobserved():
            real = (
                t
                for t in tensors_in(output)
                if t.is_floating_point() and engine.contents(t) is None
            )
            if run.first_non_finite is None and not all(tensor.isfinite().all() for tensor in real):
                run.first_non_finite = shadow.names[id(module)]

    with contextlib.ExitStack() as stack:
        if engine.load_weight:
            for module in shadow.modules.values():
                stack.callback(module.register_forward_hook(look).remove)
        yield
