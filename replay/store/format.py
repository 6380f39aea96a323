"""Names and limits of the capture format. docs/format.md describes it."""

from __future__ import annotations

SCALARS = (type(None), bool, int, float)

VERSION = 3
SUFFIX = ".safetensors"
# In every version, a header starts with these bytes, then the CRC-32 of its rest in hex.
HEADER_PREFIX = b'{"__metadata__":{"digest":"'
# A new record starts under this name. Left empty by a kill, it would pass for a damaged one.
DRAFT = "draft"
# A process that a rank forks numbers its folder from here, since it is no restart.
FIRST_HELPER = 1_000_000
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
