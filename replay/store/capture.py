"""Find the attempts in a capture directory, join those of several nodes, and open one.

A directory may hold many launches, each launch may have restarted its ranks, and each node of a job
writes a launch folder of its own. Clocks differ between nodes, and copying changes files' times, so
only counters are trusted. The ranks of one launch folder that started for the nth time form a
*part*. The parts of one job that share rank numbers are one node's *lane*, and the nth parts of all
lanes are one attempt. For example, with ranks 0-1 on one node and 2-3 on another, and one restart,
there are two lanes of two parts, and so two attempts of four ranks.
"""

from __future__ import annotations

import contextlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from itertools import chain
from pathlib import Path

from ..errors import ReplayError
from ..results.diagnosis import Occasion
from .files import DamagedRecord
from .format import FIRST_HELPER, SUFFIX
from .rank import Batch, Rank, load_batches, sources_of
from .reader import read_record
from .records import EndRecord, JobRecord, RankRecord, Record


def occasion_of(capture: Capture) -> Occasion:
    """Return when the attempt ended, and which command or cell it was."""
    sources = sources_of(next(rank for rank in capture.ranks if rank.batches))
    command = capture.jobs[0].command if capture.jobs else sources.command
    typed = shlex.join(command) if command else None
    return Occasion(_last_written(capture), typed, sources.cell, sources.notebook)


def _last_written(capture: Capture) -> str | None:
    records: list[Record] = [rank.end for rank in capture.ranks if rank.end]
    for batch in capture.batches:
        records += [*batch.records, *batch.fetches]
    times = (record.written or 0 for record in records)
    latest = max((time for time in times if time < _YEAR_3000), default=0)
    return datetime.fromtimestamp(latest, timezone.utc).isoformat() if latest > 0 else None


_RANK_FOLDER = re.compile(r"rank-(\d{1,7})-(\d{1,7})")
_RUN_FOLDER = re.compile(r"run-(\d{1,9})-")
_SEARCH_DEPTH = 3
_UNKNOWN = RankRecord(rank=0)
_YEAR_3000 = 32_503_680_000

_Attempt = list[Rank]


@dataclass
class Capture:
    """One attempt of one job."""

    paths: list[Path]
    ranks: list[Rank]
    attempt: int = 1
    attempts: int = 1
    # A later attempt followed under the same launcher, whose exit status is that attempt's.
    restarted: bool = False
    jobs: list[JobRecord] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def world_size(self) -> int:
        return max(max(rank.info.world_size, rank.number + 1) for rank in self.ranks)

    @property
    def batches(self) -> list[Batch]:
        return [batch for rank in self.ranks for batch in rank.batches]

    def rank(self, number: int) -> Rank:
        return next(rank for rank in self.ranks if rank.number == number)


def _rank_folders(folder: Path, depth: int = 0) -> Iterator[Path]:
    if _RANK_FOLDER.fullmatch(folder.name):
        yield folder
    elif depth < _SEARCH_DEPTH:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.is_symlink():
                yield from _rank_folders(child, depth + 1)


def _start(rank: Rank) -> int:
    """Return how often this rank had started before, in its launch."""
    return int(rank.folder.name.rpartition("-")[2])


def _run_number(rank: Rank) -> int:
    match = _RUN_FOLDER.match(rank.folder.parent.name)
    return int(match[1]) if match else 0


def _open_ranks(paths: Sequence[Path]) -> list[Rank]:
    folders = (folder for path in paths for folder in _rank_folders(path.resolve()))
    ranks = []
    for folder in dict.fromkeys(folders):
        rank = Rank(int(folder.name.split("-")[1]), folder, _UNKNOWN)
        try:
            rank.info = read_record(folder / f"rank{SUFFIX}", RankRecord)
        except DamagedRecord as damage:
            rank.problems.append(str(damage))
        if not rank.info.superseded:
            ranks.append(rank)
    for rank in ranks:
        if rank.info is _UNKNOWN:
            rank.info = replace(_info_of_a_peer(rank, ranks), host=None, gpu=None)
    return _without_idle_helpers(ranks)


def _info_of_a_peer(rank: Rank, ranks: list[Rank]) -> RankRecord:
    """Return the record of a rank that started beside this one, and so likely in the same job."""
    for peer in ranks:
        is_beside = peer.folder.parent == rank.folder.parent and _start(peer) == _start(rank)
        if is_beside and peer.info is not _UNKNOWN:
            return peer.info
    return _UNKNOWN


def _without_idle_helpers(ranks: list[Rank]) -> list[Rank]:
    """Keep a forked helper only where it failed, or where helpers did all of a launch's work."""
    counted = [rank for rank in ranks if _start(rank) < FIRST_HELPER or _failed(rank)]
    runs = _runs(counted)
    latest_helpers = {}
    for rank in sorted(ranks, key=_start):
        if rank.folder.parent not in runs:
            latest_helpers[rank.folder.parent] = rank
    return [*counted, *latest_helpers.values()]


def _has_fault(rank: Rank) -> bool:
    return (rank.folder / f"fault-1{SUFFIX}").exists()


def _end(rank: Rank) -> EndRecord | None:
    try:
        return read_record(rank.folder / f"end{SUFFIX}", EndRecord)
    except DamagedRecord:
        return None


def _failed(rank: Rank) -> bool:
    end = _end(rank)
    return _has_fault(rank) or (end is not None and end.exception is not None)


def _order_of_starting(rank: Rank) -> tuple[int, Path, int, int, int]:
    return _run_number(rank), rank.folder.parent, rank.info.restart, _start(rank), rank.number


def _parts(ranks: list[Rank]) -> Iterable[_Attempt]:
    """Group the ranks that started together on one node, oldest first."""
    parts: dict[object, _Attempt] = defaultdict(list)
    starts: dict[object, int] = defaultdict(int)
    for rank in sorted(ranks, key=_order_of_starting):
        launch = rank.folder.parent, rank.info.job, rank.info.world_size, rank.info.restart
        parts[launch, starts[launch, rank.number]].append(rank)
        starts[launch, rank.number] += 1
    return parts.values()


def _attempts(ranks: list[Rank]) -> list[_Attempt]:
    """Group the ranks into attempts, oldest first."""
    lanes_by_job: dict[object, list[list[_Attempt]]] = defaultdict(list)
    for part in _parts(ranks):
        numbers = {rank.number for rank in part}
        lanes = lanes_by_job[part[0].info.job, part[0].info.world_size]
        for lane in lanes:
            if any(rank.number in numbers for rank in chain(*lane)):
                lane.append(part)
                break
        else:
            lanes.append([part])
    attempts: list[_Attempt] = []
    for lanes in lanes_by_job.values():
        if len(set(map(len, lanes))) == 1:
            for parts in zip(*lanes):
                attempts.append(sorted(chain(*parts), key=lambda rank: rank.number))
        else:  # some node lacks an attempt, and there is no telling which: better apart than mixed
            attempts += chain(*lanes)
    return sorted(attempts, key=_order_of_attempt)


def _order_of_attempt(attempt: _Attempt) -> tuple[int, int, int]:
    return max(map(_run_number, attempt)), attempt[0].info.restart, min(map(_start, attempt))


def _runs(attempt: list[Rank]) -> set[Path]:
    return {rank.folder.parent for rank in attempt}


def _order_of_interest(attempt: _Attempt) -> tuple[bool, bool]:
    """Sort a launch's attempts: those that crashed first, and then those with several ranks."""
    went_well = not any(map(_has_fault, attempt)) and all(map(_ended_cleanly, attempt))
    return went_well, len(attempt) < 2


def _ended_cleanly(rank: Rank) -> bool:
    end = _end(rank)
    return end is not None and end.final and end.exception is None


def is_paused(folder: Path) -> bool:
    """Whether `%replay on` is, or was, only waiting for the next cell in this rank's folder."""
    rank = Rank(0, folder, _UNKNOWN)
    end = _end(rank)
    if end is None or end.final or end.exception:
        return False
    load_batches(rank)  # a later record outdates the end
    return rank.end is not None


def _first_crash_of_latest_launch(attempts: list[_Attempt]) -> _Attempt:
    latest = attempts[-1]
    for attempt in reversed(attempts):
        # Notebook cells that went well must not hide the crash before them.
        if not all(is_paused(rank.folder) for rank in attempt):
            latest = attempt
            break
    of_launch = [attempt for attempt in attempts if _runs(attempt) & _runs(latest)]
    return min(of_launch, key=_order_of_interest)


def _attempts_in(paths: Sequence[Path]) -> list[_Attempt]:
    """Return the attempts that ``paths`` hold.

    One launch's folder also brings its job's other nodes from beside it.
    """
    attempts = _attempts(_open_ranks(paths))
    run = paths[0].resolve()
    is_one_launch = len(paths) == 1 and _RUN_FOLDER.match(run.name)
    if not is_one_launch or all(len(ranks) >= ranks[0].info.world_size for ranks in attempts):
        return attempts
    beside = [folder for folder in sorted(run.parent.glob("run-*")) if folder != run]
    ranks = _open_ranks([run])
    for folder in beside:
        with contextlib.suppress(OSError):  # another user's, or one that is being removed
            ranks += _open_ranks([folder])
    return [joined for joined in _attempts(ranks) if run in _runs(joined)]


def open_capture(paths: Sequence[Path], attempt: int | None = None) -> Capture:
    """Open ``attempt`` (from 1), or else the first crash of the latest launch."""
    shown = ", ".join(map(str, paths))
    for path in paths:
        if not path.is_dir():
            problem = "is a file, not a capture directory" if path.exists() else "does not exist"
            raise ReplayError(
                f"{path} {problem}. Give the directory that `replay capture --dir` wrote."
            )
    try:
        attempts = _attempts_in(paths)
        if not attempts:
            raise ReplayError(
                f"{shown} holds no capture. "
                f"Record one with `replay capture --dir {paths[0]} COMMAND`."
            )
        if attempt is None:
            attempt = attempts.index(_first_crash_of_latest_launch(attempts)) + 1
        elif not 1 <= attempt <= len(attempts):
            raise ReplayError(
                f"{shown} holds attempts 1 to {len(attempts)}, not {attempt}. Choose one of those."
            )
        ranks = attempts[attempt - 1]
        for rank in ranks:
            load_batches(rank)
    except OSError as error:
        raise ReplayError(
            f"cannot read {error.filename}: {error.strerror}. "
            "A capture is its owner's alone unless made with --share."
        ) from None
    runs = _runs(ranks)
    restarted = any(
        _runs(later) & runs and len(later) >= len(ranks) for later in attempts[attempt:]
    )
    capture = Capture(list(paths), ranks, attempt, len(attempts), restarted)
    if not capture.batches:
        problems = (problem for rank in ranks for problem in rank.problems)
        problem = next(problems, "it holds no batch")
        raise ReplayError(
            f"{shown} cannot be used: {problem}. Copy it again, or record the job again."
        )
    for run in sorted(runs):
        path = run / f"job-end{SUFFIX}"
        try:
            if path.exists():
                capture.jobs.append(read_record(path, JobRecord))
        except DamagedRecord as damage:
            capture.problems.append(str(damage))
    return capture
