"""How the job ended, as far as the evidence shows."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass, field
from typing import NamedTuple

from ...cuda.failures import Failure, classify, is_collective_timeout
from ...frameworks.launchers import signal_behind, signals_reported
from ...logs import Explanation, explain_bytes
from ...results.diagnosis import Ended
from ...store.capture import Capture
from ...store.files import DamagedRecord
from ...store.format import STOPPED_WARNING
from ...store.rank import Rank
from ...store.records import RaisedError

_PEER_DIED = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|communicator was aborted"
)
_NO_MEMORY = re.compile("out of memory|allocate memory")
_STOPPED_BY_SIGNAL = ("KeyboardInterrupt", "SignalException", "SIGTERMException")
_LONGEST_LINE = 300


@dataclass
class Ending:
    """How a job died, and what each rank knew of it."""

    kind: Ended = "unknown"
    detail: str | None = None
    struck: list[int] = field(
        default_factory=list
    )  # ranks that met the failure themselves, where that is known
    waiting: list[int] = field(
        default_factory=list
    )  # ranks that timed out in a collective, or lost a peer
    unaccounted: list[int] = field(default_factory=list)  # ranks that neither waited nor finished
    is_a_hang: bool = False  # ranks waited for each other, and none is known to have failed first
    needs_replay: bool = True  # False where the ranks' own records leave no room for an assert
    log: Explanation | None = None
    capture_stopped: str | None = None  # the recorder's warning, if it gave up in some process
    problems: list[str] = field(default_factory=list)

    @property
    def asserted(self) -> list[int]:
        """The ranks that reported an assert themselves."""
        return self.struck if self.kind == "assert" else []

    @property
    def rules_out_an_assert(self) -> bool:
        """A rank that only lost its peer cannot say what that one died of."""
        if self.is_a_hang:
            return not self.unaccounted
        return self.kind in ("exception", "out-of-memory") and bool(
            self.detail and not _PEER_DIED.search(self.detail)
        )


class _Death(NamedTuple):
    kind: Ended
    detail: str | None = None
    struck: tuple[int, ...] = ()


def lost_a_peer(exception: RaisedError | None) -> bool:
    """Return whether a rank was still waiting for the others when it died."""
    if exception is None:
        return False
    return _PEER_DIED.search(exception.message) is not None or is_collective_timeout(
        exception.message
    )


def has_finished(rank: Rank) -> bool:
    """Return whether a rank's process came to its end without an error."""
    return rank.end is not None and rank.end.final and rank.exception is None


def read_ending(capture: Capture) -> Ending:
    """Read the ranks' last exceptions, the job's log and its exit status."""
    ending = Ending()
    log_bytes = b""
    for job in capture.jobs:
        try:
            log_bytes += b"".join(bytes(blob.data) + b"\n" for blob in job.blobs().values())
        except DamagedRecord as damage:
            ending.problems.append(str(damage))
    text = log_bytes.decode(errors="replace")
    if text.strip():
        ending.log = explain_bytes(log_bytes)
    if stopped := re.search(re.escape(STOPPED_WARNING) + r" (.{0,200}?)\. Training goes on", text):
        ending.capture_stopped = stopped[1]
    log = ending.log or Explanation()
    ending.kind, ending.detail, struck = _classify(capture, log, text)
    ending.struck = list(struck)
    _account_for_ranks(ending, capture, log)
    return ending


def _account_for_ranks(ending: Ending, capture: Capture, log: Explanation) -> None:
    waiting = {rank.number for rank in capture.ranks if lost_a_peer(rank.exception)}
    if ending.kind == "timeout" and log.failure == "timeout" and not log.ranks_from_launcher:
        waiting.update(log.ranks or ())  # NCCL's watchdog aborts a rank, which then raises nothing
    finished = {rank.number for rank in capture.ranks if has_finished(rank)}
    ending.waiting = sorted(waiting)
    ending.unaccounted = sorted(set(range(capture.world_size)) - waiting - finished)
    was_left_behind = (
        ending.kind == "exception" and bool(waiting and finished) and not ending.struck
    )
    ending.is_a_hang = ending.kind == "timeout" or was_left_behind
    raised_for_memory = any(
        rank.exception and _lacked_memory(rank.exception) for rank in capture.ranks
    )
    if ending.kind == "out-of-memory" and raised_for_memory:
        ending.needs_replay = False
    if ending.kind == "timeout" and not ending.unaccounted:
        ending.needs_replay = False


def _failure_of(error: RaisedError) -> Failure | None:
    symptom = classify(f"{error.type}: {error.message}")
    return symptom.kind if symptom else None


def _lacked_memory(error: RaisedError) -> bool:
    return (
        error.type in ("OutOfMemoryError", "MemoryError")
        or _NO_MEMORY.search(error.message) is not None
    )


def _raised_by(kind: Ended, errors: dict[int, RaisedError]) -> _Death:
    rank, error = next(iter(errors.items()))
    return _Death(kind, f"rank {rank} raised {error.headline}", tuple(errors))


def _logged(kind: Ended, log: Explanation) -> _Death:
    return _Death(kind, log.failure_line, tuple(log.ranks or ()))


def _classify(capture: Capture, log: Explanation, text: str) -> _Death:
    """The most telling failure comes first, since one further down is often its echo."""
    raised = {rank.number: rank.exception for rank in capture.ranks if rank.exception}
    statuses = [
        job.status for job in capture.jobs if job.status is not None and not capture.restarted
    ]
    quiet_exit = bool(statuses) and not raised and not log.is_device_assert
    if not any(statuses) and (all(map(has_finished, capture.ranks)) or quiet_exit):
        return _Death("success")
    asserted = [rank for rank, error in raised.items() if "device-side assert" in error.message]
    if asserted or log.is_device_assert:
        the_only_rank = [0] if capture.world_size == 1 else []
        logged = log.ranks if log.is_device_assert else None
        return _Death("assert", None, tuple(asserted or logged or the_only_rank))
    if errors := {
        rank: error for rank, error in raised.items() if _failure_of(error) == "illegal-access"
    }:
        return _raised_by("illegal-access", errors)
    if log.failure == "illegal-access":
        return _logged("illegal-access", log)
    if errors := {rank: error for rank, error in raised.items() if _lacked_memory(error)}:
        return _raised_by("out-of-memory", errors)
    if log.failure == "out-of-memory":
        return _logged("out-of-memory", log)
    if any(job.oom_kills for job in capture.jobs):
        return _Death(
            "out-of-memory",
            "the kernel killed a process in the job's control group for lack of memory",
        )
    if log.failure == "time-limit":
        return _Death("signal", f"the scheduler's time limit: {log.failure_line}")
    own = {rank: error for rank, error in raised.items() if not lost_a_peer(error)}
    if errors := {
        rank: error for rank, error in own.items() if error.type not in _STOPPED_BY_SIGNAL
    }:
        return _raised_by("exception", errors)
    if timeout := _timeout(raised, log, text):
        return timeout
    # Where NCCL would wait for a peer that has left, gloo notices the closed connection at once.
    left_behind = {rank: error for rank, error in raised.items() if rank not in own}
    if left_behind and any(map(has_finished, capture.ranks)):
        return _raised_by("exception", left_behind)._replace(struck=())
    if signals := _signals(capture, statuses, text):
        return _Death("signal", signals[0])
    if log.failure in ("exception", "hardware", "timeout"):
        return _Death("exception", log.failure_line)
    return _Death("unknown", f"exit status {max(statuses)}" if statuses else None)


def _timeout(raised: dict[int, RaisedError], log: Explanation, text: str) -> _Death | None:
    """No rank counts as struck: the one that gave up first is seldom the one at fault."""
    if errors := {
        rank: error for rank, error in raised.items() if is_collective_timeout(error.message)
    }:
        return _raised_by("timeout", errors)._replace(struck=())
    if log.failure != "timeout":  # some other failure came before it
        return None
    lines = (log.failure_line or "", *text.splitlines())
    line = next(filter(is_collective_timeout, lines), None)
    return None if line is None else _Death("timeout", line.strip()[:_LONGEST_LINE])


def _signal_name(number: int | str) -> str:
    try:
        return signal.Signals(int(number)).name
    except ValueError:
        return str(number)


def _signals(capture: Capture, statuses: list[int], text: str) -> list[str]:
    """The signals that may have ended the job, the best evidenced first."""
    names = [
        name for job in capture.jobs for name in job.received if name not in ("SIGUSR1", "SIGUSR2")
    ]
    names += [_signal_name(-status) for status in statuses if status < 0]
    names += map(_signal_name, signals_reported(text))
    names += [
        "SIGINT"
        for rank in capture.ranks
        if rank.exception and rank.exception.type == "KeyboardInterrupt"
    ]
    return names + [_signal_name(number) for number in map(signal_behind, statuses) if number]
