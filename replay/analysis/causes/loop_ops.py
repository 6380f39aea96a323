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

from ...cuda.table import takes_class_labels
from ...results.finding import BriefFinding, Site, cell
from ...shadow.protocol import may_score
from ...store.rank import Batch
from ...store.records import TappedOp
from ..facts.inputs import axes_of_size, integer_fields

Shapes = list[tuple[int, ...]]

_DEFAULT_IGNORE = -100
_USUAL_MARKS = (-100, -1, 255)
# Its bound is the width of the scores. Any other op's may only happen to equal that.
_LOSS = "nll_loss"
_MOST_STEPS_COMPARED = 16


def reads_scores(op: str, operand: str, width: int | None) -> bool:
    """Return whether an op of the loop picks one place of each row, as of a model's scores.

    Only then does its bound follow a wider output. That of `one_hot(labels, 5)` or `alpha[labels]`
    is written out in the loop. ``width`` is the operand's last size.
    """
    if op == "gather":
        return width == 1
    if op == "index":
        return operand not in ("index", "dim0_index")
    return takes_class_labels(op)


class OutputChange(NamedTuple):
    """What the job's model and the changed one return for the same inputs."""

    before: Shapes
    after: Shapes

    def new_size(self, size: int) -> int | None:
        """Return what an output size has become, or None if that is not one number."""
        sizes = set()
        for old, new in zip(self.before, self.after):
            if len(old) == len(new):
                sizes |= {new[axis] for axis in axes_of_size(old, size)}
        changed = sizes - {size} or sizes
        return changed.pop() if len(changed) == 1 else None

    def keeps(self, size: int) -> bool:
        """Return whether some output still scores ``size`` choices."""
        return any(may_score(shape, size) for shape in self.after)

    @property
    def shrinks_nothing(self) -> bool:
        if list(map(len, self.before)) != list(map(len, self.after)):
            return False
        return all(
            old <= new for shapes in zip(self.before, self.after) for old, new in zip(*shapes)
        )


@dataclass(frozen=True)
class LoopChange:
    """A fix, as far as the loop can tell."""

    changes_model: bool = False
    outputs: OutputChange | None = None  # of a changed model; None where no call ran to its end
    # Takes a field's name and recorded values, and gives the new values, or None if the new batch
    # lacks the field.
    new_values: Callable[[str, np.ndarray], np.ndarray | None] | None = None


class LoopJudgement(NamedTuple):
    """Whether a line of the loop passes after a change, and why. None is for unknown."""

    passed: bool | None
    text: str
    is_judged: bool = True
    fault: BriefFinding | None = None


class _BatchOperand(NamedTuple):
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


class LoopOp:
    """One line of the loop, with what it got in each recorded step."""

    def __init__(self, uses: list[tuple[Batch, TappedOp]]) -> None:
        self._uses = uses
        _, self._op = uses[-1]
        self._is_loss = self._op.op == _LOSS
        self._name = f"the loop's {self._op.op}"
        if self._op.source:
            self._name += f" at {self._op.source}"
        self._ignored = {_DEFAULT_IGNORE} if self._is_loss else set()
        bounds = {op.bound for _, op in uses}
        self.bound = bounds.pop() if len(bounds) == 1 else None

    def judge(self, batch: Batch, change: LoopChange) -> LoopJudgement:
        """Return whether this line would pass on ``batch`` after ``change``."""
        if self.bound is None:
            return self._not_judged("whose limit is not a fixed size", is_safe=True)
        new = _new_bound(self.bound, change)
        if new is None:
            is_safe = change.outputs is not None and change.outputs.shrinks_nothing
            return self._not_judged("whose bound may have changed with the model's output", is_safe)
        judgement = self._under(new, batch, change)
        op = self._op
        if judgement.passed and new > self.bound and not reads_scores(op.op, op.operand, op.width):
            return self._under(self.bound, batch, change)  # it may not have followed the model
        return judgement

    def _under(self, new: int, batch: Batch, change: LoopChange) -> LoopJudgement:
        """Return the judgement for a bound of ``new``."""
        fields = integer_fields(batch)
        operands = [operand for operand in self._operands if operand.name in fields]
        judgements = [self._on(operand, fields[operand.name], change, new) for operand in operands]
        answers = {judgement.passed for judgement in judgements}
        if answers in ({False}, {None}):
            return judgements[0]
        worst_batch, worst = max(self._uses, key=lambda use: use[1].highest)
        if worst.highest >= new and change.new_values is None:
            value = int(worst.highest)
            return self._failure(f"it got {value} in batch {worst_batch.step}", value, (), new)
        if answers == {True}:
            return judgements[0]
        is_no_smaller = new >= (self.bound or 0)
        return self._not_judged("whose operand was not found in the batch", is_no_smaller)

    def _not_judged(self, why: str, is_safe: bool = False) -> LoopJudgement:
        return LoopJudgement(is_safe or None, f"{self._name}, {why}", is_judged=False)

    @functools.cached_property
    def _operands(self) -> list[_BatchOperand]:
        """The fields that had the op's extremes in every step."""
        steps = [(integer_fields(batch), op) for batch, op in self._uses[-_MOST_STEPS_COMPARED:]]
        names, _ = steps[-1]

        def always_fits(operand: _BatchOperand) -> bool:
            return all(self._fits(operand, fields.get(operand.name), op) for fields, op in steps)

        for skipped in (0, 1):
            candidates = [_BatchOperand(name, skipped) for name in names]
            if found := list(filter(always_fits, candidates)):
                return found
        return []

    def _fits(self, operand: _BatchOperand, values: np.ndarray | None, op: TappedOp) -> bool:
        """Whether the op may have got these values.

        It passed, so one outside its range is the label that it skips.
        """
        if values is None:
            return False
        values = values[operand.mask(values)]
        inside = (values >= 0) & (values < (self.bound or 0))
        outside = set(np.unique(values[~inside]).tolist())
        if not inside.any() or len(outside) > (1 if self._is_loss else 0):
            return False
        fits = bool((values[inside].min(), values[inside].max()) == op.extremes)
        if fits and outside:
            self._ignored = outside
        return fits

    def _on(
        self, operand: _BatchOperand, recorded: np.ndarray, change: LoopChange, new: int
    ) -> LoopJudgement:
        name = operand.name
        given = change.new_values(name, recorded) if change.new_values else recorded
        values = recorded if given is None else given
        is_read = operand.mask(values) & ~np.isin(values, list(self._ignored))
        offenders = is_read & ((values < 0) | (values >= new))
        if not offenders.any():
            return LoopJudgement(True, f"{name} fits {self._name}")
        position = tuple(np.argwhere(offenders)[0].tolist())
        value = int(values[position])
        if given is None:
            return self._not_judged(f"as it would refuse {value} in {name}, which your batch lacks")
        was_a_class = 0 <= value < (self.bound or 0)
        if self._is_loss and value in _USUAL_MARKS and not was_a_class:
            return self._not_judged(f"which gets {value} in {name} and may be set to ignore it")
        return self._failure(f"{cell(name, position)} = {value}", value, position, new)

    def _failure(self, what: str, value: int, position: tuple[int, ...], new: int) -> LoopJudgement:
        text = f"{self._name}: {what}, allowed 0..{new - 1}"
        if self._is_loss:
            fault = BriefFinding(self._op.op, None, value, new, position, self._op.source)
            return LoopJudgement(False, text, fault=fault)
        if new != self.bound:
            text += ", if that follows the model"
        return LoopJudgement(None, text)


def _new_bound(old: int, change: LoopChange) -> int | None:
    if not change.changes_model:
        return old
    if change.outputs is None:
        return None
    return old if change.outputs.before == change.outputs.after else change.outputs.new_size(old)
