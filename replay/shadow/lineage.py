"""Trace an op's offending elements back to cells of the call's inputs, by changing the cells and looking again."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from ..cuda.limit import Limit
from ..store.tree import leaves
from .engine.tape import OtherPath, Tape
from .protocol import Lineage, Origin
from .run import Pass, Task

_MAX_ROWS = 512
_MARKS = (7, 11)  # two, so that a chance agreement does not pass for a trace
_EXACT_IN_FLOAT32 = 1 << 23
_HALF_PRECISION = (torch.bfloat16, torch.float16)


def trace_lineage(task: Task, run: Pass) -> Lineage | None:
    """Of the fault at which a recorded call stopped."""
    limit = run.ledger.failed
    if limit is None:
        return None
    in_batch = {
        leaf.key for leaf in leaves(task.request.call.inputs)
    }  # the other keys are the model's state
    return lineage_of(run.ledger.faults[0].op, limit, run.tape, task.inputs(), in_batch)


def lineage_of(
    op: str, limit: Limit, tape: Tape, inputs: dict[str, Tensor], in_batch: Container[str | None]
) -> Lineage:
    """Of the operand of the last check on ``tape``. Only the inputs with keys ``in_batch`` are followed."""
    operand = limit.operand.squeeze(-1) if op == "one_hot" else limit.operand
    values = as_array(operand)
    if not tape.usable:
        return Lineage(values)
    keys = [key for key in tape.last_operand_inputs() if key in in_batch]
    origins: list[Origin] = []
    if limit.derive is None:
        probe = _Probe(tape, inputs, keys, limit)
        origins = probe.by_marks() or probe.by_repair() or probe.by_rows()
    history = tape.last_operand_history()
    rounded_to = next(
        (str(dtype).removeprefix("torch.") for dtype in _HALF_PRECISION if dtype in history.dtypes),
        None,
    )
    return Lineage(values, tuple(origins), tuple(keys), history.counted, rounded_to)


def as_array(tensor: Tensor) -> np.ndarray:
    """Half precision is widened. Unlike `Tensor.numpy`, this works where torch was imported without NumPy."""
    tensor = tensor.detach().float() if tensor.dtype in _HALF_PRECISION else tensor.detach()
    if tensor.dtype is torch.bool:
        return as_array(tensor.to(torch.uint8)).astype(bool)
    return np.from_dlpack(tensor.contiguous())


@dataclasses.dataclass
class _Probe:
    tape: Tape
    inputs: dict[str, Tensor]
    keys: list[str]  # the inputs that the operand depends on
    limit: Limit

    def _operand_with(self, changed: dict[str, Tensor]) -> Tensor:
        return self.tape.last_operand(self.inputs | changed)

    def _fails_with(self, changed: dict[str, Tensor]) -> bool:
        return bool(
            dataclasses.replace(self.limit, operand=self._operand_with(changed)).offenders().any()
        )

    def by_marks(self) -> list[Origin]:
        """For an operand whose offenders are copies of cells, give or take a constant."""
        offending = self.limit.operand[self.limit.offenders()].double()
        origins, explained = [], torch.zeros(len(offending), dtype=torch.bool)
        for key in self.keys:
            same_value = torch.isin(self.inputs[key].double(), offending)
            cells = self._follow_marks(key, same_value)
            if cells is None:
                cells = self._follow_marks(key, torch.ones_like(same_value))
            if cells is None or (explained & (cells >= 0)).any():
                continue
            origins.append(Origin(key, as_array(cells[cells >= 0]), "copied"))
            explained |= cells >= 0
            if explained.all():
                return origins
        return []

    def _follow_marks(self, key: str, chosen: Tensor) -> Tensor | None:
        """Each offender's cell, or -1. Every chosen cell gets its own amount added, and what arrives names it."""
        places = chosen.reshape(-1).nonzero().squeeze(1)
        numbers = torch.arange(1, len(places) + 1)
        try:
            rising = self._arrivals(key, places, numbers)
            # A sum or a difference of cells also brings whole numbers, but others once the cells are renumbered.
            falling = self._arrivals(key, places, numbers.flip(0))
        except (
            OtherPath,
            RuntimeError,
            IndexError,
        ):  # a marked value may itself be used as an index
            return None
        if rising is None or falling is None or not rising.any():
            return None
        if not torch.equal(falling, torch.where(rising > 0, len(places) + 1 - rising, 0)):
            return None
        return torch.where(rising > 0, places[rising - 1], -1)

    def _arrivals(self, key: str, places: Tensor, numbers: Tensor) -> Tensor | None:
        """The number that reaches each offender, or 0. None if anything else does."""
        values, operand, offenders = self.inputs[key], self.limit.operand, self.limit.offenders()
        marks = (
            torch.zeros(values.numel(), dtype=torch.long)
            .index_put_((places,), numbers)
            .view(values.shape)
        )
        wide = values.double() if values.is_floating_point() else values.long()
        marks_fit = values.dtype is torch.float32 and len(places) * max(_MARKS) < _EXACT_IN_FLOAT32
        if marks_fit and not values.frac().any() and values.abs().max() < _EXACT_IN_FLOAT32:
            wide = values  # ids held as floats are often written into a float32 tensor, which refuses doubles
        amounts = []
        for mark in _MARKS:
            marked = self._operand_with({key: wide + mark * marks})
            if marked.shape != operand.shape:
                return None
            amounts.append((marked.double() - operand.double())[offenders] / mark)
        arrived = amounts[0].round().long()
        agree = all(
            torch.allclose(amount, arrived.double(), rtol=0, atol=1e-3) for amount in amounts
        )
        return arrived if agree and 0 <= arrived.min() <= arrived.max() <= len(places) else None

    def by_repair(self) -> list[Origin]:
        """For an operand computed cell by cell, as by a lookup: the fault goes when just those cells are replaced."""
        offenders = self.limit.offenders().reshape(-1)
        if offenders.all():
            return []
        for key in self.keys:
            values = self.inputs[key].reshape(-1)
            if len(values) != len(offenders):
                continue
            repaired = torch.where(offenders, values[~offenders][0], values).view(
                self.inputs[key].shape
            )
            with contextlib.suppress(OtherPath, RuntimeError, IndexError):
                if not self._fails_with({key: repaired}):
                    return [Origin(key, as_array(offenders.nonzero().squeeze(1)), "computed")]
        return []

    def by_rows(self) -> list[Origin]:
        """For an operand computed from whole rows, as a length is: the rows that fail when each fills the batch."""
        first_sizes = {self.inputs[key].shape[:1] for key in self.keys}
        if len(first_sizes) != 1 or () in first_sizes or min(first_sizes)[0] > _MAX_ROWS:
            return []
        count = min(first_sizes)[0]
        try:
            guilty = torch.tensor(
                [self._fails_with(self._filled_with(row)) for row in range(count)], dtype=torch.bool
            )
        except (OtherPath, RuntimeError, IndexError):
            return []
        if not guilty.any() or guilty.all():
            return []
        for key in self.keys:
            if (cells := self._deciding_cells(key, guilty)) is not None:
                return [Origin(key, as_array(cells), "cells")]
        cells = torch.arange(self.inputs[self.keys[0]].numel()).view(count, -1)[guilty].flatten()
        return [Origin(self.keys[0], as_array(cells), "rows")]

    def _deciding_cells(self, key: str, guilty: Tensor) -> Tensor | None:
        """The one cell of each guilty row that ends its fault when it gets an innocent row's value."""
        rows = self.inputs[key].reshape(len(guilty), -1)
        if rows.shape[1] * int(guilty.sum()) > _MAX_ROWS:
            return None
        cells = []
        for row in guilty.nonzero().flatten().tolist():
            deciding = [
                column
                for column in range(rows.shape[1])
                if self._passes_with(key, row, column, rows[~guilty][0])
            ]
            if len(deciding) != 1:
                return None
            cells.append(row * rows.shape[1] + deciding[0])
        return torch.tensor(cells)

    def _passes_with(self, key: str, row: int, column: int, innocent: Tensor) -> bool:
        inputs = self._filled_with(row)
        inputs[key] = inputs[key].clone()
        inputs[key].view(len(inputs[key]), -1)[:, column] = innocent[column]
        try:
            return not self._fails_with(inputs)
        except (OtherPath, RuntimeError, IndexError):
            return False

    def _filled_with(self, row: int) -> dict[str, Tensor]:
        return {
            key: self.inputs[key][row].expand(self.inputs[key].shape).contiguous()
            for key in self.keys
        }
