"""Answer a request: by a tape where one fits, else by full replay, trying each guess both ways."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ..cuda.limit import describe_breach, measure
from ..cuda.summary import total_of
from ..frameworks.transformers_models import input_tables
from ..results.finding import Gap
from ..store.files import DamagedRecord
from ..store.reader import read_record
from ..store.records import CallRecord, ModelRecord
from .checkpoint import Checkpoint
from .comparison import first_difference
from .derivation.history import HistoryTooLong
from .derivation.walk import derive_fault, derive_output
from .engine.guesses import Guesses
from .engine.tape import OtherPath, TapeCache
from .lineage import trace_lineage
from .model.rebuild import CannotRebuild, RebuiltModel, rebuild
from .model.state import had_gradients
from .outcomes import UNWRITTEN, outcome_of, replay_fully
from .protocol import CheckpointMatch, CompareWeights, Derive, Outcome, Request, Stop
from .run import ReplayPass, Task, run_call

_MODELS_KEPT = 8
_TAPE_BYTES_KEPT = 300 << 20
_BYTES_A_CHECK = 600


class Replayer:
    """The worker's state: the models, tapes and checkpoints that it keeps between requests."""

    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._models: dict[str, RebuiltModel | CannotRebuild] = {}
        self._taped: TapeCache[ReplayPass] = TapeCache(_TAPE_BYTES_KEPT)
        self._checkpoint = functools.cache(self._open_checkpoint)

    def answer(self, request: Request | CompareWeights) -> Outcome | CheckpointMatch:
        if isinstance(request, CompareWeights):
            return self._checkpoint(request.weights, request.model).compare(request.call)
        return self.replay(request)

    def replay(self, request: Request) -> Outcome:
        try:
            task = Task(request, request.call.blobs())
            model = self._rebuilt(request.model, request.call.model or "")
            _check_fit(request.call, model)
        except DamagedRecord as damage:
            return Outcome(stop=Stop(Gap("damaged", str(damage), "copy the capture again")))
        except CannotRebuild as refusal:
            why = f"the model cannot be rebuilt: {refusal}"
            return Outcome(stop=Stop(Gap("unreplayable", why, refusal.remedy)))
        if request.weights:
            checkpoint = self._checkpoint(request.weights, request.model)
            task.checkpoint = checkpoint.for_call(request.call)
        if request.derive:
            return _derive(model, task, request.derive)
        is_special = request.trace or request.weights or request.edits
        may_use_tape = request.stop_at_fault and not is_special
        shape = _shape_of(request.call)
        if may_use_tape and (taped := self._by_tape(shape, task)):
            return _compared(outcome_of(taped), [taped], request)
        runs, outcome = replay_fully(functools.partial(run_call, model, task))
        run = runs[0]
        outcome = _compared(outcome, runs, request)
        if request.trace:
            outcome.lineage = trace_lineage(task, run)
            outcome.input_tables = input_tables(model.modules)
        if may_use_tape and run.tape.reusable:
            self._keep(shape, run)
        return outcome

    def _rebuilt(self, path: Path, digest: str) -> RebuiltModel:
        if digest not in self._models:
            if len(self._models) >= _MODELS_KEPT:
                self._models.clear()
            try:
                self._models[digest] = rebuild(read_record(path, ModelRecord), self._trusted)
            except CannotRebuild as refusal:
                self._models[digest] = refusal
        found = self._models[digest]
        if isinstance(found, CannotRebuild):
            raise found
        return found

    def _open_checkpoint(self, weights: Path, model: Path) -> Checkpoint:
        record = read_record(model, ModelRecord)
        try:
            modules = self._rebuilt(model, record.digest).modules
        except CannotRebuild:
            modules = None
        return Checkpoint(weights, record, self._trusted, modules)

    def _keep(self, shape: str, run: ReplayPass) -> None:
        run.stopped_by = run.ledger.failed = None  # they hold the pass's frames and tensors
        checks = len(run.ledger.checks) + len(run.ledger.sequence)
        self._taped.add(shape, run, run.tape.size + _BYTES_A_CHECK * (checks + 20))

    def _by_tape(self, shape: str, task: Task) -> ReplayPass | None:
        runs = list(self._taped.entries_for(shape))
        inputs = task.inputs() if runs else {}
        return next(filter(None, (_rerun_tape(run, inputs) for run in runs)), None)


def _derive(model: RebuiltModel, task: Task, wanted: Derive) -> Outcome:
    try:
        run = run_call(model, task, Guesses())
    except HistoryTooLong:
        return Outcome()
    if run.history and run.ledger.failed:
        derivation = derive_fault(run.history, run.ledger.failed)
        return Outcome(fault=run.ledger.faults[0], derivation=derivation)
    if run.history and wanted.output_size is not None:
        return Outcome(derivation=derive_output(run.history, wanted.output_size))
    return Outcome(stop=run.stop)


def _compared(outcome: Outcome, runs: list[ReplayPass], request: Request) -> Outcome:
    """``outcome``, with how it differs from what the job recorded of the call."""
    audit = request.audit
    if audit is not None and not outcome.stop and outcome.doubt is not UNWRITTEN:
        outcome.compared = "values" if audit.has_values else "sizes"
        outcome.difference = first_difference(audit, runs)
    return outcome


def _check_fit(call: CallRecord, model: RebuiltModel) -> None:
    modules = [call.target, *(setting.owner for setting in call.state if setting.kind != "global")]
    has_all_flags = isinstance(call.training, bool) or len(call.training) == len(model.modules)
    has_function = call.function is None or 0 <= call.function < len(model.steps)
    has_modules = all(name in model.modules for name in modules)
    if not (has_all_flags and has_function and has_modules):
        raise DamagedRecord(call.path, "it does not fit its model")


def _shape_of(call: CallRecord) -> str:
    """Return a key that is equal for calls that differ in nothing but their tensors' values."""
    what = [call.model, call.target, call.function, call.inputs, call.positional, call.state]
    modes = [call.training, had_gradients(call), call.deterministic]
    devices = [call.on_host, call.placed, call.split, call.autocast, call.autocast_on_cpu]
    return json.dumps([what, modes, devices])


def _rerun_tape(run: ReplayPass, inputs: dict[str, Tensor]) -> ReplayPass | None:
    """The pass that these inputs would give, or None if only a full replay can tell."""
    checks = list(run.ledger.checks)
    faults = []
    try:
        for index, limit in run.tape.checks(inputs):
            extremes = measure([limit])[0]
            total = total_of(limit)
            for number in (index, *run.ledger.copies.get(index, ())):
                checks[number] = replace(checks[number], extremes=extremes, total=total)
            if not limit.allowed.covers(*extremes):
                faults.append(describe_breach(limit, extremes, checks[index].site))
                del checks[index + 1 :]
                break
    except (OtherPath, RuntimeError, IndexError):
        return None
    if run.ledger.faults and not faults:
        return None  # this batch goes on past where the tape ends
    if faults and run.used_filler:
        return None  # only a full replay can tell whether the filler is to blame
    return replace(run, ledger=replace(run.ledger, checks=checks, faults=faults))
