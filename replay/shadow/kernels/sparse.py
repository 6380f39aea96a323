"""Stand in for functions of a sparse tensor with unknown values, which to torch looks dense."""

from __future__ import annotations

from typing import Any

from ... import torchapi
from ..engine.dispatch import Engine, has_indices
from ..engine.shapes import tensors_in
from ..engine.unknown import Unknown


def run_on_sparse(engine: Engine, function: Any, args: Any, kwargs: Any) -> tuple[Any] | None:
    """The result in a tuple, or None if ``function`` is to run op by op like any other."""
    tensors = tensors_in((args, kwargs))
    sparse = [tensor for tensor in tensors if isinstance(tensor, Unknown) and tensor.sparse]
    name = getattr(function, "__name__", "")
    writes = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
    if not sparse or writes or "out" in kwargs or has_indices(tensors):
        return None  # so that writes are followed and indices judged
    with torchapi.unobserved():
        answer = engine.run_on_stand_ins(function, args, kwargs, is_torchs=True)
        if answer is None:
            return None
        result = engine.unknowns_of(answer)
        if name in ("indices", "_indices"):
            result.contents.range = (0, max(sparse[0].shape) - 1)
    engine.ledger.stepped_over(None, may_assert=False)
    return (result,)
