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
from .engine.tape import OtherPath
from .full_replay import UNWRITTEN, replay_fully
from .lineage import trace_lineage
from .model.rebuild import CannotRebuild, Shadow, rebuild
from .model.state import had_gradients
from .outcomes import outcome_of
from .protocol import CheckpointMatch, CompareWeights, Derive, Outcome, Request, Stop
from .run import Pass, Task, run_call
from .tape_cache import TapeCache

_MODELS_KEPT = 8
_TAPE_BYTES_KEPT = 300 << 20
_BYTES_A_CHECK = 600


class Replayer:
    def __init__(self, trusted: bool) -> None:
        self._trusted = trusted
        self._shadows: dict[str, Shadow | CannotRebuild] = {}
        self._taped: TapeCache[Pass] = TapeCache(_TAPE_BYTES_KEPT)
        self._checkpoints: dict[tuple[Path, Path], Checkpoint] = {}

    def answer(self, request: Request | CompareWeights) -> Outcome | CheckpointMatch:
        if isinstance(request, CompareWeights):
            return self._checkpoint(request.weights, request.model).compare(request.call)
        return self.replay(request)

    def replay(self, request: Request) -> Outcome:
        try:
            task = Task(request, request.call.blobs())
            shadow = self._shadow(request.model, request.call.model or "")
            _check_fit(request.call, shadow)
        except DamagedRecord as damage:
            return Outcome(stop=Stop(Gap("damaged", str(damage), "copy the capture again")))
        except CannotRebuild as refusal:
            return Outcome(
                stop=Stop(
                    Gap("unreplayable", f"the model cannot be rebuilt: {refusal}", refusal.remedy)
                )
            )
        if request.weights:
            task.checkpoint = self._checkpoint(request.weights, request.model).for_call(
                request.call
            )
        if request.derive:
            return _derive(shadow, task, request.derive)
        plain = request.stop_at_fault and not (request.trace or request.weights or request.edits)
        shape = _shape_of(request.call)
        if plain and (taped := self._by_tape(shape, task)):
            return _compared(outcome_of(taped), [taped], request)
        runs, outcome = replay_fully(functools.partial(run_call, shadow, task))
        run = runs[0]
        outcome = _compared(outcome, runs, request)
        if request.trace:
            outcome.lineage = trace_lineage(task, run)
            outcome.input_tables = input_tables(shadow.modules)
        if plain and run.tape.reusable:
            self._keep(shape, run)
        return outcome

    def _shadow(self, model: Path, digest: str) -> Shadow:
        if digest not in self._shadows:
            if len(self._shadows) >= _MODELS_KEPT:
                self._shadows.clear()
            try:
                self._shadows[digest] = rebuild(read_record(model, ModelRecord), self._trusted)
            except CannotRebuild as refusal:
                self._shadows[digest] = refusal
        found = self._shadows[digest]
        if isinstance(found, CannotRebuild):
            raise found
        return found

    def _checkpoint(self, weights: Path, model: Path) -> Checkpoint:
        if (weights, model) not in self._checkpoints:
            record = read_record(model, ModelRecord)
            try:
                modules = self._shadow(model, record.digest).modules
            except CannotRebuild:
                modules = None
            self._checkpoints[weights, model] = Checkpoint(weights, record, self._trusted, modules)
        return self._checkpoints[weights, model]

    def _keep(self, shape: str, run: Pass) -> None:
        run.stopped_by = run.ledger.failed = None  # they hold the pass's frames and tensors
        checks = len(run.ledger.checks) + len(run.ledger.trail)
        self._taped.add(shape, run, run.tape.size + _BYTES_A_CHECK * (checks + 20))

    def _by_tape(self, shape: str, task: Task) -> Pass | None:
        runs = list(self._taped.entries_for(shape))
        inputs = task.inputs() if runs else {}
        return next(filter(None, (_rerun_tape(run, inputs) for run in runs)), None)


def _derive(shadow: Shadow, task: Task, wanted: Derive) -> Outcome:
    try:
        run = run_call(shadow, task, Guesses())
    except HistoryTooLong:
        return Outcome()
    if run.history and run.ledger.failed:
        return Outcome(
            fault=run.ledger.faults[0], derivation=derive_fault(run.history, run.ledger.failed)
        )
    if run.history and wanted.output_size is not None:
        return Outcome(derivation=derive_output(run.history, wanted.output_size))
    return Outcome(stop=run.stop)


def _compared(outcome: Outcome, runs: list[Pass], request: Request) -> Outcome:
    """``outcome``, with how it differs from what the job recorded of the call."""
    audit = request.audit
    if audit is not None and not outcome.stop and outcome.doubt is not UNWRITTEN:
        outcome.compared = "values" if audit.has_values else "sizes"
        outcome.difference = first_difference(audit, runs)
    return outcome


def _check_fit(call: CallRecord, shadow: Shadow) -> None:
    modules = [call.target, *(setting.owner for setting in call.state if setting.kind != "global")]
    has_all_flags = isinstance(call.training, bool) or len(call.training) == len(shadow.modules)
    has_function = call.function is None or 0 <= call.function < len(shadow.steps)
    if not (has_all_flags and has_function) or any(name not in shadow.modules for name in modules):
        raise DamagedRecord(call.path, "it does not fit its model")


def _shape_of(call: CallRecord) -> str:
    """Equal for calls that differ in nothing but their tensors' values."""
    what = [call.model, call.target, call.inputs, call.positional, call.state]
    how = [
        call.training,
        had_gradients(call),
        call.autocast,
        call.autocast_on_cpu,
        call.deterministic,
    ]
    where = [call.on_host, call.placed, call.split, call.function]
    return json.dumps([what, how, where])


def _rerun_tape(run: Pass, inputs: dict[str, Tensor]) -> Pass | None:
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
