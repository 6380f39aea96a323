"""Find what is new about the failing call, by putting one thing back at a time and replaying.

The capture holds clean calls of the same model beside the failing one. A feature of the failing
call that lies outside all of theirs, such as a height of 20 where they had at most 16, is only a
lead. It is confirmed if the call passes once that one feature is put back. A bisection between the
two values then finds the limit: "passes up to 16". Without a clean call, the leads are the sizes
that the derivation shows the index to be made from.

Cutting an input also removes values, and one of those may be what offends. So a size counts only if
every piece of the input passes at that size.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...results.finding import show
from ...shadow.edits import Axis, Clamp, Edit, Resize, is_within
from ...store.tree import TreePath
from ...text import counted
from ..features import EACH, Feature, Features, call_features, merged
from ..trace.attribution import CaptureFinder
from ..trace.length import samples_longer_than
from .study import FaultStudy

_MOST_REPLAYS = 80
_MOST_CLEAN_CALLS = 64
_MOST_PIECES = 8
_MOST_NAMED = 3
_FLOAT_HALVINGS = 10


@dataclass(frozen=True)
class Difference:
    """One thing about the failing call that makes it fail."""

    features: tuple[Feature, ...]  # several where they change together, as ids and their mask do
    now: float
    usual: float  # the nearest value of any clean call, or else one that is worth a try
    has_precedent: bool = True  # clean calls show ``usual``
    partner: Feature | None = None  # the size that it equalled in every clean call
    limit: float | None = None  # the value nearest to ``now`` that passes

    @property
    def is_size(self) -> bool:
        return self.features[0].measure == "size"

    @property
    def is_too_high(self) -> bool:
        return self.now > self.usual

    @property
    def subject(self) -> str:
        named = self.features[:_MOST_NAMED]
        return " and ".join(f"`{one.name if self.is_size else one.input}`" for one in named)

    def edit(self, value: float) -> Edit:
        """Return the edit that takes the feature as far back as ``value``."""
        if not self.is_size:
            paths = tuple(_pattern(feature.path) for feature in self.features)
            return Clamp(paths, high=value) if self.is_too_high else Clamp(paths, low=value)
        axes = tuple(Axis(_pattern(feature.path), feature.axis or 0) for feature in self.features)
        size = int(value)
        return Resize(axes, most=size) if self.is_too_high else Resize(axes, least=size)

    def describe(self) -> str:
        """Return what is new, and what the replay showed, as sentences."""
        if self.is_size:
            verb = "are" if len(self.features) > 1 else "is"
        else:
            verb = "reaches" if self.is_too_high else "goes down to"
        new = f"{self.subject} {verb} {show(self.now)}"
        usual = show(self.usual)
        if self.partner:
            new += f", but `{self.partner.name}` is {usual}, and in clean calls the two were equal"
        elif self.has_precedent:
            side = "most" if self.is_too_high else "least"
            new += f", against at {side} {usual} in clean calls"
        if self.limit is None:
            return f"{new}."
        return f"{new}. With nothing else changed, the replay passes {self._passing(self.limit)}."

    def _passing(self, limit: float) -> str:
        direction = "up to" if self.is_too_high else "from"
        if not isinstance(limit, float):
            return f"{direction} {show(limit)}"
        rounded = float(f"{limit:.3g}")
        would_fail = rounded >= self.now if self.is_too_high else rounded <= self.now
        if would_fail:
            return f"just {'below' if self.is_too_high else 'above'} that"
        return f"{direction} about {show(rounded)}"


def _pattern(path: TreePath) -> TreePath:
    return tuple(... if key is EACH else key for key in path)


def find_difference(study: FaultStudy) -> Difference | None:
    """Return the first lead that a replay confirms, with its limit."""
    if study.fault.call is None or not study.can_be_replayed:
        return None
    experiments = _Experiments(study)
    for lead in experiments.leads():
        if experiments.confirms(lead):
            return replace(lead, limit=experiments.limit_of(lead))
    return None


def blame_long_samples(study: FaultStudy) -> None:
    """Blame the samples past a confirmed limit of length, as for a table of relative positions."""
    trace = study.trace
    is_explained = trace.source or trace.attribution or trace.length or trace.sample_axis
    if is_explained or trace.made_by or study.finding.kind != "index":
        return
    found = find_difference(study)
    if found is None or found.limit is None or found.partner:
        return
    if found.is_size and found.is_too_high and found.features[0].axis:
        finder = CaptureFinder(study.surveyor, study.fault, study.tokenizer)
        blamed = samples_longer_than(finder, int(found.limit), int(found.now))
        study.trace = replace(trace, attribution=blamed)


def unconfirmed_difference(study: FaultStudy) -> str | None:
    """Return a sentence on a size that is new in this batch, where no replay can confirm it."""
    if study.fault.call is None or study.can_be_replayed:
        return None
    experiments = _Experiments(study)
    lead = next(experiments.new_sizes(), None)
    if lead is None:
        return None
    others = counted(len(experiments.clean), "clean call")
    return (
        f"{lead.describe()} That is a lead from {others}; this op cannot be replayed to confirm it."
    )


class _Experiments:
    """The failing call, the clean ones like it, and a budget of replays."""

    def __init__(self, study: FaultStudy) -> None:
        assert study.fault.call is not None
        self._study = study
        self._call = study.fault.call
        self._replays_left = _MOST_REPLAYS
        self.now = call_features(self._call)
        earlier = [call for _, call, _ in study.passing_calls if call is not self._call]
        self.clean = [call_features(call) for call in earlier[-_MOST_CLEAN_CALLS:]]
        self._valued = [
            root.path for root in study.derivation.index_roots if root.kind == "input" and root.path
        ]

    def leads(self) -> Iterator[Difference]:
        """Yield the differences that are worth a replay, the most telling first."""
        if self._study.derivation.is_drawn:  # another size draws anew, and may pass by chance
            yield from self._new_values()
            return
        yield from self._broken_equalities()
        yield from self._new_values()
        yield from self.new_sizes()
        yield from self._sizes_in_the_derivation()

    def _sizes(self) -> Features:
        return {feature: size for feature, size in self.now.items() if feature.measure == "size"}

    def _history(self, feature: Feature) -> tuple[float | None, ...]:
        return tuple(row.get(feature) for row in self.clean)

    def _broken_equalities(self) -> Iterator[Difference]:
        """Yield sizes that differ, and were equal in each clean call, as a mask's and its ids'."""
        alike: dict[object, list[Feature]] = defaultdict(list)
        for feature in self._sizes():
            history = self._history(feature)
            if history and None not in history:
                alike[history].append(feature)
        for features in alike.values():
            shortest = min(features, key=self.now.__getitem__)
            size = self.now[shortest]
            longer = [feature for feature in features if self.now[feature] > size]
            if not longer or any(feature.path == shortest.path for feature in longer):
                continue  # two axes of one input may well differ
            # A size that never changed may have equalled another axis's by chance.
            has_varied = len(set(self._history(shortest))) > 1
            if has_varied or all(feature.axis == shortest.axis for feature in longer):
                yield Difference(tuple(longer), self.now[longer[0]], size, partner=shortest)

    def _new_values(self) -> Iterator[Difference]:
        usual = merged(self.clean)
        for feature, value in self.now.items():
            if feature not in usual or not self._index_reads(feature) or not math.isfinite(value):
                continue
            is_higher = feature.measure == "highest" and value > usual[feature]
            is_lower = feature.measure == "lowest" and value < usual[feature]
            if is_higher or is_lower:
                yield Difference((feature,), value, usual[feature])

    def new_sizes(self) -> Iterator[Difference]:
        """Yield the sizes outside those of all clean calls, those that grew first.

        Sizes that always moved together are one difference.
        """
        grown: dict[tuple[float, float], list[Feature]] = defaultdict(list)
        shrunk: dict[tuple[float, float], list[Feature]] = defaultdict(list)
        for feature, size in self._sizes().items():
            earlier = [value for value in self._history(feature) if value is not None]
            if size > max(earlier, default=size):
                grown[size, max(earlier)].append(feature)
            elif size < min(earlier, default=size):
                shrunk[size, min(earlier)].append(feature)
        for (size, usual), features in (grown | shrunk).items():
            yield Difference(tuple(features), size, usual)

    def _sizes_in_the_derivation(self) -> Iterator[Difference]:
        """Yield halves and quarters of the axes whose sizes made the index.

        Long axes come first, and those that hold the samples last.
        """
        roots = [root for root in self._study.derivation.index_roots if root.kind == "size"]
        if not roots:
            return
        measured = [root.path for root in roots if root.path]
        groups: dict[tuple[bool, float], list[Feature]] = defaultdict(list)
        for feature, size in self._sizes().items():
            groups[feature.axis != 0, size].append(feature)
        for (_, size), features in sorted(groups.items(), reverse=True):
            if measured and not any(one.covers(path) for one in features for path in measured):
                continue
            for smaller in filter(None, (int(size) // 2, int(size) // 4)):
                yield Difference(tuple(features), size, smaller, has_precedent=False)

    def _index_reads(self, feature: Feature) -> bool:
        """Return whether the index is made from the values of this feature's input."""
        return any(is_within(path, _pattern(feature.path)) for path in self._valued)

    def _passes(self, edit: Edit) -> bool:
        self._replays_left -= 1
        if self._replays_left < 0:
            return False
        study = self._study
        if edit not in study.experiments:
            replay = study.surveyor.replay
            study.experiments[edit] = replay(study.fault.batch, self._call, edits=(edit,))
        outcome = study.experiments[edit]
        if study.site.operand_in_module not in outcome.checked:
            return False
        if outcome.fault:  # a fault further on does not speak against the lead
            return outcome.fault.site.op_in_module != study.site.op_in_module
        return outcome.passed

    def confirms(self, lead: Difference) -> bool:
        """Return whether the call passes with this one feature put back."""
        edit = lead.edit(lead.usual)
        if not self._passes(edit):
            return False
        if not isinstance(edit, Resize) or not lead.is_too_high or lead.partner:
            return True
        if not any(map(self._index_reads, lead.features)):
            return True
        # The cut may have dropped the offending value, so each piece must pass.
        last = int(lead.now) - edit.most
        starts = [*range(edit.most, last, max(edit.most, 1)), last]
        if len(starts) > _MOST_PIECES:
            return False
        return all(self._passes(replace(edit, start=start)) for start in starts)

    def limit_of(self, lead: Difference) -> float | None:
        """Return the passing value that is nearest to the failing one.

        None if the replays ran out.
        """
        if lead.partner:
            return lead.usual
        if isinstance(lead.now, float):
            return self._float_limit(lead)
        passing = int(lead.usual)
        direction = 1 if lead.is_too_high else -1
        # A model may take only multiples of its patch size, so the strides start coarse.
        stride = 1 << (abs(int(lead.now) - passing) - 1).bit_length() >> 1
        common = math.gcd(passing, int(lead.now)) if lead.is_size else 1
        strides = [common << shift for shift in range(stride.bit_length(), -1, -1)]
        strides += [
            1 << shift for shift in range(common.bit_length() - 1, -1, -1) if 1 << shift < common
        ]
        for stride in strides:
            tried = passing + direction * stride
            if (lead.now - tried) * direction > 0 and self._passes(lead.edit(tried)):
                passing = tried
        return passing if self._replays_left >= 0 else None

    def _float_limit(self, lead: Difference) -> float | None:
        passing = float(lead.usual)
        failing = lead.now
        for _ in range(_FLOAT_HALVINGS):
            middle = (passing + failing) / 2
            if self._passes(lead.edit(middle)):
                passing = middle
            else:
                failing = middle
        return passing if self._replays_left >= 0 else None
