"""Work out which global ranks reported a failure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TypeVar

from ..cuda.failures import Failure
from ..frameworks.launchers import Launcher
from .statements import LineOwner

_MOST_OWNERS = 20_000  # bounds the memory on a log whose prefixes never repeat

# NCCL numbers ranks within a process group, and only the default group's numbers are global.
_GLOBAL_RANK = re.compile(r"\[PG (?:ID )?0 (?:PG GUID \S{1,40} )?Rank (\d{1,7})\]")
_GROUP_RANK = re.compile(r"\[Rank (\d{1,7})\]")
# A server's engine repeats its workers' errors under a DP number of its own, so that axis counts
# last.
_AXES = ("TP", "PP", "DP")

_Item = TypeVar("_Item")


class Ranks:
    """Who reported each kind of failure, and what ties their prefixes to global ranks.

    A line may name its writer by a global rank, by a label that is one only in some jobs, or by a
    pid. Later lines can show which, so ranks are worked out only when they are asked for.
    """

    def __init__(self) -> None:
        self.file_label: int | None = None  # the rank that the current file is named after
        self._reporters: defaultdict[Failure, set[LineOwner]] = defaultdict(set)
        self._anonymous_reports: Counter[Failure] = Counter()
        self._rank_of_process: dict[str, int | None] = {}  # None: it printed for several ranks
        self._labels_are_ranks = True
        # A launcher, and the rank whose error it is repeating.
        self._quoted: tuple[LineOwner, int] | None = None
        self._exited: set[int] = set()
        self._exited_labels: set[int] = set()
        self._root_cause: int | None = None
        self._root_cause_follows = False

    def observe(self, owner: LineOwner, text: str, launchers: Iterable[Launcher]) -> None:
        """Learn who is who from a statement, which one of these launchers may have printed."""
        owner = self._in_file(owner)
        if owner.rank is not None:
            if owner.label not in (None, owner.rank):
                self._labels_are_ranks = False
            self._identify(owner.process, owner.rank)
        for launcher in launchers:
            if process := search(launcher.introduces, text):
                self._identify(process["process"], int(process["rank"]))
            if exited := search(launcher.exited, text):
                self._read_exit(exited.groupdict())
            self._read_quotation(launcher, owner, text)

    def report(self, kind: Failure, owner: LineOwner, text: str = "") -> None:
        owner = self._in_file(owner)
        if owner.rank is None:
            if self._quoted and self._quoted[0] == owner:
                owner = LineOwner(rank=self._quoted[1])
            elif named := _GLOBAL_RANK.search(text):
                owner = LineOwner(rank=int(named[1]))
            elif owner.label is None and (named := _GROUP_RANK.search(text)):
                owner = owner._replace(label=int(named[1]))
        if owner.rank is None and text:
            self._anonymous_reports[kind] += 1
        add_bounded(self._reporters[kind], owner)

    def end_quotation(self) -> None:
        self._quoted = None

    def reporting(self, *kinds: Failure) -> list[int]:
        """Return the ranks that reported one of these failures themselves."""
        ranks = {self._rank_of(owner) for owner in self._owners(kinds)}
        if certain := sorted(rank for rank in ranks if rank is not None):
            return certain
        places = self.places(*kinds)
        for axis in _AXES:
            if numbers := re.findall(rf"{axis}(\d+)", " ".join(places)):
                return sorted(set(map(int, numbers)))
        return []

    def places(self, *kinds: Failure) -> list[str]:
        """Return the names, such as "PP1 TP4", of a server's processes that reported these."""
        return sorted({owner.place for owner in self._owners(kinds) if owner.place})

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

    def _owners(self, kinds: Iterable[Failure]) -> list[LineOwner]:
        return [owner for kind in kinds for owner in self._reporters[kind]]

    def _in_file(self, owner: LineOwner) -> LineOwner:
        if owner.label is None and self.file_label is not None:
            return owner._replace(label=self.file_label)
        return owner

    def _read_exit(self, named: dict[str, str]) -> None:
        if "rank" in named:
            add_bounded(self._exited, int(named["rank"]))
        else:
            add_bounded(self._exited_labels, int(named["label"]))

    def _read_quotation(self, launcher: Launcher, owner: LineOwner, text: str) -> None:
        if search(launcher.root_cause, text):
            self._root_cause_follows = True
        if entry := search(launcher.quotes, text):
            rank = int(entry["rank"])
            local_rank = entry.groupdict().get("label")
            self._quoted = owner, rank
            # A label on the launcher's own lines is its node's; on later nodes local ranks are
            # offset.
            if local_rank and (owner.label is not None or rank != int(local_rank)):
                self._labels_are_ranks = False
            if self._root_cause_follows:
                self._root_cause = rank
                self._root_cause_follows = False
        if self._quoted and search(launcher.quoted_exited, text):
            add_bounded(self._exited, self._quoted[1])
        if search(launcher.quote_end, text):
            self._quoted = None

    def _identify(self, process: str, rank: int) -> None:
        known = self._rank_of_process
        if process and len(known) < _MOST_OWNERS and known.setdefault(process, rank) != rank:
            known[process] = None

    def _rank_of(self, owner: LineOwner) -> int | None:
        if owner.rank is not None:
            return owner.rank
        if only_axis := re.fullmatch(r"TP(\d+)", owner.place):
            return int(only_axis[1])
        if owner.label is not None and self._labels_are_ranks:
            return owner.label
        # A pid is one rank. A pod or a host may hold others that printed nothing.
        return self._rank_of_process.get(owner.process) if owner.process.isdigit() else None


def search(pattern: str, text: str) -> re.Match[str] | None:
    """Search for one of a launcher's patterns, which is empty if it prints no such line."""
    return re.search(pattern, text) if pattern else None


def add_bounded(items: set[_Item], item: _Item) -> None:
    if len(items) < _MOST_OWNERS:
        items.add(item)
