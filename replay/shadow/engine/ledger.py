"""Apply the CUDA rules to each op before it runs, and keep account of what they decided."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...cuda.limit import Limit, describe_breach, measure
from ...cuda.rules import Rule
from ...cuda.summary import total_of
from ...frameworks.callsite import nearest_source, running_modules, user_source
from ...results.finding import Extremes, Finding, Passed, Site, Undecided
from ..kernel_calls import KernelArgument, KernelCall
from .tape import Tape
from .unknown import Range


class WouldAssert(BaseException):
    """Ends a replay at the faulty op. Not an Exception, so that the model's own handlers let it pass."""


@dataclass
class Ledger:
    """The asserting ops of one pass, each with what its rule decided."""

    module_names: dict[int, str]
    stop_at_fault: bool = True
    checks: list[Passed] = field(
        default_factory=list
    )  # those that passed, and then the fault's site
    faults: list[Finding] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    # All of it in order: a number in ``checks``, an undecided op, or None for a kernel that may hide asserting ops.
    trail: list[int | Undecided | None] = field(default_factory=list)
    skipped: list[tuple[str, bool]] = field(
        default_factory=list
    )  # what was stepped over, and whether it may assert
    copies: dict[int, list[int]] = field(
        default_factory=dict
    )  # of each check, in the layers that repeat its own
    hiding_lines: set[str | None] = field(
        default_factory=set
    )  # that called the kernels in ``trail``
    kernel_calls: dict[KernelCall, None] = field(default_factory=dict)  # an ordered set
    failed: Limit | None = None
    renamed: str | None = None  # the op that the user called, where it arrives as another

    def judge(
        self,
        rule: Rule,
        limit: Limit,
        is_exact: bool,
        known: Callable[[], Range | None],
        guessed: bool,
        tape: Tape,
        on_host: bool,
    ) -> bool:
        """Enter one operand, and return whether the op's CPU kernel may run."""
        site = Site(self.renamed or rule.op, *self._place(), limit.name)
        if not is_exact:
            self._judge_range(rule, limit, limit.span_of_values(known), site, guessed)
            return False
        extremes = measure([limit])[0]
        passed = limit.allowed.covers(*extremes)
        if limit.unchecked or limit.holds_tensors:
            tape.reusable = False
        if passed or not limit.unchecked:
            tape.add_check(limit, len(self.checks), always=not passed)
            self._add(
                Passed(
                    site,
                    limit.bound,
                    extremes,
                    guessed,
                    True,
                    limit.operand.numel(),
                    total_of(limit),
                ),
                limit,
            )
        if passed:
            return True
        finding = replace(
            describe_breach(limit, extremes, site), after_guess=guessed, on_host=on_host
        )
        if limit.unchecked:
            self.warnings.append(finding)
            return False
        self.faults.append(finding)
        if self.failed is None:
            self.failed = limit
            if self.stop_at_fault:
                _stop(site.op, limit.operand, limit.bound, finding.value, list(finding.position))
        return False

    def _place(self) -> tuple[str | None, str | None]:
        """The innermost running module of the model, and the user's line."""
        frame = sys._getframe()
        known = (
            module for module in map(id, running_modules(frame)) if module in self.module_names
        )
        return self.module_names.get(next(known, 0)), user_source(frame, "")

    def _judge_range(
        self, rule: Rule, limit: Limit, known: Range | None, site: Site, guessed: bool
    ) -> None:
        if known and limit.allowed.covers(*known):
            self._add(
                Passed(site, limit.bound, Extremes(*known), guessed, False, limit.operand.numel()),
                limit,
            )
        elif not limit.unchecked:
            narrow = Extremes(*known) if known and known[1] - known[0] < 2**31 else None
            shape = tuple(limit.operand.shape)
            self.undecided.append(
                Undecided(site, limit.bound, narrow, shape, rule.needs_recording, guessed)
            )
            self.trail.append(self.undecided[-1])

    def _add(self, check: Passed, limit: Limit) -> None:
        if not limit.unchecked:
            self.trail.append(len(self.checks))
        self.checks.append(check)

    def stepped_over(self, name: str | None, may_assert: bool) -> None:
        """Enter a kernel whose inner ops the replay does not see. Without a ``name``, no report mentions it."""
        self.trail.append(None)
        self.hiding_lines.add(nearest_source(sys._getframe(), ""))
        if name is not None:
            self.skipped.append((name, may_assert))

    def note_kernel_call(self, kernel: str, arguments: tuple[KernelArgument, ...]) -> None:
        self.kernel_calls[KernelCall(kernel, *self._place(), arguments)] = None


def _stop(
    op: str, operand: torch.Tensor, bound: int | None, value: Any, position: list[int]
) -> None:
    """The debugger opens here. The arguments are the fault; `up` leads through the model's frames."""
    raise WouldAssert(
        f"{op} would assert: operand{position} = {value}" + (f", bound {bound}" if bound else "")
    )
