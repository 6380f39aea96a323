"""After a hang: where each rank stood, and which one fell out of step with the others.

Healthy ranks are a batch apart half of the time, and so is a rank that merely stalled. A rank is
therefore named only on evidence that it left out a batch which a peer ran.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator

from ...results.diagnosis import Sample, Unusual
from ...store.rank import Rank
from ...store.records import FetchRecord
from ...store.sources import sources_of
from ...text import counted, number_ranges
from ..facts.ending import Ending, has_finished
from ..trace.layout import identify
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
    innermost = frames[-1][0]
    functions = [name for _, _, name in frames]
    function = (
        "backward" if "backward" in functions else functions[-1]
    )  # below it lie only hooks and the engine
    if own and own[-1] != innermost:
        return f"in {function}, called from {own[-1]}"
    return f"at {innermost}"


def find_out_of_step(ranks: list[Rank], ending: Ending) -> Iterator[Unusual]:
    """Yield the ranks that left out a batch or its backward pass, or ran out of batches, while a peer did not."""
    everyone = [_Progress(rank, rank.number in ending.waiting) for rank in ranks]
    for own in everyone:
        peers = [
            peer for peer in everyone[:MOST_PEERS] if peer is not own and own.keeps_pace_with(peer)
        ]
        for find in (_skipped, _skipped_backward, _skipped_earlier, _ended_early):
            if lead := find(own, peers):
                yield lead
                break


class _Progress:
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
        # Where loaded batches were paired with steps by order alone, which one was left out is not known.
        self.is_paired = not any(batch.assumed_fetch for batch in rank.batches)

    def keeps_pace_with(self, peer: _Progress) -> bool:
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
        firsts = {
            step: batch.calls[0].backward_passes
            for step, batch in self.steps.items()
            if batch.calls
        }
        return {step: count for step, count in firsts.items() if count is not None}

    def backward_passes_in(self, step: int) -> int | None:
        before = self.backward_passes
        return before[step + 1] - before[step] if step in before and step + 1 in before else None


def _ranks(peers: list[_Progress]) -> str:
    return f"rank {number_ranges([peer.number for peer in peers])}"


def _skipped(own: _Progress, peers: list[_Progress]) -> Unusual | None:
    if not own.ran or not own.is_paired:
        return None
    numbers = {*range(min(own.ran), max(own.ran)), *own.unused} - own.ran.keys()
    for number in sorted(numbers, reverse=True):
        later = [batch for other, batch in sorted(own.ran.items()) if other > number]
        others = [peer for peer in peers if number in peer.ran]
        if others and (later or own.left_its_loop):
            what = f"it loaded a batch and never gave it to the model, unlike {_ranks(others)}"
            return unusual(
                later[0] if later else own.last, what, _all_samples(own.unused.get(number))
            )
    return None


def _skipped_backward(own: _Progress, peers: list[_Progress]) -> Unusual | None:
    without = [step for step in own.steps if own.backward_passes_in(step) == 0]
    for step in without:
        others = [peer for peer in peers if peer.backward_passes_in(step)]
        if others and len(without) == 1:
            batch = own.steps[step]
            samples = (
                _all_samples(batch.fetches[0]) if len(batch.fetches) == 1 and own.is_paired else []
            )
            return unusual(
                batch, f"it ran no backward pass on this batch, unlike {_ranks(others)}", samples
            )
    return None


def _skipped_earlier(own: _Progress, peers: list[_Progress]) -> Unusual | None:
    """A skip that is older than the kept batches still shows in the counts, and strikes at the loader's end."""
    if not (own.has_finished or own.loader_ended):
        return None
    if others := [
        peer
        for peer in peers
        if peer.ran and peer.skips < own.skips and peer.last.step > own.last.step
    ]:
        more = counted(own.skips - others[0].skips, "more batch", "more batches")
        what = f"earlier it skipped {more} than {_ranks(others)}, which it loaded and never gave to the model"
        is_the_only_one = own.is_paired and len(own.unused) == own.skips == 1
        return unusual(
            own.last, what, _all_samples(*own.unused.values()) if is_the_only_one else []
        )
    step, passes = own.last.step, own.backward_passes.get(own.last.step)
    if passes is None:
        return None
    if others := [peer for peer in peers if peer.backward_passes.get(step, 0) > passes]:
        fewer = counted(
            others[0].backward_passes[step] - passes, "backward pass", "backward passes"
        )
        return unusual(
            own.last, f"before this batch it had left out {fewer} that {_ranks(others)} ran", []
        )
    return None


def _ended_early(own: _Progress, peers: list[_Progress]) -> Unusual | None:
    ahead = [
        peer
        for peer in peers
        if peer.last.step > own.last.step and peer.last.phase == own.last.phase
    ]
    if not own.has_finished:  # a peer may only have begun the next epoch sooner
        loaded = max(_positions([*own.last.fetches, *own.unused.values()]), default=math.inf)
        ahead = [
            peer
            for peer in ahead
            if own.loader_ended and max(_positions(peer.last.fetches), default=0) > loaded
        ]
    if not ahead:
        return None
    what = "its loader ended" if own.loader_ended else "it finished"
    return unusual(
        own.last,
        f"{what} after this batch, while {_ranks(ahead)} went on to batch {own.last.step + 1}",
        [],
    )


def _positions(fetches: list[FetchRecord]) -> list[int]:
    return [fetch.position for fetch in fetches if fetch.position is not None]


def _all_samples(fetch: FetchRecord | None) -> list[Sample]:
    if fetch is None:
        return []
    return [Sample(**vars(identify(fetch, number))) for number in range(fetch.size or 0)]
