"""Run a program on one batch without weights. The loop's ops and the model's share one engine."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..record.operands import Caller
from ..results.finding import Gap
from ..shadow.device.wrappers import shares_of
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.ledger import OpLedger
from ..shadow.engine.sparing import refuse_spared
from ..shadow.engine.tape import Tape
from ..shadow.engine.unknown import unknown
from ..shadow.model.inputs import Decoder, tensors_of
from ..shadow.model.rebuild import CannotRebuild
from ..shadow.protocol import USE_GUARD, Stop
from ..shadow.run import (
    JobPlace,
    ReplayPass,
    Running,
    at_call,
    prepare_pass,
    prepared,
    shadow_pass,
    sparing_first,
)
from ..shadow.trees import Leaves, instances_in, leaves_of, mapped, paths_of, with_leaves
from .program import Callee, Constant, Node, Program, Value, is_empty_cache

_MOST_OUTPUTS = 8


class ModelCall(NamedTuple):
    """A model call that a run made."""

    callee: Callee
    arguments: list[Any]  # as they were before the call, the positional ones first
    after_faults: int  # how many of the batch's faults came before it


@dataclass(eq=False)
class ProgramResult(ReplayPass):
    """A pass of a whole program."""

    declined_by: Node | None = None  # where this batch leaves the program's path
    calls: list[ModelCall] = field(default_factory=list)
    loop_faults: dict[int, Caller] = field(default_factory=dict)  # by number in the ledger
    loop_checks: list[int] = field(default_factory=list)  # their numbers in the ledger


class _Declined(Exception):
    """The batch has left the program's path."""


def tape_inputs(program: Program, leaves: Leaves) -> dict[str, Tensor]:
    """The tensors that the program uses, under the keys that its tapes know them by."""
    used = (leaves[path] for path in program.inputs)
    return {str(number): leaf for number, leaf in enumerate(used) if isinstance(leaf, Tensor)}


def run_program(
    program: Program,
    leaves: Leaves,
    place: JobPlace,
    guesses: Guesses,
    zeroes_empty: bool,
    after: Leaves | None = None,
) -> ProgramResult:
    """Run the program on ``leaves``.

    With ``after``, that batch runs first, and the models keep what it leaves in them. Of such a
    result only the ledger's checks, faults and undecided ops count, which are those of ``leaves``.
    """
    try:
        models = [callee.model.rebuilt for callee in program.callees]
    except CannotRebuild as refusal:
        stop = Stop(Gap("unreplayable", f"the model cannot be rebuilt: {refusal}", USE_GUARD))
        return ProgramResult(OpLedger({}), guesses, Tape({}), stop=stop)

    def run_once(guesses: Guesses, may_spare: bool) -> ProgramResult:
        copies = inputs_copied(program, leaves)
        ledger = OpLedger({}, stop_at_fault=False)
        for model in models:
            ledger.module_names.update(model.names)
        result = ProgramResult(ledger, guesses, Tape(tape_inputs(program, copies)))
        running = prepare_pass(result, place, zeroes_empty)
        running.engine.generator_in_step = False  # no later batch's draws are known
        running.engine.may_spare = may_spare
        with shadow_pass(running, place), torch.no_grad(), contextlib.suppress(_Declined):
            if after is None:
                _ProgramRun(running, result).perform(program, copies)
            else:
                with contextlib.ExitStack() as stack:
                    for model in models:
                        stack.enter_context(prepared(model).baseline.carrying())
                    _ProgramRun(running, result).perform(program, inputs_copied(program, after))
                    _perform_again(program, copies, running, result)
        return result

    return sparing_first(models, guesses, run_once)


def _perform_again(
    program: Program, leaves: Leaves, running: Running, result: ProgramResult
) -> None:
    """Run a second batch in the same pass, and leave only its entries in the ledger."""
    ledger = result.ledger
    lists: list[list[Any]] = [ledger.checks, ledger.faults, ledger.undecided]
    earlier = list(map(len, lists))
    try:
        _ProgramRun(running, result, applies_state=False).perform(program, leaves)
    finally:
        for entries, count in zip(lists, earlier):
            del entries[:count]


def inputs_copied(program: Program, leaves: Leaves) -> Leaves:
    """Return copies of what the program reads, since the loop may write to its batch."""
    return {path: _copy_of(leaves[path]) for path in program.inputs}


def state_decoder(callee: Callee) -> Decoder:
    """A decoder of the call's state, with new copies of the tensors that it refers to."""
    model = callee.model.rebuilt
    tensors = tensors_of(callee.blobs) if callee.record.state else {}
    return Decoder(tensors, model.find_class, modules=model.modules)


def _copy_of(leaf: Any) -> Any:
    return leaf.clone() if type(leaf) is Tensor else copy.deepcopy(leaf)


class _ProgramRun:
    """One execution of a program's nodes, and the values that they have made so far."""

    def __init__(self, running: Running, result: ProgramResult, applies_state: bool = True) -> None:
        self._applies_state = applies_state
        self._result = result
        self._running = running
        self._engine = running.engine
        self._fake_cuda = running.cuda_mode
        self._values: dict[Value, Any] = {}

    def perform(self, program: Program, leaves: Leaves) -> None:
        for path, value in program.inputs.items():
            self._values[value] = leaves[path]
            tensors = instances_in(leaves[path], Tensor)
            self._engine.placement.put(tensors, path in program.on_device)
        for value, constant in program.constants.items():
            self._values[value] = self._value_of(constant)
        for node in program.nodes:
            self._run_node(node)

    def _run_node(self, node: Node) -> None:
        args, kwargs = mapped((node.args, node.kwargs), Value, self._values.__getitem__)
        if node.kind in ("condition", "call"):  # the record of a call needs their values too
            refuse_spared(instances_in((args, kwargs), Tensor))
        if isinstance(node.function, Callee):
            self._keep(node, self._call(node.function, args, kwargs))
        elif node.kind != "condition":
            with self._at_line_of(node.caller), self._engine, self._fake_cuda:
                output = node.function(*args, **kwargs)
            self._keep(node, output)
        elif all(map(self._is_known, instances_in(args, Tensor))):
            with self._engine, self._fake_cuda:
                read = node.function(*args, **kwargs)
            if read != node.expected:
                self._decline(node)

    def _is_known(self, tensor: Tensor) -> bool:
        return self._engine.contents(tensor) is None

    def _value_of(self, constant: Constant | float) -> Tensor | float:
        if not isinstance(constant, Constant):
            return constant
        if constant.values is None:
            tensor: Tensor = unknown(constant.shape, constant.dtype)
        else:
            tensor = constant.values.clone()
        self._engine.placement.put([tensor], constant.on_device)
        return tensor

    def _decline(self, node: Node) -> None:
        self._result.declined_by = node
        raise _Declined

    def _keep(self, node: Node, output: Any) -> None:
        """Bind the node's results.

        Their number may differ, as when the loop goes through the rows of a shorter batch.
        """
        leaves = leaves_of(output)
        is_split = node.kind != "call" and isinstance(output, (list, tuple))
        has_other_parts = is_split and len(leaves) != len(node.results)
        if has_other_parts or not node.results.keys() <= leaves.keys():
            self._decline(node)
        for path, value in node.results.items():
            self._values[value] = leaves[path]

    @contextlib.contextmanager
    def _at_line_of(self, caller: Caller | None) -> Iterator[None]:
        """Give the op's own line to all that it adds to the ledger.

        The stack shows only where the job was cancelled.
        """
        ledger = self._engine.ledger
        checks = len(ledger.checks)
        faults = len(ledger.faults)
        undecided = len(ledger.undecided)
        caller = caller or Caller(None, None, None)
        line: dict[str, Any] = {"module": caller.module, "source": caller.source}

        def moved(entries: list[Any]) -> list[Any]:
            return [replace(entry, site=replace(entry.site, **line)) for entry in entries]

        try:
            yield
        finally:
            ledger.checks[checks:] = moved(ledger.checks[checks:])
            ledger.undecided[undecided:] = moved(ledger.undecided[undecided:])
            self._result.loop_checks += range(checks, len(ledger.checks))
            for number in range(faults, len(ledger.faults)):
                ledger.faults[number] = replace(ledger.faults[number], **line)
                self._result.loop_faults[number] = caller

    def _call(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = callee.model.rebuilt
        record = callee.record if self._applies_state else replace(callee.record, state=[])
        engine = self._engine
        arguments = mapped([*args, *kwargs.values()], Tensor, self._snapshot)
        self._result.calls.append(ModelCall(callee, arguments, len(engine.ledger.faults)))
        # The call fills a cache, and the program must find it empty again for the next batch.
        kwargs = {
            name: copy.deepcopy(item) if is_empty_cache(name, item) else item
            for name, item in kwargs.items()
        }
        if record.function is not None:
            args = (model.root, *args)
        decoder = state_decoder(callee)
        with at_call(self._running, model, record, decoder, {}) as target, engine, self._fake_cuda:
            shares = shares_of((args, kwargs), record.split, engine.placement)
            output = _gathered([target(*share, **keywords) for share, keywords in shares])
        tensors = instances_in(output, Tensor)[:_MOST_OUTPUTS]
        self._result.output_shapes = [tuple(tensor.shape) for tensor in tensors]
        return output

    def _snapshot(self, tensor: Tensor) -> Tensor:
        return tensor.clone() if self._is_known(tensor) else unknown(tensor.shape, tensor.dtype)


def _gathered(outputs: list[Any]) -> Any:
    """What DataParallel makes of its replicas' outputs."""
    if len(outputs) == 1:
        return outputs[0]
    parts = [paths_of(output) for output in outputs]
    joined = {
        path: torch.cat([torch.atleast_1d(part[path]) for part in parts]) for path in parts[0]
    }
    return with_leaves(outputs[0], joined)
