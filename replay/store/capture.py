"""Find the attempts in a capture directory, join those of several nodes, and open one. No clock is trusted."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import ReplayError
from .files import DamagedRecord
from .format import FIRST_HELPER, SUFFIX
from .rank import Batch, Rank, load_batches
from .reader import read_record
from .records import EndRecord, JobRecord, RankRecord

_RANK_FOLDER = re.compile(r"rank-(\d{1,7})-(\d{1,7})")
_RUN_FOLDER = re.compile(r"run-(\d{1,9})-")
_SEARCH_DEPTH = 3
_UNKNOWN = RankRecord(rank=0)


@dataclass
class Capture:
    """One attempt of one job."""

    paths: list[Path]
    ranks: list[Rank]
    attempt: int = 1
    attempts: int = 1
    restarted: bool = (
        False  # a later attempt followed under the same launcher, whose exit status is that one's
    )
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
    return int(rank.folder.name.rpartition("-")[2])


def _run_number(rank: Rank) -> int:
    match = _RUN_FOLDER.match(rank.folder.parent.name)
    return int(match[1]) if match else 0


def _open_ranks(paths: Sequence[Path]) -> list[Rank]:
    ranks = []
    for folder in dict.fromkeys(
        folder for path in paths for folder in _rank_folders(path.resolve())
    ):
        rank = Rank(int(folder.name.split("-")[1]), folder, _UNKNOWN)
        try:
            rank.info = read_record(folder / f"rank{SUFFIX}", RankRecord)
        except DamagedRecord as damage:
            rank.problems.append(str(damage))
        if not rank.info.superseded:
            ranks.append(rank)
    for rank in ranks:
        if rank.info is _UNKNOWN:  # it most likely belongs with the ranks that started beside it
            peers = (
                r
                for r in ranks
                if r.folder.parent == rank.folder.parent and _start(r) == _start(rank)
            )
            peer = next((r.info for r in peers if r.info is not _UNKNOWN), _UNKNOWN)
            rank.info = replace(peer, host=None, gpu=None)
    # A forked helper counts only where it failed, or where helpers did all the work.
    counted = [
        rank for rank in ranks if _start(rank) < FIRST_HELPER or _has_fault(rank) or _raised(rank)
    ]
    runs = {rank.folder.parent for rank in counted}
    latest_helpers = {
        rank.folder.parent: rank
        for rank in sorted(ranks, key=_start)
        if rank.folder.parent not in runs
    }
    return [*counted, *latest_helpers.values()]


def _has_fault(rank: Rank) -> bool:
    return (rank.folder / f"fault-1{SUFFIX}").exists()


def _end(rank: Rank) -> EndRecord | None:
    try:
        return read_record(rank.folder / f"end{SUFFIX}", EndRecord)
    except DamagedRecord:
        return None


def _raised(rank: Rank) -> bool:
    end = _end(rank)
    return end is not None and end.exception is not None


def _attempts(ranks: list[Rank]) -> list[list[Rank]]:
    """Oldest first."""
    local: dict[tuple[object, ...], list[Rank]] = defaultdict(list)
    starts: dict[tuple[object, ...], int] = defaultdict(int)
    for rank in sorted(
        ranks, key=lambda r: (_run_number(r), r.folder.parent, r.info.restart, _start(r), r.number)
    ):
        key = (rank.folder.parent, rank.info.job, rank.info.world_size, rank.info.restart)
        local[(*key, starts[key, rank.number])].append(rank)
        starts[key, rank.number] += 1
    # A lane is one node's part of successive attempts of a job. The nth entries of all lanes belong together.
    jobs: dict[object, list[list[list[Rank]]]] = defaultdict(list)
    for (_, job, world_size, *_), part in local.items():
        numbers, lanes = {rank.number for rank in part}, jobs[job, world_size]
        lane = next(
            (lane for lane in lanes if any(r.number in numbers for entry in lane for r in entry)),
            None,
        )
        if lane is None:
            lanes.append(lane := [])
        lane.append(part)
    attempts: list[list[Rank]] = []
    for lanes in jobs.values():
        if len(set(map(len, lanes))) == 1:
            attempts += [
                sorted((r for part in parts for r in part), key=lambda r: r.number)
                for parts in zip(*lanes)
            ]
        else:  # some node lacks an attempt, and there is no telling which: better apart than mixed
            attempts += [part for lane in lanes for part in lane]
    return sorted(
        attempts, key=lambda a: (max(map(_run_number, a)), a[0].info.restart, min(map(_start, a)))
    )


def _runs(attempt: list[Rank]) -> set[Path]:
    return {rank.folder.parent for rank in attempt}


def _urgency(attempt: list[Rank]) -> tuple[bool, bool]:
    """Among one launch's attempts, such as a script's stages and restarts, the first crash matters most."""
    faulted = any(map(_has_fault, attempt))
    return not faulted and all(map(_ended_cleanly, attempt)), len(attempt) < 2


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


def _latest(attempts: list[list[Rank]]) -> list[Rank]:
    """Cells that went well must not hide the crash before them."""
    ended = (
        ranks for ranks in reversed(attempts) if not all(is_paused(rank.folder) for rank in ranks)
    )
    return next(ended, attempts[-1])


def _attempts_in(paths: Sequence[Path]) -> list[list[Rank]]:
    """Return the attempts that ``paths`` hold. One launch's folder also brings its job's other nodes from beside it."""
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
                f"{shown} holds no capture. Record one with `replay capture --dir {paths[0]} COMMAND`."
            )
        if attempt is not None and not 1 <= attempt <= len(attempts):
            raise ReplayError(
                f"{shown} holds attempts 1 to {len(attempts)}, not {attempt}. Choose one of those."
            )
        latest = _runs(_latest(attempts))
        candidates = [ranks for ranks in attempts if _runs(ranks) & latest] or attempts[-1:]
        chosen = attempts[attempt - 1] if attempt else min(candidates, key=_urgency)
        for rank in chosen:
            load_batches(rank)
    except OSError as error:
        raise ReplayError(
            f"cannot read {error.filename}: {error.strerror}. A capture is its owner's alone unless made with --share."
        ) from None
    number = next(n for n, ranks in enumerate(attempts, 1) if ranks is chosen)
    restarted = any(
        _runs(later) & _runs(chosen) and len(later) >= len(chosen) for later in attempts[number:]
    )
    capture = Capture(list(paths), chosen, number, len(attempts), restarted)
    if not capture.batches:
        problem = next(
            (problem for rank in chosen for problem in rank.problems), "it holds no batch"
        )
        raise ReplayError(
            f"{shown} cannot be used: {problem}. Copy it again, or record the job again."
        )
    for folder in sorted(_runs(chosen)):
        try:
            if (folder / f"job-end{SUFFIX}").exists():
                capture.jobs.append(read_record(folder / f"job-end{SUFFIX}", JobRecord))
        except DamagedRecord as damage:
            capture.problems.append(str(damage))
    return capture
