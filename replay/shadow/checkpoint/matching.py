"""Work out which stored tensor is which of the model's.

A state dict may sit under any keys in its file, and may be of a part of the model, so both sides
are searched by name and shape. Each way in which they fit is a `Fit`.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from ...frameworks.checkpoints.conversions import (
    Conversion,
    is_pretrained_model,
    never_saved,
    plan_loading,
    scale_name,
    scaled,
)
from ...frameworks.checkpoints.names import adapter_tensor, plain_name
from ...store.records import ModelRecord, TensorRow
from .stored import StateDict, StoredTensor, Tensors

# How deep a module may lie and still have been saved alone. For transformers' there is no limit.
_PART_DEPTH = 3


@dataclass
class Fit:
    """One way in which a state dict fits the model. Tensors go by their first name in the model."""

    state: StateDict
    prefix: str  # of the stored names
    is_adapter: bool = False
    tensors: Tensors = field(default_factory=dict)
    misshapen: Tensors = field(default_factory=dict)  # of another shape or kind of number


@dataclass(eq=False)
class _Part:
    """A module, and the names under which its state dict would hold its tensors."""

    name: str
    rows: dict[str, TensorRow]
    is_adapter: bool = False


class Matcher:
    """The names under which a model, its parts and its adapters may have been saved."""

    def __init__(self, model: ModelRecord, modules: Mapping[str, Module]) -> None:
        self._classes = model.classes
        self._rows = {
            name: row for row in model.tensors if row.role != "constant" for name in row.names
        }
        self._has_float8 = any("float8" in row.dtype for row in model.tensors)
        self._adapter_tensors = {
            name: found for name in self._rows if (found := adapter_tensor(name, model.classes))
        }
        self._pretrained = _outermost_pretrained(modules)
        self._parts = {name: self._part(name) for name in self._part_names()}
        self._parts_with: dict[str, list[_Part]] = defaultdict(list)
        for part in (*self._parts.values(), *self._adapter_parts()):
            for name in part.rows:
                self._parts_with[name].append(part)

    def fits(self, state: StateDict) -> list[Fit]:
        """Every way in which the state dict fits, with the library's own way first."""
        tensors = state.tensors if self._has_float8 else _dequantised(state.tensors)
        return [*self._fits_by_library(state, tensors), *self._fits_by_name(state, tensors)]

    def _part_names(self) -> list[str]:
        """Return the modules that may have been saved alone.

        A lone layer is left out: a `weight` of the right shape is too little to go by.
        """
        parents = {name.rpartition(".")[0] for name in self._classes}
        shallow = [
            name for name in self._classes if name in parents and name.count(".") < _PART_DEPTH
        ]
        return list(dict.fromkeys(["", *self._pretrained, *shallow]))

    def _part(self, module: str) -> _Part:
        exact = _under(module, self._rows)
        return _Part(module, {plain_name(name): row for name, row in exact.items()} | exact)

    def _adapter_parts(self) -> Iterator[_Part]:
        saved: dict[str, dict[str, TensorRow]] = defaultdict(dict)
        for name, tensor in self._adapter_tensors.items():
            saved[tensor.adapter][tensor.saved_as] = self._rows[name]
        for rows in saved.values():
            for part in self._parts.values():
                if own := {plain_name(name): row for name, row in _under(part.name, rows).items()}:
                    yield _Part(part.name, part.rows | own, is_adapter=True)

    def _fits_by_library(self, state: StateDict, tensors: Tensors) -> Iterator[Fit]:
        for name, module in self._pretrained.items():
            rows = self._parts[name].rows
            fit = Fit(state, "")
            for target, tensor in _as_transformers_loads(tensors, module, rows).items():
                if target in rows:
                    _place(fit, rows[target], tensor)
            yield fit

    def _fits_by_name(self, state: StateDict, tensors: Tensors) -> Iterator[Fit]:
        fits: dict[tuple[str, _Part], Fit] = {}
        stored_under: Counter[str] = Counter()
        for key, tensor in tensors.items():
            for prefix, rest in _splits(key):
                stored_under[prefix] += 1
                plain = plain_name(rest)
                parts = self._parts_with.get(rest, []) + self._parts_with.get(plain, [])
                for part in dict.fromkeys(parts):
                    fit = fits.setdefault((prefix, part), Fit(state, prefix))
                    row = part.rows.get(rest) or part.rows[plain]
                    if rest in part.rows or row.names[0] not in fit.tensors:
                        _place(fit, row, tensor)
                    fit.is_adapter |= part.is_adapter and row.names[0] in self._adapter_tensors
        for (prefix, part), fit in fits.items():
            # A part's state dict holds little else. Otherwise another model merely has a few of the
            # same names.
            is_plausible = part.name == "" or 2 * len(fit.tensors) > stored_under[prefix]
            if is_plausible and part.is_adapter == fit.is_adapter:
                yield fit


def _place(fit: Fit, row: TensorRow, tensor: StoredTensor) -> None:
    """Add a stored tensor to a fit, as the model's tensor ``row`` or as a misshapen one.

    An integer tensor in a float's place is quantised, and a cast would not give its values.
    """
    same_kind = tensor.dtype.is_floating_point == ("float" in row.dtype)
    if tensor.shape == tuple(row.shape) and (same_kind or row.role != "parameter"):
        fit.tensors[row.names[0]] = tensor
    else:
        fit.misshapen[row.names[0]] = tensor


def _splits(key: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a stored name into a prefix and the rest."""
    yield "", key
    for at, character in enumerate(key):
        if character == ".":
            yield key[: at + 1], key[at + 1 :]


def _under(module: str, rows: dict[str, TensorRow]) -> dict[str, TensorRow]:
    prefix = f"{module}." if module else ""
    return {name.removeprefix(prefix): row for name, row in rows.items() if name.startswith(prefix)}


def _outermost_pretrained(modules: Mapping[str, Module]) -> dict[str, Module]:
    found: dict[str, Module] = {}
    for name, module in modules.items():
        is_inner = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
        if not is_inner and is_pretrained_model(module):
            found[name] = module
    return found


def _dequantised(tensors: Tensors) -> Tensors:
    """``tensors``, with each float8 weight that has scales multiplied by them."""
    result = dict(tensors)
    for name, weight in tensors.items():
        if "float8" in str(weight.dtype) and (scales := scale_name(name, tensors)):
            read = functools.partial(_scaled, weight, tensors[scales])
            result[name] = StoredTensor(weight.shape, torch.float32, read)
    return result


def _scaled(weight: StoredTensor, scales: StoredTensor) -> Tensor:
    return scaled(weight.read(), scales.read())


def _as_transformers_loads(tensors: Tensors, model: Module, wanted: Collection[str]) -> Tensors:
    """The tensors that `from_pretrained` would put into ``model``, by their names there."""
    try:
        plan = plan_loading(model, wanted, tensors)
    except Exception:  # it uses transformers' private functions. Plain names still load.
        return {}
    result = {target: tensors[source] for target, source in plan.renamed.items()}
    for conversion in plan.conversions:
        try:
            metas = conversion.run(lambda name: _on_meta(tensors[name]))
        except Exception:  # its sources are incomplete or misshapen, so it is reported as lacking
            continue
        for name, meta in metas.items():
            read = functools.partial(_converted, conversion, tensors, name)
            result[name] = StoredTensor(tuple(meta.shape), meta.dtype, read)
    if result:
        for name, create in never_saved(model).items():
            table = create()
            result.setdefault(name, StoredTensor(tuple(table.shape), table.dtype, table.clone))
    return result


def _on_meta(tensor: StoredTensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _converted(conversion: Conversion, tensors: Tensors, name: str) -> Tensor:
    return conversion.run(lambda source: tensors[source].read())[name].contiguous()
