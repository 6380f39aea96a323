"""Find the batch that lacks an input which the others have, or has one which they lack."""

from __future__ import annotations

from collections import Counter, defaultdict

from ...results.diagnosis import Unusual
from ...store.records import FetchRecord
from ...text import number_ranges
from ..features import Feature
from .rows import Others, Row, other_batches, unusual

_FEWEST_OTHERS = 3
_NAMES_SHOWN = 3


def _inputs(row: Row) -> frozenset[Feature]:
    return frozenset(
        feature for feature in row.features if feature.measure == "present" and row.has(feature)
    )


def find_odd_inputs(row: Row, others: Others, lack_matters: bool) -> Unusual | None:
    """Return how the inputs of ``row`` differ from those on which all the others agree."""
    if len(others.rows) < _FEWEST_OTHERS:
        return None
    own = _inputs(row)
    lacking = {
        feature
        for feature in _inputs(others.rows[0]) - own
        if all(other.has(feature) for other in others.rows)
    }
    extra = {feature for feature in own if others.spread(feature) is None}
    among = f"the {other_batches(len(others.rows))}"
    return _difference(row, lacking if lack_matters else set(), extra, others.rows, among)


def find_odd_ranks(rows: list[Row], stopped_at: int, look_back: bool) -> list[Unusual]:
    """Return the ranks whose inputs differ from their peers' at one step.

    A difference that the job got past is no lead, so the first one must be at step ``stopped_at``
    or later. With ``look_back`` an earlier one counts if it is the only one: collectives that
    were paired wrongly can carry the ranks a little further.
    """
    by_step: dict[tuple[int, object, object], list[Row]] = defaultdict(list)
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
        _difference(row, {*usual - _inputs(row)}, {*_inputs(row) - usual}, alike, among)
        for row in peers
    )
    return list(filter(None, leads))


def _difference(
    row: Row, lacking: set[Feature], extra: set[Feature], others: list[Row], among: str
) -> Unusual | None:
    if not (lacking or extra):
        return None
    names = sorted(feature.input for feature in lacking or extra)[:_NAMES_SHOWN]
    what = f"it {'lacks' if lacking else 'has'} {', '.join(names)}, unlike {among}"
    return unusual(row.batch, what, row.samples(_odd_samples(row.fetch, others, bool(lacking))))


def _fields_of_samples(fetch: FetchRecord | None) -> list[set[str]]:
    if fetch is None:
        return []
    return [
        {field.name for field in fields if 0 not in field.shape} for fields in fetch.samples or ()
    ]


def _odd_samples(fetch: FetchRecord | None, others: list[Row], is_lacking: bool) -> list[int]:
    """Return the samples that gave the batch its inputs."""
    if fetch is None:
        return []
    if fetch.size == 1 or fetch.collation == "stacked":  # stacked samples all have the same fields
        return list(range(fetch.size or 0))
    theirs: list[set[str]] = [set().union(*_fields_of_samples(other.fetch)) for other in others]
    own = _fields_of_samples(fetch)
    if is_lacking:
        return [number for number, names in enumerate(own) if set.intersection(*theirs) - names]
    return [
        number for number, names in enumerate(own) if all(theirs) and names - set.union(*theirs)
    ]
