"""Give stored tensors the form that the model has them in, still without reading them."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import Module

from ...frameworks.checkpoints import float8
from ...frameworks.checkpoints.conversions import Conversion, never_saved, plan_loading
from .stored import StoredTensor, Tensors


def dequantised(tensors: Tensors) -> Tensors:
    """``tensors``, with each float8 weight that has scales multiplied by them."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if "float8" in str(weight.dtype) and (scales := float8.scale_name(name, tensors)):
            result[name] = StoredTensor(
                weight.shape, torch.float32, functools.partial(_scaled, weight, tensors[scales])
            )
    return result


def _scaled(weight: StoredTensor, scales: StoredTensor) -> Tensor:
    return float8.scaled(weight.read(), scales.read())


def as_transformers_loads(tensors: Tensors, model: Module, wanted: Collection[str]) -> Tensors:
    """The tensors that `from_pretrained` would put into ``model``, by their names there."""
    try:
        plan = plan_loading(model, wanted, tensors)
    except (
        Exception
    ):  # these functions are private to transformers; names that need no converting still load
        return {}
    result = {target: tensors[source] for target, source in plan.renamed.items()}
    for conversion in plan.conversions:
        try:
            outlines = conversion.run(lambda name: _outline(tensors[name]))
        except (
            Exception
        ):  # the sources are incomplete, or of another size: the report then lists it as lacking
            continue
        for name, outline in outlines.items():
            read = functools.partial(_converted, conversion, tensors, name)
            result[name] = StoredTensor(tuple(outline.shape), outline.dtype, read)
    if result:
        for name, create in never_saved(model).items():
            table = create()
            result.setdefault(name, StoredTensor(tuple(table.shape), table.dtype, table.clone))
    return result


def _outline(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _converted(conversion: Conversion, tensors: Tensors, name: str) -> Tensor:
    return conversion.run(lambda source: tensors[source].read())[name].contiguous()
