"""Scan stored data for the samples that would hit a fault."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ReplayError
from .chunks import Chunk, Wanted
from .criterion import Criterion
from .jsonl import scan_json_lines
from .shards import Shard, find_shards

_BINARY_SUFFIXES = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}


@dataclass
class Offenders:
    """One chunk of a scan. Each hit has dataset_index, file, split, position, value and count."""

    rows_scanned: int
    column: str
    hits: list[dict[str, Any]]


def scan_file(
    path: Path,
    criterion: Criterion,
    *,
    column: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Iterator[Offenders]:
    """Stream the offenders of a file, a folder of shards or a saved `datasets` folder.

    Each split is a dataset of its own, so ``dataset[split][dataset_index]`` is the sample. Progress is in bytes.
    """
    shards = find_shards(Path(path))
    names = criterion.columns if column is None else (column,)
    total, done = sum(shard.size for shard in shards), 0
    rows_before: Counter[str | None] = Counter()
    for shard in shards:
        file, split = str(shard.path), shard.split
        for chunk in _scan_shard(shard, Wanted(names, criterion, file)):
            first = rows_before[split]
            rows_before[split] += chunk.rows
            hits = [
                {"dataset_index": first + row, "file": file, "split": split, "position": at, "value": value, "count": n}
                for row, at, value, n in chunk.findings
            ]
            if progress:
                progress(done + int(shard.size * min(chunk.fraction_read, 1)), total)
            yield Offenders(chunk.rows, chunk.column, hits)
        done += shard.size
    if not rows_before.total():
        raise ReplayError(f"{path} holds no rows. Pass the tokenised data that the job trains on.")
    if progress:
        progress(total, total)


def _scan_shard(shard: Shard, wanted: Wanted) -> Iterator[Chunk]:
    try:
        yield from _scanner_for(shard.path)(shard.path, wanted)
    except PermissionError:
        raise ReplayError(f"cannot read {shard.path}: permission denied. Check who owns it.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise wanted.damaged(error) from None


def _scanner_for(path: Path) -> Callable[[Path, Wanted], Iterator[Chunk]]:
    """Go by content: shards are often saved without a suffix, or with the wrong one."""
    with path.open("rb") as stream:
        head = stream.read(32)
    if head.startswith(b"version https://git-lfs"):
        raise ReplayError(f"{path} is a Git LFS pointer, not data. Fetch the file with `git lfs pull`.")
    if not head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        if path.suffix.lower() in _BINARY_SUFFIXES and not head.startswith(b"{"):
            kind = _BINARY_SUFFIXES[path.suffix.lower()]
            raise ReplayError(f"{path} is damaged: it does not start as {kind} files do. Copy or write it again.")
        return scan_json_lines
    try:
        from . import arrow
    except ImportError:
        raise ReplayError(f"reading {path} needs pyarrow. Install it with `pip install pyarrow`.") from None
    return arrow.scan_parquet if head.startswith(b"PAR1") else arrow.scan_ipc
