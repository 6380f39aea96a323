"""Replay recorded calls with the user's own model, their own batch, or both."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import torchapi
from ..analysis.causes.loop_ops import OutputChange
from ..analysis.causes.study import FaultStudy
from ..analysis.investigation import Investigation
from ..analysis.unusual.unchecked import with_warning_as_fault
from ..errors import ReplayError
from ..frameworks.wrappers import named_modules
from ..preflight.live_model import store_model
from ..record.encode import Encoder
from ..shadow.client import ReplayClient
from ..shadow.protocol import Outcome, Request
from ..store.reader import read_record
from ..store.records import CallRecord
from ..store.tree import Tree, children
from ..store.writer import Blob, write_record

_BUDGET = 1 << 30


def with_live_values(
    request: Request, folder: Path, model: torch.nn.Module | None, batch: Any
) -> Request:
    """Return ``request`` with this model, this batch or both, as records in ``folder``."""
    call = request.call
    blobs = call.blobs()
    with torchapi.unobserved():
        if batch is not None:
            call, tensors = _with_batch(call, batch)
            blobs = tensors | {key: blob for key, blob in blobs.items() if key.startswith("rng.")}
        if model is not None:
            request = replace(request, model=folder / "model")
            call = _with_model(call, model, request.model)
    write_record(str(folder / "call"), call.to_json(), blobs)
    return replace(request, call=read_record(folder / "call", CallRecord))


def _with_batch(call: CallRecord, batch: Any) -> tuple[CallRecord, dict[str, Blob]]:
    encoder = Encoder(_BUDGET)
    inputs, positional = _as_inputs(call, batch)
    tree = encoder.encode(inputs)
    for name, value in children(call.inputs)[call.positional :]:
        if not isinstance(value, dict) and name not in inputs:  # a plain option of the job's call
            tree["pairs"].append([name, value])
    changed = replace(call, inputs=tree, positional=positional, state=[], placed=False)
    return changed, encoder.finish().blobs


def _with_model(call: CallRecord, model: torch.nn.Module, path: Path) -> CallRecord:
    if call.target not in named_modules(model):
        raise ReplayError(
            f"the failing call went to {call.target}, which this model lacks. Pass the whole model."
        )
    digest = store_model(model, path, _live_classes(call.inputs)).record.digest
    training = call.training
    if isinstance(training, str):  # a flag for each of the old model's modules
        training = training.startswith("1")
    return replace(call, model=digest, state=[], training=training, function=None)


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


class LiveReplay:
    """Replays of a fault's calls with the user's model or batch. Each is run once."""

    def __init__(
        self,
        investigation: Investigation,
        study: FaultStudy,
        model: torch.nn.Module | None,
        batch: Any,
    ) -> None:
        self.investigation = investigation
        self.study = study
        self.model = model
        self.batch = batch
        # The user's live model needs no signature.
        self._client = investigation.client if model is None else ReplayClient(trusted=True)
        self._outcomes: dict[tuple[CallRecord, bool], Outcome] = {}

    def close(self) -> None:
        self._client.close()

    def replay(self, call: CallRecord, with_batch: bool) -> Outcome:
        key = call, with_batch and self.batch is not None
        if key not in self._outcomes:
            self._outcomes[key] = self._replay(call, self.batch if with_batch else None)
        return self._outcomes[key]

    def _replay(self, call: CallRecord, batch: Any) -> Outcome:
        fault = self.study.fault
        request = Request.as_recorded(call, self.study.rank, self.investigation.capture.world_size)
        if self.model is None:
            request = replace(request, weights=fault.weights)
        with tempfile.TemporaryDirectory() as folder:
            request = with_live_values(request, Path(folder), self.model, batch)
            outcome = self._client.replay(request)
        return with_warning_as_fault(outcome) if fault.finding.unchecked else outcome

    def output_change(self) -> OutputChange | None:
        """Return what the job's model and the new one give for one call that both can finish."""
        rank = self.study.fault.batch.rank
        for verdict, call, before in reversed(self.study.passing_calls):
            if verdict.batch.rank == rank:
                after = self.replay(call, with_batch=False)
                if not after.passed:
                    break
                return OutputChange(before.output_shapes, after.output_shapes)
        return None

    def surely_sets_the_bound(self) -> bool:
        """Return whether the loop's failing op takes its bound from an output that has changed."""
        study = self.study
        change = self.output_change()
        if change is None or not study.bound_follows_a_layer:
            return False
        return not (study.like_layers and change.keeps(study.bound))

    def new_bound(self, bound: int) -> int | None:
        """What an output size of ``bound`` has become.

        None if there was no such size, or they changed differently.
        """
        change = self.output_change()
        return change.new_size(bound) if change else None
