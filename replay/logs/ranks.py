"""Work out which global ranks reported a failure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from ..cuda.failures import Failure
from ..frameworks.launchers import Launcher
from .prefixes import Speaker

MOST_SPEAKERS = 20_000  # bounds the memory on a log whose prefixes never repeat

# NCCL numbers ranks within a process group, and only the default group's numbers are global.
_GLOBAL_RANK = re.compile(r"\[PG (?:ID )?0 (?:PG GUID \S{1,40} )?Rank (\d{1,7})\]")
_GROUP_RANK = re.compile(r"\[Rank (\d{1,7})\]")
# A server's engine repeats its workers' errors under a DP number of its own, so that axis counts last.
_AXES = ("TP", "PP", "DP")


class Ranks:
    def __init__(self) -> None:
        self.file_label: int | None = None  # the rank that the current file is named after
        self._reporters: defaultdict[Failure, set[Speaker]] = defaultdict(set)
        self._anonymous_reports: Counter[Failure] = Counter()
        self._rank_of_process: dict[str, int | None] = {}  # None: it speaks for several ranks
        self._labels_are_ranks = True
        self._quoted: tuple[Speaker, int] | None = (
            None  # a launcher, and the rank whose error it is repeating
        )
        self._exited: set[int] = set()
        self._exited_labels: set[int] = set()
        self._root_cause: int | None = None
        self._root_cause_follows = False

    def observe(self, speaker: Speaker, text: str, launchers: Iterable[Launcher]) -> None:
        """Learn who is who from a statement, which one of these launchers may have printed."""
        speaker = self._in_file(speaker)
        if speaker.rank is not None:
            if speaker.label not in (None, speaker.rank):
                self._labels_are_ranks = False
            self._identify(speaker.process, speaker.rank)
        for launcher in launchers:
            if process := _search(launcher.introduces, text):
                self._identify(process["process"], int(process["rank"]))
            if exited := _search(launcher.exited, text):
                self._read_exit(exited.groupdict())
            self._read_quotation(launcher, speaker, text)

    def report(self, kind: Failure, speaker: Speaker, text: str = "") -> None:
        speaker = self._in_file(speaker)
        if speaker.rank is None:
            if self._quoted and self._quoted[0] == speaker:
                speaker = Speaker(rank=self._quoted[1])
            elif named := _GLOBAL_RANK.search(text):
                speaker = Speaker(rank=int(named[1]))
            elif speaker.label is None and (named := _GROUP_RANK.search(text)):
                speaker = speaker._replace(label=int(named[1]))
        if speaker.rank is None and text:
            self._anonymous_reports[kind] += 1
        if len(self._reporters[kind]) < MOST_SPEAKERS:
            self._reporters[kind].add(speaker)

    def end_quotation(self) -> None:
        self._quoted = None

    def reporting(self, *kinds: Failure) -> list[int]:
        """Return the ranks that reported one of these failures themselves."""
        ranks = {self._rank_of(speaker) for speaker in self._speakers(kinds)}
        if certain := sorted(rank for rank in ranks if rank is not None):
            return certain
        places = self.places(*kinds)
        for axis in _AXES:
            if numbers := re.findall(rf"{axis}(\d+)", " ".join(places)):
                return sorted(set(map(int, numbers)))
        return []

    def places(self, *kinds: Failure) -> list[str]:
        """Return the names, such as "PP1 TP4", under which a server's processes reported one of these failures."""
        return sorted({speaker.place for speaker in self._speakers(kinds) if speaker.place})

    def named_by_launcher(self, kind: Failure) -> list[int]:
        """Return the ranks to credit with a failure whose own lines carry no rank."""
        exited = self._exited
        if not exited and self._labels_are_ranks:
            exited = self._exited_labels
        candidates = exited - set(self.reporting("peer", "timeout", "exception"))
        if len(candidates) <= 1:
            return sorted(candidates)
        if self._anonymous_reports["peer"] or self._anonymous_reports["timeout"]:
            return []  # some of them only lost a peer, and nothing says which
        if self._anonymous_reports[kind] >= len(candidates):
            return sorted(candidates)
        return [rank for rank in candidates if rank == self._root_cause]

    def _speakers(self, kinds: Iterable[Failure]) -> list[Speaker]:
        return [speaker for kind in kinds for speaker in self._reporters[kind]]

    def _in_file(self, speaker: Speaker) -> Speaker:
        if speaker.label is None and self.file_label is not None:
            return speaker._replace(label=self.file_label)
        return speaker

    def _read_exit(self, named: dict[str, str]) -> None:
        if "rank" in named:
            _add(self._exited, int(named["rank"]))
        else:
            _add(self._exited_labels, int(named["label"]))

    def _read_quotation(self, launcher: Launcher, speaker: Speaker, text: str) -> None:
        if _search(launcher.root_cause, text):
            self._root_cause_follows = True
        if entry := _search(launcher.quotes, text):
            rank, local_rank = int(entry["rank"]), entry.groupdict().get("label")
            self._quoted = speaker, rank
            # A label on the launcher's own lines is its node's; on later nodes local ranks are offset.
            if local_rank and (speaker.label is not None or rank != int(local_rank)):
                self._labels_are_ranks = False
            if self._root_cause_follows:
                self._root_cause, self._root_cause_follows = rank, False
        if self._quoted and _search(launcher.quoted_exited, text):
            _add(self._exited, self._quoted[1])
        if _search(launcher.quote_end, text):
            self._quoted = None

    def _identify(self, process: str, rank: int) -> None:
        known = self._rank_of_process
        if process and len(known) < MOST_SPEAKERS and known.setdefault(process, rank) != rank:
            known[process] = None

    def _rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        if only_axis := re.fullmatch(r"TP(\d+)", speaker.place):
            return int(only_axis[1])
        if speaker.label is not None and self._labels_are_ranks:
            return speaker.label
        # A pid is one rank. A pod or a host may hold others that printed nothing.
        return self._rank_of_process.get(speaker.process) if speaker.process.isdigit() else None


def _search(pattern: str, text: str) -> re.Match[str] | None:
    return re.search(pattern, text) if pattern else None


def _add(ranks: set[int], rank: int) -> None:
    if len(ranks) < MOST_SPEAKERS:
        ranks.add(rank)
