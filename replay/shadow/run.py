"""One pass through a rebuilt model.

A preflight shares the setup (`prepare_pass`, `shadow_pass` and `at_call`), and `run_call` uses it
for a recorded call.
"""

from __future__ import annotations

import contextlib
import functools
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
from .device.cuda_calls import pretend_cuda
from .device.fake_cuda import FakeCudaMode
from .device.wrappers import pretend_cluster, shares_of
from .edits import Edit
from .engine.dispatch import Engine
from .engine.guesses import Guesses
from .engine.ledger import OpLedger, WouldAssert
from .engine.sparing import ValuesNeeded
from .engine.tape import Tape
from .kernel_fallback import CurrentPass, KernelFallback
from .kernels import launches_skipped
from .model.edits import edit_inputs, edit_model
from .model.inputs import Decoder, input_tensors
from .model.rebuild import RebuiltModel
from .model.state import (
    Baseline,
    apply_state,
    call_environment,
    host_random_state,
    share_idle_hooks,
)
from .protocol import Request, Stop
from .repeats.layers import Layer, Layers
from .repeats.skipper import Skipper
from .stops import describe_stop
from .trees import tensors_in


class PreparedModel:
    """The wrappers and the saved state around a rebuilt model.

    They are set up once, so that a pass costs little more for a model of a thousand modules.
    """

    def __init__(self, model: RebuiltModel) -> None:
        share_idle_hooks(model)
        self._layers = Layers(model)
        self._fallback = KernelFallback(model)
        self._skipper: Skipper | None = None
        for layer in self._layers.repeated:
            vars(layer.module)["forward"] = self._skippable(layer, layer.module.forward)
        self.baseline = Baseline(model)
        self.may_spare = True  # until a pass has needed what it spared

    def _skippable(self, layer: Layer, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._skipper is None:
                return forward(*args, **kwargs)
            return self._skipper.run(layer, forward, args, kwargs)

        return run

    @contextlib.contextmanager
    def serving(self, engine: Engine, call: CallRecord, job_error: str | None) -> Iterator[Skipper]:
        """Turn the wrappers on for one call. Afterwards the model is as it was."""
        skipper = Skipper(self._layers, engine)
        if not engine.load_weight:  # with real weights, no two layers are alike
            self._skipper = skipper
        self._fallback.current = CurrentPass(engine, call.target, job_error)
        try:
            with self.baseline.restored(call.training):
                yield skipper
        finally:
            self._skipper = None
            self._fallback.current = None


def prepared(model: RebuiltModel) -> PreparedModel:
    """Return what is set up around ``model``. The first pass sets it up."""
    if not isinstance(model.prepared, PreparedModel):
        model.prepared = PreparedModel(model)
    return model.prepared


@dataclass
class Task:
    """A request, with what it refers to loaded."""

    request: Request
    blobs: dict[str, Blob]
    checkpoint: Checkpoint | None = None

    def inputs(self) -> dict[str, Tensor]:
        return input_tensors(self.request.call.inputs, self.blobs)


@dataclass(eq=False)
class ReplayPass:
    """What one pass met and decided, under one way of guessing."""

    ledger: OpLedger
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


P = TypeVar("P", bound=ReplayPass)


class JobPlace(NamedTuple):
    """Where the job runs. Without a GPU, it runs on the host."""

    gpu: Gpu | None
    rank: int = 0
    world_size: int = 1
    is_only_rank: bool = False  # no other rank's batches will meet this pass's tape


class Running(NamedTuple):
    """A pass that is under way. An op is part of it only while both modes are entered."""

    run: ReplayPass
    engine: Engine
    cuda_mode: FakeCudaMode


def prepare_pass(run: ReplayPass, place: JobPlace, zeroes_empty: bool) -> Running:
    """Make a pass's modes. With ``zeroes_empty``, `torch.empty` holds zeros, and no filler."""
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
    run.skipped_dropout = running.cuda_mode.skipped_dropout
    run.used_filler = running.engine.used_filler
    run.tape.finish()


@contextlib.contextmanager
def at_call(
    running: Running,
    model: RebuiltModel,
    call: CallRecord,
    decoder: Decoder,
    blobs: dict[str, Blob],
    edits: tuple[Edit, ...] = (),
    job_error: str | None = None,
) -> Iterator[Callable[..., Any]]:
    """Put the model into its state at a call, yield what was called, and then restore the model.

    ``blobs`` has the call's random states. What ``decoder`` has decoded is placed as it was in the
    job.
    """
    run, engine, _ = running
    with prepared(model).serving(engine, call, job_error) as skipper:
        apply_state(model, call, decoder)
        edit_model(model, edits)
        gpu_constants = (tensor for tensor in model.constants if id(tensor) not in model.on_host)
        engine.placement.put(gpu_constants, on_device=True)
        for tensor, on_device in decoder.placed:
            engine.placement.put([tensor], on_device or not call.placed)
        with call_environment(model, call, blobs), _non_finite_outputs_noted(model, engine, run):
            generators = host_random_state()
            try:
                if call.function is None:
                    yield model.modules[call.target]
                else:
                    yield model.steps[call.function]
            finally:
                run.drew_on_host |= generators != host_random_state()
                run.repeated_layers += skipper.skipped


def sparing_first(
    models: list[RebuiltModel], guesses: Guesses, run_once: Callable[[Guesses, bool], P]
) -> P:
    """Run a pass that may spare large masks. If it needs their values, run one that does not."""
    setups = list(map(prepared, models))
    if setups and all(setup.may_spare for setup in setups):
        with contextlib.suppress(ValuesNeeded):
            return run_once(guesses, True)
        for setup in setups:
            setup.may_spare = False
        guesses = guesses.anew()
    return run_once(guesses, False)


def run_call(
    model: RebuiltModel, task: Task, guesses: Guesses, zeroes_empty: bool = False
) -> ReplayPass:
    """Return one pass of a recorded call."""
    run_once = functools.partial(_run_once, model, task, zeroes_empty)
    return sparing_first([] if task.checkpoint else [model], guesses, run_once)


def _run_once(
    model: RebuiltModel, task: Task, zeroes_empty: bool, guesses: Guesses, may_spare: bool
) -> ReplayPass:
    request = task.request
    call = request.call
    tree, tensors = edit_inputs(call.inputs, task.inputs(), request.edits)
    run = ReplayPass(OpLedger(model.names, request.stop_at_fault), guesses, Tape(tensors))
    gpu = None if call.on_host else request.gpu or Gpu()
    place = JobPlace(gpu, request.rank, request.world_size)
    running = prepare_pass(run, place, zeroes_empty)
    engine = running.engine
    engine.may_spare = may_spare
    if task.checkpoint:
        engine.load_weight = task.checkpoint.load_for
        run.tape.abandon()
    with shadow_pass(running, place):
        decoder = Decoder(tensors, model.find_class, modules=model.modules)
        inputs = list(decoder.decode(tree).items())
        positional = tuple(value for _, value in inputs[: call.positional])
        arguments = positional, dict(inputs[call.positional :])
        called = at_call(
            running, model, call, decoder, task.blobs, request.edits, request.job_error
        )
        observed: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if request.derive:
            run.history = History(engine, model.modules, request.derive.user_lines)
            observed = run.history.observing(dict(inputs))
        with called as target, observed, engine, running.cuda_mode:
            for args, kwargs in shares_of(arguments, call.split, engine.placement):
                outputs = tensors_in(target(*args, **kwargs))
                run.output_shapes = [tuple(tensor.shape) for tensor in outputs[:8]]
        if run.history:
            run.history.outputs = outputs
    has_arrays = any(leaf.is_numpy for leaf in leaves(tree))  # no op shows what is done to those
    if any((guesses, run.stop, run.drew_on_host, has_arrays)):
        run.tape.reusable = False
    return run


@contextlib.contextmanager
def _non_finite_outputs_noted(
    model: RebuiltModel, engine: Engine, run: ReplayPass
) -> Iterator[None]:
    """With real weights, note the first module whose output is not finite."""

    def look(module: torch.nn.Module, _inputs: object, output: object) -> None:
        with torchapi.unobserved():
            real = (t for t in tensors_in(output) if t.is_floating_point() and engine.is_exact(t))
            if run.first_non_finite is None and not all(tensor.isfinite().all() for tensor in real):
                run.first_non_finite = model.names[id(module)]

    with contextlib.ExitStack() as stack:
        if engine.load_weight:
            for module in model.modules.values():
                stack.callback(module.register_forward_hook(look).remove)
        yield
