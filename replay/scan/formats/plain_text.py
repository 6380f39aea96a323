"""Plain text, with a sample on each line, as `load_dataset("text")` reads it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import IO

from ..chunks import Chunk
from ..records import Row, RowReader, batched
from ..request import ScanRequest
from . import json_text
from .reading import copy_without_lines, lines_of, reading_text


def read(request: ScanRequest) -> Iterator[Chunk]:
    if json_text.has_object_lines(request):
        yield from json_text.read(request)
        return
    reader = RowReader(request.for_only_column("text"), ["text"])
    with reading_text(request.path) as (text, fraction):
        lines = enumerate(lines_of(text, request), 1)
        rows = (Row({"text": line.removesuffix("\n")}, number, len(line)) for number, line in lines)
        for batch in batched(rows):
            yield reader.chunk(batch, fraction())


def copy(request: ScanRequest, dropped: bytearray, sink: IO[bytes]) -> None:
    if json_text.has_object_lines(request):
        json_text.copy(request, dropped, sink)
    else:
        copy_without_lines(request.path, sink, itertools.compress(itertools.count(1), dropped))
