"""Put a live model or batch into a request for a replay."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import torchapi
from ..errors import ReplayError
from ..frameworks.wrappers import named_modules
from ..preflight.live_model import store_model
from ..record.encode import Encoder
from ..shadow.protocol import Request
from ..store.reader import read_record
from ..store.records import CallRecord
from ..store.tree import Tree, children
from ..store.writer import write_record

_BUDGET = 1 << 30


def with_live_values(
    request: Request, folder: Path, model: torch.nn.Module | None, batch: Any
) -> Request:
    """``request`` with this model, this batch or both. Their records are written into ``folder``."""
    call, blobs, model_path = request.call, request.call.blobs(), request.model
    with torchapi.unobserved():
        if batch is not None:
            encoder = Encoder(_BUDGET)
            inputs, positional = _as_inputs(call, batch)
            tree = encoder.encode(inputs)
            keywords = children(call.inputs)[call.positional :]
            tree["pairs"] += [
                [name, value]
                for name, value in keywords
                if not isinstance(value, dict) and name not in inputs
            ]
            call = replace(call, inputs=tree, positional=positional, state=[], placed=False)
            blobs = encoder.finish()[0] | {
                key: blob for key, blob in blobs.items() if key.startswith("rng.")
            }
        if model is not None:
            modules = named_modules(model)
            if call.target not in modules:
                raise ReplayError(
                    f"the failing call went to {call.target}, which this model lacks. Pass the whole model."
                )
            model_path = folder / "model"
            description = store_model(model, model_path, _live_classes(call.inputs))
            training = (
                call.training if isinstance(call.training, bool) else call.training.startswith("1")
            )
            call = replace(
                call, model=description.record.digest, state=[], training=training, function=None
            )
    write_record(str(folder / "call"), call.to_json(), blobs)
    return replace(request, call=read_record(folder / "call", CallRecord), model=model_path)


def _class_names(node: Tree) -> set[str]:
    own = {node["class"]} if isinstance(node, dict) and "class" in node else set()
    return own.union(*(_class_names(child) for _, child in children(node)))


def _live_classes(tree: Tree) -> set[type]:
    names = (name.partition(":") for name in _class_names(tree))
    found = (getattr(sys.modules.get(module), name, None) for module, _, name in names)
    return {cls for cls in found if isinstance(cls, type)}


def _as_inputs(call: CallRecord, batch: Any) -> tuple[dict[str, Any], int]:
    """The batch by argument name, and how many of those the job passed by position."""
    recorded = children(call.inputs)
    positional = [name for name, _ in recorded[: call.positional]]
    if isinstance(batch, Mapping) and all(name in batch for name in positional):
        return {name: batch[name] for name in (*positional, *batch)}, len(positional)
    is_sequence = isinstance(batch, (list, tuple))
    if is_sequence and len(positional) > 1:
        return dict(zip(positional, batch)), min(len(positional), len(batch))
    name, node = recorded[0] if recorded else ("arg0", None)
    takes_tensor = isinstance(node, dict) and node["t"] == "tensor"
    if takes_tensor and is_sequence and batch and isinstance(batch[0], torch.Tensor):
        batch = batch[0]
    return {name: batch}, min(call.positional, 1)
