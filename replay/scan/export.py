"""Write a scan's hits to a table, as they are found."""

from __future__ import annotations

import csv
import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import ReplayError

Append = Callable[[list[dict[str, Any]]], None]

COLUMNS = ("dataset_index", "file", "split", "position", "value", "count")
_FORMULA_OPENERS = ("=", "+", "-", "@")
_ROW_GROUP_HITS = 1 << 15


@contextmanager
def hit_writer(path: Path) -> Iterator[Append]:
    """Yield a function that appends hits to a .csv, .jsonl or .parquet file.

    The table takes the place of ``path`` only when the block succeeds, so a failed scan leaves an older one intact.
    """
    open_table = _FORMATS.get(path.suffix.lower())
    if open_table is None:
        raise ReplayError(f"cannot tell which format to write to {path}. End its name with .csv, .jsonl or .parquet.")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".replay-{secrets.token_hex(6)}.tmp")
    table = ExitStack()
    try:
        with _writing(path):
            if target.exists():
                target.open("ab").close()  # a folder or a read-only file should fail now, not after the scan
            append = table.enter_context(open_table(draft))

        def append_or_explain(hits: list[dict[str, Any]]) -> None:
            with _writing(path):
                append(hits)

        yield append_or_explain
        with _writing(path):
            table.close()
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
    finally:
        with suppress(OSError):
            table.close()
        with suppress(OSError):
            draft.unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise ReplayError(f"cannot write {path}: {reason}. Choose a file in a writable folder with space.") from None


@contextmanager
def _csv_table(path: Path) -> Iterator[Append]:
    with path.open("x", encoding="utf-8", errors="backslashreplace", newline="") as stream:
        # Quoted, so that a spreadsheet that splits on semicolons or tabs cannot start a cell inside the text.
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        stream.write(",".join(COLUMNS) + "\r\n")
        yield lambda hits: writer.writerows([_cell(hit.get(name)) for name in COLUMNS] for hit in hits)


def _cell(value: object) -> object:
    if isinstance(value, str) and (value.lstrip().startswith(_FORMULA_OPENERS) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return json.dumps(value) if isinstance(value, list) else value


@contextmanager
def _json_lines_table(path: Path) -> Iterator[Append]:
    with path.open("x", encoding="ascii", newline="\n") as stream:
        yield lambda hits: stream.writelines(json.dumps(hit) + "\n" for hit in hits)


@contextmanager
def _parquet_table(path: Path) -> Iterator[Append]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ReplayError("writing Parquet needs pyarrow. Run `pip install pyarrow`, or write a .csv.") from None

    # One type must hold every value, and the first hits cannot tell whether a NaN will follow.
    types = (pa.int64(), pa.string(), pa.string(), pa.list_(pa.int64()), pa.float64(), pa.int64())
    schema = pa.schema(list(zip(COLUMNS, types)))
    waiting: list[dict[str, Any]] = []

    with path.open("xb") as stream, pq.ParquetWriter(stream, schema) as writer:

        def flush() -> None:
            writer.write_table(pa.Table.from_pylist(waiting, schema))
            waiting.clear()

        def append(hits: list[dict[str, Any]]) -> None:
            waiting.extend(map(_parquet_row, hits))
            if len(waiting) >= _ROW_GROUP_HITS:
                flush()

        yield append
        if waiting:
            flush()


def _parquet_row(hit: dict[str, Any]) -> dict[str, Any]:
    # File names need not be valid UTF-8, but Parquet's strings must be.
    text = {name: hit[name].encode(errors="backslashreplace").decode() for name in ("file", "split") if hit.get(name)}
    return {**hit, **text, "value": None if hit.get("value") is None else float(hit["value"])}


_FORMATS = {".csv": _csv_table, ".jsonl": _json_lines_table, ".parquet": _parquet_table}
