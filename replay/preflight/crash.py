"""Write the capture that the job would leave at a failing batch, for `diagnose` to read."""

from __future__ import annotations

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from ..record.encode import Encoder
from ..record.hostcopy import host_bytes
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
from ..torchapi import dtype_name
from .batches import RECORD_BUDGET, LoaderBatch
from .findings import Moment
from .program_run import ModelCall, ProgramResult, state_decoder


class CrashWriter:
    """A writer of one rank's records. It is given the steps in order, the failing one last."""

    def __init__(self, folder: Path, info: RankRecord, sources: SourcesRecord) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        self._folder = folder
        self._numbers = itertools.count(1)
        self._oldest: int | None = None
        self._put(replace(info, guard=False, audits=False), {}, "rank")
        self._put(sources, {}, "sources")

    def _put(self, record: Record, blobs: dict[str, Blob], name: str | None = None) -> None:
        record.seq = next(self._numbers)
        path = record_path(str(self._folder), name or f"slot-{record.seq}")
        write_record(path, record.to_json(), blobs)

    def _put_in_step(
        self, record: StepRecord, blobs: dict[str, Blob], when: Moment, name: str | None = None
    ) -> None:
        if self._oldest is None:
            self._oldest = when.step
        record.step = when.step
        record.global_step = when.global_step
        record.phase = when.phase
        record.oldest = self._oldest
        record.fetches = [FetchUse(when.step, certain=True)]
        self._put(record, blobs, name)

    def add(self, batch: LoaderBatch, run: ProgramResult, when: Moment) -> None:
        """Write a step as far as the job would get, which is its first fault."""
        fetch, blobs, _ = batch.encoded()
        self._put(replace(fetch, number=when.step), blobs)
        calls = [call for call in run.calls if not call.after_faults]
        for index, call in enumerate(calls):
            self._add_call(call, index, when)
        if 0 in run.loop_faults:
            self._add_loop_fault(run, calls, when)
        elif run.loop_checks and not run.ledger.faults:
            checks = [run.ledger.checks[number] for number in run.loop_checks]
            ops = [
                TappedOp(*check.site.operand_at_line, check.bound, 1, *check.extremes)
                for check in checks
                if check.exact
            ]
            self._put_in_step(OpsRecord(ops=ops), {}, when)

    def _add_call(self, call: ModelCall, index: int, when: Moment) -> None:
        record = call.callee.record
        model = call.callee.model
        model_file = self._folder / f"model-{record.model}{SUFFIX}"
        if not model_file.exists():
            shutil.copy(model.path, model_file)
        encoder = Encoder(RECORD_BUDGET, name_of=lambda module: model.rebuilt.names.get(id(module)))
        arguments = call.arguments
        if record.function is not None:
            arguments = [model.rebuilt.root, *arguments]
        names = [name for name, _ in children(record.inputs)]
        inputs = encoder.encode(dict(zip(names, arguments)))
        decoder = state_decoder(call.callee)
        state = [
            entry._replace(value=encoder.encode_state(decoder.decode(entry.value)))
            for entry in record.state
        ]
        record = replace(record, inputs=inputs, state=state, index=index, dropped=0, placed=False)
        self._put_in_step(record, encoder.finish()[0], when)

    def _add_loop_fault(self, run: ProgramResult, calls: list[ModelCall], when: Moment) -> None:
        finding = outcome_of(run).fault
        limit = run.ledger.failed
        assert finding is not None and limit is not None
        operand = limit.operand.squeeze(-1) if finding.op == "one_hot" else limit.operand
        blobs = {"operand": _blob(operand)}
        offenders = limit.offenders()
        if offenders.dim():
            blobs["rows"] = _blob(offenders.reshape(len(offenders), -1).any(1))
        fault = FaultRecord(
            finding=finding,
            where="loop",
            library_caller=run.loop_faults[0].library,
            after_calls=len(calls),
            source=finding.source,
            resumed_from=calls[-1].callee.record.resumed_from if calls else None,
        )
        self._put_in_step(fault, blobs, when, "fault-1")


def _blob(tensor: torch.Tensor) -> Blob:
    return Blob.of(dtype_name(tensor.dtype), tuple(tensor.shape), host_bytes(tensor.contiguous()))
