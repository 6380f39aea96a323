"""The ledger, which applies CUDA's rules to each op before it runs, and keeps what they decided."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace

from ...cuda.limit import Limit, describe_breach, measure
from ...cuda.summary import total_of
from ...cuda.table.entry import Rule
from ...frameworks.callsite import nearest_source, running_modules, user_source
from ...results.finding import Extremes, Finding, PassedOperand, Site, Undecided
from ..protocol import KernelArgument, KernelCall
from .tape import Tape
from .unknown import Range


class WouldAssert(BaseException):
    """The signal that ends a replay at the faulty op.

    It is not an Exception, so that the model's own handlers let it pass.
    """


@dataclass
class OpLedger:
    """The asserting ops of one pass, each with what its rule decided."""

    module_names: dict[int, str]
    stop_at_fault: bool = True
    # The operands that passed. A faulty one has an entry too, which gives its site to the tape.
    checks: list[PassedOperand] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    undecided: list[Undecided] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)  # where CUDA reads on without asserting
    # The ops in the order in which they ran: a number in ``checks``, an undecided op, or None for
    # a kernel that may hide asserting ops.
    sequence: list[int | Undecided | None] = field(default_factory=list)
    hiding_lines: set[str | None] = field(default_factory=set)  # which called those kernels
    # The name of each kernel or module that was stepped over, and whether it may assert.
    skipped: list[tuple[str, bool]] = field(default_factory=list)
    # By a check's number: the numbers of its copies, in the layers that repeat its own.
    copies: dict[int, list[int]] = field(default_factory=dict)
    kernel_calls: dict[KernelCall, None] = field(default_factory=dict)  # an ordered set
    failed: Limit | None = None  # the first fault's
    renamed: str | None = None  # the op that the user called, where it arrives as another

    def judge_values(
        self, rule: Rule, limit: Limit, guessed: bool, tape: Tape, on_host: bool
    ) -> bool:
        """Enter an exact operand, and return whether it passes."""
        site = self._site(rule, limit)
        extremes = measure([limit])[0]
        passed = limit.allowed.covers(*extremes)
        if limit.unchecked or limit.holds_tensors:
            tape.reusable = False
        if passed or not limit.unchecked:
            tape.add_check(limit, len(self.checks), always=not passed)
            size = limit.operand.numel()
            check = PassedOperand(site, limit.bound, extremes, guessed, True, size, total_of(limit))
            self._add(check, limit)
        if passed:
            return True
        breach = describe_breach(limit, extremes, site)
        finding = replace(breach, after_guess=guessed, on_host=on_host)
        if limit.unchecked:
            self.warnings.append(finding)
            return False
        self.faults.append(finding)
        if self.failed is None:
            self.failed = limit
            if self.stop_at_fault:
                bound = f", bound {limit.bound}" if limit.bound else ""
                cell = f"operand{list(finding.position)} = {finding.value}"
                raise WouldAssert(f"{site.op} would assert: {cell}{bound}")
        return False

    def judge_range(self, rule: Rule, limit: Limit, guessed: bool, known: Range | None) -> None:
        """Enter an unknown operand. It passes if its whole range does, and is else undecided."""
        site = self._site(rule, limit)
        if known and limit.allowed.covers(*known):
            size = limit.operand.numel()
            check = PassedOperand(site, limit.bound, Extremes(*known), guessed, False, size)
            self._add(check, limit)
        elif not limit.unchecked:
            narrow = Extremes(*known) if known and known[1] - known[0] < 2**31 else None
            shape = tuple(limit.operand.shape)
            undecided = Undecided(site, limit.bound, narrow, shape, rule.needs_recording, guessed)
            self.undecided.append(undecided)
            self.sequence.append(undecided)

    def _site(self, rule: Rule, limit: Limit) -> Site:
        return Site(self.renamed or rule.op, *self._place(), limit.name)

    def _place(self) -> tuple[str | None, str | None]:
        """Return the innermost running module of the model, and the user's line."""
        frame = sys._getframe()
        known = filter(self.module_names.__contains__, map(id, running_modules(frame)))
        return self.module_names.get(next(known, 0)), user_source(frame, "")

    def _add(self, check: PassedOperand, limit: Limit) -> None:
        if not limit.unchecked:
            self.sequence.append(len(self.checks))
        self.checks.append(check)

    def note_hidden_ops(self) -> None:
        """Enter a kernel whose inner ops the job may have recorded, and a replay does not see."""
        self.sequence.append(None)
        self.hiding_lines.add(nearest_source(sys._getframe(), ""))

    def note_kernel_call(self, kernel: str, arguments: tuple[KernelArgument, ...]) -> None:
        self.kernel_calls[KernelCall(kernel, *self._place(), arguments)] = None
