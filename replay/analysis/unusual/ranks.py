"""After a hang: where each rank stood, and which one fell out of step with the others.

Healthy ranks are a batch apart half of the time, and so is a rank that merely stalled. A rank is
therefore named only on evidence that it left out a batch which a peer ran.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator

from ...results.diagnosis import Unusual
from ...store.rank import Rank, sources_of
from ...store.records import FetchRecord
from ...text import counted, number_ranges
from ..facts.ending import Ending, has_finished
from ..trace.layout import samples_at
from .rows import MOST_PEERS, unusual


def where_it_stood(rank: Rank, ending: Ending) -> str:
    """Return a rank's last batch, and what became of the rank."""
    last = rank.batches[-1]
    place = f"batch {last.step}" + (f" ({last.phase})" if last.phase else "")
    if rank.loader_ended:
        place += ", the last of its loader"
    if has_finished(rank):
        return f"finished after {place}"
    if rank.number in ending.waiting:
        return f"reached {place}, and waited {_waited_in(rank)}"
    return f"reached {place}, and left no sign of waiting"


def _waited_in(rank: Rank) -> str:
    if rank.exception is None or not rank.exception.frames:
        return "in a collective"
    frames = [frame.rpartition(" in ") for frame in rank.exception.frames]
    own_files = {os.path.basename(line.file) for line in sources_of(rank).lines}
    own = [place for place, _, _ in frames if place.rpartition(":")[0] in own_files]
    innermost, _, function = frames[-1]
    if not own or own[-1] == innermost:
        return f"at {innermost}"
    if any(name == "backward" for _, _, name in frames):
        function = "backward"  # below it lie only hooks and the engine
    return f"in {function}, called from {own[-1]}"


def find_out_of_step(ranks: list[Rank], ending: Ending) -> Iterator[Unusual]:
    """Yield the ranks that, unlike a peer, left out a batch or a backward pass, or ended early."""
    everyone = [_RankPosition(rank, rank.number in ending.waiting) for rank in ranks]
    for own in everyone:
        others = (peer for peer in everyone[:MOST_PEERS] if peer is not own)
        peers = list(filter(own.keeps_pace_with, others))
        for find in (_skipped, _skipped_backward, _skipped_earlier, _ended_early):
            if lead := find(own, peers):
                yield lead
                break


class _RankPosition:
    """How far one rank had come, by its loader's count of batches and by its steps."""

    def __init__(self, rank: Rank, was_waiting: bool) -> None:
        self.number = rank.number
        self.steps = {batch.step: batch for batch in rank.batches}
        self.last = rank.batches[-1]
        self.loader_ended = rank.loader_ended
        self.has_finished = has_finished(rank)
        self.left_its_loop = self.has_finished or (rank.loader_ended and was_waiting)
        # Both by their number among all the batches that the rank loaded:
        self.ran = {
            fetch.number: batch for batch in rank.batches if batch.calls for fetch in batch.fetches
        }
        idle = [fetch for batch in rank.batches if not batch.calls for fetch in batch.fetches]
        self.unused = {fetch.number: fetch for fetch in (*rank.unused, *idle)}
        # Where batches were paired with steps by order alone, the one left out is not known.
        self.is_paired = not any(batch.assumed_fetch for batch in rank.batches)

    def keeps_pace_with(self, peer: _RankPosition) -> bool:
        """Return whether the two count the same steps, which they do not if one evaluates alone."""
        common = max(self.steps.keys() & peer.steps.keys(), default=None)
        return common is not None and self.steps[common].phase == peer.steps[common].phase

    @functools.cached_property
    def skips(self) -> int:
        """How many more batches it has loaded than it has had steps for."""
        if not self.ran:
            return 0
        latest = self.ran[max(self.ran)]
        loaded = 1 + max([*self.ran, *(self.unused if self.left_its_loop else ())])
        return loaded - (latest.step + 1) * len(latest.fetches)

    @functools.cached_property
    def backward_passes(self) -> dict[int, int]:
        """By step: how many it had run before that step."""
        counts = {}
        for step, batch in self.steps.items():
            if batch.calls and batch.calls[0].backward_passes is not None:
                counts[step] = batch.calls[0].backward_passes
        return counts

    def backward_passes_in(self, step: int) -> int | None:
        before = self.backward_passes
        return before[step + 1] - before[step] if step in before and step + 1 in before else None


def _ranks(peers: list[_RankPosition]) -> str:
    return f"rank {number_ranges([peer.number for peer in peers])}"


def _skipped(own: _RankPosition, peers: list[_RankPosition]) -> Unusual | None:
    if not own.ran or not own.is_paired:
        return None
    numbers = {*range(min(own.ran), max(own.ran)), *own.unused} - own.ran.keys()
    for number in sorted(numbers, reverse=True):
        later = [batch for other, batch in sorted(own.ran.items()) if other > number]
        others = [peer for peer in peers if number in peer.ran]
        if others and (later or own.left_its_loop):
            what = f"it loaded a batch and never gave it to the model, unlike {_ranks(others)}"
            samples = samples_at(own.unused.get(number))
            return unusual(later[0] if later else own.last, what, samples)
    return None


def _skipped_backward(own: _RankPosition, peers: list[_RankPosition]) -> Unusual | None:
    without = [step for step in own.steps if own.backward_passes_in(step) == 0]
    if len(without) != 1:
        return None
    batch = own.steps[without[0]]
    others = [peer for peer in peers if peer.backward_passes_in(batch.step)]
    if not others:
        return None
    samples = samples_at(batch.fetches[0]) if len(batch.fetches) == 1 and own.is_paired else []
    what = f"it ran no backward pass on this batch, unlike {_ranks(others)}"
    return unusual(batch, what, samples)


def _skipped_earlier(own: _RankPosition, peers: list[_RankPosition]) -> Unusual | None:
    """Find a skip before the kept batches by the counts. It strikes at the loader's end."""
    if not (own.has_finished or own.loader_ended):
        return None
    step = own.last.step
    ahead = (peer for peer in peers if peer.ran and peer.last.step > step)
    if others := [peer for peer in ahead if peer.skips < own.skips]:
        more = counted(own.skips - others[0].skips, "more batch", "more batches")
        what = (
            f"earlier it skipped {more} than {_ranks(others)}, "
            "which it loaded and never gave to the model"
        )
        samples = []
        if own.is_paired and len(own.unused) == own.skips == 1:
            samples = samples_at(own.unused[min(own.unused)])
        return unusual(own.last, what, samples)
    passes = own.backward_passes.get(step)
    if passes is None:
        return None
    if others := [peer for peer in peers if peer.backward_passes.get(step, 0) > passes]:
        missing = others[0].backward_passes[step] - passes
        fewer = counted(missing, "backward pass", "backward passes")
        what = f"before this batch it had left out {fewer} that {_ranks(others)} ran"
        return unusual(own.last, what, [])
    return None


def _ended_early(own: _RankPosition, peers: list[_RankPosition]) -> Unusual | None:
    if not (own.has_finished or own.loader_ended):
        return None
    last = own.last
    ahead = [peer for peer in peers if peer.last.step > last.step and peer.last.phase == last.phase]
    if not own.has_finished:  # a peer may only have begun the next epoch sooner
        loaded = max(_positions([*last.fetches, *own.unused.values()]), default=math.inf)
        ahead = [peer for peer in ahead if max(_positions(peer.last.fetches), default=0) > loaded]
    if not ahead:
        return None
    what = "its loader ended" if own.loader_ended else "it finished"
    what += f" after this batch, while {_ranks(ahead)} went on to batch {last.step + 1}"
    return unusual(last, what, [])


def _positions(fetches: list[FetchRecord]) -> list[int]:
    return [fetch.position for fetch in fetches if fetch.position is not None]
