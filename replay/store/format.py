"""Names and limits of the capture format. docs/format.md describes it."""

from __future__ import annotations

from typing import Any

Json = dict[str, Any]
SCALARS = (type(None), bool, int, float)

VERSION = 1
SUFFIX = ".safetensors"
# Every header of every version starts with these bytes, then the CRC-32 of the rest of the header in hex.
HEADER_PREFIX = b'{"__metadata__":{"digest":"'
STOPPED_MARKER = "stopped"
STOPPED_WARNING = "replay: capture stopped:"

MAX_HEADER_BYTES = 16 << 20
MAX_RECORD_BYTES = 2 << 30
MAX_NESTING = 32
MAX_REPEATS = 20_000
MAX_DIMS = 16
MAX_ELEMENTS = 1 << 40
MAX_RANKS = 1 << 20

# torch's name: safetensors' name, bytes per element
DTYPES = {
    "float64": ("F64", 8),
    "int64": ("I64", 8),
    "float32": ("F32", 4),
    "int32": ("I32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}


def is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they are spelled out. ``float()`` reads them back."""
    return value if value - value == 0 else str(value)
