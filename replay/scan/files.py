"""Scan stored data for the samples that fail a test."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..errors import ReplayError
from ..store.capture import Capture
from .chunks import Chunk
from .criterion import Criterion
from .formats import format_by_name, module_for
from .hits import Hit, Spot, Totals, Unit
from .judging import judge
from .request import NoTokenizer, ScanRequest, TextReader, Unusable
from .shards import Shard, find_shards
from .template_length import with_template_length
from .tokenizer import captured_tokenizer, named_tokenizer

Progress = Callable[[int, int | None], None]

TOTALS_ROW = "a row of totals"
_HITS_AT_ONCE = 100


class FileScan:
    """Yields the hits in batches, once and in flat memory.

    ``tests`` then says for each test what was checked, and what was not. A sample that fails
    several tests is one hit.
    """

    def __init__(
        self, paths: Sequence[Path], requests: Sequence[ScanRequest], progress: Progress
    ) -> None:
        self.paths = paths
        self.shards = distinct_shards(paths)
        self.found = 0
        self.files_with_hits: set[Path] = set()
        self.tests: list[Totals] = []  # those that any row could be put to
        self.untested: list[tuple[Criterion, str]] = []  # the others, each with the reason
        self._passes = [_Pass(request, self) for request in requests]
        self._progress = progress
        self._bytes = sum(shard.size for shard in self.shards) * len(requests)

    @property
    def totals(self) -> Totals:
        """Those of the first test that a sample fails, or else of the first."""
        return next((test for test in self.tests if test.found), self.tests[0])

    def __iter__(self) -> Iterator[list[Hit]]:
        for one in self._passes:
            one.prepare()
        for shard in self.shards:
            hits = self._hits_in(shard)
            while batch := list(itertools.islice(hits, _HITS_AT_ONCE)):
                self.found += len(batch)
                self.files_with_hits.add(shard.path)
                yield batch
        self.tests = [one.totals for one in self._passes if one.totals.rows]
        if not self.tests:
            raise self._passes[0].nothing_checked()
        unused = (one for one in self._passes if not one.totals.rows)
        self.untested = [
            (one.totals.criterion, one.totals.gaps[0].reason) for one in unused if one.totals.gaps
        ]
        self._progress(self._bytes, self._bytes)

    def request_for(self, shard: Shard) -> ScanRequest:
        """Return a request with which the file's rows were read, so that a copy numbers them alike."""
        readers = (one for one in self._passes if shard.path in one.files_read)
        return next(readers).request_for(shard)

    def show_progress(self) -> None:
        self._progress(sum(one.bytes_read for one in self._passes), self._bytes)

    def _hits_in(self, shard: Shard) -> Iterator[Hit]:
        if len(self._passes) == 1:
            return self._passes[0].hits_in(shard, None)
        streams = [one.hits_in(shard, one.totals.criterion.describe()) for one in self._passes]
        merged = heapq.merge(*streams, key=_place_in_file)
        return (next(same) for _, same in itertools.groupby(merged, _place_in_file))


class _Pass:
    """Puts the files to one test."""

    def __init__(self, request: ScanRequest, scan: FileScan) -> None:
        self.totals = Totals(request.criterion)
        self.bytes_read = 0
        self.files_read: set[Path] = set()
        self._request = request
        self._scan = scan
        self._refusals: list[Unusable] = []
        self._rows_before: Counter[tuple[str, str | None, str | None]] = Counter()

    def prepare(self) -> None:
        """Allow for the tokens that the job adds to a stored row, which takes a reading of its own."""
        if self.totals.criterion.recorded:
            self.totals.criterion = with_template_length(self.totals.criterion, self._all_chunks())
        self.totals.doubts += self.totals.criterion.doubts

    def request_for(self, shard: Shard) -> ScanRequest:
        among_others = len(self._scan.shards) > 1 or shard.path not in self._scan.paths
        return dataclasses.replace(self._request, path=shard.path, among_others=among_others)

    def hits_in(self, shard: Shard, note: str | None) -> Iterator[Hit]:
        before = self.bytes_read
        file_row = 0
        try:
            for chunk in self._chunks(shard):
                self.files_read.add(shard.path)
                hits = self._test(chunk, shard, file_row, note)
                file_row += chunk.rows
                self.bytes_read = before + int(shard.size * min(chunk.fraction_read, 1))
                self._scan.show_progress()
                yield from hits
        except Unusable as refusal:
            if file_row:  # half a file would put the rest of its dataset out of count
                raise
            self._refusals.append(refusal)
            self.totals.leave_out("file", refusal.reason, Spot(str(shard.path)))
        self.bytes_read = before + shard.size

    def _all_chunks(self) -> Iterator[Chunk]:
        for shard in self._scan.shards:
            with contextlib.suppress(Unusable):  # the scan itself names it
                for chunk in self._chunks(shard):
                    self._scan.show_progress()
                    yield chunk

    def _chunks(self, shard: Shard) -> Iterator[Chunk]:
        if shard.left_out:
            raise Unusable(shard.path, shard.left_out, "Pass the data's own path.")
        request = self.request_for(shard)
        with reading_errors(request):
            yield from module_for(request).read(request)

    def _test(self, chunk: Chunk, shard: Shard, file_row: int, note: str | None) -> list[Hit]:
        """Add the chunk to the totals, and return its hits."""
        totals = self.totals
        file = str(shard.path)
        lines = chunk.lines
        result = judge(chunk.content, totals.criterion)
        unit: Unit = "token" if chunk.row_kind == "stream" else "sample"
        totals.checked[unit] = totals.checked.get(unit, 0) + chunk.rows - len(chunk.skipped)
        totals.found += len(result.findings)
        totals.notes += [text for text in chunk.notes if text not in totals.notes]
        totals.doubts += [text for text in chunk.doubts if text not in totals.doubts]
        if chunk.column is not None and chunk.column not in totals.columns:
            totals.columns.append(chunk.column)
        for row, reason in chunk.skipped.items():
            reason = f"it is {TOTALS_ROW}" if chunk.is_totals else reason
            totals.leave_out(
                "row", reason, Spot(file, lines[row] if lines else None, file_row + row)
            )
        if chunk.is_totals:
            note = TOTALS_ROW
            totals.totals_rows += len(result.findings)
        else:
            totals.widen(result.extremes, result.lowest)

        if chunk.row_kind == "stream":
            return [
                Hit(None, file, shard.split, None, value, 1, offset=file_row + row, note=note)
                for row, _, value, _ in result.findings
            ]
        numbering = shard.dataset, shard.split, chunk.column
        first = self._rows_before[numbering]
        self._rows_before[numbering] += chunk.rows
        hits = []
        for row, position, value, count in result.findings:
            line = lines[row] if lines else None
            offset = file_row + row if chunk.row_kind == "elements" else None
            hits.append(
                Hit(
                    first + row,
                    file,
                    shard.split,
                    position,
                    value,
                    count,
                    line,
                    offset,
                    file_row + row,
                    note,
                )
            )
        return hits

    def nothing_checked(self) -> ReplayError:
        if gap := next((gap for gap in self.totals.gaps if gap.what == "row"), None):
            where = gap.first[0].describe()
            return ReplayError(
                f"no row could be checked. In {where}, {gap.reason}. Mend that, or name another --column."
            )
        if self._refusals:  # that of a file which looks like data says most
            return next(
                (refusal for refusal in self._refusals if format_by_name(refusal.file)),
                self._refusals[0],
            )
        named = ", ".join(map(str, self._scan.paths))
        return ReplayError(f"{named} holds no rows. Pass the data that the job trains on.")


def _place_in_file(hit: Hit) -> int:
    return hit.offset or hit.file_row or 0


@contextlib.contextmanager
def reading_errors(request: ScanRequest) -> Iterator[None]:
    """Turn what reading a file can raise into one line that names it."""
    try:
        yield
    except PermissionError:
        raise ReplayError(
            f"cannot read {request.path}: permission denied. Check who owns it."
        ) from None
    except OSError as error:
        raise request.damaged(error) from None
    except RecursionError:
        raise request.damaged("its rows are nested too deeply") from None
    except MemoryError:
        remedy = "Save it as JSON Lines with short rows, or scan it with more memory."
        raise ReplayError(
            f"reading {request.path} takes more memory than there is. {remedy}"
        ) from None


def distinct_shards(paths: Sequence[Path]) -> list[Shard]:
    """Return each file once: one may be named twice, or lie in a folder that is named too."""
    once: dict[str, Shard] = {}
    for path in paths:
        for shard in find_shards(path):
            once.setdefault(os.path.abspath(shard.path), shard)
    return list(once.values())


def scan_file(
    path: Path | Sequence[Path],
    criteria: Criterion | Sequence[Criterion],
    *,
    column: str | None = None,
    progress: Progress | None = None,
    dtype: str | None = None,
    format: str | None = None,
    capture: Capture | None = None,
    tokenizer: str | None = None,
) -> FileScan:
    """Return a scan of files, folders and `datasets` folders.

    Text needs the ``capture``, for its tokenizer, or the name of a ``tokenizer``. Each path, and
    each split in it, is a dataset of its own, so ``dataset[split][dataset_index]`` is the sample.
    Progress is in bytes.
    """
    paths = (
        [Path(path)] if isinstance(path, (str, os.PathLike)) else [Path(entry) for entry in path]
    )
    tests = [criteria] if isinstance(criteria, Criterion) else list(criteria)
    if column is not None:
        tests = tests_of_column(tests, column)
    named = None
    if tokenizer is not None:
        named = named_tokenizer(tokenizer, tests[0])
        tests = [test if test.needs_own_column else test.of_tokens() for test in tests]

    @functools.cache
    def load() -> TextReader | NoTokenizer | None:
        try:
            return named or (captured_tokenizer(capture, tests[0]) if capture else None)
        except NoTokenizer as reason:
            return reason

    def text_reader() -> TextReader | None:
        loaded = load()
        if isinstance(loaded, NoTokenizer):
            raise NoTokenizer(str(loaded), loaded.remedy)
        return loaded

    requests = [ScanRequest(Path(), test, column, dtype, format, text_reader) for test in tests]
    return FileScan(paths, requests, progress or (lambda done, total: None))


def tests_of_column(tests: list[Criterion], column: str) -> list[Criterion]:
    """Return the tests of the input that a column is named after, or else of the first input."""
    named = [test for test in tests if column in test.stored_columns]
    named = [test for test in named if test.field == named[0].field]
    return named or [test for test in tests if not test.needs_own_column]
