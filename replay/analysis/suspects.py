"""Without a proven fault: the ops that may have asserted, likeliest first.

A suspect is a replayed fault that is in doubt, an op whose operand the weights decide, or, where a
replay stopped, an input that fits none of the model's tables. Finding a suspect's samples takes
further replays, so only the first suspect of each likelihood gets them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..results.diagnosis import Suspect
from ..results.finding import Site, Undecided
from ..shadow.edits import Replace
from ..store.rank import Batch
from ..store.records import CallRecord
from .facts.fingerprint import Fingerprint
from .facts.inputs import Input, call_inputs, inputs_holding
from .investigation import Investigation
from .survey.verdicts import Fault, at_batch, possible_values
from .trace.attribution import CaptureFinder
from .trace.trace import BatchCells, as_samples

_MOST_SUSPECTS = 20
_MOST_EXAMINED = 100
_MOST_FACTS = 8
# Likelihoods. A -1 is most often a model's own mark for "no match", which it filters out in time.
_FAILS_OR_FITS_NO_TABLE, _CAN_EXCEED_ITS_BOUND, _CAN_BE_NEGATIVE, _UNKNOWN = range(4)


def find_suspects(investigation: Investigation) -> tuple[list[Suspect], list[str]]:
    """Return the suspects, and a note on the most telling batch that could not be replayed."""
    asserted = investigation.ending.asserted
    newest_first = sorted(
        investigation.verdicts, key=lambda v: (v.batch.rank not in asserted, -v.batch.step)
    )
    search = _SuspectSearch(investigation)
    for verdict in newest_first:
        batch = verdict.batch
        if verdict.fault:
            search.add(_FAILS_OR_FITS_NO_TABLE, batch, _doubted(verdict.fault))
        for call, op in verdict.undecided:
            search.add_undecided(batch, call, op)
        for call, outcome in verdict.replays:
            if outcome.stop:
                search.add_stopped(batch, call)
    distinct: dict[object, Suspect] = {}
    for suspect in itertools.chain(*search.by_likelihood):
        distinct.setdefault((suspect.op, suspect.module, suspect.source), suspect)
    notes = search.misfit_notes or search.other_notes
    return list(distinct.values())[:_MOST_SUSPECTS], notes[:1]


class _SuspectSearch:
    """The suspects that have been found so far."""

    def __init__(self, investigation: Investigation) -> None:
        self._attempt = investigation.attempt
        self._surveyor = investigation.surveyor
        self._models: dict[str | None, Fingerprint] = {}
        self.by_likelihood: list[list[Suspect]] = [[] for _ in range(_UNKNOWN + 1)]
        self.misfit_notes: list[str] = []
        self.other_notes: list[str] = []

    def add(self, likelihood: int, batch: Batch, suspect: Suspect) -> None:
        self.by_likelihood[likelihood].append(at_batch(suspect, batch))

    def add_undecided(self, batch: Batch, call: CallRecord, op: Undecided) -> None:
        suspect = Suspect(
            op=op.site.op,
            module=op.site.module,
            source=op.site.source or call.source,
            bound=op.bound,
            why="its operand depends on weights or chance",
        )
        likelihood = _UNKNOWN
        if op.range and op.bound:
            suspect = replace(suspect, why=f"its index {possible_values(op.range, op.bound)}")
            if op.range.highest >= op.bound:
                likelihood = _CAN_EXCEED_ITS_BOUND
                value = op.range.highest
            else:
                likelihood = _CAN_BE_NEGATIVE
                value = op.range.lowest
            if not self.by_likelihood[likelihood]:
                traced = self._attempt(self._with_cells, suspect, batch, call, op, value)
                suspect = traced or suspect
        self.add(likelihood, batch, suspect)

    def _with_cells(
        self, suspect: Suspect, batch: Batch, call: CallRecord, op: Undecided, extreme: float
    ) -> Suspect | None:
        """Blame the cells of the batch without which no weights could give the op this value."""
        value = int(extreme)

        def passes_without(inputs: list[Input], keep: Input | None = None) -> bool:
            paths = tuple(given.path for given in inputs[:_MOST_FACTS] if given is not keep)
            outcome = self._surveyor.replay(batch, call, edits=(Replace(paths, value, 0),))
            ranges = [other.range for other in outcome.undecided if other.site == op.site]
            if outcome.fault or (outcome.stop and not ranges):
                return False
            return all(known and not known.lowest <= value <= known.highest for known in ranges)

        holding = inputs_holding(call_inputs(call), value)
        needed = [given for given in holding if not passes_without(holding, keep=given)]
        if not needed or not passes_without(needed):
            return None
        finder = CaptureFinder.for_undecided(self._surveyor, batch, call, op, value)
        sources = [BatchCells(given, np.flatnonzero(given.values == value)) for given in needed]
        found = filter(None, map(finder.by_source, sources))
        samples = dict.fromkeys(sample for part in found for sample in part.samples)
        first = sources[0].first
        why = (
            f"{first} is {value}, against a bound of {op.bound}; "
            "weights or chance decide if it gets there"
        )
        return replace(suspect, value=value, input=first, why=why, samples=as_samples(samples))

    def add_stopped(self, batch: Batch, call: CallRecord) -> None:
        """Hold the inputs of a call that could not be replayed against the model's tables."""
        if sum(map(len, self.by_likelihood)) >= _MOST_EXAMINED:
            return
        if call.model not in self._models:
            self._models[call.model] = Fingerprint(self._surveyor.capture.rank(batch.rank), call)
        model = self._models[call.model]
        integers = [given for given in call_inputs(call) if given.is_integer and given.values.size]
        misfits = list(_misfits(integers, model))
        for suspect, too_large in misfits:
            if too_large and not self.by_likelihood[_FAILS_OR_FITS_NO_TABLE]:
                traced = self._attempt(self._with_samples, suspect, batch, call, too_large)
                suspect = traced or suspect
            self.add(_FAILS_OR_FITS_NO_TABLE, batch, suspect)
        if facts := _facts(integers, model):
            notes = self.misfit_notes if misfits else self.other_notes
            notes.append(f"Rank {batch.rank}, batch {batch.step}: {facts}.")

    def _with_samples(
        self, suspect: Suspect, batch: Batch, call: CallRecord, given: Input
    ) -> Suspect | None:
        assert suspect.op and suspect.bound is not None
        source = BatchCells(given, np.flatnonzero(given.values >= suspect.bound))
        site = Site(suspect.op, suspect.module, None, "")
        op = Undecided(site, suspect.bound, shape=given.values.shape)
        finder = CaptureFinder.for_undecided(self._surveyor, batch, call, op, int(source.held[0]))
        found = finder.by_source(source)
        return replace(suspect, samples=as_samples(found.samples)) if found else None


def _doubted(fault: Fault) -> Suspect:
    finding = fault.finding
    suspect = Suspect(
        op=finding.op, module=finding.module, source=fault.source, bound=finding.bound
    )
    if fault.doubt and fault.doubt.kind == "unwritten":  # the value is the replay's own filler
        why = "its index is uninitialised memory: part of a torch.empty was never written"
        return replace(suspect, why=why)
    why = finding.describe_value()
    return replace(suspect, value=finding.value, position=finding.position, why=why)


def _facts(integers: list[Input], model: Fingerprint) -> str:
    ranges = [
        f"{given.name} {list(given.values.shape)} holds {given.values.min()}..{given.values.max()}"
        for given in integers
    ]
    tables = [f"{name or 'the model'} has {rows} rows" for name, rows in model.tables().items()]
    return "; ".join(ranges[:_MOST_FACTS] + tables[:_MOST_FACTS])


def _classes_of(model: Fingerprint) -> tuple[int, str]:
    """Return how many classes the model seems to have, or 0, and what says so."""
    if "Classif" in model.class_name() and (labels := len(model.config.get("id2label") or ())):
        return labels, f"the config has {labels} labels"
    for size in {row.shape[0] for row in model.parameters if row.shape}:
        if head := model.head_of(size):
            return size, f"the last layer, {head}, has {size} outputs"
    return 0, ""


def _misfits(integers: list[Input], model: Fingerprint) -> Iterator[tuple[Suspect, Input | None]]:
    """Yield a suspect for each input that fits no table, with the input if its values do not."""
    tables = model.tables()
    largest = max(tables, key=tables.__getitem__, default=None)
    positions = model.stated_positions
    classes, evidence = _classes_of(model)
    for given in integers:
        name = given.name
        values = given.values
        is_label = name.endswith("labels")
        is_token = name.endswith("input_ids")
        # Labels for each token may belong to a head that is not the last layer.
        is_class = is_label and (values.ndim == 1 or "Classif" in model.class_name())
        reaches = f"{name} reaches {values.max()}"
        if is_class and values.max() >= classes > 1:
            yield Suspect(op="nll_loss", bound=classes, why=f"{reaches}, and {evidence}"), given
        elif largest is not None and values.max() >= (rows := tables[largest]):
            why = f"{reaches}, and the largest table, {largest or 'the model'}, has {rows} rows"
            if is_label:
                yield Suspect(op="nll_loss", bound=rows, why=why), given
            else:
                suspect = Suspect(op="embedding", module=largest, bound=rows, why=why)
                yield suspect, given if is_token else None
        elif is_token and values.min() < 0:
            why = f"{name} holds {values.min()}, and no id may be negative"
            yield Suspect(op="embedding", module=largest, why=why), None
        elif is_token and positions and values.shape[-1:] > (positions,):
            why = f"{name} is {values.shape[-1]} long, and the config allows {positions}"
            yield Suspect(op="embedding", bound=positions, why=why), None
