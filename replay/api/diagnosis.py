"""`Diagnosis`: the report, as the Python API returns it."""

from __future__ import annotations

from typing import Any

from ..jsonform import Json
from ..results.check import Fields, with_attributes
from ..results.diagnosis import Report


class Diagnosis:
    """The report of `replay diagnose --json`.

    Each key is an attribute, as in ``diagnosis.fault.module``.
    """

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
        vars(self).update(with_attributes(report.to_json()))

    def __getattr__(self, name: str) -> Any:
        # With this method, type checkers accept the keys that are not listed above.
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
