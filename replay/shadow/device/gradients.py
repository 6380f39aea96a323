"""Answer `requires_grad` as the job would, without building a graph.

Libraries choose their index code by it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..engine.ledger import OpLedger
from ..engine.unknown import unknown
from ..trees import tensors_in

_MARK = "needs_grad"
_REQUIRES_GRAD: Any = Tensor.requires_grad
_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
# Their results need no gradient, whatever their operands need.
_CUT_OFF = {
    Tensor.detach,
    torch.detach,
    _DATA.__get__,
    torch.zeros_like,
    torch.ones_like,
    torch.empty_like,
    torch.full_like,
    torch.rand_like,
    torch.randn_like,
    Tensor.new_zeros,
    Tensor.new_ones,
    Tensor.new_empty,
    Tensor.new_full,
    Tensor.new_tensor,
}
_TAKE_ONLY_A_DTYPE = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as)
GETTER = _REQUIRES_GRAD.__get__


def needs_grad(tensor: Tensor) -> bool:
    return _MARK in vars(tensor)


def set_needs_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    if requires_grad:
        vars(tensor)[_MARK] = True
    else:
        vars(tensor).pop(_MARK, None)
    return tensor


def pass_on(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Mark what ``function`` made from tensors that need a gradient."""
    outputs = tensors_in(args[0] if function is Tensor.__setitem__ else result)
    if not outputs or function in _CUT_OFF or not torch.is_grad_enabled():
        return
    sources = args[:1] if function in _TAKE_ONLY_A_DTYPE else (args, kwargs)
    if any(map(needs_grad, tensors_in(sources))):
        for output in outputs:
            if output.is_floating_point():
                set_needs_grad(output)


class BackwardPasses:
    """Stands in for a backward pass inside a call, as a gradient penalty runs one.

    Its gradients are unknown. It checks only the indices that its forward pass has checked.
    """

    def __init__(self, ledger: OpLedger) -> None:
        self._ledger = ledger
        self._has_run = False

    def stand_ins(self) -> dict[Any, Callable[..., Any]]:
        return {
            Tensor.backward: self._backward,
            torch.autograd.backward: self._backward,
            torch.autograd.grad: self._gradients,
            _GRAD.__get__: self._gradient,
        }

    def _backward(self, *args: Any, **kwargs: Any) -> None:
        self._has_run = True
        self._ledger.note_hidden_ops()

    def _gradients(self, outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor, ...]:
        self._backward()
        batch: tuple[int, ...] = ()
        if options.get("is_grads_batched"):
            batch = tensors_in(options["grad_outputs"])[0].shape[:1]
        return tuple(unknown([*batch, *each.shape], each.dtype) for each in tensors_in(inputs))

    def _gradient(self, tensor: Tensor) -> Tensor | None:
        if tensor.grad is None and self._has_run and needs_grad(tensor):
            return unknown(tensor.shape, tensor.dtype)
        return tensor.grad


def _idle_hook(tensor: Tensor, hook: Callable[..., Any]) -> torch.utils.hooks.RemovableHandle:
    return torch.utils.hooks.RemovableHandle(collections.OrderedDict())


# No backward pass follows, so no hook would run.
STAND_INS: dict[Any, Callable[..., Any]] = {
    Tensor.requires_grad_: set_needs_grad,
    _REQUIRES_GRAD.__set__: set_needs_grad,
    Tensor.retain_grad: lambda tensor: None,
    Tensor.register_hook: _idle_hook,
    getattr(Tensor, "register_post_accumulate_grad_hook", None): _idle_hook,
}
