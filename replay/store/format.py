"""Names and limits of the capture format. docs/format.md describes it."""

from __future__ import annotations

SCALARS = (type(None), bool, int, float)

VERSION = 3
SUFFIX = ".safetensors"
# Every header of every version starts with these bytes, then the CRC-32 of the rest of the header in hex.
HEADER_PREFIX = b'{"__metadata__":{"digest":"'
DRAFT = "draft"  # a new record starts under this name: left empty by a kill, it would pass for a damaged one
FIRST_HELPER = (
    1_000_000  # a forked helper of a rank numbers its folder from here, as it is no restart
)
STOPPED_MARKER = "stopped"
LOADER_ENDED_MARKER = "loader-ended"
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
TORCH_DTYPE_NAMES = {stored: name for name, (stored, _) in DTYPES.items()}
