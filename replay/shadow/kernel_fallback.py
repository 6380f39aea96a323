"""Step over a module that cannot run here, such as a quantised layer or a fused norm.

What such a module computes from its weights is unknown anyway, so only its output's shape is
needed. That comes from the outline which the job recorded of its first call, or else from the sizes
that the module states. A module that runs index code, or gets indices, leaves a gap.
"""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from .engine.unknown import unknown
from .errors import Unreplayable
from .model.inputs import Decoder
from .model.rebuild import RebuiltModel
from .stops import branch_that_raised, describe_stop, stop_message

_ABOUT_THE_MACHINE = re.compile(
    r"cuda|gpu|cpu|device|kernel|triton|install|compil|extension", re.IGNORECASE
)


class CurrentPass(NamedTuple):
    """What the wrappers must know of the pass that is under way."""

    engine: Engine
    target: str  # the module that was called, which is never stepped over
    job_error: str | None


class KernelFallback:
    """A wrapper on each forward that may hold a kernel, which answers for it where it fails."""

    def __init__(self, model: RebuiltModel) -> None:
        self._outlines = model.outlines
        self.current: CurrentPass | None = None
        for name, module in model.modules.items():
            is_stock = type(module).__module__.startswith(REPLAYABLE_MODULES)
            is_patched = "forward" in vars(module)
            if is_patched or (not is_stock and hasattr(module, "forward")):
                vars(module)["forward"] = self._around(module.forward, module, name)

    def _around(self, forward: Callable[..., Any], module: Module, name: str) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return forward(*args, **kwargs)
            except Exception as error:
                tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
                if self.current is None or name == self.current.target or not tensors:
                    raise
                if not _is_the_replays_fault(error, self.current):
                    raise
                output = self._step_over(self.current.engine, module, name, tensors, error)
                if output is None:
                    raise
                pass_on(None, tensors, {}, output)
                return output

        return run

    def _step_over(
        self, engine: Engine, module: Module, name: str, tensors: list[Tensor], error: Exception
    ) -> Any:
        """Return the output of a call that raised, or None where ``error`` must stand."""
        state = vars(module)
        first = tensors[0]
        is_kernel = isinstance(error, Unreplayable) or _came_from_a_foreign_library(error)
        is_table = {"num_embeddings", "embedding_dim"} <= state.keys()
        if is_kernel and is_table and not first.is_floating_point():
            table = unknown([state["num_embeddings"], state["embedding_dim"]], "float32")
            return F.embedding(first, table)
        outline = self._outlines.get(name)
        output = None
        if outline:
            output = _like_outline(outline, [list(tensor.shape) for tensor in tensors])
        if output is None and is_kernel and first.is_floating_point():
            output = _by_structure(module, first)
        if output is None:
            return None
        # A quantised layer looks its own codes up. Other index code, or a kernel that gets indices,
        # may assert.
        ran_index_code = bool(outline and outline.indexes) and "out_features" not in state
        holds_the_model = next(module.children(), None) is not None and has_indices(tensors)
        if holds_the_model or (ran_index_code and not is_kernel):
            return None
        engine.step_over(name, {str(n): tensor for n, tensor in enumerate(tensors)}, ran_index_code)
        return output


def _is_the_replays_fault(error: Exception, current: CurrentPass) -> bool:
    """Return whether ``error`` comes from running here, so that the job did not raise it."""
    if current.job_error and current.job_error.startswith(stop_message(error)):
        return False
    stop = describe_stop(error)
    guesses = current.engine.guesses
    if stop.gap.kind == "internal" or branch_that_raised(error, False, guesses.latest):
        return False
    if stop.raised:
        return _came_from_a_foreign_library(error) and _misses_a_kernel(error)
    if guesses.lean and guesses:  # extreme guesses contradict each other, and so make ops raise
        return isinstance(error, Unreplayable) or _misses_a_kernel(error)
    return True


def _misses_a_kernel(error: BaseException) -> bool:
    """Whether an error is about this machine, as opposed to the model's input."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(package_of(frame.f_globals.get("__name__")) in KERNEL_LIBRARIES for frame in frames):
        return True
    if isinstance(error, (ImportError, NotImplementedError)):
        return True
    is_bare_assert = isinstance(error, AssertionError) and not error.args  # it may be either
    return is_bare_assert or bool(_ABOUT_THE_MACHINE.search(str(error)))


def _came_from_a_foreign_library(error: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = str(frame.f_globals.get("__name__"))
        if is_replay_frame(frame) or package_of(module) in LIBRARIES:
            continue
        if package_of(module) in KERNEL_LIBRARIES or is_installed(frame.f_code.co_filename, module):
            return True
    return False


def _by_structure(module: Module, x: Tensor) -> Tensor | None:
    """Return the output of a linear layer or a norm, whose sizes show without an outline."""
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
    """Return an output's shape, once the inputs' shapes go from ``before`` to ``now``."""
    if before == now or not shape:
        return shape
    for old, new in zip(before, now):
        if shape == old:
            return new
        if old and shape[:-1] == old[:-1] and old[-1] == new[-1]:
            return [*new[:-1], shape[-1]]
    only_the_batch_changed = all(old[1:] == new[1:] for old, new in zip(before, now))
    if only_the_batch_changed and shape[:1] == before[0][:1]:
        return [now[0][0], *shape[1:]]
    return None
