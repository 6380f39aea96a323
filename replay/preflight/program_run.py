"""Run a program on one batch without weights: the loop's ops and the model's, all under the shadow engine."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..record.encode import is_cache
from ..record.operands import Caller
from ..results.finding import Gap, Site
from ..shadow.device.wrappers import shares_of
from ..shadow.engine.guesses import Guesses
from ..shadow.engine.ledger import Ledger
from ..shadow.engine.sparing import refuse_spared
from ..shadow.engine.tape import Tape
from ..shadow.engine.unknown import unknown
from ..shadow.model.inputs import Decoder, tensors_of
from ..shadow.model.rebuild import CannotRebuild
from ..shadow.protocol import USE_GUARD, Stop
from ..shadow.run import JobPlace, Pass, Running, at_call, prepare_pass, shadow_pass, sparing_first
from ..shadow.trees import Leaves, instances_in, leaves_of, mapped, with_leaves
from .program import Callee, Constant, Node, Program, Value


class ModelCall(NamedTuple):
    callee: Callee
    arguments: list[Any]  # as they were before the call, the positional ones first
    after_faults: int  # how many of the batch's faults came before it


@dataclass(eq=False)
class Rehearsed(Pass):
    """A pass of a whole program."""

    declined_by: Node | None = None  # where this batch leaves the program's path
    calls: list[ModelCall] = field(default_factory=list)
    loop_faults: dict[int, Caller] = field(
        default_factory=dict
    )  # by their number among the ledger's faults
    loop_checks: list[int] = field(default_factory=list)


class _Declined(Exception):
    pass


def tape_inputs(program: Program, leaves: Leaves) -> dict[str, Tensor]:
    """The tensors that the program uses, under the keys that its tapes know them by."""
    used = (leaves[path] for path in program.inputs)
    return {str(number): leaf for number, leaf in enumerate(used) if isinstance(leaf, Tensor)}


def rehearse(
    program: Program, leaves: Leaves, place: JobPlace, guesses: Guesses, zeroes_empty: bool
) -> Rehearsed:
    try:
        shadows = [callee.model.shadow for callee in program.callees]
    except CannotRebuild as refusal:
        stop = Stop(Gap("unreplayable", f"the model cannot be rebuilt: {refusal}", USE_GUARD))
        return Rehearsed(Ledger({}), guesses, Tape({}), stop=stop)

    def run_once(guesses: Guesses, may_spare: bool) -> Rehearsed:
        copies = {
            path: _copy_of(leaves[path]) for path in program.inputs
        }  # the loop may write to its batch
        run = Rehearsed(
            Ledger({}, stop_at_fault=False), guesses, Tape(tape_inputs(program, copies))
        )
        for shadow in shadows:
            run.ledger.module_names.update(shadow.names)
        running = prepare_pass(run, place, zeroes_empty)
        running.engine.generator_in_step = False  # no later batch's draws are known
        running.engine.may_spare = may_spare
        with shadow_pass(running, place), torch.no_grad(), contextlib.suppress(_Declined):
            _Rehearsal(program, running, run).perform(copies)
        return run

    return sparing_first(shadows, guesses, run_once)


def state_tensors(callee: Callee) -> dict[str, Tensor]:
    """New copies of the tensors that the call's state refers to."""
    return tensors_of(callee.blobs) if callee.record.state else {}


def _copy_of(leaf: Any) -> Any:
    return leaf.clone() if type(leaf) is Tensor else copy.deepcopy(leaf)


class _Rehearsal:
    def __init__(self, program: Program, running: Running, result: Rehearsed) -> None:
        self.result = result
        self._program = program
        self._running = running
        self._engine = running.engine
        self._stage = running.stage
        self._values: dict[Value, Any] = {}

    def perform(self, leaves: Leaves) -> None:
        program, placement = self._program, self._engine.placement
        for path, value in program.inputs.items():
            self._values[value] = leaves[path]
            placement.put(instances_in(leaves[path], Tensor), path in program.on_device)
        for value, constant in program.constants.items():
            self._values[value] = (
                self._tensor(constant) if isinstance(constant, Constant) else constant
            )
        for node in program.nodes:
            args, kwargs = mapped((node.args, node.kwargs), Value, self._values.__getitem__)
            if node.kind in (
                "guard",
                "call",
            ):  # a guard needs their values, and so does the record of a call
                refuse_spared(instances_in((args, kwargs), Tensor))
            if isinstance(node.function, Callee):
                self._keep(node, self._call(node.function, args, kwargs))
            elif node.kind != "guard":
                with self._in_loop(node.caller), self._engine, self._stage:
                    output = node.function(*args, **kwargs)
                self._keep(node, output)
            elif all(
                self._engine.contents(tensor) is None for tensor in instances_in(args, Tensor)
            ):
                with self._engine, self._stage:
                    read = node.function(*args, **kwargs)
                if read != node.expected:
                    self._decline(node)

    def _tensor(self, constant: Constant) -> Tensor:
        tensor = (
            unknown(constant.shape, constant.dtype)
            if constant.values is None
            else constant.values.clone()
        )
        self._engine.placement.put([tensor], constant.on_device)
        return tensor

    def _decline(self, node: Node) -> None:
        self.result.declined_by = node
        raise _Declined

    def _keep(self, node: Node, output: Any) -> None:
        leaves = leaves_of(output)
        is_split = node.kind != "call" and isinstance(output, (list, tuple))
        if not node.results.keys() <= leaves.keys() or (
            is_split and len(leaves) != len(node.results)
        ):
            self._decline(
                node
            )  # as when the loop goes through a tensor's rows, and this batch has fewer
        self._values.update((value, leaves[path]) for path, value in node.results.items())

    @contextlib.contextmanager
    def _in_loop(self, caller: Caller | None) -> Iterator[None]:
        """The stack shows where the job was cancelled, so the op's own line is put in afterwards."""
        ledger = self._engine.ledger
        checks, faults, undecided = len(ledger.checks), len(ledger.faults), len(ledger.undecided)
        caller = caller or Caller(None, None, None)

        def moved(site: Site) -> Site:
            return replace(site, module=caller.module, source=caller.source)

        try:
            yield
        finally:
            ledger.checks[checks:] = [
                replace(check, site=moved(check.site)) for check in ledger.checks[checks:]
            ]
            ledger.undecided[undecided:] = [
                replace(op, site=moved(op.site)) for op in ledger.undecided[undecided:]
            ]
            self.result.loop_checks += range(checks, len(ledger.checks))
            for number in range(faults, len(ledger.faults)):
                ledger.faults[number] = replace(
                    ledger.faults[number], module=caller.module, source=caller.source
                )
                self.result.loop_faults[number] = caller

    def _call(self, callee: Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shadow, record, engine = callee.model.shadow, callee.record, self._engine
        arguments = mapped([*args, *kwargs.values()], Tensor, self._snapshot)
        self.result.calls.append(ModelCall(callee, arguments, len(engine.ledger.faults)))
        kwargs = {
            name: copy.deepcopy(item) if _is_empty_cache(name, item) else item
            for name, item in kwargs.items()
        }
        decoder = Decoder(state_tensors(callee), shadow.find_class, modules=shadow.modules)
        if record.function is not None:
            args = (shadow.root, *args)
        with at_call(self._running, shadow, record, decoder, {}) as target, engine, self._stage:
            shares = shares_of((args, kwargs), record.split, engine.placement)
            outputs = [target(*share, **keywords) for share, keywords in shares]
            output = outputs[0] if len(outputs) == 1 else _gathered(outputs)
        self.result.output_shapes = [
            tuple(tensor.shape) for tensor in instances_in(output, Tensor)[:8]
        ]
        return output

    def _snapshot(self, tensor: Tensor) -> Tensor:
        return (
            tensor.clone()
            if self._engine.contents(tensor) is None
            else unknown(tensor.shape, tensor.dtype)
        )


def _is_empty_cache(name: str, value: Any) -> bool:
    """The call fills it, and the program must find it empty again for the next batch."""
    return is_cache(name, value) and not instances_in(value, Tensor)


def _gathered(outputs: list[Any]) -> Any:
    """What DataParallel makes of its replicas' outputs."""
    parts = [leaves_of(output) for output in outputs]
    paths = [path for path, leaf in parts[0].items() if isinstance(leaf, Tensor)]
    return with_leaves(
        outputs[0], {path: torch.cat([torch.atleast_1d(p[path]) for p in parts]) for path in paths}
    )
