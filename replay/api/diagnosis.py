"""The values that the Python API returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..jsonform import Json
from ..results.diagnosis import Report
from ..text import printable


class Fields(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _with_attributes(value: Any) -> Any:
    if isinstance(value, dict):
        return Fields({key: _with_attributes(item) for key, item in value.items()})
    return [_with_attributes(item) for item in value] if isinstance(value, list) else value


class Diagnosis:
    """The report of `replay diagnose --json`. Each key is an attribute, as in ``diagnosis.fault.module``."""

    schema: int
    verdict: str
    ended: str
    summary: str
    when: Fields
    fault: Fields
    samples: list[Fields]
    cause: Fields | None
    suspects: list[Fields]
    unusual: list[Fields]
    nan_origin: Fields | None
    checked: list[Fields]
    not_checked: list[Fields]

    def __init__(self, report: Report) -> None:
        self._report = report
        vars(self).update(_with_attributes(report.to_json()))

    def __getattr__(
        self, name: str
    ) -> Any:  # lets type checkers accept the keys that are not listed above
        raise AttributeError(f"a Diagnosis has no {name!r}")

    def to_dict(self) -> Json:
        return self._report.to_json()

    def to_html(self) -> str:
        """One self-contained page."""
        from ..report.page import whole_page

        return whole_page(self._report)

    def __repr__(self) -> str:
        from ..report.terminal import plain_text

        return plain_text(self._report)

    def _repr_html_(self) -> str:
        from ..report.page import diagnosis_view

        return diagnosis_view(self._report)


@dataclass(frozen=True, repr=False)
class Check:
    """Whether a batch passes now. ``passed`` is None where that cannot be decided, and only True is truthy."""

    passed: bool | None
    reason: str
    fault: Fields | None = None
    not_judged: tuple[str, ...] = ()  # parts of the step that the answer does not cover

    def __bool__(self) -> bool:
        return self.passed is True

    def __repr__(self) -> str:
        word = {True: "PASSES", False: "STILL FAILS", None: "INCONCLUSIVE"}[self.passed]
        lines = [f"{word}: {self.reason}", *(f"Not judged: {part}" for part in self.not_judged)]
        return "\n".join(map(printable, lines))
