"""Write a scan's hits to a table, as they are found."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import ReplayError
from ..overwriting import replacing
from .hits import HIT_FIELDS, Hit

Append = Callable[[list[Hit]], None]

_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_ROW_GROUP_HITS = 1 << 15


@contextmanager
def hit_writer(path: Path) -> Iterator[Append]:
    """Yield a function that appends hits to a .csv, .jsonl or .parquet file.

    The table takes the place of ``path`` only when the block succeeds, so a failed scan leaves an
    older one intact.
    """
    open_table = _FORMATS.get(path.suffix.lower())
    if open_table is None:
        raise ReplayError(
            f"cannot tell which format to write to {path}. End its name with .csv, "
            ".jsonl or .parquet."
        )
    with writing(path), replacing(path) as draft, open_table(draft) as append:
        yield append


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors into one line that names ``path``."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise ReplayError(
            f"cannot write {path}: {reason}. Choose a place in a writable folder with space."
        ) from None


@contextmanager
def _csv_table(path: Path) -> Iterator[Append]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        # Quoted, so that a spreadsheet that splits on semicolons or tabs cannot start a cell inside
        # the text.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        stream.write(",".join(HIT_FIELDS) + "\r\n")
        yield lambda hits: writer.writerows(map(_cell, hit.to_json().values()) for hit in hits)


def _cell(value: object) -> object:
    """Return a value as a cell that no spreadsheet runs as a formula."""
    if isinstance(value, str) and _FORMULA.match(value):
        return f"'{value}"
    return json.dumps(value) if isinstance(value, list) else value


@contextmanager
def _json_lines_table(path: Path) -> Iterator[Append]:
    with path.open("w", encoding="ascii", newline="\n") as stream:
        yield lambda hits: stream.writelines(json.dumps(hit.to_json()) + "\n" for hit in hits)


@contextmanager
def _parquet_table(path: Path) -> Iterator[Append]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ReplayError(
            "writing Parquet needs pyarrow. Run `pip install pyarrow`, or write a .csv."
        ) from None

    # One type must hold every value, and the first hits cannot tell whether a NaN will follow.
    types = dict.fromkeys(("file", "split", "note"), pa.string())
    types |= {"position": pa.list_(pa.int64()), "value": pa.float64()}
    schema = pa.schema([(name, types.get(name, pa.int64())) for name in HIT_FIELDS])
    waiting: list[dict[str, object]] = []

    with path.open("wb") as stream, pq.ParquetWriter(stream, schema) as writer:

        def flush() -> None:
            writer.write_table(pa.Table.from_pylist(waiting, schema))
            waiting.clear()

        def append(hits: list[Hit]) -> None:
            waiting.extend(map(_parquet_row, hits))
            if len(waiting) >= _ROW_GROUP_HITS:
                flush()

        yield append
        if waiting:
            flush()


def _parquet_row(hit: Hit) -> dict[str, object]:
    row = hit.to_json()
    for name in ("file", "split"):
        if isinstance(text := row[name], str):  # Parquet needs valid UTF-8, and file names do not
            row[name] = text.encode(errors="backslashreplace").decode()
    row["value"] = float(str(hit.value))  # a whole number too large for a float becomes infinity
    return row


_FORMATS = {".csv": _csv_table, ".jsonl": _json_lines_table, ".parquet": _parquet_table}
