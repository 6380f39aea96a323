"""One look into a capture. The command line and the Python API both go through this."""

from __future__ import annotations

import copy
import functools
import traceback
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import ParamSpec, TypeVar

from ..errors import ReplayError
from ..results.diagnosis import CheckpointReport
from ..shadow.client import DEFAULT_TIMEOUT, ReplayClient
from ..store.capture import Capture
from ..store.rank import Batch
from .causes.experiments import blame_long_samples
from .causes.study import FaultStudy, traced
from .facts.ending import Ending, read_ending
from .nan.origin import NanSource, find_origin
from .survey.surveyor import Surveyor
from .survey.verdicts import BatchVerdict, Fault, proven_faults
from .survey.with_weights import replay_with_weights
from .unusual import Comparison, LongRows, compare_batches
from .unusual.unchecked import IllegalAccessSurveyor, traced_by_value

P = ParamSpec("P")
T = TypeVar("T")


class Investigation:
    """What is known of one capture.

    Each part is worked out when it is first asked for, and kept.
    """

    def __init__(
        self,
        capture: Capture,
        trust: bool = False,
        weights: Path | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        client: ReplayClient | None = None,
    ) -> None:
        if weights is not None and not weights.exists():
            raise ReplayError(
                f"{weights} does not exist. Give --weights a safetensors file or a "
                "checkpoint folder."
            )
        self.capture = capture
        self.trust = trust
        self.weights = weights
        self.client = client or ReplayClient(trust, timeout)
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

    @cached_property
    def comparison(self) -> Comparison:
        return self.attempt(compare_batches, self.capture, self.ending) or Comparison()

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
        gaps = (gap.kind for verdict in self.verdicts for gap in verdict.gaps)
        return "time" in gaps or not all(verdict.examined for verdict in self.verdicts)

    @cached_property
    def faults(self) -> list[Fault]:
        """The proven faults, by step and then by rank."""
        faults = proven_faults(self.verdicts)
        return sorted(faults, key=lambda fault: (fault.batch.step, fault.batch.rank))

    @property
    def fault(self) -> Fault | None:
        return self.faults[0] if self.faults else None

    @functools.cached_property
    def study(self) -> FaultStudy | None:
        return self.study_of(self.fault) if self.fault else None

    @cached_property
    def nan_origin(self) -> NanSource | None:
        return self.attempt(find_origin, self.capture, self.study, self.verdicts, self.ending)

    def study_of(self, fault: Fault) -> FaultStudy:
        """Return the study of a fault. If tracing fails, it lacks only the trace."""
        if fault.batch not in self._studies:
            untraced = FaultStudy(self.surveyor, fault, self.verdicts)
            trace = traced_by_value if fault.finding.unchecked else traced
            study = self.attempt(trace, untraced) or untraced
            self.attempt(blame_long_samples, study)
            self._studies[fault.batch] = study
        return self._studies[fault.batch]

    def attempt(
        self, work: Callable[P, T | None], *arguments: P.args, **options: P.kwargs
    ) -> T | None:
        """Work out a detail of the report, or return None: our bugs must not cost the verdict."""
        try:
            return work(*arguments, **options)
        except ReplayError:
            raise
        except Exception:
            self.own_errors.append(traceback.format_exc())
            return None
