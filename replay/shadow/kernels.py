"""Stand-ins for kernels that cannot run here, so that the index code around them still does.

Each gives unknown results of the right shape, and tells the ledger what it may have hidden.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import torchapi
from ..frameworks.callsite import user_frame
from ..frameworks.flash_attention import kernels_replaced
from .engine.dispatch import Engine, has_indices
from .engine.sparing import refuse_spared
from .engine.unknown import Unknown, unknown
from .errors import Unreplayable, passes_to_torch
from .stops import describe_stop
from .trees import map_leaves, tensors_in


def run_on_sparse(engine: Engine, function: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """Stand in for a function of an unknown sparse tensor, which to torch looks dense.

    Return the result in a tuple, or None if ``function`` is to run op by op like any other.
    """
    tensors = tensors_in((args, kwargs))
    sparse = [tensor for tensor in tensors if isinstance(tensor, Unknown) and tensor.sparse]
    name = getattr(function, "__name__", "")
    writes = name.startswith(("__i", "__set")) or torchapi.is_in_place(name)
    if not sparse:
        return None
    if writes or "out" in kwargs or has_indices(tensors):
        return None  # so that writes are followed and indices judged
    with torchapi.unobserved():
        shapes = engine.run_on_stand_ins(function, args, kwargs, is_torchs=True)
        if shapes is None:
            return None
        result = engine.unknowns_of(shapes)
        if name in ("indices", "_indices"):
            result.contents.range = (0, max(sparse[0].shape) - 1)
    engine.ledger.note_hidden_ops()
    return (result,)


def _cond(engine: Engine, condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return if_true(*operands) if condition else if_false(*operands)


def _while_loop(engine: Engine, goes_on: Any, body: Any, carried: Any, constants: Any) -> Any:
    while goes_on(*carried, *constants):
        carried = body(*carried, *constants)
    return tuple(carried)


def _flex_attention(
    engine: Engine,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any],
    block_mask: tuple[Any, ...],
    *options: Any,
) -> tuple[Tensor, ...]:
    """Run the user's two functions, since the kernel asserts only where they index a tensor."""
    batch, heads, rows, _ = query.shape
    positions = [_position_below(size) for size in (batch, heads, rows, key.shape[2])]
    mask_mod = block_mask[-1]
    before = len(engine.ledger.sequence)
    score_mod(unknown([1], torch.float32), *positions)
    mask_mod(*positions)
    del engine.ledger.sequence[before:]  # the job fused these ops, and has no record of them
    engine.ledger.note_hidden_ops()
    output = unknown([batch, heads, rows, value.shape[-1]], query.dtype)
    has_maxima = hasattr(sys.modules["torch.nn.attention.flex_attention"], "AuxRequest")
    statistics = 2 if has_maxima else 1
    return output, *(unknown([batch, heads, rows], torch.float32) for _ in range(statistics))


def _position_below(size: int) -> Tensor:
    """Any position. The kernel skips masked blocks, so none is sure to be reached."""
    position = unknown([1], torch.int64)
    position.contents.range = (0, max(size - 1, 0))
    return position


# Stand-ins for the ops that take functions, by name.
HIGHER_ORDER: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "flex_attention": _flex_attention,
}


@passes_to_torch
def attention(
    engine: Engine, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Stand in for `scaled_dot_product_attention`: its real result if all is known, or its shape.

    It holds no assert, and its CPU kernel would convert the whole mask in every layer.
    """
    operands = (query, key, value)
    if not any(isinstance(t, Unknown) and not t.contents.spared for t in operands):
        refuse_spared(operands)
    drops = bool(kwargs.get("dropout_p") or args[1:2] > (0,))
    with torchapi.unobserved():
        is_exact = all(map(engine.is_exact, operands))
    runs_as_in_the_job = engine.on_host or (torch.backends.cuda.math_sdp_enabled() and not drops)
    if is_exact and runs_as_in_the_job:
        return F.scaled_dot_product_attention(*operands, *args, **kwargs)
    if engine.on_host and drops:
        engine.generator_in_step = False
    shape = _attention_shape(query, key, value, kwargs.get("enable_gqa", False))
    return unknown(shape, query.dtype)


def _attention_shape(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> list[int]:
    """The batch dimensions broadcast. With ``shares_heads``, the heads are the query's."""
    kept = 3 if shares_heads else 2
    batch = query.shape[:-kept]
    if not batch == key.shape[:-kept] == value.shape[:-kept]:
        batch = torch.broadcast_shapes(batch, key.shape[:-kept], value.shape[:-kept])
    return [*batch, *query.shape[-kept:-1], value.shape[-1]]


@contextlib.contextmanager
def launches_skipped(engine: Engine) -> Iterator[None]:
    """In this block, stand in for Triton's kernels, flash attention, and missing extensions."""

    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            """Forget what it may have written. It is trusted to leave the batch's ids alone."""
            name = getattr(getattr(kernel, "fn", kernel), "__name__", "a Triton kernel")
            names = itertools.chain(getattr(kernel, "arg_names", ()), map(str, itertools.count()))
            engine.step_over(name, dict(zip(names, args), **kwargs))
            for tensor in tensors_in((args, kwargs)):
                if tensor.is_floating_point() or not engine.tape.is_live(tensor):
                    engine.forget_values(tensor)

        return launch

    def flash_attention(query: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        engine.note_kernel_call("flash attention", arguments)
        engine.ledger.note_hidden_ops()
        return unknown([*query.shape[:-1], value.shape[-1]], query.dtype)

    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(patch.object(triton.KernelInterface, "__getitem__", launcher))
        stack.enter_context(kernels_replaced(flash_attention))
        namespace = type(torch.ops.aten)
        look_up = _or_a_stand_in(namespace.__getattr__)
        stack.enter_context(patch.object(namespace, "__getattr__", look_up))
        yield


def _or_a_stand_in(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """Wrap the lookup of `torch.ops.library.op`, for a library that only the job had loaded."""

    def look_up_or_stand_in(namespace: Any, name: str) -> Any:
        try:
            return look_up(namespace, name)
        except AttributeError:
            asker = sys._getframe(1)
            is_in_users_code = user_frame(asker) is asker and name in asker.f_code.co_names
            if name.startswith("__") or not is_in_users_code:
                raise
        return CustomOp(f"{namespace.name}::{name}")

    return look_up_or_stand_in


@dataclass(eq=False)
class CustomOp:
    """An op that the job's own code registered, as far as the capture holds it.

    It is not registered again: a preflight replays inside the job, whose op must stay as it is. A
    call reaches the replay's function mode.
    """

    name: str
    body: Callable[..., Any] | None = None
    fake: Callable[..., Any] | None = None  # it gives the result's shapes
    written: tuple[str, ...] = ()  # the arguments that it writes to

    @passes_to_torch
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return handle_torch_function(self, (), *args, **kwargs)

    @property
    def default(self) -> CustomOp:
        return self

    @passes_to_torch
    def run(self, engine: Engine, args: Any, kwargs: dict[str, Any]) -> Any:
        """Replay its body like the rest of the model. Where that cannot run, step over it."""
        arguments = self._by_name(args, kwargs)
        engine.note_kernel_call(self.name, arguments)
        failure: Exception = Unreplayable(f"it calls {self.name}, whose kernel is not here")
        if self.body:
            try:
                return self.body(*args, **kwargs)
            except Exception as error:
                if describe_stop(error).raised:
                    raise
                failure = error
        if self.fake is None:
            raise failure
        engine.step_over(self.name, arguments)
        for tensor in tensors_in([arguments.get(name) for name in self.written]):
            engine.forget_values(tensor)
        fakes = self.fake(*args, **kwargs)
        return map_leaves(lambda fake: unknown(fake.shape, fake.dtype), fakes, Tensor)

    def _by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        function = self.body or self.fake
        names = list(inspect.signature(function).parameters) if function else []
        names += map(str, range(len(args)))
        return dict(zip(names, args), **kwargs)
