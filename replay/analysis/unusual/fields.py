"""Find the batch that lacks an input which the others have, or has one which they lack."""

from __future__ import annotations

from collections import Counter, defaultdict

from ...results.diagnosis import Unusual
from ...store.records import FetchRecord
from ...text import number_ranges
from ..features import Feature
from ..trace.layout import samples_at
from .rows import BatchSummary, Others, other_batches, unusual

_FEWEST_OTHERS = 3
_NAMES_SHOWN = 3


def _inputs(row: BatchSummary) -> frozenset[Feature]:
    present = (feature for feature in row.features if feature.measure == "present")
    return frozenset(filter(row.has, present))


def find_odd_inputs(row: BatchSummary, others: Others, lack_matters: bool) -> Unusual | None:
    """Return how the inputs of ``row`` differ from those on which all the others agree."""
    if len(others.rows) < _FEWEST_OTHERS:
        return None
    own = _inputs(row)
    lacking: frozenset[Feature] = frozenset()
    if lack_matters:
        lacking = frozenset.intersection(*map(_inputs, others.rows)) - own
    extra = frozenset(feature for feature in own if others.spread(feature) is None)
    return _difference(row, lacking, extra, others.rows, f"the {other_batches(len(others.rows))}")


def find_odd_ranks(rows: list[BatchSummary], stopped_at: int, look_back: bool) -> list[Unusual]:
    """Return the ranks whose inputs differ from their peers' at one step.

    A difference that the job got past is no lead, so the first one must be at step ``stopped_at``
    or later. With ``look_back`` an earlier one counts if it is the only one: collectives that
    were paired wrongly can carry the ranks a little further.
    """
    by_step: dict[tuple[int, object, object], list[BatchSummary]] = defaultdict(list)
    for row in rows:
        by_step[row.batch.step, row.source, row.phase].append(row)
    differing = [peers for peers in by_step.values() if len(set(map(_inputs, peers))) > 1]
    steps = {peers[0].batch.step for peers in differing}
    if not steps or not (min(steps) >= stopped_at or (look_back and len(steps) == 1)):
        return []
    peers = next(peers for peers in differing if peers[0].batch.step == min(steps))
    counts = Counter(_inputs(row) for row in rows if row.source == peers[0].source)
    usual = max(map(_inputs, peers), key=lambda inputs: (counts[inputs], len(inputs)))
    alike = [row for row in peers if _inputs(row) == usual]
    among = f"rank {number_ranges([row.batch.rank for row in alike])} at the same step"
    leads = (
        _difference(row, usual - _inputs(row), _inputs(row) - usual, alike, among) for row in peers
    )
    return list(filter(None, leads))


def _difference(
    row: BatchSummary,
    lacking: frozenset[Feature],
    extra: frozenset[Feature],
    others: list[BatchSummary],
    among: str,
) -> Unusual | None:
    if not (lacking or extra):
        return None
    names = sorted(feature.input for feature in lacking or extra)[:_NAMES_SHOWN]
    what = f"it {'lacks' if lacking else 'has'} {', '.join(names)}, unlike {among}"
    numbers = _odd_samples(row.fetch, others, is_lacking=bool(lacking))
    return unusual(row.batch, what, samples_at(row.fetch, numbers))


def _fields_of_samples(fetch: FetchRecord | None) -> list[set[str]]:
    if fetch is None:
        return []
    return [
        {field.name for field in fields if 0 not in field.shape} for fields in fetch.samples or ()
    ]


def _odd_samples(
    fetch: FetchRecord | None, others: list[BatchSummary], is_lacking: bool
) -> list[int]:
    """Return the samples that gave the batch its inputs."""
    if fetch is None:
        return []
    if fetch.size == 1 or fetch.collation == "stacked":  # stacked samples all have the same fields
        return list(range(fetch.size or 0))
    theirs: list[set[str]] = [set().union(*_fields_of_samples(other.fetch)) for other in others]
    own = _fields_of_samples(fetch)
    if is_lacking:
        return [number for number, names in enumerate(own) if set.intersection(*theirs) - names]
    if not all(theirs):
        return []
    return [number for number, names in enumerate(own) if names - set.union(*theirs)]
