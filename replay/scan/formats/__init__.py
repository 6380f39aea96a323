"""The data formats. A new one is a module here and an entry in FORMATS.

The module's `read(request)` yields chunks. If rows can be left out of its files, it also has
`copy(request, dropped, sink)`, where ``dropped`` has a byte for each row, set for those to go.
"""

from __future__ import annotations

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from ...errors import ReplayError
from ...opening import as_text, unpacked
from ...text import enumerated
from ..request import ScanRequest

_JSON_START = re.compile(r'\{\s*"|\[\s*[\[{]')
_PACKED = re.compile(r"\.(gz|bz2|xz|zstd?)$")


class Format(NamedTuple):
    """A kind of data file: how to know one, and which module reads it."""

    title: str
    module: str  # imported only when a file needs it
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()  # how its files start
    needs: str | None = None  # a package to install
    streams: bool = True  # it can be read while it is unpacked
    no_copy: str | None = None  # why it has no clean copy, and what to do


_BY_POSITION = (
    "its entries are matched with their labels or inputs by position. "
    "Mend the values that `replay scan` lists, or drop those entries from every array"
)
_ONE_STREAM = (
    "it is one stream of tokens, with no rows. Mend the code that wrote it, "
    "or overwrite the tokens at the offsets that `replay scan` lists"
)
_ONE_SAMPLE = (
    "it is one sample, with no rows. Remap the values that `replay scan` lists, "
    "or remove the mask with its image"
)
FORMATS = (
    Format("Parquet", "parquet", (".parquet", ".pq"), (b"PAR1",), "pyarrow", streams=False),
    Format(
        "Arrow",
        "ipc",
        (".arrow", ".arrows", ".feather", ".ipc"),
        (b"ARROW1", b"\xff" * 4),
        "pyarrow",
        streams=False,
    ),
    Format("JSON", "json_text", (".jsonl", ".ndjson", ".json")),
    Format("CSV", "delimited", (".csv", ".tsv", ".tab")),
    Format("text", "plain_text", (".txt", ".text")),
    Format("NumPy", "npy", (".npy",), (b"\x93NUMPY",), no_copy=_BY_POSITION),
    Format("NumPy archive", "npz", (".npz",), streams=False, no_copy=_BY_POSITION),
    Format("flat token", "flat", (".bin",), no_copy=_ONE_STREAM),
    Format(
        "mask image",
        "image",
        (".png", ".bmp", ".gif", ".tif", ".tiff"),
        needs="pillow",
        streams=False,
        no_copy=_ONE_SAMPLE,
    ),
)
_BY_MODULE = {known.module: known for known in FORMATS}
TITLES = enumerated([known.title for known in FORMATS], "or")


def _plain_name(path: Path) -> str:
    """Return the file's name in lower case, without the suffix of its compression."""
    return _PACKED.sub("", path.name.lower())


def format_by_name(path: Path) -> Format | None:
    name = _plain_name(path)
    return next((known for known in FORMATS if name.endswith(known.suffixes)), None)


def compression_by_name(path: Path) -> str | None:
    """Return the compression that a file's suffix names, as xopen spells it."""
    packed = _PACKED.search(path.name.lower())
    return packed[1][:3] if packed else None


def format_named(name: str) -> Format:
    """Return the format that --format names, by any of its suffixes."""
    suffix = "." + name.lower().lstrip(".")
    for known in FORMATS:
        if suffix in known.suffixes:
            return known
    names = "csv, tsv, jsonl, json, txt, parquet, arrow, npy, npz, bin or png"
    raise ReplayError(f"--format {name} is not a format that replay reads. Give {names}.")


def suffix_of(request: ScanRequest) -> str:
    """Return the suffix that says how to read the file. Among others, a known one stands."""
    keeps_its_own = request.among_others and format_by_name(request.path) is not None
    if request.format is None or keeps_its_own:
        return "." + _plain_name(request.path).rpartition(".")[2]
    return "." + request.format.lower().lstrip(".")


def format_of(request: ScanRequest) -> Format:
    """Return the file's format. Raises if it is unknown, or cannot be read as it is stored."""
    path = request.path
    with path.open("rb") as raw:
        stored = raw.peek(8)[:8]
        with unpacked(raw) as stream:
            head = stream.peek(256)[:256]
            text = as_text(stream).read(64).lstrip("\ufeff \t\n")
    if head.startswith(b"version https://git-lfs"):
        raise ReplayError(
            f"{path} is a Git LFS pointer, not data. Fetch the file with `git lfs pull`."
        )
    known = _identify(request, head, text)
    if not known.streams and not head.startswith(stored):
        raise ReplayError(
            f"{path} is a compressed {known.title} file, which cannot be read in a stream. "
            "Unpack it."
        )
    return known


def _identify(request: ScanRequest, head: bytes, text: str) -> Format:
    """Return the format of a file that starts so.

    Content counts first, since shards often lack a suffix or have the wrong one.
    """
    named = format_by_name(Path(suffix_of(request)) if request.format else request.path)
    flat = _BY_MODULE["flat"]
    is_said_to_be_flat = named is None and request.dtype and not request.among_others
    if named is flat or is_said_to_be_flat:  # any bytes can start it
        return _BY_MODULE["npy"] if head.startswith(_BY_MODULE["npy"].magic) else flat
    for known in FORMATS:
        if head.startswith(known.magic):
            return known
    if named and not named.magic:
        return named
    if _JSON_START.match(text):
        return _BY_MODULE["json_text"]
    if named:
        remedy = "Check --format." if request.format else "Copy or write it again."
        raise ReplayError(
            f"{request.path} is damaged: it does not start as {named.title} files do. {remedy}"
        )
    remedy = f"Name it, as in --format csv, or pass {TITLES} files."
    raise request.unusable("its format is not known", remedy)


def module_for(request: ScanRequest) -> ModuleType:
    """Return the module that reads and copies the file."""
    known = format_of(request)
    try:
        return importlib.import_module(f"{__name__}.{known.module}")
    except ImportError:
        if known.needs is None:
            raise
        remedy = f"Run `pip install {known.needs}`."
        raise request.unusable(f"reading it needs {known.needs}", remedy) from None
