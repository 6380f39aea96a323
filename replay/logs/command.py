"""Recover how the job was started, to suggest the same command under `replay capture`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from ..frameworks.launchers import LAUNCHERS, Launcher
from ..store.secrets import redact, secrets_in_command
from ..text import printable
from .frames import Frame
from .ranks import search

_PROGRAMS = sorted({" ".join(launcher.program) for launcher in LAUNCHERS} - {"", "python"})
KEYWORDS = (
    "python ",
    "python. ",
    "python.exe",
    "cuda_launch_blocking",
    *(f"{program} " for program in _PROGRAMS),
)

_ECHOED = re.compile(
    r"(?:^\+{1,3} |^!|[$#%>] |(?<=\w)>(?=python))"  # a shell's prompt or trace
    r"(?P<command>(?:[A-Z_][A-Z\d_]{0,60}=\S{0,200} ){0,10}(?:\S{0,200}[/\\])?"
    rf"(?:python[\d.]{{0,5}}(?:\.exe)?|{'|'.join(_PROGRAMS)}) .{{1,2000}})"
)
_BLOCKING = re.compile(r"(?<!passing )CUDA_LAUNCH_BLOCKING=1")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z\d_]*=")
_SHELL_OPERATOR = re.compile(r"\d?[<>]|[|;&]|\*>")


class Launch:
    """What a log shows of how its job was started: the launcher, the script and the command."""

    def __init__(self) -> None:
        self.blocking = False  # CUDA_LAUNCH_BLOCKING=1 was set
        self.in_notebook = False
        self._seen: set[str] = set()  # the launchers that show in the log, by name
        self._implied: set[str] = set()  # those that the job's frames call for
        self._echoed: list[str] = []
        self._script = ""
        self._launched_script = ""

    def observe(self, text: str, launchers: Iterable[Launcher], *, failed: bool) -> None:
        """Learn from a statement, which one of these launchers may have printed."""
        # What follows the failure is advice, or a second try.
        if not failed:
            if _BLOCKING.search(text):
                self.blocking = True
            if echoed := _ECHOED.search(text[:4000]):
                self._echoed = _words(echoed["command"]) or self._echoed
        for launcher in launchers:
            if sign := search(launcher.sign, text):
                self._seen.add(launcher.name)
                if not self._launched_script:
                    self._launched_script = sign.groupdict("").get("script", "")

    def observe_frame(self, frame: Frame) -> None:
        for launcher in LAUNCHERS:
            if search(launcher.own_frames, frame.file):
                self._seen.add(launcher.name)
            if search(launcher.job_frames, frame.file):
                self._implied.add(launcher.name)
        if frame.is_cell:
            self.in_notebook = True
        elif frame.is_script and not self._script:
            self._script = frame.file

    def secrets(self) -> set[str]:
        """Return the secrets in the job's command, where the log echoes it."""
        return secrets_in_command(["", *self._echoed])

    def launcher(self) -> Launcher | None:
        """Return a launcher that shows in the log, or else one that the frames call for."""
        for names in (self._seen, self._implied):
            for launcher in LAUNCHERS:
                if launcher.program and launcher.name in names:
                    return launcher
        return None

    def advice(self) -> list[str]:
        return [
            launcher.advice
            for launcher in LAUNCHERS
            if launcher.advice and launcher.name in self._seen
        ]

    def capture_command(self, secrets: set[str]) -> str:
        """Return the job's command under `replay capture`.

        Every word comes from the log, so every word is quoted.
        """
        words = [redact(word, secrets) for word in self._echoed or self._guess()]
        program = next(at for at, word in enumerate(words) if not _ASSIGNMENT.match(word))
        settings = (word.partition("=") for word in words[:program])
        kept = [
            f"{name}={shlex.quote(value)}"
            for name, _, value in settings
            if name != "CUDA_LAUNCH_BLOCKING"
        ]
        return " ".join([*kept, "replay capture --", shlex.join(words[program:])])

    def _guess(self) -> list[str]:
        launcher = self.launcher()
        program = launcher.program if launcher else ("python",)
        script = self._launched_script or self._script
        if script and _is_quotable(script):
            return [*program, script]
        if program == ("python",):
            return ["YOUR_COMMAND"]
        return [*program, "YOUR_SCRIPT"]


def is_in_launcher(frame: Frame) -> bool:
    return any(search(launcher.own_frames, frame.file) for launcher in LAUNCHERS)


def _words(command: str) -> list[str]:
    """Return the words of an echoed command, or none if it is not the job's or cannot be quoted."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split = True
    if re.search(r"\\[\w.]", command):  # Windows paths
        lexer.escape = ""
    words = []
    try:
        for word in lexer:
            if _SHELL_OPERATOR.match(word):
                break
            words.append(word)
    except ValueError:
        return []
    names_a_script = any(word.endswith(".py") and not _ASSIGNMENT.match(word) for word in words)
    if not names_a_script and "-m" not in words:
        return []
    if "-c" in words[:2] or "pip" in words:
        return []
    return words if all(map(_is_quotable, words)) else []


def _is_quotable(word: str) -> bool:
    """Whether a word is safe in single quotes.

    POSIX shells and PowerShell agree on those, but not on how to put a quote inside them.
    """
    return printable(word) == word and not re.search("['\u2018-\u201b]", word)
