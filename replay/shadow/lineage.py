"""Lineage: trace an op's offending elements back to the cells of the call's inputs.

The faulty operand is seldom an input itself. With ``targets = labels[:, 1:].reshape(-1)``, offender
37 is another cell of ``labels``, and that cell says which sample is to blame. No op is interpreted
for this. The inputs are changed, the tape computes the operand again, and the change that arrives
gives the answer. Three probes are tried in turn:

- Marks, for values that are copied. Add 7 to the first cell, 14 to the second, and so on. An
  offender that grows by 21 came from the third.
- Repair, for values that are computed cell by cell. Replace just the cells at the offenders'
  places, and see whether the fault goes.
- Rows, for values such as lengths. Fill the batch with each row in turn, and see which ones fail.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from ..cuda.limit import Limit
from ..store.tree import leaves
from ..torchapi import dtype_name
from .engine.tape import OtherPath, Tape
from .protocol import InputCells, Lineage
from .run import ReplayPass, Task

_MAX_ROWS = 512
_MARKS = (7, 11)  # two, so that a chance agreement does not pass for a trace
_EXACT_IN_FLOAT32 = 1 << 23
_HALF_PRECISION = (torch.bfloat16, torch.float16)
_PROBE_ERRORS = (OtherPath, RuntimeError, IndexError)  # a changed value may itself be an index


def trace_lineage(task: Task, run: ReplayPass) -> Lineage | None:
    """Return the lineage of the fault at which a recorded call stopped."""
    limit = run.ledger.failed
    if limit is None:
        return None
    in_batch = {leaf.key for leaf in leaves(task.request.call.inputs)}  # and not the model's state
    return lineage_of(run.ledger.faults[0].op, limit, run.tape, task.inputs(), in_batch)


def lineage_of(
    op: str, limit: Limit, tape: Tape, inputs: dict[str, Tensor], in_batch: Container[str | None]
) -> Lineage:
    """Return the lineage of the last operand on ``tape``, among the inputs ``in_batch``."""
    operand = limit.operand.squeeze(-1) if op == "one_hot" else limit.operand
    values = as_array(operand)
    if not tape.usable:
        return Lineage(values)
    keys = [key for key in tape.last_operand_inputs() if key in in_batch]
    origins: list[InputCells] = []
    if limit.derive is None:
        probe = _Probe(tape, inputs, keys, limit)
        origins = probe.by_marks() or probe.by_repair() or probe.by_rows()
    history = tape.last_operand_history()
    halves = (dtype_name(dtype) for dtype in _HALF_PRECISION if dtype in history.dtypes)
    return Lineage(values, tuple(origins), tuple(keys), history.counted, next(halves, None))


def as_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values, with half precision widened.

    Unlike `Tensor.numpy`, this works where torch was imported without NumPy.
    """
    tensor = tensor.detach().float() if tensor.dtype in _HALF_PRECISION else tensor.detach()
    if tensor.dtype is torch.bool:
        return as_array(tensor.to(torch.uint8)).astype(bool)
    return np.from_dlpack(tensor.contiguous())


@dataclasses.dataclass
class _Probe:
    """The experiments on one faulty operand. Each returns no cells if it cannot tell."""

    tape: Tape
    inputs: dict[str, Tensor]
    keys: list[str]  # the inputs that the operand depends on
    limit: Limit

    def _operand_with(self, changed: dict[str, Tensor]) -> Tensor:
        return self.tape.last_operand(self.inputs | changed)

    def _fails_with(self, changed: dict[str, Tensor]) -> bool:
        limit = dataclasses.replace(self.limit, operand=self._operand_with(changed))
        return bool(limit.offenders().any())

    def _passes_with(self, changed: dict[str, Tensor]) -> bool:
        """Return whether the fault goes. Inputs that the tape refuses do not show that."""
        try:
            return not self._fails_with(changed)
        except _PROBE_ERRORS:
            return False

    def by_marks(self) -> list[InputCells]:
        """Find the cells of which the offenders are copies, give or take a constant.

        The input that holds the first offender comes first, since that is the one reported.
        """
        offending = self.limit.operand[self.limit.offenders()].double()
        origins: list[InputCells] = []
        explained = torch.zeros(len(offending), dtype=torch.bool)
        for key in self.keys:
            same_value = torch.isin(self.inputs[key].double(), offending)
            cells = self._follow_marks(key, same_value)
            if cells is None:
                cells = self._follow_marks(key, torch.ones_like(same_value))
            if cells is None or (explained & (cells >= 0)).any():
                continue
            place = 0 if cells[0] >= 0 else len(origins)
            origins.insert(place, InputCells(key, as_array(cells[cells >= 0]), "copied"))
            explained |= cells >= 0
            if explained.all():
                return origins
        return []

    def _follow_marks(self, key: str, chosen: Tensor) -> Tensor | None:
        """Return each offender's cell, or -1. Each chosen cell gets an amount of its own added."""
        places = chosen.reshape(-1).nonzero().squeeze(1)
        numbers = torch.arange(1, len(places) + 1)
        try:
            rising = self._arrivals(key, places, numbers)
            # A sum or a difference of cells also brings whole numbers, but others once the cells
            # are renumbered.
            falling = self._arrivals(key, places, numbers.flip(0))
        except _PROBE_ERRORS:
            return None
        if rising is None or falling is None or not rising.any():
            return None
        if not torch.equal(falling, torch.where(rising > 0, len(places) + 1 - rising, 0)):
            return None
        return torch.where(rising > 0, places[rising - 1], -1)

    def _arrivals(self, key: str, places: Tensor, numbers: Tensor) -> Tensor | None:
        """The number that reaches each offender, or 0. None if anything else does."""
        values = self.inputs[key]
        operand = self.limit.operand
        offenders = self.limit.offenders()
        marks = torch.zeros(values.shape, dtype=torch.long)
        marks.view(-1)[places] = numbers
        wide = values.double() if values.is_floating_point() else values.long()
        marks_fit = values.dtype is torch.float32 and len(places) * max(_MARKS) < _EXACT_IN_FLOAT32
        if marks_fit and not values.frac().any() and values.abs().max() < _EXACT_IN_FLOAT32:
            # ids held as floats are often written into a float32 tensor, which refuses doubles
            wide = values
        amounts = []
        for mark in _MARKS:
            marked = self._operand_with({key: wide + mark * marks})
            if marked.shape != operand.shape:
                return None
            amounts.append((marked.double() - operand.double())[offenders] / mark)
        arrived = amounts[0].round().long()
        if not all(torch.allclose(each, arrived.double(), rtol=0, atol=1e-3) for each in amounts):
            return None
        return arrived if 0 <= arrived.min() <= arrived.max() <= len(places) else None

    def by_repair(self) -> list[InputCells]:
        """Find the cells from which the offenders were computed one by one, as by a lookup."""
        offenders = self.limit.offenders().reshape(-1)
        if offenders.all():
            return []
        for key in self.keys:
            values = self.inputs[key].reshape(-1)
            if len(values) != len(offenders):
                continue
            repaired = torch.where(offenders, values[~offenders][0], values)
            if self._passes_with({key: repaired.view(self.inputs[key].shape)}):
                return [InputCells(key, as_array(offenders.nonzero().squeeze(1)), "computed")]
        return []

    def by_rows(self) -> list[InputCells]:
        """Find the rows that fail when each fills the batch, or the one cell of each."""
        first_sizes = {self.inputs[key].shape[:1] for key in self.keys}
        if len(first_sizes) != 1 or () in first_sizes:
            return []
        (count,) = first_sizes.pop()
        if count > _MAX_ROWS:
            return []
        try:
            fails = [self._fails_with(self._filled_with(row)) for row in range(count)]
        except _PROBE_ERRORS:
            return []
        failing = torch.tensor(fails, dtype=torch.bool)
        if not failing.any() or failing.all():
            return []
        for key in self.keys:
            if (cells := self._deciding_cells(key, failing)) is not None:
                return [InputCells(key, as_array(cells), "cells")]
        cells = torch.arange(self.inputs[self.keys[0]].numel()).view(count, -1)[failing].flatten()
        return [InputCells(self.keys[0], as_array(cells), "rows")]

    def _deciding_cells(self, key: str, failing: Tensor) -> Tensor | None:
        """Return each failing row's one cell that ends its fault, given a passing row's value."""
        rows = self.inputs[key].reshape(len(failing), -1)
        width = rows.shape[1]
        if width * int(failing.sum()) > _MAX_ROWS:
            return None
        passing = rows[~failing][0]
        cells = []
        for row in failing.nonzero().flatten().tolist():
            deciding = []
            for column in range(width):
                inputs = self._filled_with(row)
                inputs[key] = inputs[key].clone()
                inputs[key].view(rows.shape)[:, column] = passing[column]
                if self._passes_with(inputs):
                    deciding.append(row * width + column)
            if len(deciding) != 1:
                return None
            cells += deciding
        return torch.tensor(cells)

    def _filled_with(self, row: int) -> dict[str, Tensor]:
        return {
            key: self.inputs[key][row].expand(self.inputs[key].shape).contiguous()
            for key in self.keys
        }
