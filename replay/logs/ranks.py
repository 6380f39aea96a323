"""Work out which global ranks reported a failure."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from .statements import Speaker

MOST_SPEAKERS = 20_000  # bounds the memory on a log whose prefixes never repeat
KEYWORDS = ("rank ", "rank:", "world_rank", "exitcode", "terminated with", "root cause", "srun:", "=====")

# NCCL numbers ranks within a process group, and only the default group's numbers are global.
_GLOBAL_RANK = re.compile(r"\[PG (?:ID )?0 (?:PG GUID \S{1,40} )?Rank (\d{1,7})\]")
_GROUP_RANK = re.compile(r"\[Rank (\d{1,7})\]")
_RAY_WORKER = re.compile(r"pid=(\d{1,9})\) world_rank=(\d{1,7})")
_SPAWNED = re.compile(r"Process (\d{1,7}) terminated with the following error")
_TORCHRUN_ENTRY = re.compile(r"rank\s{1,8}: (\d{1,7}) \(local_rank: (\d{1,7})\)")
_TORCHRUN_EXIT = re.compile(r"exitcode\s{1,8}: (-?\d{1,4})")
_OTHER_EXIT = re.compile(
    r"process (\d{1,7}) terminated with (?:signal (?!SIGTERM)|exit code)"
    r"|\[rank: (\d{1,7})\] Child process with PID \d{1,9} terminated with code (?!-15)"
)
_SLURM_EXIT = re.compile(r"srun: error: \S{1,100} task (\d{1,7}): (?:Exited with|Aborted|Out Of Memory|Segmentation)")


class Ranks:
    def __init__(self) -> None:
        self._reporters: defaultdict[str, set[Speaker]] = defaultdict(set)
        self._anonymous_reports: Counter[str] = Counter()
        self._rank_of_process: dict[str, int | None] = {}  # None: it speaks for several ranks
        self._labels_are_ranks = True
        self._quoted: tuple[Speaker, int] | None = None  # a launcher, and the rank whose error it is repeating
        self._exited: set[int] = set()
        self._exited_tasks: set[int] = set()
        self._root_cause: int | None = None
        self._root_cause_follows = False

    def observe(self, speaker: Speaker, text: str) -> None:
        """Learn who is who from a statement."""
        if speaker.rank is not None:
            if speaker.label not in (None, speaker.rank):
                self._labels_are_ranks = False
            self._identify(speaker.process, speaker.rank)
        if worker := _RAY_WORKER.search(text):
            self._identify(worker[1], int(worker[2]))
        elif spawned := _SPAWNED.search(text):
            self._quoted = speaker, int(spawned[1])
        elif exited := _OTHER_EXIT.search(text):
            self._add(self._exited, int(exited[1] or exited[2]))
        elif task := _SLURM_EXIT.search(text):
            self._add(self._exited_tasks, int(task[1]))
        else:
            self._read_torchrun_summary(speaker, text)

    def report(self, kind: str, speaker: Speaker, text: str = "") -> None:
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

    def reporting(self, *kinds: str) -> list[int]:
        ranks = (self._rank_of(speaker) for kind in kinds for speaker in self._reporters[kind])
        return sorted({rank for rank in ranks if rank is not None})

    def named_by_launcher(self, kind: str) -> list[int]:
        """The ranks to credit with a failure whose own lines carry no rank."""
        exited = self._exited or (self._exited_tasks if self._labels_are_ranks else set())
        candidates = exited - set(self.reporting("peer", "timeout", "exception"))
        if len(candidates) <= 1:
            return sorted(candidates)
        if self._anonymous_reports["peer"] or self._anonymous_reports["timeout"]:
            return []  # some of them only lost a peer, and nothing says which
        if self._anonymous_reports[kind] >= len(candidates):
            return sorted(candidates)
        return [rank for rank in candidates if rank == self._root_cause]

    def _read_torchrun_summary(self, speaker: Speaker, text: str) -> None:
        if "Root Cause (" in text:
            self._root_cause_follows = True
        if entry := _TORCHRUN_ENTRY.search(text):
            rank = int(entry[1])
            self._quoted = speaker, rank
            # Under srun the label is the node that runs torchrun; on later nodes local ranks are offset.
            if speaker.label is not None or rank != int(entry[2]):
                self._labels_are_ranks = False
            if self._root_cause_follows:
                self._root_cause, self._root_cause_follows = rank, False
        if self._quoted and (code := _TORCHRUN_EXIT.search(text)) and code[1] != "-15":
            self._add(self._exited, self._quoted[1])
        if text.lstrip().startswith("====="):
            self._quoted = None

    def _identify(self, process: str, rank: int) -> None:
        known = self._rank_of_process
        if process and len(known) < MOST_SPEAKERS and known.setdefault(process, rank) != rank:
            known[process] = None

    def _rank_of(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        if speaker.label is not None and self._labels_are_ranks:
            return speaker.label
        # A pid is one rank. A pod or a host may hold others that printed nothing.
        return self._rank_of_process.get(speaker.process) if speaker.process.isdigit() else None

    @staticmethod
    def _add(ranks: set[int], rank: int) -> None:
        if len(ranks) < MOST_SPEAKERS:
            ranks.add(rank)
