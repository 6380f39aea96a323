"""Step over a module that cannot run here, such as a quantised layer or a fused norm.

What such a module computes from its weights is unknown anyway, so only its output's shape is needed.
That comes from the outline which the job recorded of its first call, or else from the sizes that the
module states. A module that runs index code, or gets indices, leaves a gap.
"""

from __future__ import annotations

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..frameworks.callsite import is_replay_frame
from ..frameworks.libraries import (
    KERNEL_LIBRARIES,
    LIBRARIES,
    REPLAYABLE_MODULES,
    is_installed,
    package_of,
)
from ..store.records import Outline
from .device.gradients import pass_on
from .engine.dispatch import Engine, has_indices
from .engine.shapes import Unreplayable
from .engine.unknown import unknown
from .model.inputs import Decoder
from .model.rebuild import Shadow
from .stops import branch_that_raised, describe_stop, headline

_ABOUT_THE_MACHINE = re.compile(
    r"cuda|gpu|cpu|device|kernel|triton|install|compil|extension", re.IGNORECASE
)


class KernelFallback:
    """Wraps the forward of each module that may hold a kernel, and answers for it where it fails."""

    def __init__(self, shadow: Shadow) -> None:
        self._outlines = shadow.outlines
        self._pass: tuple[Engine, str, str | None] | None = None
        for name, module in shadow.modules.items():
            is_foreign = not type(module).__module__.startswith(
                REPLAYABLE_MODULES
            ) or "forward" in vars(module)
            if is_foreign and hasattr(module, "forward"):
                vars(module)["forward"] = self._around(module.forward, module, name)

    @contextlib.contextmanager
    def serving(self, engine: Engine, target: str, job_error: str | None) -> Iterator[None]:
        self._pass = engine, target, job_error
        try:
            yield
        finally:
            self._pass = None

    def _around(self, forward: Callable[..., Any], module: Module, name: str) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            except Exception as error:
                if self._pass is None:
                    raise
                engine, target, job_error = self._pass
                call = _FailedCall(module, name, self._outlines.get(name), engine, job_error)
                output = None if name == target else call.output((*args, *kwargs.values()), error)
                if output is None:
                    raise
                return output

        return run


class _FailedCall:
    """One call of a module, which raised."""

    def __init__(
        self,
        module: Module,
        name: str,
        outline: Outline | None,
        engine: Engine,
        job_error: str | None,
    ) -> None:
        self._module = module
        self._name = name
        self._outline = outline
        self._engine = engine
        self._job_error = job_error

    def output(self, arguments: tuple[Any, ...], error: Exception) -> Any:
        """The module's output, or None where ``error`` must stand."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        output = (
            self._output_for(tensors, error)
            if tensors and self._is_the_replays_fault(error)
            else None
        )
        pass_on(None, tensors, {}, output)
        return output

    def _is_the_replays_fault(self, error: Exception) -> bool:
        """Whether ``error`` comes from running here, and is not one that the job would raise too."""
        if self._job_error and self._job_error.startswith(headline(error)):
            return False
        stop = describe_stop(error)
        guesses = self._engine.guesses
        if stop.gap.kind == "internal" or branch_that_raised(error, False, guesses.latest):
            return False
        if stop.raised:
            return _came_from_a_foreign_library(error) and _misses_a_kernel(error)
        if guesses.lean and guesses:  # extreme guesses contradict each other, and so make ops raise
            return isinstance(error, Unreplayable) or _misses_a_kernel(error)
        return True

    def _output_for(self, tensors: list[Tensor], error: Exception) -> Any:
        state = vars(self._module)
        first = tensors[0]
        is_kernel = isinstance(error, Unreplayable) or _came_from_a_foreign_library(error)
        if (
            is_kernel
            and not first.is_floating_point()
            and {"num_embeddings", "embedding_dim"} <= state.keys()
        ):
            return F.embedding(
                first, unknown([state["num_embeddings"], state["embedding_dim"]], "float32")
            )
        output = None
        if self._outline:
            output = _like_outline(self._outline, [list(tensor.shape) for tensor in tensors])
        if output is None and is_kernel and first.is_floating_point():
            output = _by_structure(self._module, first)
        if output is None:
            return None
        # A quantised layer looks its own codes up. Other index code, or a kernel that gets indices, may assert.
        ran_index_code = (
            bool(self._outline and self._outline.indexes) and "out_features" not in state
        )
        holds_the_model = next(self._module.children(), None) is not None and has_indices(tensors)
        if holds_the_model or (ran_index_code and not is_kernel):
            return None
        self._engine.step_over(
            self._name, {str(n): tensor for n, tensor in enumerate(tensors)}, ran_index_code
        )
        return output


def _misses_a_kernel(error: BaseException) -> bool:
    """Whether an error is about this machine, as opposed to the model's input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(package_of(frame.f_globals.get("__name__")) in KERNEL_LIBRARIES for frame in frames):
        return True
    if isinstance(error, (ImportError, NotImplementedError)) or _ABOUT_THE_MACHINE.search(
        str(error)
    ):
        return True
    return (
        isinstance(error, AssertionError) and not error.args
    )  # a bare assert, which may be either


def _came_from_a_foreign_library(error: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if is_replay_frame(frame) or package_of(module) in LIBRARIES:
            continue
        if package_of(module) in KERNEL_LIBRARIES or is_installed(frame.f_code.co_filename, module):
            return True
    return False


def _by_structure(module: Module, x: Tensor) -> Tensor | None:
    """Without an outline: a linear layer states its sizes, and a norm has one weight for each feature."""
    state = vars(module)
    if not x.dim() or next(module.children(), None) is not None:
        return None
    if state.get("in_features") == x.shape[-1] and isinstance(state.get("out_features"), int):
        return unknown([*x.shape[:-1], state["out_features"]], x.dtype)
    shapes = {tuple(parameter.shape) for parameter in module.parameters()}
    return unknown(x.shape, x.dtype) if shapes == {(x.shape[-1],)} else None


def _like_outline(outline: Outline, shapes: list[list[int]]) -> Any:
    """The recorded output, resized to these inputs. None where it is not plain how."""
    if list(map(len, shapes)) != list(map(len, outline.inputs)):
        return None
    resized = []

    def make(shape: list[int], dtype: str) -> Tensor:
        resized.append(_resized(shape, outline.inputs, shapes))
        return unknown(resized[-1] or [], dtype)

    output = Decoder({}, shape_only=make).decode(outline.output)
    return output if resized and None not in resized else None


def _resized(
    shape: list[int], before: Sequence[list[int]], now: Sequence[list[int]]
) -> list[int] | None:
    if before == now or not shape:
        return shape
    for old, new in zip(before, now):
        if shape == old:
            return new
        if old and shape[:-1] == old[:-1] and old[-1] == new[-1]:
            return [*new[:-1], shape[-1]]
    only_the_batch_changed = all(old[1:] == new[1:] for old, new in zip(before, now))
    return (
        [now[0][0], *shape[1:]] if only_the_batch_changed and shape[:1] == before[0][:1] else None
    )
