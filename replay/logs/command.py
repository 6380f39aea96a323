"""Recover how the job was started, to suggest the same command under `replay capture`."""

from __future__ import annotations

import re
import shlex

from ..text import printable
from .tracebacks import Frame

KEYWORDS = ("python", "torchrun", "deepspeed ", "accelerate ", "cuda_launch_blocking")

_ECHOED = re.compile(
    r"(?:^\+{1,3} |^!|[$#%>] |(?<=\w)>(?=python))(?P<command>(?:[A-Z_][A-Z\d_]{0,60}=\S{0,200} ){0,10}"
    r"(?:\S{0,200}[/\\])?(?:python[\d.]{0,5}(?:\.exe)?|torchrun|deepspeed|accelerate launch) .{1,2000})"
)
_BLOCKING = re.compile(r"(?<!passing )CUDA_LAUNCH_BLOCKING=1")
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z\d_]*=")
_SHELL_OPERATOR = re.compile(r"\d?[<>]|[|;&]|\*>")
_TORCHRUN_SCRIPT = re.compile(r"(?:^|= )(\S{1,400}\.py) FAILED")
_NOTEBOOK_CELL = re.compile(r"^(?:Cell|Input) In|<ipython-input|ipykernel_\d")
_INSTALLED = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python|^<")


class Launch:
    def __init__(self) -> None:
        self.blocking = False  # CUDA_LAUNCH_BLOCKING=1 was set
        self.in_notebook = False
        self._echoed: list[str] = []
        self._script = ""
        self._torchrun_script = ""

    def observe(self, text: str, *, failed: bool) -> None:
        # What follows the failure is advice, or a second try.
        if not failed:
            self.blocking = self.blocking or _BLOCKING.search(text) is not None
            if echoed := _ECHOED.search(text[:4000]):
                self._echoed = _words(echoed["command"]) or self._echoed
        if "FAILED" in text and (script := _TORCHRUN_SCRIPT.search(text.strip())):
            self._torchrun_script = script[1]

    def observe_frame(self, frame: Frame) -> None:
        if _NOTEBOOK_CELL.search(frame.file):
            self.in_notebook = True
        elif frame.function == "<module>" and frame.file.endswith(".py") and not _INSTALLED.search(frame.file):
            self._script = self._script or frame.file

    def capture_command(self) -> str:
        """Every word comes from the log, so every word is quoted."""
        words = self._echoed or self._guess()
        program = next(at for at, word in enumerate(words) if not _ASSIGNMENT.match(word))
        settings = (word.partition("=") for word in words[:program])
        kept = [f"{name}={shlex.quote(value)}" for name, _, value in settings if name != "CUDA_LAUNCH_BLOCKING"]
        return " ".join([*kept, "replay capture --", shlex.join(words[program:])])

    def _guess(self) -> list[str]:
        if self._torchrun_script and _is_quotable(self._torchrun_script):
            return ["torchrun", self._torchrun_script]
        return ["python", self._script] if self._script and _is_quotable(self._script) else ["YOUR_COMMAND"]


def _words(command: str) -> list[str]:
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
    runs_a_script = "-m" in words or any(word.endswith(".py") and not _ASSIGNMENT.match(word) for word in words)
    return words if runs_a_script and "-c" not in words[:2] and "pip" not in words and _is_quotable(*words) else []


def _is_quotable(*words: str) -> bool:
    """POSIX shells and PowerShell agree on single quotes, but not on how to put a quote inside them."""
    return all(printable(word) == word and not re.search("['\u2018-\u201b]", word) for word in words)
