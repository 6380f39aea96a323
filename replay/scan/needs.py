"""Find what a capture's models need of their inputs, where no fault shows it.

Each recorded call is replayed with a value that no table holds planted in one input. The fault
that this provokes gives the input's range. A table of positions is found by replaying shorter
inputs: its highest index follows their length, one for one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ..analysis.facts.fingerprint import Fingerprint
from ..analysis.facts.inputs import Input, axes_of_length, call_inputs
from ..analysis.investigation import Investigation
from ..analysis.survey.verdicts import BatchVerdict, bounds_at
from ..cuda.table import takes_class_labels
from ..results.finding import Finding, Site
from ..shadow.edits import Replace, Resize
from ..shadow.protocol import Outcome
from ..store.records import CallRecord
from .criterion import LABEL_COLUMNS, TOKEN_COLUMNS, Criterion
from .loop_length import with_loop_length

_LOOKUPS = ("embedding", "embedding_bag", "one_hot")
_LARGEST_OFFSET = 64  # that a model adds to an input before it looks it up
_LARGEST_START = 2  # RoBERTa and BART skip two rows of their positions
_MOST_MODELS = 8
_MADE_BY_THE_JOB = ("mask", "position")


def needs_of(investigation: Investigation) -> list[Criterion]:
    """Return a test for each input that a model looks up, and for each sequence that it numbers."""
    found: dict[tuple[str, tuple[str, ...]], Criterion] = {}
    for verdict, call, outcome in _one_call_a_model(investigation.verdicts):
        for test in _CallProbe(investigation, verdict, call, outcome).tests():
            known = found.setdefault((test.kind, test.stored_columns), test)
            if test.high < known.high:
                found[test.kind, test.stored_columns] = test
    tests = list(found.values())
    return [
        dataclasses.replace(test, needs_own_column=test.field != tests[0].field) for test in tests
    ]


def _one_call_a_model(
    verdicts: list[BatchVerdict],
) -> list[tuple[BatchVerdict, CallRecord, Outcome]]:
    calls: dict[tuple[str | None, str], tuple[BatchVerdict, CallRecord, Outcome]] = {}
    for verdict in verdicts:
        for call, outcome in zip(verdict.batch.calls, verdict.outcomes):
            if outcome.checked and outcome.fault is None:
                calls.setdefault((call.model, call.target), (verdict, call, outcome))
    return list(calls.values())[:_MOST_MODELS]


@dataclasses.dataclass
class _CallProbe:
    investigation: Investigation
    verdict: BatchVerdict
    call: CallRecord
    outcome: Outcome  # of the call as it was recorded

    def tests(self) -> Iterator[Criterion]:
        looked_up: set[tuple[str, str | None, str]] = set()
        sequences: dict[int, Criterion] = {}
        for given in filter(self._comes_from_the_data, call_inputs(self.call)):
            planted, faults = self._plant_in(given)
            if not faults:
                continue
            looked_up.update(fault.site.operand_in_module for fault in faults)
            test = self._range_test(
                given, min(faults, key=lambda fault: fault.high - fault.value), planted
            )
            yield test
            if given.values.ndim > 1:
                sequences.setdefault(given.values.shape[-1], test)
        for width, test in sequences.items():
            yield from self._length_tests(width, test, looked_up)

    def _comes_from_the_data(self, given: Input) -> bool:
        """A later call of a step may get what an earlier one made."""
        if (
            not given.is_integer
            or not given.values.size
            or any(word in given.name for word in _MADE_BY_THE_JOB)
        ):
            return False
        first = self.verdict.batch.calls[0]
        return self.call is first or any(
            np.array_equal(given.values, other.values) for other in call_inputs(first)
        )

    def _plant_in(self, given: Input) -> tuple[int, list[Finding]]:
        """Return a value that no table holds, and the faults that it provokes in this input."""
        largest = max(tally.bound or 0 for tally in self.outcome.checked.values())
        planted = min(2 * (largest + _LARGEST_OFFSET), int(np.iinfo(given.values.dtype).max))
        flat = given.values.reshape(-1)
        old = int(flat[flat >= 0][-1]) if (flat >= 0).any() else int(flat[-1])
        edit = Replace((given.path,), old, planted)
        outcome = self.investigation.surveyor.replay(
            self.verdict.batch, self.call, edits=(edit,), stop_at_fault=False
        )
        faults = []
        for fault in filter(None, (outcome.fault, *outcome.later_faults)):
            is_table = fault.op in _LOOKUPS or takes_class_labels(fault.op)
            has_one_size = len(bounds_at(self.investigation.verdicts, fault.site)) == 1
            if is_table and has_one_size and abs(fault.value - planted) <= _LARGEST_OFFSET:
                faults.append(fault)
        return planted, faults

    def _range_test(self, given: Input, fault: Finding, planted: int) -> Criterion:
        is_label = takes_class_labels(fault.op)
        is_tokens = fault.op == "embedding" and given.values.ndim > 1 and "type" not in given.name
        is_tokens = is_tokens and not given.name.startswith("decoder")
        columns = [given.name, given.last_name]
        if is_label:
            columns += LABEL_COLUMNS
        elif is_tokens:
            columns += TOKEN_COLUMNS
        offset = fault.value - planted
        return Criterion(
            "range",
            tuple(dict.fromkeys(filter(None, columns))),
            fault.high - offset,
            fault.low - offset,
            fault.ignore,
            field=given.name,
            tokens=is_tokens,
            sample_axes=given.values.ndim - 1,
            bound=fault.bound,
        )

    def _length_tests(
        self, width: int, of: Criterion, looked_up: set[tuple[str, str | None, str]]
    ) -> Iterator[Criterion]:
        batch = self.verdict.batch
        tables = [
            key
            for key in self.outcome.checked
            if key not in looked_up and key[0] in ("embedding", "index")
        ]
        if not tables or width < 3:
            return
        surveyor = self.investigation.surveyor
        axes = axes_of_length(self.call, width)
        short, longer = (
            surveyor.replay(batch, self.call, edits=(Resize(axes, most=to),)).checked
            for to in (2, 3)
        )
        model = Fingerprint(self.investigation.capture.rank(batch.rank), self.call)
        for key in tables:
            bound = self.outcome.checked[key].bound
            if bound is None or any(
                key not in run or run[key].bound != bound for run in (short, longer)
            ):
                continue
            start = int(longer[key].extremes.highest) - 2
            counts_up = longer[key].extremes.highest - short[key].extremes.highest == 1
            # A table of relative distances counts up too, until the model clamps them.
            is_stated = (
                not model.config or abs((model.stated_positions or 0) - bound) <= _LARGEST_START
            )
            if counts_up and 0 <= start <= _LARGEST_START and is_stated:
                test = Criterion(
                    "length",
                    of.columns,
                    bound - start,
                    field=of.field,
                    tokens=of.tokens,
                    bound=bound,
                )
                others = [
                    verdict
                    for verdict in self.investigation.verdicts
                    if verdict is not self.verdict
                ]
                yield with_loop_length(
                    test, Site(key[0], key[1], None, key[2]), [self.verdict, *others]
                )
