"""Replay recorded calls with the user's own model, their own batch, or both."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..analysis.causes.loop_ops import OutputChange
from ..analysis.causes.study import FaultStudy
from ..analysis.investigation import Investigation
from ..analysis.unusual.unchecked import with_warning_as_fault
from ..shadow.client import ShadowClient
from ..shadow.protocol import Outcome, Request
from ..store.records import CallRecord
from .live import with_live_values


class Trial:
    def __init__(
        self,
        investigation: Investigation,
        study: FaultStudy,
        model: torch.nn.Module | None,
        batch: Any,
    ) -> None:
        self.investigation, self.study, self.model, self.batch = investigation, study, model, batch
        # The user's live model needs no signature.
        self._client = investigation.client if model is None else ShadowClient(trusted=True)
        self._outcomes: dict[tuple[CallRecord, bool], Outcome] = {}

    def close(self) -> None:
        self._client.close()

    def replay(self, call: CallRecord, with_batch: bool) -> Outcome:
        key = call, with_batch and self.batch is not None
        if key not in self._outcomes:
            self._outcomes[key] = self._replay(call, self.batch if with_batch else None)
        return self._outcomes[key]

    def _replay(self, call: CallRecord, batch: Any) -> Outcome:
        capture, fault = self.investigation.capture, self.study.fault
        rank = capture.rank(fault.batch.rank)
        request = Request(
            call,
            rank.model_path(call.model or ""),
            rank.number,
            capture.world_size,
            gpu=rank.info.gpu,
        )
        if self.model is None:
            request = replace(request, weights=fault.weights)
        with tempfile.TemporaryDirectory() as folder:
            outcome = self._client.replay(
                with_live_values(request, Path(folder), self.model, batch)
            )
        return with_warning_as_fault(outcome) if fault.finding.unchecked else outcome

    def output_change(self) -> OutputChange | None:
        """What the job's model and the new one return for the same inputs. None if no such call ran to its end."""
        rank = self.study.fault.batch.rank
        for verdict, call, before in reversed(self.study.passing_calls):
            if verdict.batch.rank == rank:
                after = self.replay(call, with_batch=False)
                return (
                    OutputChange(before.output_shapes, after.output_shapes)
                    if after.passed
                    else None
                )
        return None

    def new_bound(self, bound: int) -> int | None:
        """What an output size of ``bound`` has become. None if there was no such size, or they changed differently."""
        change = self.output_change()
        return change.new_size(bound) if change else None
