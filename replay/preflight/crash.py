"""Write the capture that the job would leave when it reaches a failing batch, for `diagnose` to read."""

from __future__ import annotations

import itertools
import os
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from ..record.encode import Encoder
from ..record.hostcopy import dtype_name, host_bytes
from ..shadow.model.inputs import Decoder
from ..shadow.outcomes import outcome_of
from ..store.format import SUFFIX
from ..store.records import (
    FaultRecord,
    FetchUse,
    OpsRecord,
    RankRecord,
    Record,
    SourcesRecord,
    StepRecord,
    TappedOp,
)
from ..store.tree import children
from ..store.writer import Blob, record_path, write_record
from .batches import Batch
from .findings import Moment
from .program_run import ModelCall, Rehearsed, state_tensors

_BUDGET = 1 << 30


class CrashWriter:
    """Give it the steps in order, the failing one last."""

    def __init__(self, folder: Path, info: RankRecord, sources: SourcesRecord) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        self._folder, self._numbers = folder, itertools.count(1)
        self._oldest: int | None = None
        self._put(replace(info, guard=False, audits=False), {}, "rank")
        self._put(sources, {}, "sources")

    def _put(self, record: Record, blobs: dict[str, Blob], name: str | None = None) -> None:
        record.seq = next(self._numbers)
        write_record(
            record_path(str(self._folder), name or f"slot-{record.seq}"), record.to_json(), blobs
        )

    def _put_in_step(
        self, record: StepRecord, blobs: dict[str, Blob], when: Moment, name: str | None = None
    ) -> None:
        self._oldest = when.step if self._oldest is None else self._oldest
        record.step, record.global_step, record.phase = when[:3]
        record.oldest, record.fetches = self._oldest, [FetchUse(when.step, certain=True)]
        self._put(record, blobs, name)

    def add(self, batch: Batch, rehearsed: Rehearsed, when: Moment) -> None:
        fetch, blobs, _ = batch.encoded()
        self._put(replace(fetch, number=when.step), blobs)
        calls = [call for call in rehearsed.calls if not call.after_faults]
        for index, call in enumerate(calls):
            self._add_call(call, index, when)
        if 0 in rehearsed.loop_faults:
            self._add_loop_fault(rehearsed, calls, when)
        elif rehearsed.loop_checks and not rehearsed.ledger.faults:
            checks = (rehearsed.ledger.checks[number] for number in rehearsed.loop_checks)
            ops = [
                TappedOp(*c.site.operand_at_line, c.bound, 1, *c.extremes)
                for c in checks
                if c.exact
            ]
            self._put_in_step(OpsRecord(ops=ops), {}, when)

    def _add_call(self, call: ModelCall, index: int, when: Moment) -> None:
        record, shadow = call.callee.record, call.callee.model.shadow
        model = self._folder / f"model-{record.model}{SUFFIX}"
        if not os.path.exists(model):
            shutil.copy(call.callee.model.path, model)
        encoder = Encoder(_BUDGET, name_of=lambda module: shadow.names.get(id(module)))
        arguments = call.arguments if record.function is None else [shadow.root, *call.arguments]
        inputs = encoder.encode(dict(zip((name for name, _ in children(record.inputs)), arguments)))
        decoder = Decoder(state_tensors(call.callee), shadow.find_class, modules=shadow.modules)
        state = [
            entry._replace(value=encoder.encode_state(decoder.decode(entry.value)))
            for entry in record.state
        ]
        record = replace(record, inputs=inputs, state=state, index=index, dropped=0, placed=False)
        self._put_in_step(record, encoder.finish()[0], when)

    def _add_loop_fault(self, rehearsed: Rehearsed, calls: list[ModelCall], when: Moment) -> None:
        finding, limit = outcome_of(rehearsed).fault, rehearsed.ledger.failed
        assert finding is not None and limit is not None
        operand = limit.operand.squeeze(-1) if finding.op == "one_hot" else limit.operand
        tensors, offenders = {"operand": operand}, limit.offenders()
        if offenders.dim():
            tensors["rows"] = offenders.reshape(len(offenders), -1).any(1)
        fault = FaultRecord(
            finding=finding,
            where="loop",
            library_caller=rehearsed.loop_faults[0].library,
            after_calls=len(calls),
            source=finding.source,
            resumed_from=calls[-1].callee.record.resumed_from if calls else None,
        )
        self._put_in_step(
            fault, {key: _blob(tensor) for key, tensor in tensors.items()}, when, "fault-1"
        )


def _blob(tensor: torch.Tensor) -> Blob:
    return Blob.of(dtype_name(tensor.dtype), tuple(tensor.shape), host_bytes(tensor.contiguous()))
