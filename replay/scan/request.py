"""What the reader of each file format is asked for, and how it refuses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ..errors import ReplayError
from .criterion import Criterion
from .tokenizer import NoTokenizer, Tokenizer

LONGEST_ROW = 1 << 25  # in characters: of a line, a table's row, or a row of a JSON document
_MOST_COLUMNS_LISTED = 30
# The usual shapes of text data, likeliest first. "+" joins columns into one sequence, and "," parts
# two sequences.
_TEXT_LAYOUTS = (
    "prompt+chosen,prompt+rejected",
    "chosen,rejected",
    "prompt+completion",
    "messages",
    "conversations",
    "conversation",
    "text",
    "instruction+input+output",
    "instruction+context+response",
    "instruction+output",
    "instruction+response",
    "prompt+response",
    "question+answer",
    "sentence1+sentence2",
    "premise+hypothesis",
    "sentence",
    "content",
    "prompt",
)


class Unusable(ReplayError):
    """A sound file that holds nothing to put to this test.

    Among others, it is named and passed over.
    """

    def __init__(self, file: Path, reason: str, remedy: str) -> None:
        super().__init__(f"{file}: {reason}. {remedy}")
        self.file = file
        self.reason = reason


class Choice(NamedTuple):
    """The columns to read: for each sequence of a sample, those that are joined into it."""

    sequences: tuple[tuple[str, ...], ...]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for sequence in self.sequences for column in sequence))

    @property
    def label(self) -> str:
        return ", ".join("+".join(sequence) for sequence in self.sequences)


@dataclass(frozen=True)
class ScanRequest:
    """A test to put one file to."""

    path: Path
    criterion: Criterion
    column: str | None = None  # the user's choice
    dtype: str | None = None  # of a flat file
    format: str | None = None  # the user's name for it
    tokenizer: Callable[[], Tokenizer | NoTokenizer] = NoTokenizer  # loaded when text is met
    among_others: bool = False  # one file of a folder or of a list

    def for_only_column(self, name: str) -> ScanRequest:
        """Return this test for a file whose rows have no fields, and so no column to choose."""
        self.refuse_if_column_needed()
        return replace(self, column=name)

    def refuse_if_column_needed(self) -> None:
        """Refuse a file without columns, unless the test is of the model's first input."""
        if self.criterion.needs_own_column:
            raise self.unusable("it has no column for that", "Pass data that has.")

    def find(self, available: Iterable[str]) -> Choice | None:
        """Return the columns to read, or None.

        Case, spaces and hyphens count only where two names differ in nothing else.
        """
        exact = {name: name for name in available}
        loose = {_loosely(name): name for name in reversed(exact)}
        for sequences in self._candidates():
            found = [
                [exact.get(name, loose.get(_loosely(name))) for name in sequence]
                for sequence in sequences
            ]
            if all(None not in sequence for sequence in found):
                return Choice(tuple(tuple(map(str, sequence)) for sequence in found))
        return None

    def _candidates(self) -> list[list[list[str]]]:
        if self.column is not None:
            return [[[self.column]], _parse_layout(self.column)]
        candidates = [[[name]] for name in self.criterion.stored_columns]
        if self.criterion.reads_text and "input_ids" in self.criterion.stored_columns:
            candidates += map(_parse_layout, _TEXT_LAYOUTS)
        return candidates

    def choose(self, available: Iterable[str]) -> Choice:
        """Return the columns to read. Raises Unusable if the file lacks them."""
        columns = list(available)
        if choice := self.find(columns):
            return choice
        names = self.criterion.stored_columns if self.column is None else (self.column,)
        missing = "no known column for this fault"
        if names:
            missing = f"no column {' or '.join(map(repr, names))}"
        reason = f"it has {missing}; it has {listed(columns) or 'none'}"
        raise self.unusable(reason, "Name one with --column.")

    def unusable(self, reason: str, remedy: str) -> Unusable:
        return Unusable(self.path, reason, remedy)

    def holds_other(self, column: str, kind: str, needed: str) -> Unusable:
        remedy = "Name another with --column; a nested field is written outer.inner."
        return self.unusable(f"column {column!r} holds {kind}, not {needed}", remedy)

    def bad_line(
        self, line: int, problem: str, remedy: str = "Fix or remove that line."
    ) -> ReplayError:
        return ReplayError(f"{self.path}, line {line}: {problem}. {remedy}")

    def too_long(self, line: int) -> ReplayError:
        problem = f"the row is longer than the limit of {LONGEST_ROW:,} characters"
        return self.bad_line(line, problem, "Split it up, or remove it.")

    def damaged(self, error: object) -> ReplayError:
        reason = " ".join(str(error).split())[:200].rstrip(".")
        return ReplayError(
            f"{self.path} is damaged or cut short ({reason}). Copy or write it again."
        )

    @contextlib.contextmanager
    def reading_errors(self) -> Iterator[None]:
        """Turn what reading the file can raise into one line that names it."""
        try:
            yield
        except PermissionError:
            raise ReplayError(
                f"cannot read {self.path}: permission denied. Check who owns it."
            ) from None
        except OSError as error:
            raise self.damaged(error) from None
        except RecursionError:
            raise self.damaged("its rows are nested too deeply") from None
        except MemoryError:
            raise ReplayError(
                f"reading {self.path} takes more memory than there is. "
                "Save it as JSON Lines with short rows, or scan it with more memory."
            ) from None


def listed(names: list[str]) -> str:
    shown = ", ".join(name[:60] for name in names[:_MOST_COLUMNS_LISTED])
    return f"{shown}, ..." if len(names) > _MOST_COLUMNS_LISTED else shown


def _parse_layout(text: str) -> list[list[str]]:
    return [sequence.split("+") for sequence in text.split(",")]


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
