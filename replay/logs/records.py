"""Take the job's text out of a log collector's records, whatever the collector calls its fields."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..cuda import failures

Field = tuple[str, str]  # a name and a value

_MESSAGE_NAMES = (
    "log",
    "message",
    "msg",
    "textpayload",
    "line",
    "data",
    "text",
    "body",
    "content",
    "raw",
)
_TRACEBACK_NAMES = ("exc_info", "exception")
_RANK_NAMES = ("rank", "global_rank")
_PROCESS_NAMES = ("pod", "pod_name", "logstream", "logstreamname", "pid")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9]")
_TIME_NAME = re.compile(r"time|^ts$|^date")
_TIME = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.,]{0,13} ?(?:Z|UTC|[+-][\d:]{4,5})?|\d{1,19}(?:\.\d{1,9})?"
)
_TRACEBACK = re.compile(r'Traceback \(most|File "|Assertion |Error: |Exception: ')
_KEYWORDS = ("traceback", 'file "', "error: ", "exception: ", *failures.KEYWORDS)
_LONGEST_PARSED = 4096
_MOST_NAMES = 64
_MOST_DEPTH = 16
_TIMES_COMPARED = 32  # at each end of a run


class Record(NamedTuple):
    fields: list[Field]
    raw: str = ""  # stands in if no field holds text
    prefix: str = ""  # what was in front of the record on its line


@functools.lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """Return a field's name as collectors agree on it: `@message` and `jsonPayload.MESSAGE` read `message`."""
    return name.rpartition(".")[2].strip(" @_\ufeff").lower()


def is_message_name(name: str) -> bool:
    return plain_name(name) in _MESSAGE_NAMES


def records_in(value: object, name: str = "", depth: int = 0) -> Iterator[Record]:
    """Yield the records of parsed JSON: each item of an array, at any depth, and what is left around them."""
    if depth > _MOST_DEPTH:
        return
    if isinstance(value, list):
        for item in value:
            yield from records_in(item, name, depth + 1)
        return
    fields = []
    for key, leaf in _leaves(value, name, depth):
        if isinstance(leaf, list):
            yield from records_in(leaf, key, depth + 1)
        elif leaf is not None:
            fields.append((key, str(leaf)))
    yield Record(fields)


def _leaves(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield name, value
    elif depth < _MOST_DEPTH:
        for key, inner in value.items():
            yield from _leaves(inner, plain_name(key), depth + 1)


class RecordReader:
    def __init__(self) -> None:
        self._text_names = {*_MESSAGE_NAMES, *_TRACEBACK_NAMES}
        self.is_newest_first: bool | None = (
            None  # None until the times of some messages have differed
        )

    def text_of(self, records: Iterable[Record]) -> str:
        """Return the lines that a run of records holds, oldest first."""
        batch = list(records)
        self._learn(batch)
        if self.is_newest_first is None:
            messages = [
                record
                for record in batch
                if any(name in self._text_names for name, _ in record.fields)
            ]
            self.is_newest_first = _is_newest_first(messages)
        if self.is_newest_first:
            batch.reverse()
        return "".join(map(self._lines_of, batch))

    def _learn(self, records: list[Record]) -> None:
        """A field that has once shown a traceback or a failure holds the job's text, whatever its name."""
        others = {
            field
            for record in records
            for field in record.fields
            if field[0] not in self._text_names
        }
        together = "\n".join(value for _, value in others).lower()
        present = [keyword for keyword in _KEYWORDS if keyword in together]
        for name, value in others:
            if len(self._text_names) >= _MOST_NAMES or not present:
                return
            worth_parsing = name not in self._text_names and any(
                keyword in value.lower() for keyword in present
            )
            if worth_parsing and (
                _TRACEBACK.search(value) or failures.classify(value[:_LONGEST_PARSED])
            ):
                self._text_names.add(name)

    def _lines_of(self, record: Record) -> str:
        texts = [
            value
            for name, value in record.fields
            if name in self._text_names and not _TIME.fullmatch(value)
        ]
        if not texts:
            return f"{record.prefix}{record.raw}\n" if record.raw else ""
        prefix = record.prefix + _speaker_prefix(record.fields)
        lines = (
            line for text in texts for line in text.rstrip("\r\n").replace("\r\n", "\n").split("\n")
        )
        return "".join(f"{prefix}{line}\n" for line in lines)


def _speaker_prefix(fields: list[Field]) -> str:
    """Return who wrote a record, as the prefixes that `prefixes.py` reads."""
    process = rank = ""
    for name, value in fields:
        if name in _PROCESS_NAMES and value:
            process = f"[pod/{_NOT_IN_A_NAME.sub('-', value[-100:])}] "
        elif name in _RANK_NAMES and value.isdecimal():
            rank = f"[rank={value[:7]}] "
    return process + rank


def _is_newest_first(records: list[Record]) -> bool | None:
    sample = records[:_TIMES_COMPARED] + records[_TIMES_COMPARED:][-_TIMES_COMPARED:]
    times = [time for time in map(_time_of, sample) if time is not None]
    steps = list(itertools.pairwise(times))
    backwards = sum(later < earlier for earlier, later in steps)
    forwards = sum(later > earlier for earlier, later in steps)
    return backwards > forwards if backwards or forwards else None


def _time_of(record: Record) -> tuple[int, str] | None:
    """Return a key that orders the times of one format, or None."""
    for name, value in record.fields:
        stands_alone = len(record.fields) == 1 and len(value) > 9  # as in Loki's [time, line] pairs
        if (stands_alone or _TIME_NAME.search(name)) and _TIME.fullmatch(value):
            return len(value.partition(".")[0]), value.rstrip("Z")
    return None
