"""Arrow's file and stream formats, which Feather and the `datasets` library use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from ..chunks import Chunk
from ..columns import TableReader, rows_per_batch, without_rows
from ..request import ScanRequest


def read(request: ScanRequest) -> Iterator[Chunk]:
    try:
        # Read, not mapped: mapped pages count towards a job's memory, and a file that shrinks kills
        # the process.
        with request.path.open("rb") as stream:
            schema, batches = _open(stream)
            if schema.names == ["indices"] and request.among_others:
                return  # the order of a shuffle or a split, which `datasets` keeps beside the rows
            reader = TableReader(schema, request)
            size = request.path.stat().st_size
            for batch in batches:
                for chunk in _read_batch(batch, reader):
                    yield chunk._replace(fraction_read=stream.tell() / size)
    except (pa.ArrowException, UnicodeDecodeError, MemoryError) as error:
        raise request.damaged(error) from None


def copy(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    with request.path.open("rb") as stream:
        new = pa.ipc.new_file if _is_file_format(stream) else pa.ipc.new_stream
        schema, batches = _open(stream)
        with new(sink, schema) as writer:
            for table in without_rows(map(_validated, batches), dropped):
                writer.write_table(table)


def _is_file_format(stream: IO[bytes]) -> bool:
    start = stream.read(6)
    stream.seek(0)
    return start == b"ARROW1"


def _open(stream: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    if _is_file_format(stream):
        reader = pa.ipc.open_file(stream)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(stream)
    return reader.schema, iter(reader)


def _validated(data: Any) -> Any:
    data.validate(full=True)  # pyarrow trusts a file's offsets
    return data


def _read_batch(batch: Any, reader: TableReader) -> Iterator[Chunk]:
    columns = [_validated(batch[batch.schema.names.index(path[0])]) for path in reader.paths]
    step = rows_per_batch(batch.num_rows, columns[0].nbytes // 4)
    for start in range(0, batch.num_rows, step):
        yield from reader.read(batch.slice(start, step))
