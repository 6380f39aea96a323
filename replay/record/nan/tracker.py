"""Decide which birth lasts. A GradScaler's overflow or a step that the trainer skips leaves the weights finite."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from ...store.nan import FAULT_RECORD, LASTING_RECORD, NAN_MARKER, Birth, Divergence, Lasted
from ...store.records import NanRecord
from ..model.weights import Slot
from ..rank_writer import Journal
from .finite import Entry, Scan

_LOSSES_IN_A_ROW = 8  # behind a GradScaler the weights stay finite, while the job learns nothing
_MOST_SCANS_IN_DOUBT = 1024
_NAMES_KEPT = 20
_LOSSES_KEPT = 64
_MOST_SUMS = 64
_RAISED, _DIVERGED, _DIVERGED_AT_ONCE = 10.0, 100.0, 1e4  # times the earlier losses


class Candidate(NamedTuple):
    birth: Birth
    step: int
    since: int | None = None  # an earlier step that it may belong to
    divergence: Divergence | None = None


class NanTracker:
    """Follows a birth until it has lasted or gone, and writes its record.

    It is told of backward passes, sums and scans in the order in which the device ran them.
    It counts in model calls, and asks the journal for their steps only once something is wrong.
    """

    def __init__(self, journal: Journal) -> None:
        self.settled = False
        self.is_in_doubt = False  # a birth may yet reach the weights
        self.has_seen_a_pass = False
        self.journal = journal
        self._pending: Candidate | None = None  # the earliest such one
        self._pending_flag: Slot | None = None  # the parameter whose gradient it has spoiled
        self._spoils_all = False  # its loss was not finite, so no gradient is
        self._seems_skipped = False  # by such a parameter, until a scan has seen them all
        self._streak: Candidate | None = None
        self._streak_length = self._scans_in_doubt = 0
        self._last_backward = 0  # its call
        self._first_since_update: int | None = None
        self._losses: deque[tuple[int, float]] = deque(
            maxlen=_LOSSES_KEPT
        )  # the finite ones, after their calls
        self._sums: dict[int, float] = {}  # by the slot's id
        self._weights: dict[Entry, float] = {}
        self._never_finite: set[str] = set()  # as a CRF's forbidden transitions
        self._loaded_with_nan: list[str] = []
        self._written = self._has_fault = self._was_scanned = False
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
        flagged: Slot | None,
        flag_is_finite: bool,
    ) -> None:
        """``born_in`` is the birth's call, and ``flagged`` the parameter whose gradient was summed."""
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

    def weight_summed(self, slot: Slot, total: float, after_update: bool) -> None:
        """The sum of one parameter, at an update or at the end of a backward pass."""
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
        """None unless the latest losses are far above the earlier ones."""
        sizes = [abs(loss) for _, loss in self._losses]
        if len(sizes) < 2:
            return None
        usual = max(1.0, *sizes[: max(1, len(sizes) // 3)])
        rising = list(
            itertools.takewhile(
                lambda entry: abs(entry[1]) >= _RAISED * usual, reversed(self._losses)
            )
        )
        if sizes[-1] < usual * (_DIVERGED if len(rising) > 1 else _DIVERGED_AT_ONCE):
            return None
        before = self._losses[-len(rising) - 1][1]
        return Divergence(
            self._step_of(rising[-1][0]), [before, *(loss for _, loss in reversed(rising[:3]))]
        )

    def _step_of(self, call: int) -> int:
        return self.journal.step_of_call(call) or 0

    def _candidate(self, birth: Birth, call: int, since: int | None = None) -> Candidate:
        step = self._step_of(call)
        earlier = None if since is None else self._step_of(since)
        return Candidate(birth, step, earlier if earlier != step else None, self.divergence())

    def _allowing_for_weights(self, born: Candidate) -> Candidate:
        if self._loaded_with_nan and not self._losses and not born.birth.input:
            return Candidate(Birth("loaded"), born.step)
        first = born.birth.spreads[0] if born.birth.spreads else None
        in_all_rows = (
            first is not None and first.first is not None and len(first.first) == first.shape[0] > 1
        )
        if in_all_rows and self.has_seen_a_pass and not self._was_scanned and not born.birth.input:
            return born._replace(
                since=self._step_of(self._last_backward)
            )  # a spoiled weight would do the same
        return born

    def _count_losses(self, born: Candidate | None) -> None:
        if born is None:
            if self._streak:
                had_lasted, self._streak, self._streak_length = self._in_a_streak, None, 0
                self.journal.let_go("streak")
                if had_lasted:
                    self._write(self._pending)
            return
        if self._streak is None:
            self._streak = born
            self.journal.keep_for_good(born.step, "streak")
        self._streak_length += 1
        if self._streak_length == _LOSSES_IN_A_ROW:
            self._write(self._streak, "losses")
            self._warn(f"every loss has been NaN or infinite since batch {self._streak.step}")

    def _suspect(self, born: Candidate | None) -> None:
        """It goes to disk at once, since the job may die before it is known to last."""
        self._pending = born
        self.is_in_doubt = born is not None
        self._seems_skipped = False
        self._pending_flag = None
        self._scans_in_doubt = 0
        if (
            not self._was_scanned or born is None
        ):  # a later scan would be held against an outdated one
            self._weights = {}
            self._global_step = None
        if born:
            self.journal.keep_for_good(born.step, "nan")
        else:
            self.journal.let_go("nan")
        if not self._in_a_streak:
            self._write(born)

    def first_scan(self, scan: Scan) -> None:
        """Take in a scan of weights that no update has touched yet."""
        self._never_finite.update(scan.non_finite("weight"), scan.non_finite("statistic"))
        self._loaded_with_nan += scan.with_nan()

    def scanned(self, scan: Scan, global_step: int | None, sees_gradients: bool) -> None:
        """``sees_gradients`` is False where an engine keeps them in buffers of its own."""
        if self.settled or not self.has_seen_a_pass:
            return
        self._was_scanned = True
        if spoiled := [
            name for name in scan.non_finite("weight") if name not in self._never_finite
        ]:
            self._settle_on_weights(spoiled)
            return
        if self._pending and (
            spoiled := [n for n in scan.non_finite("statistic") if n not in self._never_finite]
        ):
            self._settle(self._pending, "statistics", spoiled)
            return
        weights = {
            entry: value
            for entry, value in scan.largest.items()
            if entry.kind == "weight" and value == value
        }
        updated = any(self._weights.get(entry, value) != value for entry, value in weights.items())
        updated |= self._global_step is not None and global_step != self._global_step
        self._weights = weights
        self._global_step = global_step
        if self._pending:
            self._scans_in_doubt += 1
            cleared = sees_gradients and not scan.non_finite("gradient")
            if (
                updated
                or cleared
                or self._seems_skipped
                or self._scans_in_doubt > _MOST_SCANS_IN_DOUBT
            ):
                self._suspect(None)

    def reached_a_fault(self, birth: Birth, call: int) -> None:
        current = self.journal.steps.current
        if not self._has_fault and current:
            self._has_fault = True
            born = self._allowing_for_weights(self._candidate(birth, call))
            self.journal.keep_for_good(born.step, "fault")
            self.journal.ring.put_named(
                FAULT_RECORD, replace(self._record(born, "fault"), fault_step=current.number)
            )

    def _settle_on_weights(self, spoiled: list[str]) -> None:
        born = self._pending or self._candidate(
            Birth("update"), self._last_backward, self._first_since_update
        )
        self._settle(born, "weights", spoiled)

    def _settle(self, born: Candidate, lasted: Lasted, spoiled: list[str]) -> None:
        self.settled = True
        self.is_in_doubt = False
        if born is not self._pending:
            self.journal.keep_for_good(born.step, "nan")
        self.journal.let_go("streak")
        self._write(born, lasted, spoiled)
        what = "weights" if lasted == "weights" else "running statistics"
        self._warn(
            f"the {what} hold NaN or infinity after batch {self._step_of(self._last_backward)}"
        )

    def _record(self, born: Candidate, lasted: Lasted | None) -> NanRecord:
        loaded = self._loaded_with_nan[:_NAMES_KEPT] if born.birth.stage == "loaded" else []
        return NanRecord(
            step=born.step,
            since=born.since,
            birth=born.birth,
            lasted=lasted,
            spoiled=loaded,
            divergence=born.divergence,
        )

    def _write(
        self, born: Candidate | None, lasted: Lasted | None = None, spoiled: list[str] | None = None
    ) -> None:
        ring = self.journal.ring
        if born:
            record = self._record(born, lasted)
            ring.replace_named(
                LASTING_RECORD,
                replace(record, spoiled=record.spoiled or (spoiled or [])[:_NAMES_KEPT]),
            )
        elif self._written:
            ring.remove_named(LASTING_RECORD)
        self._written = born is not None

    def _warn(self, what: str) -> None:
        """Once for all ranks: whichever makes the marker speaks. The marker also keeps the capture."""
        run = os.path.dirname(self.journal.ring.folder)
        with contextlib.suppress(OSError, ValueError):
            os.close(
                os.open(os.path.join(run, NAN_MARKER), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            )
            sys.stderr.write(
                f"replay: warning: {what} (rank {self.journal.rank}). Training goes on, and the capture is kept: "
                "`replay diagnose` names where it was born.\n"
            )
