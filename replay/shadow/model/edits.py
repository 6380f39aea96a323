"""Apply edits to a call's inputs and to a rebuilt model."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from ...jsonform import Json
from ...store.tree import Tree, TreePath, path_name, tensor_nodes
from ..edits import Configure, Edit, Grow, Resize, ValueEdit, is_within
from ..engine.unknown import Unknown, unknown, unknown_parameter
from .rebuild import RebuiltModel

_SIZE_NAMES = ("vocab_size", "num_labels", "num_classes", "n_classes", "type_vocab_size")


def edit_inputs(
    tree: Json, tensors: dict[str, Tensor], edits: tuple[Edit, ...]
) -> tuple[Json, dict[str, Tensor]]:
    """Return a call's tree and tensors as the edits leave them."""
    if not edits:
        return tree, tensors
    tree = copy.deepcopy(tree)
    tensors = dict(tensors)
    for edit in edits:
        if isinstance(edit, Resize):
            _resize(tree, tensors, edit)
        elif isinstance(edit, ValueEdit):
            tree = _with_values_edited(tree, (), tensors, edit)
    return tree, tensors


def _store(node: Json, path: TreePath, tensors: dict[str, Tensor], edited: Tensor) -> None:
    """Use a key of its own, since another argument may be the same tensor and stay as it is."""
    node["key"] = f"edited {path_name(path)}"
    tensors[node["key"]] = edited


def _resize(tree: Json, tensors: dict[str, Tensor], edit: Resize) -> None:
    for path, node in tensor_nodes(tree):
        for axis in edit.axes:
            if not is_within(path, axis.path) or axis.dim >= len(node["shape"]):
                continue
            old = node["shape"][axis.dim]
            new = min(max(old, edit.least), edit.most)
            if old in (0, new):
                continue
            node["shape"][axis.dim] = new
            if "key" in node:
                taken = torch.arange(edit.start, edit.start + new) % old
                _store(node, path, tensors, tensors[node["key"]].index_select(axis.dim, taken))


def _with_values_edited(
    node: Tree, path: TreePath, tensors: dict[str, Tensor], edit: ValueEdit
) -> Tree:
    is_named = any(is_within(path, pattern) for pattern in edit.paths)
    if not isinstance(node, dict):
        is_number = type(node) in (int, float)
        return type(node)(edit.apply(np.array(node)).item()) if is_named and is_number else node
    if is_named and "key" in node:
        given = tensors[node["key"]]
        wide = given.double() if given.is_floating_point() else given.long()
        _store(node, path, tensors, torch.as_tensor(edit.apply(wide.numpy())).to(given.dtype))
    if "items" in node:
        items = enumerate(node["items"])
        node["items"] = [_with_values_edited(item, (*path, n), tensors, edit) for n, item in items]
    for pair in (*node.get("pairs", ()), *node.get("state", ())):
        pair[1] = _with_values_edited(pair[1], (*path, pair[0]), tensors, edit)
    return node


def edit_model(model: RebuiltModel, edits: tuple[Edit, ...]) -> None:
    for edit in edits:
        if isinstance(edit, Grow):
            _grow(model, edit)
        elif isinstance(edit, Configure):
            for config in model.configs:
                setattr(config, edit.key, edit.value)


def _grow(model: RebuiltModel, edit: Grow) -> None:
    layers = [model.modules[name] for name in edit.layers if name in model.modules]
    weights = {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
    tied = [m for m in model.modules.values() if weights & set(map(id, m._parameters.values()))]
    for module in tied:
        _grow_tensors(module, edit, only_biases=False)
    if not edit.settings:
        return
    for name in edit.layers:  # a head's bias may sit on a module around it
        parts = name.split(".")
        for depth in range(len(parts)):
            outer = model.modules.get(".".join(parts[:depth]), model.root)
            _grow_tensors(outer, edit, only_biases=True)
    owners: list[Any] = [*model.modules.values(), *model.configs]
    for owner in owners:
        for name in _SIZE_NAMES:
            may_have_it = name in vars(owner) or owner in model.configs
            if may_have_it and getattr(owner, name, None) == edit.old:
                setattr(owner, name, edit.new)


def _grow_tensors(module: Module, edit: Grow, only_biases: bool) -> None:
    holders: Any = ((module._parameters, unknown_parameter), (module._buffers, unknown))
    for holder, make in holders:
        for key, tensor in holder.items():
            if not isinstance(tensor, Unknown):
                continue
            is_bias = tensor.shape in ((edit.old,), (1, edit.old))
            if is_bias or (tensor.shape[:1] == (edit.old,) and not only_biases):
                shape = list(tensor.shape)
                shape[shape.index(edit.old)] = edit.new
                holder[key] = make(shape, tensor.dtype)
