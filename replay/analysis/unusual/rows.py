"""The rows of the table of batch features, and the spread of a feature over some of them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...results.diagnosis import Unusual
from ...results.finding import Phase
from ...results.sample import Sample
from ...store.rank import Batch
from ...store.records import FetchRecord
from ...text import counted
from ..facts.inputs import callee
from ..features import Feature, Features, call_features, fetch_features

# With so many is one rank compared. In a job of thousands, the rest would add only time.
MOST_PEERS = 64
# How much sizes are taken to vary, as a logarithm, before any is seen. It weighs as one batch,
# and keeps a few equal sizes from making every other size stand out.
_ASSUMED_DEVIATION = 0.25


@dataclass(frozen=True, eq=False)
class BatchSummary:
    """One batch, as one loader yielded it or as one model was first given it."""

    batch: Batch
    source: object  # tells the loaders and the models apart: only rows of one source are compared
    phase: Phase | None
    features: Features
    fetch: FetchRecord | None  # the samples behind it
    is_loaded: bool  # the features are those of ``fetch`` itself

    def has(self, feature: Feature) -> bool:
        """Return whether the feature's input is there, and not empty."""
        is_present = Feature(feature.path, "present") in self.features
        return is_present and self.features.get(Feature(feature.path, "size", 0)) != 0


def rows_of(batch: Batch) -> Iterator[BatchSummary]:
    """Yield the loaders' rows, and then the models'."""
    for number, fetch in enumerate(batch.fetches):
        yield BatchSummary(batch, number, batch.phase, fetch_features(fetch), fetch, is_loaded=True)
    only_fetch = None
    if len(batch.fetches) == 1 and not batch.assumed_fetch:
        only_fetch = batch.fetches[0]
    seen = set()
    for call in batch.calls:
        source = callee(call)
        if source not in seen:
            seen.add(source)
            features = call_features(call)
            yield BatchSummary(batch, source, call.phase, features, only_fetch, is_loaded=False)


def unusual(batch: Batch, what: str, samples: list[Sample]) -> Unusual:
    """Return the report's entry for a batch that stands out."""
    if not batch.records:
        what += "; it had been loaded, but no model had got it yet"
    return Unusual(batch.rank, batch.step, batch.global_step, what, samples)


class LogSpread(NamedTuple):
    """How some positive numbers are spread. Lengths vary by factors, so it is in logarithms."""

    seen: int
    largest: float
    mean: float
    deviation: float

    @classmethod
    def of(cls, values: list[float]) -> LogSpread:
        logarithms = [math.log(max(value, 1)) for value in values]
        mean = statistics.fmean(logarithms)
        squares = sum((logarithm - mean) ** 2 for logarithm in logarithms)
        deviation = math.sqrt((squares + _ASSUMED_DEVIATION**2) / len(values))
        return cls(len(values), max(values), mean, deviation)

    def growth(self, value: float) -> float:
        """Return how many times the largest ``value`` is."""
        return value / max(self.largest, 1)

    def chance_of(self, value: float) -> float:
        """Return how often one more number would be this large, by Student's t."""
        count = self.seen
        t = (math.log(max(value, 1)) - self.mean) / (self.deviation * math.sqrt(1 + 1 / count))
        # Wallace's approximation turns t into a normal deviate.
        z = math.sqrt(count * math.log1p(t * t / count)) * (8 * count + 1) / (8 * count + 3)
        return statistics.NormalDist().cdf(-math.copysign(z, t))


@dataclass
class Others:
    """The rows with which a row is compared."""

    rows: list[BatchSummary]
    _spreads: dict[Feature, LogSpread | None] = field(default_factory=dict)

    def values(self, feature: Feature) -> list[float]:
        return [row.features[feature] for row in self.rows if feature in row.features]

    def spread(self, feature: Feature) -> LogSpread | None:
        """Return None if no row has the feature."""
        if feature not in self._spreads:
            values = self.values(feature)
            self._spreads[feature] = LogSpread.of(values) if values else None
        return self._spreads[feature]


def other_batches(count: int) -> str:
    return counted(count, "other batch", "other batches")
