"""Stand in for the launch of a kernel: Triton's, flash attention's, or an extension's that is not here."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ...frameworks.callsite import user_frame
from ...frameworks.flash_attention import kernels_replaced
from ..engine.dispatch import Engine
from ..engine.shapes import tensors_in
from ..engine.unknown import unknown
from .custom_ops import CustomOp


@contextlib.contextmanager
def launches_skipped(engine: Engine) -> Iterator[None]:
    def launcher(kernel: Any, grid: object) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            """It may have written to any of its tensors, but is trusted to leave the batch's own alone."""
            name = getattr(getattr(kernel, "fn", kernel), "__name__", "a Triton kernel")
            names = itertools.chain(getattr(kernel, "arg_names", ()), map(str, itertools.count()))
            engine.step_over(name, dict(zip(names, args), **kwargs))
            for tensor in tensors_in((args, kwargs)):
                if tensor.is_floating_point() or not engine.tape.is_live(tensor):
                    engine.forget_values(tensor)

        return launch

    def attention(query: Tensor, value: Tensor, arguments: dict[str, Any]) -> Tensor:
        engine.note_kernel_call("flash attention", arguments)
        engine.ledger.stepped_over(None, may_assert=False)
        return unknown([*query.shape[:-1], value.shape[-1]], query.dtype)

    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton.runtime.jit"):
            stack.enter_context(patch.object(triton.KernelInterface, "__getitem__", launcher))
        stack.enter_context(kernels_replaced(attention))
        namespace = type(torch.ops.aten)
        stack.enter_context(
            patch.object(namespace, "__getattr__", _or_a_stand_in(namespace.__getattr__))
        )
        yield


def _or_a_stand_in(look_up: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """For `torch.ops.library.op` in the user's code, where the job loaded that library and this process did not."""

    def look_up_or_stand_in(namespace: Any, name: str) -> Any:
        try:
            return look_up(namespace, name)
        except AttributeError:
            asker = sys._getframe(1)
            if (
                name.startswith("__")
                or user_frame(asker) is not asker
                or name not in asker.f_code.co_names
            ):
                raise
        return CustomOp(f"{namespace.name}::{name}")

    return look_up_or_stand_in
