"""Enter a layer's checks in the ledger again, under the names of a twin."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ...results.finding import Finding, Passed, Undecided
from ..engine.ledger import Ledger

Renaming = dict[str | None, str | None]
AtSite = TypeVar("AtSite", Passed, Undecided)


class Mark(NamedTuple):
    """How long each of a ledger's lists is."""

    checks: int
    trail: int
    warnings: int
    skipped: int
    faults: int

    @classmethod
    def of(cls, ledger: Ledger) -> Mark:
        return cls(*(len(getattr(ledger, name)) for name in cls._fields))


@dataclass
class Entries:
    checks: list[Passed]
    trail: list[int | Undecided | None]  # a check's number counts from the first of ``checks``
    warnings: list[Finding]
    skipped: list[tuple[str, bool]]

    @classmethod
    def since(cls, mark: Mark, ledger: Ledger) -> Entries:
        trail = [
            entry - mark.checks if isinstance(entry, int) else entry
            for entry in ledger.trail[mark.trail :]
        ]
        return cls(
            ledger.checks[mark.checks :],
            trail,
            ledger.warnings[mark.warnings :],
            ledger.skipped[mark.skipped :],
        )

    def __bool__(self) -> bool:
        return bool(self.checks or self.trail or self.warnings or self.skipped)

    def agrees_with(self, other: Entries) -> bool:
        return self == other and list(map(vars, self.checks)) == list(map(vars, other.checks))

    def renamed(self, names: Renaming) -> Entries:
        return Entries(
            [_moved(check, names) for check in self.checks],
            [
                _moved(entry, names) if isinstance(entry, Undecided) else entry
                for entry in self.trail
            ],
            [
                replace(warning, module=names.get(warning.module, warning.module))
                for warning in self.warnings
            ],
            [(names.get(name) or name, may_assert) for name, may_assert in self.skipped],
        )

    def enter(self, ledger: Ledger, original: Mark) -> None:
        """``original`` is where the twin's own entries begin."""
        first = len(ledger.checks)
        for number in range(len(self.checks)):
            ledger.copies.setdefault(original.checks + number, []).append(first + number)
        ledger.checks += self.checks
        ledger.trail += [entry + first if isinstance(entry, int) else entry for entry in self.trail]
        ledger.undecided += [entry for entry in self.trail if isinstance(entry, Undecided)]
        ledger.warnings += self.warnings
        ledger.skipped += self.skipped


def _moved(entry: AtSite, names: Renaming) -> AtSite:
    module = entry.site.module
    return replace(entry, site=replace(entry.site, module=names.get(module, module)))
