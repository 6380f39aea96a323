"""Answer `data_ptr()` where code only compares the address, as it does to find tied weights."""

from __future__ import annotations

import dis
from types import FrameType
from typing import Any

from ..engine.guesses import Guesses
from ..engine.shapes import Unreplayable
from ..engine.unknown import Unknown

RAW_MEMORY = "it hands raw memory to a custom kernel"


class Address:
    """Where an unknown tensor lies. It can be compared, and is aligned to anything."""

    def __init__(self, tensor: Unknown, guesses: Guesses) -> None:
        self._tensor = tensor
        self._guesses = guesses

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Address) or other._tensor.contents is not self._tensor.contents:
            return False
        return other._tensor is self._tensor or self._guesses.branch(True)  # views keep no offset

    def __mod__(self, alignment: int) -> int:
        return 0

    def _refuse(self, *args: Any) -> Any:
        raise Unreplayable(RAW_MEMORY)

    __index__ = __add__ = __sub__ = __lt__ = __gt__ = __hash__ = _refuse


def compares_on_its_line(frame: FrameType) -> bool:
    """Whether a comparison follows on the line that ``frame`` is running."""
    line = [
        (start, end) for start, end, number in frame.f_code.co_lines() if number == frame.f_lineno
    ]
    for instruction in dis.get_instructions(frame.f_code):
        follows = instruction.offset > frame.f_lasti and instruction.opname == "COMPARE_OP"
        if follows and any(start <= instruction.offset < end for start, end in line):
            return True
    return False
