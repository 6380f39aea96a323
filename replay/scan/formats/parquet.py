"""Parquet, a bounded batch of one column at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import ReplayError
from ..chunks import Chunk
from ..columns import TableReader, rows_per_batch, without_rows
from ..records import BATCH_ROWS
from ..request import LONGEST_ROW, ScanRequest

_READ_BYTES = 1 << 20
_COPIED_BYTES = 1 << 25  # at once, which is also the largest row group of a copy
_MOST_COPIED_ROWS = 1 << 16


def read(request: ScanRequest) -> Iterator[Chunk]:
    try:
        with _open(request.path) as file:
            schema = file.schema_arrow
            reader = TableReader(schema, request)
            stored = [_stored_name(schema, path) for path in reader.paths]
            done = 0
            for number in range(file.num_row_groups):
                rows = _batch_rows(file.metadata.row_group(number), stored[0], request)
                if reader.row_reader:
                    rows = min(rows, BATCH_ROWS)
                for batch in file.iter_batches(rows, [number], stored):
                    for chunk in reader.read(batch):
                        done += chunk.rows
                        yield chunk._replace(fraction_read=done / file.metadata.num_rows)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise request.damaged(error) from None


def copy(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    with _open(request.path) as file:
        first = file.metadata.row_group(0)
        leaves = [first.column(number) for number in range(first.num_columns)]
        codec = leaves[0].compression
        compression = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec)
        has_int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
        options = {"compression": compression, "use_deprecated_int96_timestamps": has_int96}
        with pq.ParquetWriter(sink, file.schema_arrow, **options) as writer:
            for table in without_rows(_whole_rows(file), dropped):
                writer.write_table(table)


def _whole_rows(file: Any) -> Iterator[Any]:
    """Yield batches of bounded size that have every column."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        rows = _COPIED_BYTES * group.num_rows // max(group.total_byte_size, 1)
        yield from file.iter_batches(max(1, min(rows, _MOST_COPIED_ROWS)), [number])


def _open(path: Path) -> Any:
    # Without these options pyarrow holds a whole row group, which can be the whole file.
    return pq.ParquetFile(path, pre_buffer=False, buffer_size=_READ_BYTES)


def _stored_name(schema: Any, path: tuple[str, ...]) -> str:
    """Return the narrowest name that Parquet can select. Below a list, writers differ in names."""
    kind = schema.types[schema.names.index(path[0])]
    depth = 1
    while depth < len(path) and pa.types.is_struct(kind):
        kind = kind[path[depth]].type
        depth += 1
    return ".".join(path[:depth])


def _batch_rows(group: Any, stored: str, request: ScanRequest) -> int:
    """Return how many of a group's rows to read at once. Rows past the limit are refused unread."""
    leaves = map(group.column, range(group.num_columns))
    wanted = [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(f"{stored}.")]
    values = sum(leaf.num_values for leaf in wanted)
    size = sum(leaf.total_uncompressed_size for leaf in wanted)
    if max(values, size) > LONGEST_ROW * max(group.num_rows, 1):
        raise ReplayError(
            f"{request.path} has rows whose {stored} is longer than the limit of "
            f"{LONGEST_ROW:,} bytes or values. Split them up, or remove them."
        )
    return rows_per_batch(group.num_rows, max(values, size // 8))
