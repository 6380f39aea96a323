"""After a death without a fault: the batches that stand out from the other recorded ones.

A job dies in the last batch of some rank, so only those are candidates, and the older batches say
what is usual. Lengths vary by nature, and one batch in eight is the largest by chance. A size
therefore counts only if it is both unlikely under the others' spread and a good deal larger than
all of them. What is found is a lead and no verdict: nothing here shows that it caused the death.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from ...results.diagnosis import Unusual
from ...store.capture import Capture
from ...store.rank import Batch, Rank
from ..facts.ending import Ending
from .fields import find_odd_inputs, find_odd_ranks
from .ranks import find_out_of_step
from .rows import MOST_PEERS, BatchSummary, Others, other_batches, rows_of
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
    died_in = {rank.batches[-1] for rank in struck}
    rows = _rows_of_all(capture.batches)
    candidates = [row for row in rows if row.batch in died_in]
    if is_out_of_memory:
        candidates += _rows_of_all(batch for rank in struck for batch in _not_yet_run(rank))
    last_batches = {rank.batches[-1] for rank in ranks}
    pairs = list(_with_others(candidates, rows, last_batches, across_phases=is_out_of_memory))
    tries = len({row.batch for row in candidates})

    threshold = AFTER_OUT_OF_MEMORY if is_out_of_memory else AFTER_ANY_DEATH
    sizes = (find_oversize(row, others, threshold, tries) for row, others in pairs)
    oversized = _likeliest_first(sizes, died_in)
    leads = [*_across_ranks(ranks, rows, ending), *(oversize.lead for oversize in oversized)]
    if ending.kind not in ("signal", "unknown"):  # which come at any batch
        lack_matters = not is_out_of_memory
        leads += filter(None, (find_odd_inputs(*pair, lack_matters) for pair in pairs))
    if ending.kind in ("illegal-access", "assert"):
        leads += filter(None, (find_stray_value(*pair, tries) for pair in pairs))

    by_batch: dict[tuple[int, int], Unusual] = {}
    for lead in leads:
        by_batch.setdefault((lead.rank, lead.step), lead)
    compared = dict.fromkeys(died_in, 0)
    for row, others in pairs:
        if row.batch in compared and row.features:
            compared[row.batch] = max(compared[row.batch], len(others.rows))
    comparison = Comparison(list(by_batch.values()), compared_with=min(compared.values()))
    if not is_out_of_memory:
        return comparison
    long_rows = oversized[0].long_rows if oversized else None
    return replace(comparison, long_rows=long_rows, largest=next(_largest_sizes(pairs), None))


def _rows_of_all(batches: Iterable[Batch]) -> list[BatchSummary]:
    return [row for batch in batches for row in rows_of(batch)]


def _likeliest_first(found: Iterable[Oversize | None], died_in: set[Batch]) -> list[Oversize]:
    """Return one for each batch: those that ran before those that waited, and then by growth.

    Within a batch, the loader's row counts and not the model's, since it knows the samples.
    """
    by_batch: dict[tuple[int, int], Oversize] = {}
    for oversize in filter(None, found):
        by_batch.setdefault((oversize.lead.rank, oversize.lead.step), oversize)
    ran = {(batch.rank, batch.step) for batch in died_in}
    order = sorted(by_batch, key=lambda batch: (batch not in ran, -by_batch[batch].growth))
    return [by_batch[batch] for batch in order]


def _not_yet_run(rank: Rank) -> list[Batch]:
    """Return the batches that were loaded last.

    Moving one to the GPU can exhaust it before any model runs.
    """
    last = rank.batches[-1]
    latest = max((fetch.number for batch in rank.batches for fetch in batch.fetches), default=-1)
    waiting = [fetch for fetch in rank.unused if fetch.number > latest]
    return [
        Batch(rank.number, last.step + ahead, fetches=[fetch])
        for ahead, fetch in enumerate(waiting, 1)
    ]


def _with_others(
    candidates: list[BatchSummary],
    rows: list[BatchSummary],
    last_batches: set[Batch],
    across_phases: bool,
) -> Iterator[tuple[BatchSummary, Others]]:
    """Pair each candidate with the older rows of its kind or, in a first step, with its peers'."""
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
            peers = [peer for peer in rows if peer.source == row.source and peer is not row]
            others = Others(
                [peer for peer in peers if row.phase in (None, peer.phase)][:MOST_PEERS]
            )
        yield row, others


def _across_ranks(ranks: list[Rank], rows: list[BatchSummary], ending: Ending) -> Iterator[Unusual]:
    if len(ranks) < 2:
        return
    # A signal may be how a hang was ended.
    if ending.is_a_hang or ending.kind == "signal":
        stopped_at = min(rank.batches[-1].step for rank in ranks)
        all_waited = ending.is_a_hang and not ending.unaccounted
        yield from find_odd_ranks(rows, stopped_at, look_back=all_waited)
    if ending.is_a_hang:
        yield from find_out_of_step(ranks, ending)


def _largest_sizes(pairs: list[tuple[BatchSummary, Others]]) -> Iterator[str]:
    for row, others in pairs:
        for feature, size in row.features.items():
            spread = others.spread(feature)
            if feature.measure == "size" and spread and size > spread.largest:
                yield (
                    f"{feature.name} is {size:,}, against at most {spread.largest:,} in "
                    f"{other_batches(spread.seen)}"
                )
