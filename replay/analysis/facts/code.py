"""Give a fault or a suspect the function and the text of the line that it names."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeVar

from ...frameworks.cells import place
from ...results.diagnosis import FaultReport
from ...store.capture import Capture
from ...store.sources import sources_of

F = TypeVar("F", bound=FaultReport)


def with_code(fault: F, capture: Capture) -> F:
    if fault.source is None or fault.rank is None:
        return fault
    lines = sources_of(capture.rank(fault.rank)).lines
    line = next((line for line in lines if place(line.file, line.number) == fault.source), None)
    if line is None:
        return fault
    function = None if line.function == "<module>" else line.function
    return replace(fault, function=function, source_text=line.text.strip() or None)
