"""Without a proven fault: the ops that may have asserted, likeliest first."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..results.diagnosis import Sample, Suspect
from ..results.finding import Site, Undecided
from ..shadow.edits import Replace
from ..store.records import CallRecord
from .facts.fingerprint import Fingerprint
from .facts.inputs import Input, call_inputs
from .investigation import Investigation
from .survey.verdicts import BatchVerdict
from .trace.attribution import Attributor
from .trace.trace import Source
from .wording import possible_values

_MOST_SUSPECTS, _MOST_EXAMINED, _MOST_FACTS = 20, 100, 8
_FAILS_OR_FITS_NO_TABLE, _CAN_EXCEED_ITS_BOUND, _CAN_BE_NEGATIVE, _UNKNOWN = range(4)


class Suspects(NamedTuple):
    likeliest_first: list[Suspect]
    facts: list[str]  # about a batch that could not be replayed

    @property
    def headline(self) -> str | None:
        """Where the likeliest suspect has a cell of the batch to blame."""
        first = next(iter(self.likeliest_first), None)
        if first is None or first.input is None or first.op is None:
            return None
        site = Site(first.op, first.module, first.source, "")
        return f"{first.input} is {first.value}, which would fail if it reached {site.describe()}"


def find_suspects(investigation: Investigation) -> Suspects:
    asserted = investigation.ending.asserted
    newest_first = sorted(
        investigation.verdicts, key=lambda v: (v.batch.rank not in asserted, -v.batch.step)
    )
    ranked: list[tuple[int, Suspect]] = []
    facts: list[tuple[bool, str]] = []
    models: dict[str | None, Fingerprint] = {}
    for verdict in newest_first:
        batch = verdict.batch
        here = Suspect(
            rank=batch.rank, step=batch.step, global_step=batch.global_step, phase=batch.phase
        )
        if verdict.fault:
            ranked.append((_FAILS_OR_FITS_NO_TABLE, _doubted(here, verdict)))
        for call, op in verdict.undecided:
            suspect = _undecided(here, call, op)
            level = _level(op)
            if level < _UNKNOWN and all(level != other for other, _ in ranked):
                suspect = (
                    investigation.attempt(
                        _Culprits(investigation, verdict, call, op, suspect).named
                    )
                    or suspect
                )
            ranked.append((level, suspect))
        for call, outcome in zip(batch.calls, verdict.outcomes):
            if outcome.stop is None or len(ranked) >= _MOST_EXAMINED:
                continue
            if call.model not in models:
                models[call.model] = Fingerprint(investigation.capture.rank(batch.rank), call)
            integers = [
                given for given in call_inputs(call) if given.is_integer and given.values.size
            ]
            misfits = list(_misfits(here, integers, models[call.model]))
            if misfits and all(level != _FAILS_OR_FITS_NO_TABLE for level, _ in ranked):
                named = functools.partial(_with_samples, investigation, verdict, call, misfits[0])
                misfits[0] = misfits[0]._replace(
                    suspect=investigation.attempt(named) or misfits[0].suspect
                )
            ranked += [(_FAILS_OR_FITS_NO_TABLE, misfit.suspect) for misfit in misfits]
            if seen := _facts(integers, models[call.model]):
                facts.append((not misfits, f"Rank {batch.rank}, batch {batch.step}: {seen}."))
    distinct: dict[object, Suspect] = {}
    for _, suspect in sorted(ranked, key=lambda entry: entry[0]):
        distinct.setdefault((suspect.op, suspect.module, suspect.source), suspect)
    telling = sorted(facts, key=lambda entry: entry[0])[:1]
    return Suspects(list(distinct.values())[:_MOST_SUSPECTS], [text for _, text in telling])


def _level(op: Undecided) -> int:
    """A -1 is most often a model's own mark for "no match", which it filters out before the op."""
    if not (op.range and op.bound):
        return _UNKNOWN
    return _CAN_EXCEED_ITS_BOUND if op.range.highest >= op.bound else _CAN_BE_NEGATIVE


def _doubted(here: Suspect, verdict: BatchVerdict) -> Suspect:
    assert verdict.fault and verdict.fault.doubt
    finding = verdict.fault.finding
    suspect = replace(
        here, op=finding.op, module=finding.module, source=verdict.fault.source, bound=finding.bound
    )
    if verdict.fault.doubt.kind == "unwritten":  # the value is the replay's own filler
        return replace(
            suspect,
            why="its index is uninitialised memory: part of a torch.empty was never written",
        )
    return replace(
        suspect, value=finding.value, position=finding.position, why=finding.describe_value()
    )


def _undecided(here: Suspect, call: CallRecord, op: Undecided) -> Suspect:
    why = "its operand depends on weights or chance"
    if op.range and op.bound:
        why = f"its index {possible_values(op.range, op.bound)}"
    source = op.site.source or call.source
    return replace(
        here, op=op.site.op, module=op.site.module, source=source, bound=op.bound, why=why
    )


class _Culprits(NamedTuple):
    """For an op that the weights only steer: the cells of the batch without which no choice gives it that value."""

    investigation: Investigation
    verdict: BatchVerdict
    call: CallRecord
    op: Undecided
    suspect: Suspect

    def named(self) -> Suspect | None:
        assert self.op.range and self.op.bound
        value = int(
            self.op.range.highest
            if self.op.range.highest >= self.op.bound
            else self.op.range.lowest
        )
        holding = [
            given
            for given in call_inputs(self.call)
            if given.is_integer and (given.values == value).any()
        ]
        needed = [
            given for given in holding if not self._passes_without(value, holding, keep=given)
        ]
        if not needed or not self._passes_without(value, needed):
            return None
        attributor = Attributor.for_call(
            self.investigation.surveyor, self.verdict.batch, self.call, self.op, value
        )
        sources = [Source(given, np.flatnonzero(given.values == value)) for given in needed]
        found = [
            sample for part in map(attributor.by_source, sources) if part for sample in part.samples
        ]
        why = f"{sources[0].first} is {value}, against a bound of {self.op.bound}"
        why += "; weights or chance decide if it gets there"
        samples = [Sample(**vars(sample)) for sample in dict.fromkeys(found)]
        return replace(self.suspect, value=value, input=sources[0].first, why=why, samples=samples)

    def _passes_without(self, value: int, inputs: list[Input], keep: Input | None = None) -> bool:
        paths = tuple(given.path for given in inputs[:_MOST_FACTS] if given is not keep)
        outcome = self.investigation.surveyor.replay(
            self.verdict.batch, self.call, edits=(Replace(paths, value, 0),)
        )
        ranges = [op.range for op in outcome.undecided if op.site == self.op.site]
        is_out_of_reach = all(
            known and not known.lowest <= value <= known.highest for known in ranges
        )
        return outcome.fault is None and (outcome.stop is None or bool(ranges)) and is_out_of_reach


def _facts(integers: list[Input], model: Fingerprint) -> str:
    ranges = [
        f"{i.name} {list(i.values.shape)} holds {i.values.min()}..{i.values.max()}"
        for i in integers
    ]
    tables = [f"{name or 'the model'} has {rows} rows" for name, rows in model.tables().items()]
    return "; ".join([*ranges[:_MOST_FACTS], *tables[:_MOST_FACTS]])


class _Misfit(NamedTuple):
    suspect: Suspect
    too_large: Input | None = (
        None  # the input, where it is its values that reach the suspect's bound
    )


def _with_samples(
    investigation: Investigation, verdict: BatchVerdict, call: CallRecord, misfit: _Misfit
) -> Suspect:
    suspect, given = misfit
    if given is None or suspect.op is None or suspect.bound is None:
        return suspect
    source = Source(given, np.flatnonzero(given.values >= suspect.bound))
    op = Undecided(
        Site(suspect.op, suspect.module, None, ""), suspect.bound, shape=given.values.shape
    )
    attributor = Attributor.for_call(
        investigation.surveyor, verdict.batch, call, op, int(source.held[0])
    )
    found = attributor.by_source(source)
    return (
        replace(suspect, samples=[Sample(**vars(sample)) for sample in found.samples])
        if found
        else suspect
    )


def _classes_of(model: Fingerprint) -> tuple[int, str]:
    """How many classes the model seems to have, and what says so. 0 where nothing does."""
    if "Classif" in (model.class_name("") or "") and (
        labels := len(model.config.get("id2label") or ())
    ):
        return labels, f"the config has {labels} labels"
    for size in {row.shape[0] for row in model.parameters if row.shape}:
        if head := model.head_of(size):
            return size, f"the last layer, {head}, has {size} outputs"
    return 0, ""


def _misfits(here: Suspect, integers: list[Input], model: Fingerprint) -> Iterator[_Misfit]:
    """Where the model cannot be replayed: inputs that fit no table. Never proof."""
    tables, positions = model.tables(), model.stated_positions
    largest = max(tables, key=lambda name: tables[name], default=None)
    classes, evidence = _classes_of(model)
    for given in integers:
        name, highest = given.name, given.values.max()
        is_label, is_token = name.endswith("labels"), name.endswith("input_ids")
        # Labels for each token may belong to a head that is not the last layer.
        is_class = is_label and (
            given.values.ndim == 1 or "Classif" in (model.class_name("") or "")
        )
        if is_class and highest >= classes > 1:
            why = f"{name} reaches {highest}, and {evidence}"
            yield _Misfit(replace(here, op="nll_loss", bound=classes, why=why), given)
        elif largest is not None and highest >= tables[largest]:
            table = largest or "the model"
            why = f"{name} reaches {highest}, and the largest table, {table}, has {tables[largest]} rows"
            op, module = ("nll_loss", None) if is_label else ("embedding", largest)
            suspect = replace(here, op=op, module=module, bound=tables[largest], why=why)
            yield _Misfit(suspect, given if is_label or is_token else None)
        elif is_token and given.values.min() < 0:
            why = f"{name} holds {given.values.min()}, and no id may be negative"
            yield _Misfit(replace(here, op="embedding", module=largest, why=why))
        elif is_token and positions and given.values.shape[-1:] > (positions,):
            why = f"{name} is {given.values.shape[-1]} long, and the config allows {positions}"
            yield _Misfit(replace(here, op="embedding", bound=positions, why=why))
