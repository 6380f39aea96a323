"""The terminal view of an Explanation."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from ..logs import Explanation
from ..text import counted, printable

_LABEL_WIDTH = 10
_OTHER_FAILURES = {
    "out-of-memory": ("the job ran out of memory", "Lower the batch size or the sequence length, or ask for more."),
    "time-limit": ("the scheduler ended the job at its time limit", "Ask for more time, or resume from a checkpoint."),
    "timeout": (
        "a wait timed out",
        "Read the logs of the ranks that did not report it: one of them died or hung first, perhaps on an assert.",
    ),
    "hardware": ("the GPU reported a hardware error", "Rerun on another GPU, and report this one."),
    "illegal-access": (
        "a kernel made an illegal access",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer. Bad data can cause this in kernels without checks.",
    ),
    "exception": ("the job raised an exception", "Start from that exception's traceback."),
}
_VERDICTS = {
    True: "Misleading: CUDA reports late, so it blames an innocent line.",
    False: "It points at an op that prints this assert.",
    None: "The log cannot tell whether this line asserted.",
}


def print_explanation(explanation: Explanation, console: Console | None = None) -> None:
    console = console or Console()

    def show(*parts: str | tuple[str, str]) -> None:
        # Text is never parsed as markup, and soft wrapping keeps a command on one line for copying.
        encodable = Text.assemble(*parts)
        encodable.plain = encodable.plain.encode(console.encoding, "replace").decode(console.encoding)
        console.print(encodable, soft_wrap=True)

    verdict, detail = _headline(explanation)
    show((verdict, "bold red" if explanation.is_device_assert else "bold"), f": {detail}")
    show()
    width = max(40, console.width - _LABEL_WIDTH)
    for label, text in _rows(explanation):
        for at, line in enumerate(
            textwrap.wrap(printable(text), width, break_on_hyphens=False, break_long_words=False)
        ):
            show((("" if at else label).ljust(_LABEL_WIDTH), "bold"), line)
    if explanation.capture_command:
        for line in _capture_lines(explanation, explanation.capture_command):
            show(" " * (_LABEL_WIDTH + 4), (printable(line), "cyan"))


def _headline(explanation: Explanation) -> tuple[str, str]:
    if explanation.is_device_assert:
        if explanation.ops:
            return "DEVICE-SIDE ASSERT", f"{'most likely ' if explanation.ops[1:] else ''}in {explanation.ops[0]}"
        return "DEVICE-SIDE ASSERT", "the log does not name the op"
    if explanation.may_hide_assert:
        return "NO ASSERT IN THIS LOG", "but this library error often hides one"
    if explanation.failure is None:
        return "NO FAILURE FOUND", "the log shows no assert and no other error that replay knows"
    return "NOT A DEVICE-SIDE ASSERT", _OTHER_FAILURES[explanation.failure][0]


def _rows(explanation: Explanation) -> Iterator[tuple[str, str]]:
    if explanation.condition is not None:
        yield from _kernel_rows(explanation)
    elif explanation.failure_line:
        yield "Error", explanation.failure_line
        if explanation.is_device_assert:
            yield (
                "Kernel",
                "Unknown: the driver's assert lines are missing. Look in stderr, or the notebook's server log.",
            )
    if explanation.ranks:
        origin = " (from the launcher's summary)" if explanation.ranks_from_launcher else ""
        yield "Ranks" if explanation.ranks[1:] else "Rank", _spans(explanation.ranks) + origin
    if blamed := explanation.blamed:
        yield "Traceback", _VERDICTS[explanation.traceback_misleading]
        yield "", f"{blamed.file or 'line'}:{blamed.line or '?'}  {blamed.source}"
        if blamed.error != explanation.failure_line:
            yield "", blamed.error
    for at, cause in enumerate(explanation.causes):
        yield "" if at else "Causes", f"{at + 1}. {cause['summary']}"
    if explanation.xids:
        yield "Xid", ", ".join(map(str, explanation.xids))
    for note in explanation.notes:
        yield "Note", note
    yield "Next", _next_step(explanation)


def _kernel_rows(explanation: Explanation) -> Iterator[tuple[str, str]]:
    yield "Kernel", f"{explanation.kernel or 'unnamed'}, {counted(explanation.assert_lines, 'assert line')}"
    yield "", f"failed: {explanation.condition}"
    if explanation.other_kernels:
        yield "", f"later: {', '.join(explanation.other_kernels)}"
    yield "Ops", ", ".join(explanation.ops) or "Unknown: this is not one of the PyTorch kernels that replay knows."
    if explanation.bound is not None:
        yield "Bound", f"{explanation.bound}: look for a table or a dimension of that size."
    if position := explanation.position:
        more = position.count - len(position.values)
        values = _spans(position.values) + (f" and {more} more" if more else "")
        yield "Position", f"{position.noun} {values}"
        yield "", position.meaning


def _next_step(explanation: Explanation) -> str:
    if explanation.capture_command and explanation.in_notebook:
        return "Restart the notebook's kernel, then record the run to find the module, value and sample:"
    if explanation.capture_command:
        return "Record the run, with its usual arguments, to find the module, value and sample:"
    if explanation.failure is None:
        return "Check that the log holds stderr, and the output of every rank."
    return _OTHER_FAILURES[explanation.failure][1]


def _capture_lines(explanation: Explanation, command: str) -> list[str]:
    if explanation.in_notebook:
        return ['with replay.capture("crash_dir/"):', "    ...  # the code that crashed"]
    return [command, "replay diagnose"]


def _spans(numbers: list[int]) -> str:
    """Sorted numbers, with runs written as 4-7."""
    runs = ([number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs)
