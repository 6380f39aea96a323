"""Read numbers that were saved as text: "3", "[1, 2]", or what NumPy and torch print."""

from __future__ import annotations

import json
import re
import unicodedata
from typing import Any

_WRAPPER = re.compile(r"(?:\w+\.)?(?:tensor|array|u?int\d+|float\d+)\(|,\s*(?:dtype|device)=[^)]*")
_PIECE = re.compile(r"[\[\]]|[^\s,;\[\]()]+")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)|true|false", re.IGNORECASE
)
_WHOLE = re.compile(r"[-+]?\d{1,30}")
_LOCAL_NUMBER = re.compile(r"-?[1-9]\d{0,2}(?:[\s,']\d{3})+(?:[.,]\d+)?|-?\d+,\d+|\(\d+\)")
_WITH_POINT = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


class Unreadable(ValueError):
    """Its message is the reason why the row is not checked."""


def parse_cell(text: str) -> Any:
    """Return a number or nested lists of numbers, or None for an empty cell."""
    text = text.strip()
    if text.startswith("["):
        try:
            if '"' not in text and "{" not in text:
                return json.loads(text)
        except (ValueError, RecursionError):
            pass
    if "..." in text and "[" in text:
        raise Unreadable("the list was shortened with '...' when it was saved")
    plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    stack: list[list[Any]] = [[]]
    for piece in _PIECE.findall(_WRAPPER.sub(" ", plain)):
        if piece == "[":
            stack.append([])
        elif piece == "]" and len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            stack[-1].append(_number(piece))
    if len(stack) > 1:
        raise Unreadable("the list is cut short")
    (items,) = stack
    if len(items) > 1:
        return items
    return items[0] if items else None


def _number(piece: str) -> int | float:
    if _WHOLE.fullmatch(piece):
        return int(piece)
    if not _NUMBER.fullmatch(piece):
        raise Unreadable("the value is not a number or a list of numbers")
    if piece.lower() in ("true", "false"):
        return int(piece.lower() == "true")
    return float(piece)


def looks_numeric(text: str) -> bool:
    if text.lstrip().startswith(("[", "tensor(", "array(")) and "..." in text:
        text = text.replace("...", "")
    try:
        parse_cell(text)
    except Unreadable:
        return False
    return True


def may_be_one_number(text: str) -> bool:
    """Whether this could be a spreadsheet's spelling of one number, as "49,152", "49 152" and "0,5" could."""
    return bool(_LOCAL_NUMBER.fullmatch(text.strip()))


def read_as_thousands(text: str) -> int | None:
    """Return 49152 for "49.152", which is what it means in much of Europe."""
    return int(text.replace(".", "")) if _WITH_POINT.fullmatch(text.strip()) else None
