"""Judge a fix against the training loop's own ops, such as its loss. That code is never rerun.

The capture holds the extremes that each such op got in each step. A field of the batch that had the
same extremes in every step is taken for its operand. A bound that was one of the model's output
sizes follows the changed model. So a table that grows while the output layer does not is caught:
the labels of the failing batch then pass the bound of the loop's `cross_entropy`.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...results.finding import BriefFinding, Site, cell
from ...store.files import DamagedRecord
from ...store.rank import Batch
from ...store.records import TappedOp
from ...store.tree import leaves

Shapes = list[tuple[int, ...]]

_DEFAULT_IGNORE = -100
_USUAL_MARKS = (-100, -1, 255)
_LOSS = "nll_loss"  # its bound is the width of the scores. Any other op's may only happen to equal that.
_MOST_STEPS_COMPARED = 16


class OutputChange(NamedTuple):
    """What the job's model and the changed one return for the same inputs."""

    before: Shapes
    after: Shapes

    def new_size(self, size: int) -> int | None:
        """Return what an output size has become. None if there was no such size, or several results."""
        pairs = [(old, new) for old, new in zip(self.before, self.after) if len(old) == len(new)]
        sizes = {
            new_size
            for old, new in pairs
            for old_size, new_size in zip(old, new)
            if old_size == size
        }
        changed = sizes - {size} or sizes
        return changed.pop() if len(changed) == 1 else None

    @property
    def shrinks_nothing(self) -> bool:
        if list(map(len, self.before)) != list(map(len, self.after)):
            return False
        return all(
            old <= new for shapes in zip(self.before, self.after) for old, new in zip(*shapes)
        )


@dataclass(frozen=True)
class Change:
    """A fix, as far as the loop can tell."""

    changes_model: bool = False
    outputs: OutputChange | None = None  # of a changed model; None where no call ran to its end
    # Takes a field's name and recorded values, and gives the new values, or None if the new batch lacks the field.
    new_values: Callable[[str, np.ndarray], np.ndarray | None] | None = None


class Judgement(NamedTuple):
    passed: bool | None
    text: str
    is_judged: bool = True
    fault: BriefFinding | None = None


class _Operand(NamedTuple):
    """A field of the batch, as the loop hands it to the op."""

    name: str
    skipped: int  # leading positions of each row, as a language model's labels leave out the first

    def mask(self, values: np.ndarray) -> np.ndarray:
        used = np.ones(values.shape, bool)
        if self.skipped and values.ndim:
            used[..., : self.skipped] = False
        return used


def loop_ops_of(batches: Iterable[Batch], without: Site) -> list[LoopOp]:
    """Return each line of the loop that ran an asserting op on these batches."""
    seen: dict[tuple[str, str, str | None], list[tuple[Batch, TappedOp]]] = defaultdict(list)
    for batch in batches:
        for op in batch.tapped:
            if not op.in_model and op.operand_at_line != without.operand_at_line:
                seen[op.operand_at_line].append((batch, op))
    return [LoopOp(uses) for uses in seen.values()]


def integer_fields(batch: Batch) -> dict[str, np.ndarray]:
    """Return those of the loader's batch or, without one, of the model's inputs."""
    try:
        if batch.fetches:
            tree, arrays = batch.fetches[0].batch, batch.fetches[0].arrays()
        elif batch.calls:
            tree, arrays = batch.calls[0].inputs, batch.calls[0].arrays()
        else:
            return {}
    except DamagedRecord:
        return {}
    fields = {leaf.name: arrays[leaf.key] for leaf in leaves(tree) if leaf.key}
    return {
        name: values.astype(np.int64)
        for name, values in fields.items()
        if values.dtype.kind in "iu"
    }


class LoopOp:
    """One line of the loop, with what it got in each recorded step."""

    def __init__(self, uses: list[tuple[Batch, TappedOp]]) -> None:
        self._uses = uses
        self._op = uses[-1][1]
        self._name = f"the loop's {self._op.op}" + (
            f" at {self._op.source}" if self._op.source else ""
        )
        self._ignored = {_DEFAULT_IGNORE} if self._op.op == _LOSS else set()
        bounds = {op.bound for _, op in uses}
        self.bound = bounds.pop() if len(bounds) == 1 else None

    def judge(self, batch: Batch, change: Change) -> Judgement:
        """Return whether this line would pass on ``batch`` after ``change``."""
        if self.bound is None:
            return self._not_judged(True, "whose limit is not a fixed size")
        new = _new_bound(self.bound, change)
        if new is None:
            is_safe = change.outputs is not None and change.outputs.shrinks_nothing
            return self._not_judged(
                is_safe or None, "whose bound may have changed with the model's output"
            )
        fields = integer_fields(batch)
        operands = [operand for operand in self._operands if operand.name in fields]
        judgements = [self._on(operand, fields[operand.name], change, new) for operand in operands]
        if (
            judgements
            and len({judgement.passed for judgement in judgements}) == 1
            and not judgements[0].passed
        ):
            return judgements[0]
        worst_batch, worst = max(self._uses, key=lambda use: use[1].highest)
        if worst.highest >= new and change.new_values is None:
            value = int(worst.highest)
            return self._failure(f"it got {value} in batch {worst_batch.step}", value, (), new)
        if judgements and all(judgement.passed for judgement in judgements):
            return judgements[0]
        return self._not_judged(
            new >= self.bound or None, "whose operand was not found in the batch"
        )

    def _not_judged(self, passed: bool | None, why: str) -> Judgement:
        return Judgement(passed, f"{self._name}, {why}", is_judged=False)

    @functools.cached_property
    def _operands(self) -> list[_Operand]:
        """The fields that had the op's extremes in every step."""
        earlier = [(integer_fields(batch), op) for batch, op in self._uses[-_MOST_STEPS_COMPARED:]]
        for skipped in (0, 1):
            operands = [_Operand(name, skipped) for name in earlier[-1][0]]
            found = [
                o
                for o in operands
                if all(self._fits(o, then.get(o.name), op) for then, op in earlier)
            ]
            if found:
                return found
        return []

    def _fits(self, operand: _Operand, values: np.ndarray | None, op: TappedOp) -> bool:
        """Whether the op may have got these values. It passed, so one outside its range is the label that it skips."""
        if values is None:
            return False
        values = values[operand.mask(values)]
        inside = (values >= 0) & (values < (self.bound or 0))
        outside = set(np.unique(values[~inside]).tolist())
        if not inside.any() or len(outside) > int(op.op == _LOSS):
            return False
        fits = bool((values[inside].min(), values[inside].max()) == op.extremes)
        if fits and outside:
            self._ignored = outside
        return fits

    def _on(self, operand: _Operand, recorded: np.ndarray, change: Change, new: int) -> Judgement:
        given = change.new_values(operand.name, recorded) if change.new_values else recorded
        values = recorded if given is None else given
        offenders = (
            operand.mask(values)
            & ((values < 0) | (values >= new))
            & ~np.isin(values, list(self._ignored))
        )
        if not offenders.any():
            return Judgement(True, f"{operand.name} fits {self._name}")
        position = tuple(int(n) for n in np.argwhere(offenders)[0])
        value = int(values[position])
        if given is None:
            return self._not_judged(
                None, f"as it would refuse {value} in {operand.name}, which your batch lacks"
            )
        if self._op.op == _LOSS and value in _USUAL_MARKS and not 0 <= value < (self.bound or 0):
            return self._not_judged(
                None, f"which gets {value} in {operand.name} and may be set to ignore it"
            )
        return self._failure(f"{cell(operand.name, position)} = {value}", value, position, new)

    def _failure(self, what: str, value: int, position: tuple[int, ...], new: int) -> Judgement:
        text = f"{self._name}: {what}, allowed 0..{new - 1}"
        if self._op.op != _LOSS:
            return Judgement(
                None, f"{text}{', if that follows the model' if new != self.bound else ''}"
            )
        return Judgement(
            False,
            text,
            fault=BriefFinding(self._op.op, None, value, new, position, self._op.source),
        )


def _new_bound(old: int, change: Change) -> int | None:
    if not change.changes_model:
        return old
    if change.outputs is None:
        return None
    return old if change.outputs.before == change.outputs.after else change.outputs.new_size(old)
