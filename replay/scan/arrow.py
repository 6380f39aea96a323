"""Scan Parquet and Arrow IPC files, a bounded batch of one column at a time."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .chunks import Chunk, Finding, Wanted
from .columns import column_paths, find_offenders

_BATCH_VALUES = 1 << 18  # small enough to stay in the CPU's cache between decoding and testing
_MOST_BATCH_ROWS = 1 << 16
_READ_BYTES = 1 << 20
_RUN_ROWS = 1 << 14
_HUGE_GROUP_ROWS = 1 << 19
_MOST_THREADS = 8
_MOST_BATCHES_AHEAD = 512
_MOST_FINDINGS_AHEAD = 1 << 14

Batch = tuple[int, list[Finding]]  # rows scanned, and what was found


def scan_parquet(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    try:
        with pq.ParquetFile(path) as file:
            schema, metadata = file.schema_arrow, file.metadata
        paths = column_paths(schema)
        column = wanted.choose(paths)
        stored = _stored_name(schema, paths[column])

        def scan_groups(groups: list[int]) -> Iterator[Batch]:
            rows = min(_batch_rows(metadata.row_group(group), stored) for group in groups)
            # Without the last two options pyarrow holds a whole row group, which can be the whole file.
            with pq.ParquetFile(path, metadata=metadata, pre_buffer=False, buffer_size=_READ_BYTES) as file:
                for batch in file.iter_batches(rows, groups, [stored], use_threads=False):
                    yield batch.num_rows, find_offenders(batch, paths[column], wanted)

        runs = map(scan_groups, _group_runs(metadata))
        # Each thread holds a reader's buffers, so with huge row groups memory would grow with their number.
        huge = any(metadata.row_group(group).num_rows > _HUGE_GROUP_ROWS for group in range(metadata.num_row_groups))
        rows_read = 0
        for rows, findings in itertools.chain.from_iterable(runs) if huge else _read_ahead(runs):
            rows_read += rows
            yield Chunk(rows, column, findings, rows_read / max(metadata.num_rows, 1))
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise wanted.damaged(error) from None


def _group_runs(metadata: Any) -> Iterator[list[int]]:
    """Neighbouring row groups, with enough rows between them to be worth a thread."""
    groups, rows = [], 0
    for group in range(metadata.num_row_groups):
        groups.append(group)
        rows += metadata.row_group(group).num_rows
        if rows >= _RUN_ROWS or group == metadata.num_row_groups - 1:
            yield groups
            groups, rows = [], 0


def _read_ahead(runs: Iterator[Iterator[Batch]]) -> Iterator[Batch]:
    """Every run's batches in order, while threads start on the next runs, as pyarrow's own reader does."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        started = deque((pool.submit(_head_of, run), run) for run in itertools.islice(runs, threads + 1))
        while started:
            head, rest = started.popleft()
            yield from head.result()
            yield from rest
            started.extend((pool.submit(_head_of, run), run) for run in itertools.islice(runs, 1))


def _head_of(run: Iterator[Batch]) -> list[Batch]:
    """Stop early where findings would pile up in memory, or keep Ctrl-C waiting."""
    batches, findings = [], 0
    for batch in itertools.islice(run, _MOST_BATCHES_AHEAD):
        batches.append(batch)
        findings += len(batch[1])
        if findings >= _MOST_FINDINGS_AHEAD:
            break
    return batches


def scan_ipc(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    try:
        # Read, not mapped: mapped pages count towards a job's memory, and a file that shrinks kills the process.
        with path.open("rb") as stream:
            size = path.stat().st_size
            schema, batches = _open_ipc(stream)
            paths = column_paths(schema)
            column = wanted.choose(paths)
            top = schema.names.index(paths[column][0])
            fraction_read = 0.0
            for batch in batches:
                batch.column(top).validate(full=True)  # the reader trusts a file's offsets
                before, fraction_read = fraction_read, max(fraction_read, stream.tell() / size)
                rows = _rows_for(batch.num_rows, batch.column(top).nbytes // 4)
                for start in range(0, batch.num_rows, rows):
                    part = batch.slice(start, rows)
                    fraction = before + (fraction_read - before) * (start + part.num_rows) / batch.num_rows
                    yield Chunk(part.num_rows, column, find_offenders(part, paths[column], wanted), fraction)
    except (pa.ArrowException, UnicodeDecodeError, MemoryError) as error:
        raise wanted.damaged(error) from None


def _open_ipc(stream: Any) -> tuple[Any, Iterator[Any]]:
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file_format:
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _stored_name(schema: Any, path: tuple[str, ...]) -> str:
    """The narrowest name that Parquet can select. Below a list, writers disagree on the names."""
    kind, depth = schema.types[schema.names.index(path[0])], 1
    while depth < len(path) and pa.types.is_struct(kind):
        kind, depth = kind[path[depth]].type, depth + 1
    return ".".join(path[:depth])


def _batch_rows(group: Any, stored: str) -> int:
    leaves = map(group.column, range(group.num_columns))
    values = sum(leaf.num_values for leaf in leaves if f"{leaf.path_in_schema}.".startswith(f"{stored}."))
    return _rows_for(group.num_rows, values)


def _rows_for(rows: int, values: int) -> int:
    return max(1, min(_MOST_BATCH_ROWS, _BATCH_VALUES * rows // max(values, 1)))
