"""What a layer's call left behind, to be repeated for another: ledger entries, and a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ... import torchapi
from ...results.finding import Finding, PassedOperand, Undecided
from ..device.gradients import needs_grad, set_needs_grad
from ..engine.ledger import OpLedger
from ..engine.placement import Placement
from ..engine.shapes import TensorMeta
from ..engine.unknown import StorageValues, Unknown
from .description import VALUE_TYPES, Opaque, RealTensors


@dataclass
class ResultCopier:
    """Copies what a layer returned, as `copy.deepcopy` would, to serve as a skipped layer's result.

    A layer may hand on what it was given. ``copies`` starts with the counterpart of each such
    thing, so that the skipped layer hands on its own.
    """

    copies: dict[int, Any]  # by the id of the original
    placement: Placement
    allows: Callable[[Any], bool] = lambda value: True  # where it says no, `copy` raises Opaque

    def copy(self, value: Any) -> Any:
        if type(value) in VALUE_TYPES:
            return value
        if id(value) not in self.copies:
            if not self.allows(value):
                raise Opaque
            self.copies[id(value)] = self._new(value)
        return self.copies[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind is Unknown:
            tensor = Unknown(TensorMeta.of(value), self.copy(value.contents))
            return set_needs_grad(tensor, needs_grad(value))
        if kind is StorageValues:
            return StorageValues(**vars(value))
        if kind is Tensor:
            number = value.clone()
            self.placement.put([number], self.placement.is_on_device(value))
            return number
        if kind is dict:
            return {key: self.copy(item) for key, item in value.items()}
        return kind(map(self.copy, value))


def is_copyable(value: Any, real: RealTensors) -> bool:
    """Return whether a copy of something that a layer has made is as good as the original."""
    kind = type(value)
    if kind is Unknown:  # not if more is known of it than its contents say
        return len(vars(value)) == (2 if needs_grad(value) else 1)
    if kind is Tensor:
        is_own_number = value.dim() == 0 and torchapi.base_of(value) is value
        return is_own_number and real.is_fixed(value)
    if kind is dict:
        return all(type(key) in VALUE_TYPES for key in value)
    return kind in (tuple, list, StorageValues)


Renaming = dict[str | None, str | None]
AtSite = TypeVar("AtSite", PassedOperand, Undecided)


class LedgerLengths(NamedTuple):
    """How long each of a ledger's lists is."""

    checks: int
    sequence: int
    warnings: int
    skipped: int
    faults: int

    @classmethod
    def of(cls, ledger: OpLedger) -> LedgerLengths:
        return cls(*(len(getattr(ledger, name)) for name in cls._fields))


@dataclass
class LedgerEntries:
    """What one call of a layer added to the ledger."""

    checks: list[PassedOperand]
    sequence: list[int | Undecided | None]  # a check's number counts from the first of ``checks``
    warnings: list[Finding]
    skipped: list[tuple[str, bool]]

    @classmethod
    def since(cls, mark: LedgerLengths, ledger: OpLedger) -> LedgerEntries:
        sequence = [
            entry - mark.checks if isinstance(entry, int) else entry
            for entry in ledger.sequence[mark.sequence :]
        ]
        warnings = ledger.warnings[mark.warnings :]
        return cls(ledger.checks[mark.checks :], sequence, warnings, ledger.skipped[mark.skipped :])

    def __bool__(self) -> bool:
        return bool(self.checks or self.sequence or self.warnings or self.skipped)

    def agrees_with(self, other: LedgerEntries) -> bool:
        """Return whether they are equal, also in the fields of a check that `==` leaves out."""
        return self == other and list(map(vars, self.checks)) == list(map(vars, other.checks))

    def renamed(self, names: Renaming) -> LedgerEntries:
        """Return the entries with each module's name replaced by its counterpart's."""
        sequence = [_moved(op, names) if isinstance(op, Undecided) else op for op in self.sequence]
        return LedgerEntries(
            [_moved(check, names) for check in self.checks],
            sequence,
            [replace(op, module=names.get(op.module, op.module)) for op in self.warnings],
            [(names.get(name) or name, may_assert) for name, may_assert in self.skipped],
        )

    def enter(self, ledger: OpLedger, original: LedgerLengths) -> None:
        """Add the entries as copies of those that begin at ``original``."""
        first = len(ledger.checks)
        for number in range(len(self.checks)):
            ledger.copies.setdefault(original.checks + number, []).append(first + number)
        ledger.checks += self.checks
        ledger.sequence += [
            entry + first if isinstance(entry, int) else entry for entry in self.sequence
        ]
        ledger.undecided += [entry for entry in self.sequence if isinstance(entry, Undecided)]
        ledger.warnings += self.warnings
        ledger.skipped += self.skipped


def _moved(entry: AtSite, names: Renaming) -> AtSite:
    module = entry.site.module
    return replace(entry, site=replace(entry.site, module=names.get(module, module)))
