"""Answer Python where it reads an unknown value, as in ``if scores.max() > 0``.

The answer is a guess, so nothing that follows from it is evidence. Each guess is logged by its
line, and the pass runs again with the other answer there, or with the ends of the number's range. A
result stands only if every such pass leads to it: see outcomes.py.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...frameworks.callsite import is_replay_frame, library_source, stack
from ...frameworks.libraries import package_of
from ..errors import Unreplayable
from .shapes import TensorMeta
from .unknown import Range

Line = tuple[CodeType, int]
_MAX_READS_AT_ONE_LINE = 20_000
_MAX_IDLE_ROUNDS = 64
_WIDEST_GUESSED_RANGE = 1 << 16


class Branch(NamedTuple):
    """A guessed truth value, and who read it."""

    key: str  # as in `Guesses.forced`
    answer: bool
    instruction: tuple[CodeType, int]  # the innermost, be it torch's, and its offset


@dataclass
class Guesses:
    """One way of guessing, and the log of the guesses that a pass made in that way."""

    forced: dict[str, bool] = field(default_factory=dict)  # the answer to give, by source line
    lean: int = 0  # -1 or 1 to guess the lowest or highest numbers, and 0 for random ones
    seed: int = 0
    branches: dict[str, set[bool]] = field(default_factory=dict)  # the answers given at each line
    numbers: set[str] = field(default_factory=set)  # lines that read a guessed number or size
    checks: frozenset[str] = frozenset()  # forced lines at which the other answer raises
    unsized: str | None = None  # the first op whose result has a size that no guess covers
    latest: dict[Line, Branch] = field(default_factory=dict)  # at each line outside torch, in order
    has_untried_alternatives: bool = False  # set on a replay's first guesses
    cut_a_loop: bool = False  # one that went on and on, with no asserting op in it
    _idle_rounds: Counter[tuple[str, int]] = field(default_factory=Counter)
    _reads: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(self.seed)

    def __bool__(self) -> bool:
        return bool(self.branches or self.numbers)

    def anew(self, **changes: Any) -> Guesses:
        """Return this way of guessing with an empty log, and with these fields changed."""
        fresh = Guesses(self.forced, self.lean, self.seed, checks=self.checks)
        return replace(fresh, **changes)

    def _count_read(self, frame: FrameType) -> str:
        line = library_source(frame, frame.f_lineno)
        self._reads[line] += 1
        if self._reads[line] > _MAX_READS_AT_ONE_LINE:
            raise Unreplayable(f"the loop at {line} ends on a value that depends on the weights")
        return line

    def branch(self, plausible: bool, checks: int = 0) -> bool:
        """Return the answer for this line. ``checks`` counts the pass's asserting ops so far."""
        reader, caller = _readers()
        key = self._count_read(caller)
        if reader is not caller:  # one call into torch may make several tests
            key += f" (in {library_source(reader, reader.f_lineno)})"
        answer = self.forced.get(key, plausible)
        self._idle_rounds[key, checks] += 1
        if self._idle_rounds[key, checks] > _MAX_IDLE_ROUNDS and key not in self.checks:
            self.cut_a_loop = True  # as a solver's, which runs until it converges
            answer = bool(self._idle_rounds[key, checks] % 2)
        self.branches.setdefault(key, set()).add(answer)
        line = caller.f_code, caller.f_lineno
        self.latest.pop(line, None)
        self.latest[line] = Branch(key, answer, (reader.f_code, reader.f_lasti))
        return answer

    def number(self, plausible: Any, known: Range | None) -> Any:
        """Return a guess at a number within ``known``. Without a narrow range, it only varies."""
        self.note_number()
        if self.lean and known and known[1] - known[0] <= _WIDEST_GUESSED_RANGE:
            return type(plausible)(known[1] if self.lean > 0 else known[0])
        return plausible + 7 if self.lean > 0 else plausible

    def note_number(self) -> None:
        self.numbers.add(self._count_read(_readers()[1]))

    def invent(self, like: Tensor | TensorMeta, known: Range | None) -> Tensor:
        """Return values within ``known`` for a tensor that has none."""
        low, high = known if known and known[1] - known[0] <= 1 << 32 else (0, 1)
        if like.dtype.is_floating_point or like.dtype.is_complex:
            values = torch.rand(like.shape, generator=self._generator) * (high - low) + low
        elif self.lean:
            values = torch.full(like.shape, high if self.lean > 0 else low)
        else:
            values = torch.randint(int(low), int(high) + 1, like.shape, generator=self._generator)
        return values.to(like.dtype)

    def met(self) -> set[tuple[str, bool]]:
        """Each line at which this run guessed, and whether it guessed a number there."""
        return {(key, False) for key in self.branches} | {(line, True) for line in self.numbers}

    def alternatives(self, explored: Set[tuple[str, bool]] = frozenset()) -> list[Guesses]:
        """Return the other ways to go at the lines that this pass met and no earlier one did."""
        others = []
        for key, given in self.branches.items():
            if key in self.forced or (key, False) in explored:
                continue
            for answer in (False, True):
                if given != {answer}:
                    others.append(self.anew(forced=self.forced | {key: answer}))
        has_new_numbers = any((line, True) not in explored for line in self.numbers)
        if has_new_numbers and not (self.lean or self.seed):
            others += self.anew(seed=1), self.anew(lean=1), self.anew(lean=-1)
        return others

    def path(self) -> frozenset[tuple[str, bool]]:
        """The answers that were forced to explore them.

        Runs with one path differ only in their numbers.
        """
        return frozenset(item for item in self.forced.items() if item[0] not in self.checks)


def _readers() -> tuple[FrameType, FrameType]:
    """The innermost frame that is not ours, and the innermost that is not torch's either."""
    frames = (frame for frame in stack(sys._getframe()) if not is_replay_frame(frame))
    reader = caller = next(frames)
    while is_torchs(caller):
        caller = next(frames)
    return reader, caller


def is_torchs(frame: FrameType) -> bool:
    """Return True for torch's frames, and for those of the helpers that it and we call through."""
    return package_of(frame.f_globals.get("__name__")) in ("torch", "contextlib", "unittest")
