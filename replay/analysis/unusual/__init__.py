"""After a death without a fault: the batches that stand out from the other recorded ones.

A job dies in the last batch of some rank, so only those are candidates, and the older batches say
what is usual. Lengths vary by nature, and one batch in eight is the largest by chance. A size
therefore counts only if it is both unlikely under the others' spread and a good deal larger than
all of them. What is found is a lead and no verdict: nothing here shows that it caused the death.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...results.diagnosis import Unusual
from ...store.capture import Capture
from ...store.rank import Batch, Rank
from ..facts.ending import Ending
from .fields import find_odd_inputs, find_odd_ranks
from .ranks import find_out_of_step
from .rows import MOST_PEERS, Others, Row, other_batches, rows_of
from .sizes import (
    AFTER_ANY_DEATH,
    AFTER_OUT_OF_MEMORY,
    LongRows,
    Oversize,
    find_oversize,
    find_stray_value,
)

_FEWEST_TO_CLEAR = 3  # batches that must resemble the last one before the data counts as innocent


@dataclass(frozen=True)
class Comparison:
    """What the comparison of a capture's batches showed."""

    leads: list[Unusual] = field(default_factory=list)  # likeliest first, and one for each batch
    long_rows: LongRows | None = None  # after out of memory
    compared_with: int = 0  # the fewest batches that any rank's last was compared with
    largest: str | None = None  # how a last batch is the largest, although within the usual spread

    @property
    def clears_the_data(self) -> bool:
        return not self.leads and not self.largest and self.compared_with >= _FEWEST_TO_CLEAR


def compare_batches(capture: Capture, ending: Ending) -> Comparison:
    """Compare the batches in which the job died with the others."""
    if ending.kind == "success":
        return Comparison()
    is_out_of_memory = ending.kind == "out-of-memory"
    ranks = [rank for rank in capture.ranks if rank.batches]
    struck = [rank for rank in ranks if rank.number in ending.struck] or ranks
    rows = [row for batch in capture.batches for row in rows_of(batch)]
    candidates = {rank.batches[-1] for rank in struck}
    last_rows = [row for row in rows if row.batch in candidates]
    if is_out_of_memory:
        last_rows += [
            row for rank in struck for batch in _not_yet_run(rank) for row in rows_of(batch)
        ]
    pairs = list(
        _with_others(last_rows, rows, {rank.batches[-1] for rank in ranks}, is_out_of_memory)
    )

    threshold = AFTER_OUT_OF_MEMORY if is_out_of_memory else AFTER_ANY_DEATH
    tries = len({row.batch for row in last_rows})
    oversized = _largest_first(
        [find_oversize(row, others, threshold, tries) for row, others in pairs]
    )
    stepped = {(batch.rank, batch.step) for batch in candidates}
    oversized.sort(key=lambda oversize: (oversize.lead.rank, oversize.lead.step) not in stepped)
    leads = [*_across_ranks(ranks, rows, ending), *(oversize.lead for oversize in oversized)]
    if ending.kind not in ("signal", "unknown"):  # which come at any batch
        leads += filter(
            None, (find_odd_inputs(row, others, not is_out_of_memory) for row, others in pairs)
        )
    if ending.kind in ("illegal-access", "assert"):
        leads += filter(None, (find_stray_value(row, others, tries) for row, others in pairs))

    by_batch: dict[tuple[int, int], Unusual] = {}
    for lead in leads:
        by_batch.setdefault((lead.rank, lead.step), lead)
    compared = dict.fromkeys(candidates, 0)
    for row, others in pairs:
        if row.batch in compared and row.features:
            compared[row.batch] = max(compared[row.batch], len(others.rows))
    return Comparison(
        leads=list(by_batch.values()),
        long_rows=oversized[0].long_rows if oversized and is_out_of_memory else None,
        compared_with=min(compared.values()),
        largest=next(_largest_sizes(pairs), None) if is_out_of_memory else None,
    )


def _not_yet_run(rank: Rank) -> list[Batch]:
    """Return the batches that were loaded last. Moving one to the GPU can exhaust it before any model runs."""
    last = rank.batches[-1]
    latest = max((fetch.number for batch in rank.batches for fetch in batch.fetches), default=-1)
    waiting = [fetch for fetch in rank.unused if fetch.number > latest]
    return [
        Batch(rank.number, last.step + ahead, fetches=[fetch])
        for ahead, fetch in enumerate(waiting, 1)
    ]


def _with_others(
    candidates: list[Row], rows: list[Row], last_batches: set[Batch], across_phases: bool
) -> Iterator[tuple[Row, Others]]:
    """Pair each candidate with the older rows of its kind or, in a job's first step, with its peers'."""
    older: dict[object, Others] = defaultdict(lambda: Others([]))
    for row in rows:
        if row.batch not in last_batches:
            older[row.source, row.phase].rows.append(row)
            older[row.source].rows.append(row)
    for row in candidates:
        others = older[row.source, row.phase]
        if not others.rows and (across_phases or row.phase is None):
            others = older[row.source]
        if not others.rows:
            alike = (
                peer
                for peer in rows
                if peer.source == row.source and row.phase in (None, peer.phase)
            )
            others = Others([peer for peer in alike if peer is not row][:MOST_PEERS])
        yield row, others


def _largest_first(found: list[Oversize | None]) -> list[Oversize]:
    """Order by batch. Within one, the loader's row stays ahead of the model's, since it knows the samples."""
    by_batch: dict[tuple[int, int], Oversize] = {}
    for oversize in filter(None, found):
        by_batch.setdefault((oversize.lead.rank, oversize.lead.step), oversize)
    return sorted(by_batch.values(), key=lambda oversize: -oversize.growth)


def _across_ranks(ranks: list[Rank], rows: list[Row], ending: Ending) -> Iterator[Unusual]:
    if len(ranks) < 2:
        return
    # A signal may be how a hang was ended.
    if ending.is_a_hang or ending.kind == "signal":
        stopped_at = min(rank.batches[-1].step for rank in ranks)
        yield from find_odd_ranks(
            rows, stopped_at, look_back=ending.is_a_hang and not ending.unaccounted
        )
    if ending.is_a_hang:
        yield from find_out_of_step(ranks, ending)


def _largest_sizes(pairs: list[tuple[Row, Others]]) -> Iterator[str]:
    for row, others in pairs:
        for feature, size in row.features.items():
            spread = others.spread(feature)
            if feature.measure == "size" and spread and size > spread.largest:
                yield f"{feature.name} is {size:,}, against at most {spread.largest:,} in {other_batches(spread.seen)}"
