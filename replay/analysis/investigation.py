"""One look into a capture. The command line and the Python API both go through this."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..errors import ReplayError
from ..results.diagnosis import CheckpointReport
from ..shadow.client import DEFAULT_TIMEOUT, ShadowClient
from ..store.capture import Capture
from ..store.rank import Batch
from .causes.study import FaultStudy, study_fault
from .facts.ending import Ending, read_ending
from .nan.origin import Origin, find_origin
from .survey.surveyor import Surveyor
from .survey.verdicts import BatchVerdict, Fault
from .survey.with_weights import replay_with_weights
from .unusual import Comparison, LongRows, compare_batches
from .unusual.unchecked import IllegalAccessSurveyor, traced_by_value

T = TypeVar("T")


class Investigation:
    """What is known of one capture. Each part is worked out when it is first asked for, and kept."""

    def __init__(
        self,
        capture: Capture,
        trust: bool = False,
        weights: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        client: ShadowClient | None = None,
    ) -> None:
        if weights is not None and not weights.exists():
            raise ReplayError(
                f"{weights} does not exist. Give --weights a safetensors file or a checkpoint folder."
            )
        self.capture, self.trust, self.weights = capture, trust, weights
        self.client = client or ShadowClient(trust, timeout)
        self._timeout = timeout
        self.checkpoint: CheckpointReport | None = None
        self.own_errors: list[str] = []  # tracebacks of replay's own bugs
        self._studies: dict[Batch, FaultStudy] = {}

    def __enter__(self) -> Investigation:
        return self

    def __exit__(self, *error: object) -> None:
        self.client.close()

    @functools.cached_property
    def ending(self) -> Ending:
        return read_ending(self.capture)

    @functools.cached_property
    def surveyor(self) -> Surveyor:
        if self.ending.kind == "illegal-access":
            return IllegalAccessSurveyor(self.capture, self.client, self._timeout, self.ending)
        return Surveyor(self.capture, self.client, self._timeout)

    @property
    def needs_replay(self) -> bool:
        """Whether a replay could explain the death, or has something else to show."""
        has_recorded_fault = any(batch.faults for batch in self.capture.batches)
        return self.ending.needs_replay or has_recorded_fault or self.weights is not None

    def without_replay(self) -> Investigation:
        """Return a copy in which every batch stays unexamined."""
        other = copy.copy(self)
        other.verdicts = [BatchVerdict(batch) for batch in self.capture.batches]
        other.faults = []
        other.study = None
        return other

    @functools.cached_property
    def comparison(self) -> Comparison:
        return self.attempt(lambda: compare_batches(self.capture, self.ending)) or Comparison()

    @property
    def long_rows(self) -> LongRows | None:
        """After out of memory: the rows that a scan should list. It takes no replay."""
        if self.ending.kind != "out-of-memory" or (self.needs_replay and self.fault):
            return None
        return self.comparison.long_rows

    @functools.cached_property
    def verdicts(self) -> list[BatchVerdict]:
        self.client.start()
        verdicts = self.surveyor.survey(first=self.ending.asserted)
        if self.weights:
            self.checkpoint = replay_with_weights(
                self.surveyor, self.weights, verdicts, self.ending.asserted
            )
        return verdicts

    @property
    def has_run(self) -> bool:
        return "verdicts" in vars(self)

    @property
    def ran_out_of_time(self) -> bool:
        """Whether it has run, and found no fault before time was up."""
        if not self.has_run or self.faults:
            return False
        return any(
            not v.examined or any(gap.kind == "time" for gap in v.gaps) for v in self.verdicts
        )

    @functools.cached_property
    def faults(self) -> list[Fault]:
        """Those that are proven, by step and then by rank."""
        proven = (verdict.proven for verdict in self.verdicts)
        return sorted(filter(None, proven), key=lambda fault: (fault.batch.step, fault.batch.rank))

    @property
    def fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    @functools.cached_property
    def study(self) -> FaultStudy | None:
        return self.study_of(self.fault) if self.fault else None

    @functools.cached_property
    def nan_origin(self) -> Origin | None:
        return self.attempt(
            lambda: find_origin(self.capture, self.study, self.verdicts, self.ending)
        )

    def study_of(self, fault: Fault) -> FaultStudy:
        if fault.batch not in self._studies:
            traced = self.attempt(lambda: self._traced(fault))
            self._studies[fault.batch] = traced or study_fault(
                self.surveyor, fault, self.verdicts, trace=False
            )
        return self._studies[fault.batch]

    def _traced(self, fault: Fault) -> FaultStudy:
        if fault.finding.unchecked:
            return traced_by_value(
                self.surveyor, study_fault(self.surveyor, fault, self.verdicts, trace=False)
            )
        return study_fault(self.surveyor, fault, self.verdicts)

    def attempt(self, detail: Callable[[], T | None]) -> T | None:
        """Work out a detail of the report. If a bug of ours prevents that, it must not cost the verdict."""
        try:
            return detail()
        except ReplayError:
            raise
        except Exception:
            self.own_errors.append(traceback.format_exc())
            return None
