"""Decide which NaN lasts, and write the record of its birth.

Many NaNs do no harm: a GradScaler's overflow, or a step that the trainer skips, leaves the weights
finite. So a birth is only pending at first. It is settled once a weight or a running statistic is
seen to be spoiled, and dropped once an update has left them finite. A streak of losses that are not
finite also counts as lasting, for as long as it goes on.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...store.records import (
    FAULT_RECORD,
    LASTING_RECORD,
    NAN_MARKER,
    Birth,
    Divergence,
    Lasted,
    NanRecord,
)
from ..model.weights import TensorSlot
from ..rank_writer import RankWriter
from .finite import Kind, ScanEntry, WeightScan

_LOSSES_IN_A_ROW = 8  # behind a GradScaler the weights stay finite, while the job learns nothing
_MOST_SCANS_IN_DOUBT = 1024
_NAMES_KEPT = 20
_LOSSES_KEPT = 64
_MOST_SUMS = 64
# A loss is raised, or has diverged, at so many times the earlier losses.
_RAISED = 10.0
_DIVERGED = 100.0
_DIVERGED_AT_ONCE = 1e4


class Candidate(NamedTuple):
    """A birth that may turn out to last, with its step."""

    birth: Birth
    step: int
    since: int | None = None  # an earlier step that it may belong to
    divergence: Divergence | None = None


class NanTracker:
    """The state of one rank's NaNs: the pending birth, and the streak of bad losses.

    It is told of backward passes, sums and scans in the order in which the device ran them. It
    counts in model calls, and asks the writer for their steps only once something is wrong.
    """

    def __init__(self, writer: RankWriter) -> None:
        self.settled = False
        self.is_in_doubt = False  # a birth may yet reach the weights
        self.has_seen_a_pass = False
        self._writer = writer
        self._pending: Candidate | None = None  # the earliest such one
        self._pending_flag: TensorSlot | None = None  # the parameter whose gradient it has spoiled
        self._spoils_all = False  # its loss was not finite, so no gradient is
        self._seems_skipped = False  # by such a parameter, until a scan has seen them all
        self._streak: Candidate | None = None
        self._streak_length = 0
        self._scans_in_doubt = 0
        self._last_backward = 0  # its call
        self._first_since_update: int | None = None
        # The finite losses, each after the number of its call.
        self._losses: deque[tuple[int, float]] = deque(maxlen=_LOSSES_KEPT)
        self._sums: dict[int, float] = {}  # by the slot's id
        self._weights: dict[ScanEntry, float] = {}
        self._never_finite: set[str] = set()  # as a CRF's forbidden transitions
        self._loaded_with_nan: list[str] = []
        self._has_fault = False
        self._was_scanned = False  # since the last backward pass
        self._global_step: int | None = None

    @property
    def _in_a_streak(self) -> bool:
        return self._streak_length >= _LOSSES_IN_A_ROW

    def backward_ran(
        self,
        call: int,
        loss: float,
        birth: Birth | None,
        born_in: int,
        flagged: TensorSlot | None,
        flag_is_finite: bool,
    ) -> None:
        """Take in a backward pass.

        ``born_in`` is the birth's call, and ``flagged`` the parameter whose gradient was summed.
        """
        if self.settled:
            return
        born = self._candidate(birth, born_in) if birth else None
        loss_is_finite = math.isfinite(loss)
        if born and not loss_is_finite:
            born = self._allowing_for_weights(born)
        if loss_is_finite:
            self._losses.append((call, loss))
        self.has_seen_a_pass = True
        self._last_backward = call
        if self._first_since_update is None:
            self._first_since_update = call
        if self._streak or not loss_is_finite:
            self._count_losses(None if loss_is_finite else born)
        if flagged and flagged is self._pending_flag and flag_is_finite:
            self._seems_skipped = True
        if born and (self._pending is None or self._seems_skipped):
            self._suspect(born)
            self._pending_flag = None if flag_is_finite else flagged
            self._spoils_all = not loss_is_finite and flagged is None
        self._was_scanned = False

    def weight_summed(self, slot: TensorSlot, total: float, after_update: bool) -> None:
        """Take in the sum of one parameter, at an update or at the end of a backward pass."""
        before = self._sums.get(id(slot), total)
        if self.settled or not self.has_seen_a_pass:
            return
        if not math.isfinite(total):
            if slot.name not in self._never_finite:
                self._settle_on_weights([slot.name])
            return
        if len(self._sums) >= _MOST_SUMS:
            self._sums.clear()
        self._sums[id(slot)] = total
        if after_update or total != before:
            self._first_since_update = None
        if self._pending and total != before and (self._spoils_all or slot is self._pending_flag):
            self._seems_skipped = True

    def divergence(self) -> Divergence | None:
        """Return the rise of the latest losses, if they are far above the earlier ones."""
        calls = [call for call, _ in self._losses]
        losses = [loss for _, loss in self._losses]
        if len(losses) < 2:
            return None
        usual = max(1.0, *map(abs, losses[: max(1, len(losses) // 3)]))
        start = len(losses)  # of the raised losses at the end. The first loss is never one.
        while abs(losses[start - 1]) >= _RAISED * usual:
            start -= 1
        factor = _DIVERGED if len(losses) - start > 1 else _DIVERGED_AT_ONCE
        if abs(losses[-1]) < usual * factor:
            return None
        return Divergence(self._step_of(calls[start]), [losses[start - 1], *losses[start:][-3:]])

    def _step_of(self, call: int) -> int:
        return self._writer.step_of_call(call) or 0

    def _candidate(self, birth: Birth, call: int, since: int | None = None) -> Candidate:
        step = self._step_of(call)
        earlier = None if since is None else self._step_of(since)
        return Candidate(birth, step, earlier if earlier != step else None, self.divergence())

    def _allowing_for_weights(self, born: Candidate) -> Candidate:
        """Return the candidate, corrected for weights that may have held the NaN already."""
        if born.birth.input:
            return born
        if self._loaded_with_nan and not self._losses:
            return Candidate(Birth("loaded"), born.step)
        if not born.birth.spreads or not self.has_seen_a_pass or self._was_scanned:
            return born
        spread = born.birth.spreads[0]
        if spread.first is not None and len(spread.first) == spread.shape[0] > 1:
            # It is in all rows, as it would be if the last update had spoiled a weight.
            return born._replace(since=self._step_of(self._last_backward))
        return born

    def _count_losses(self, born: Candidate | None) -> None:
        """Add a loss that is not finite to the streak or, with None, end the streak."""
        if born is None:
            if self._streak:
                had_lasted = self._in_a_streak
                self._streak = None
                self._streak_length = 0
                self._writer.let_go("streak")
                if had_lasted:
                    self._write(self._pending)
            return
        if self._streak is None:
            self._streak = born
            self._writer.keep_for_good(born.step, "streak")
        self._streak_length += 1
        if self._streak_length == _LOSSES_IN_A_ROW:
            self._write(self._streak, "losses")
            self._warn(f"every loss has been NaN or infinite since batch {self._streak.step}")

    def _suspect(self, born: Candidate | None) -> None:
        """Make a birth the pending one or, with None, drop the pending one.

        It goes to the disk at once, since the job may die before it is known to last.
        """
        self._pending = born
        self.is_in_doubt = born is not None
        self._seems_skipped = False
        self._pending_flag = None
        self._scans_in_doubt = 0
        if not self._was_scanned or born is None:
            # A later scan must not be compared with an outdated one.
            self._weights = {}
            self._global_step = None
        if born:
            self._writer.keep_for_good(born.step, "nan")
        else:
            self._writer.let_go("nan")
        if not self._in_a_streak:
            self._write(born)

    def first_scan(self, scan: WeightScan) -> None:
        """Take in a scan of weights that no update has touched yet."""
        self._never_finite.update(scan.non_finite("weight"), scan.non_finite("statistic"))
        self._loaded_with_nan += scan.with_nan()

    def scanned(self, scan: WeightScan, global_step: int | None, sees_gradients: bool) -> None:
        """Take in a scan of the trained weights.

        ``sees_gradients`` is False where an engine keeps gradients in buffers of its own.
        """
        if self.settled or not self.has_seen_a_pass:
            return
        self._was_scanned = True
        if spoiled := self._newly_spoiled(scan, "weight"):
            self._settle_on_weights(spoiled)
            return
        if self._pending and (spoiled := self._newly_spoiled(scan, "statistic")):
            self._settle(self._pending, "statistics", spoiled)
            return
        weights = {
            entry: value
            for entry, value in scan.largest.items()
            if entry.kind == "weight" and not math.isnan(value)
        }
        updated = any(self._weights.get(entry, value) != value for entry, value in weights.items())
        updated |= self._global_step is not None and global_step != self._global_step
        self._weights = weights
        self._global_step = global_step
        if self._pending:
            self._scans_in_doubt += 1
            cleared = sees_gradients and not scan.non_finite("gradient")
            is_stale = self._scans_in_doubt > _MOST_SCANS_IN_DOUBT
            if updated or cleared or self._seems_skipped or is_stale:
                self._suspect(None)

    def _newly_spoiled(self, scan: WeightScan, kind: Kind) -> list[str]:
        return [name for name in scan.non_finite(kind) if name not in self._never_finite]

    def reached_a_fault(self, birth: Birth, call: int) -> None:
        """Write the birth of a NaN that an op is about to assert on. Only the first one counts."""
        current = self._writer.event_writer.steps.current
        if not self._has_fault and current:
            self._has_fault = True
            born = self._allowing_for_weights(self._candidate(birth, call))
            self._writer.keep_for_good(born.step, "fault")
            record = self._record(born, "fault")
            record.fault_step = current.number
            self._writer.ring.put_named(FAULT_RECORD, record)

    def _settle_on_weights(self, spoiled: list[str]) -> None:
        born = self._pending or self._candidate(
            Birth("update"), self._last_backward, self._first_since_update
        )
        self._settle(born, "weights", spoiled)

    def _settle(self, born: Candidate, lasted: Lasted, spoiled: list[str]) -> None:
        self.settled = True
        self.is_in_doubt = False
        if born is not self._pending:
            self._writer.keep_for_good(born.step, "nan")
        self._writer.let_go("streak")
        self._write(born, lasted, spoiled)
        what = "weights" if lasted == "weights" else "running statistics"
        step = self._step_of(self._last_backward)
        self._warn(f"the {what} hold NaN or infinity after batch {step}")

    def _record(
        self, born: Candidate, lasted: Lasted | None, spoiled: Sequence[str] = ()
    ) -> NanRecord:
        if born.birth.stage == "loaded":
            spoiled = self._loaded_with_nan or spoiled
        return NanRecord(
            step=born.step,
            since=born.since,
            birth=born.birth,
            lasted=lasted,
            spoiled=list(spoiled[:_NAMES_KEPT]),
            divergence=born.divergence,
        )

    def _write(
        self, born: Candidate | None, lasted: Lasted | None = None, spoiled: Sequence[str] = ()
    ) -> None:
        ring = self._writer.ring
        if born:
            ring.replace_named(LASTING_RECORD, self._record(born, lasted, spoiled))
        else:
            ring.remove_named(LASTING_RECORD)

    def _warn(self, what: str) -> None:
        """Warn once for all ranks: the one that makes the marker file speaks.

        The marker also makes the command keep the capture.
        """
        marker = os.path.join(os.path.dirname(self._writer.ring.folder), NAN_MARKER)
        with contextlib.suppress(OSError, ValueError):
            os.close(os.open(marker, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            sys.stderr.write(
                f"replay: warning: {what} (rank {self._writer.rank}). Training goes on, "
                "and the capture is kept: `replay diagnose` names where it was born.\n"
            )
