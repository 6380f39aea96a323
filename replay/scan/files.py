"""Scan stored data for the samples that fail a test."""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ReplayError
from ..store.capture import Capture
from .chunks import Chunk
from .criterion import Criterion, criteria_for_column
from .formats import format_by_name, format_named, module_for
from .formats.flat import parse_dtype
from .hits import TOTALS_ROW, Hit, Spot, Totals
from .judging import judge
from .request import ScanRequest, Unusable
from .shards import Shard, find_shards
from .stored_values import with_stored_values
from .template_length import with_template_length
from .tokenizer import captured_tokenizer, named_tokenizer

_HITS_AT_ONCE = 100


@dataclass(frozen=True)
class ScanOptions:
    """What the user says about how to read the data, under the names of the command's flags.

    A bad option is refused on construction, which is before any work.
    """

    column: str | None = None
    dtype: str | None = None
    format: str | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            parse_dtype(self.dtype)
        if self.format is not None:
            format_named(self.format)


class FileScan:
    """A scan of files and folders. Iterating it yields the hits in batches, once, in flat memory.

    ``tests`` then says for each test what was checked, and what was not. A sample that fails
    several tests is one hit. Each path, and each split in it, is a dataset of its own, so
    ``dataset[split][dataset_index]`` is the sample.

    Text needs the ``capture``, for its tokenizer, unless the options name one. ``progress`` gets
    the bytes that are read, and those of all.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        criteria: list[Criterion],
        options: ScanOptions,
        capture: Capture | None = None,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        if options.column is not None:
            criteria = criteria_for_column(criteria, options.column)
        named = None
        if options.tokenizer is not None:
            named = named_tokenizer(options.tokenizer, criteria[0])
            criteria = [test if test.needs_own_column else test.of_tokens() for test in criteria]
        self.paths = paths
        self.options = options
        self.tokenizer = functools.cache(lambda: named or captured_tokenizer(capture, criteria[0]))
        self.shards = find_shards(paths)
        self.found = 0
        self.shards_with_hits: dict[Path, Shard] = {}
        self.tests: list[Totals] = []  # those that any row could be put to
        self.untested: list[Totals] = []  # the others, where a gap says why
        self._passes = [_FilePass(criterion, self) for criterion in criteria]
        self._progress = progress
        self._bytes = sum(shard.size for shard in self.shards) * len(criteria)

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
                self.shards_with_hits[shard.path] = shard
                yield batch
        for one in self._passes:
            if one.totals.rows:
                self.tests.append(one.totals)
            elif one.totals.gaps:
                self.untested.append(one.totals)
        if not self.tests:
            raise self._passes[0].nothing_checked()
        self.show_progress()

    def request_for(self, shard: Shard) -> ScanRequest:
        """Return a request that the file's rows were read with, so that a copy counts alike."""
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


class _FilePass:
    """Puts the files to one test."""

    def __init__(self, criterion: Criterion, scan: FileScan) -> None:
        self.totals = Totals(criterion)
        self.bytes_read = 0
        self.files_read: set[Path] = set()
        self._criterion = criterion
        self._scan = scan
        self._refusals: list[Unusable] = []
        self._rows_before: Counter[object] = Counter()  # by dataset, split and column

    def prepare(self) -> None:
        """Allow for what the job does to a stored row. It takes a reading of its own."""
        if self._criterion.recorded:
            chunks = (chunk for _, chunk in self._all_chunks())
            self.totals.criterion = with_template_length(self._criterion, chunks)
        elif self._criterion.seen:
            self.totals.criterion = with_stored_values(self._criterion, self._all_chunks())
        self.totals.doubts = self.totals.criterion.doubts

    def request_for(self, shard: Shard) -> ScanRequest:
        scan = self._scan
        return ScanRequest(
            shard.path,
            self._criterion,
            scan.options.column,
            scan.options.dtype,
            scan.options.format,
            scan.tokenizer,
            among_others=len(scan.shards) > 1 or shard.path not in scan.paths,
        )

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

    def _all_chunks(self) -> Iterator[tuple[object, Chunk]]:
        """Yield each chunk, after what its rows are numbered within."""
        for shard in self._scan.shards:
            with contextlib.suppress(Unusable):  # the scan itself names it
                for chunk in self._chunks(shard):
                    self._scan.show_progress()
                    yield _numbering_key(shard, chunk), chunk

    def _chunks(self, shard: Shard) -> Iterator[Chunk]:
        request = self.request_for(shard)
        if shard.left_out:
            raise request.unusable(shard.left_out, "Pass the data's own path.")
        with request.reading_errors():
            yield from module_for(request).read(request)

    def _test(self, chunk: Chunk, shard: Shard, file_row: int, note: str | None) -> list[Hit]:
        """Add the chunk, which starts at ``file_row``, to the totals. Return its hits."""
        file = str(shard.path)
        lines = chunk.lines
        result = judge(chunk.content, self.totals.criterion)
        self.totals.add(chunk, result)
        if chunk.is_totals:
            note = TOTALS_ROW
        for row, reason in chunk.skipped.items():
            spot = Spot(file, lines[row] if lines else None, file_row + row)
            self.totals.leave_out("row", f"it is {note}" if chunk.is_totals else reason, spot)

        if chunk.row_kind == "stream":
            return [
                Hit(None, file, shard.split, None, value, 1, offset=file_row + row, note=note)
                for row, _, value, _ in result.offences
            ]
        numbering = _numbering_key(shard, chunk)
        first = self._rows_before[numbering]
        self._rows_before[numbering] += chunk.rows
        hits = []
        for row, position, value, count in result.offences:
            line = lines[row] if lines else None
            own_row = file_row + row
            offset = own_row if chunk.row_kind == "elements" else None
            hit = Hit(
                first + row, file, shard.split, position, value, count, line, offset, own_row, note
            )
            hits.append(hit)
        return hits

    def nothing_checked(self) -> ReplayError:
        """Return the error that best says why not one row was checked."""
        for gap in self.totals.gaps:
            if gap.what == "row":
                return ReplayError(
                    f"no row could be checked. In {gap.first[0].describe()}, {gap.reason}. "
                    "Mend that, or name another --column."
                )
        if self._refusals:  # that of a file which looks like data says most
            return min(self._refusals, key=lambda refusal: not format_by_name(refusal.file))
        named = ", ".join(map(str, self._scan.paths))
        return ReplayError(f"{named} holds no rows. Pass the data that the job trains on.")


def _numbering_key(shard: Shard, chunk: Chunk) -> object:
    """Return a key that is equal for chunks whose rows are numbered together."""
    return shard.dataset, shard.split, chunk.column


def _place_in_file(hit: Hit) -> int:
    return hit.offset or hit.file_row or 0
