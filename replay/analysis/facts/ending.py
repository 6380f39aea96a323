"""How the job ended, as far as the evidence shows."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...cuda.failures import classify, is_collective_timeout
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

    kind: Ended
    detail: str | None = None
    struck: list[int] = field(default_factory=list)  # ranks known to have met the failure
    waiting: list[int] = field(default_factory=list)  # ranks that timed out, or lost a peer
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

    def may_have_struck(self, rank: int) -> bool:
        return not self.struck or rank in self.struck

    @property
    def rules_out_an_assert(self) -> bool:
        """Whether the job is known to have died of something else."""
        if self.is_a_hang:
            return not self.unaccounted
        if not self.detail or _PEER_DIED.search(self.detail):
            return False  # a rank that only lost its peer cannot say what that one died of
        return self.kind in ("exception", "out-of-memory")


def lost_a_peer(error: RaisedError | None) -> bool:
    """Return whether a rank was still waiting for the others when it died."""
    if error is None:
        return False
    return bool(_PEER_DIED.search(error.message)) or _timed_out(error)


def error_text(error: RaisedError) -> str:
    return f"{error.type}: {error.message}"


def has_finished(rank: Rank) -> bool:
    """Return whether a rank's process came to its end without an error."""
    return rank.end is not None and rank.end.final and rank.exception is None


def read_ending(capture: Capture) -> Ending:
    """Read the ranks' last exceptions, the job's log and its exit status."""
    problems = []
    log_bytes = b""
    for job in capture.jobs:
        try:
            log_bytes += b"".join(bytes(blob.data) + b"\n" for blob in job.blobs().values())
        except DamagedRecord as damage:
            problems.append(str(damage))
    text = log_bytes.decode(errors="replace")
    log = explain_bytes(log_bytes) if text.strip() else None
    ending = _classify(capture, log or Explanation(), text)
    ending.log = log
    ending.problems = problems
    if stopped := re.search(re.escape(STOPPED_WARNING) + r" (.{0,200}?)\. Training goes on", text):
        ending.capture_stopped = stopped[1]
    _account_for_ranks(ending, capture)
    return ending


def _account_for_ranks(ending: Ending, capture: Capture) -> None:
    """Note which ranks waited, and whether that leaves any that may have asserted."""
    log = ending.log or Explanation()
    waiting = {rank.number for rank in capture.ranks if lost_a_peer(rank.exception)}
    if ending.kind == log.failure == "timeout" and not log.ranks_from_launcher:
        waiting.update(log.ranks or ())  # NCCL's watchdog aborts a rank, which then raises nothing
    finished = {rank.number for rank in capture.ranks if has_finished(rank)}
    ending.waiting = sorted(waiting)
    ending.unaccounted = sorted(set(range(capture.world_size)) - waiting - finished)
    if ending.kind == "timeout":
        ending.is_a_hang = True
        ending.needs_replay = bool(ending.unaccounted)
    elif ending.kind == "exception" and not ending.struck:
        ending.is_a_hang = bool(waiting and finished)
    elif ending.kind == "out-of-memory":
        ending.needs_replay = not _raised(capture, ending.kind, _lacked_memory)


def _asserted(error: RaisedError) -> bool:
    return "device-side assert" in error.message


def _accessed_illegally(error: RaisedError) -> bool:
    symptom = classify(error_text(error))
    return symptom is not None and symptom.kind == "illegal-access"


def _timed_out(error: RaisedError) -> bool:
    return is_collective_timeout(error.message)


def _is_own_error(error: RaisedError) -> bool:
    return not lost_a_peer(error) and error.type not in _STOPPED_BY_SIGNAL


def _raised(capture: Capture, kind: Ended, test: Callable[[RaisedError], bool]) -> Ending | None:
    """Return an ending of this kind, if the last exception of some rank passes ``test``."""
    headlines = {
        rank.number: rank.exception.headline
        for rank in capture.ranks
        if rank.exception and test(rank.exception)
    }
    for rank, headline in headlines.items():
        return Ending(kind, f"rank {rank} raised {headline}", list(headlines))
    return None


def _lacked_memory(error: RaisedError) -> bool:
    return (
        error.type in ("OutOfMemoryError", "MemoryError")
        or _NO_MEMORY.search(error.message) is not None
    )


def _logged(log: Explanation, kind: Ended) -> Ending | None:
    return Ending(kind, log.failure_line, list(log.ranks or ())) if log.failure == kind else None


def _classify(capture: Capture, log: Explanation, text: str) -> Ending:
    """Return the most telling failure, since a less telling one is often its echo."""
    statuses = [job.status for job in capture.jobs if job.status is not None]
    if capture.restarted:
        statuses = []
    has_failure = log.is_device_assert or any(rank.exception for rank in capture.ranks)
    exited_quietly = statuses and not has_failure
    if not any(statuses) and (exited_quietly or all(map(has_finished, capture.ranks))):
        return Ending("success")
    if ending := _raised(capture, "assert", _asserted):
        return replace(ending, detail=None)
    if log.is_device_assert:
        the_only_rank = [0] if capture.world_size == 1 else []
        return Ending("assert", struck=list(log.ranks or the_only_rank))
    if ending := (
        _raised(capture, "illegal-access", _accessed_illegally)
        or _logged(log, "illegal-access")
        or _raised(capture, "out-of-memory", _lacked_memory)
        or _logged(log, "out-of-memory")
    ):
        return ending
    if any(job.oom_kills for job in capture.jobs):
        detail = "the kernel killed a process in the job's control group for lack of memory"
        return Ending("out-of-memory", detail)
    if log.failure == "time-limit":
        return Ending("signal", f"the scheduler's time limit: {log.failure_line}")
    if ending := _raised(capture, "exception", _is_own_error):
        return ending
    if ending := _hang(capture, log, text):
        return replace(ending, struck=[])  # the rank that gave up first is seldom the one at fault
    if signals := _signals(capture, statuses, text):
        return Ending("signal", signals[0])
    if log.failure in ("exception", "hardware", "timeout"):
        return Ending("exception", log.failure_line)
    return Ending("unknown", f"exit status {max(statuses)}" if statuses else None)


def _hang(capture: Capture, log: Explanation, text: str) -> Ending | None:
    if ending := _raised(capture, "timeout", _timed_out):
        return ending
    if log.failure == "timeout":  # otherwise some other failure came first
        for line in (log.failure_line or "", *text.splitlines()):
            if is_collective_timeout(line):
                return Ending("timeout", line.strip()[:_LONGEST_LINE])
    # Where NCCL would wait for a peer that has left, gloo notices the closed connection at once.
    if any(map(has_finished, capture.ranks)):
        return _raised(capture, "exception", lost_a_peer)
    return None


def _signal_name(number: int | str) -> str:
    try:
        return signal.Signals(int(number)).name
    except ValueError:
        return str(number)


def _signals(capture: Capture, statuses: list[int], text: str) -> list[str]:
    """Return the signals that may have ended the job, the best evidenced first."""
    received = [name for job in capture.jobs for name in job.received]
    names = [name for name in received if name not in ("SIGUSR1", "SIGUSR2")]
    names += [_signal_name(-status) for status in statuses if status < 0]
    names += map(_signal_name, signals_reported(text))
    if any(rank.exception and rank.exception.type == "KeyboardInterrupt" for rank in capture.ranks):
        names.append("SIGINT")
    return names + [_signal_name(number) for number in map(signal_behind, statuses) if number]
