"""An Explanation in words, as the view that the terminal and the notebook both draw."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..logs import Explanation
from ..logs.explanation import Blame, CodeLine, CpuTwin, LoggedFailure
from ..text import counted, number_ranges, printable
from .view import Code, Section, View


class _OtherFailure(NamedTuple):
    """What is said of a failure that is no assert."""

    what: str
    next_step: str


_OTHER_FAILURES: dict[LoggedFailure, _OtherFailure] = {
    "out-of-memory": _OtherFailure(
        "the job ran out of memory", "Lower the batch size or the sequence length, or ask for more."
    ),
    "time-limit": _OtherFailure(
        "the scheduler ended the job at its time limit",
        "Ask for more time, or resume from a checkpoint.",
    ),
    "timeout": _OtherFailure(
        "a wait timed out",
        "Read the logs of the ranks that did not report it: one of them died or hung first, "
        "perhaps on an assert.",
    ),
    "hardware": _OtherFailure(
        "the GPU reported a hardware error", "Rerun on another GPU, and report this one."
    ),
    "illegal-access": _OtherFailure(
        "a kernel made an illegal access",
        "Rerun with CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer. "
        "Bad data can cause this in kernels without checks.",
    ),
    "exception": _OtherFailure(
        "the job raised an exception", "Start from that exception's traceback."
    ),
}
_VERDICTS = {
    True: "Misleading: CUDA reports late, so it blames an innocent line.",
    False: "It points at an op that prints this assert.",
    None: "The log cannot tell whether this line asserted.",
}
_PREFLIGHT = (
    "model = ...  # build it afresh, on the CPU or the meta device",
    "replay.preflight(model, loader)  # the loader that yields CPU batches",
    "# For the loop's loss too, add step=lambda model, batch: loss(model(batch[0]), batch[1])",
)
_RECORD_CELLS = ("%load_ext replay", "%replay on")


def explanation_view(explanation: Explanation) -> View:
    banner, summary = _headline(explanation)
    sections = list(_sections(explanation))
    if explanation.is_device_assert or explanation.cpu_twin is not None:
        return View(banner, "reproduced", summary, sections)
    return View(banner, "inconclusive", summary, sections)


def _headline(explanation: Explanation) -> tuple[str, str]:
    twin = explanation.cpu_twin
    if explanation.is_device_assert:
        if explanation.ops:
            return "DEVICE-SIDE ASSERT", _in(explanation.ops)
        if twin and not explanation.assert_lines:
            return "DEVICE-SIDE ASSERT", f"{_in(twin.ops)}, going by the CPU's exception"
        return "DEVICE-SIDE ASSERT", "the log does not name the op"
    if explanation.may_hide_assert:
        return "MAYBE A DEVICE-SIDE ASSERT", "the log shows none, but this error often hides one"
    if twin:
        return (
            "CPU TWIN OF A DEVICE-SIDE ASSERT",
            f"{_in(twin.ops)}; on a GPU, this fault can assert",
        )
    if explanation.failure is None:
        return "NO FAILURE FOUND", "the log shows no assert and no other error that replay knows"
    return "NOT A DEVICE-SIDE ASSERT", _OTHER_FAILURES[explanation.failure].what


def _sections(explanation: Explanation) -> Iterator[Section]:
    twin = explanation.cpu_twin
    if explanation.condition is not None:
        yield from _kernel_sections(explanation)
    elif explanation.failure_line and not (twin and twin.error == explanation.failure_line):
        yield _section("Error", explanation.failure_line)
        if explanation.is_device_assert:
            missing = (
                "Unknown: the driver's assert lines are missing. Look in stderr, "
                "or the notebook's server log."
            )
            yield _section("Kernel", missing)
    if explanation.ranks:
        origin = " (from the launcher's summary)" if explanation.ranks_from_launcher else ""
        yield _section(
            "Ranks" if explanation.ranks[1:] else "Rank", number_ranges(explanation.ranks) + origin
        )
    if explanation.blamed and not (twin and twin.blamed == explanation.blamed):
        yield _traceback_section(explanation, explanation.blamed)
    if twin:
        yield _twin_section(twin)
    if explanation.causes:
        yield _causes_section(explanation)
    if explanation.xids:
        yield _section("Xid", ", ".join(map(str, explanation.xids)))
    if explanation.notes:
        yield _section("Note", *explanation.notes)
    yield Section("Next", _next_steps(explanation), starts_group=True)


def _section(label: str, *texts: str) -> Section:
    return Section(label, [printable(text) for text in texts])


def _in(ops: list[str]) -> str:
    return f"most likely in {ops[0]}" if ops[1:] else f"in {ops[0]}"


def _kernel_sections(explanation: Explanation) -> Iterator[Section]:
    lines = [
        f"{explanation.kernel or 'unnamed'}, {counted(explanation.assert_lines, 'assert line')}",
        f"failed: {explanation.condition or '(no message)'}",
    ]
    if explanation.other_kernels:
        lines.append(f"later: {', '.join(explanation.other_kernels)}")
    yield _section("Kernel", *lines)
    yield _section(
        "Ops",
        ", ".join(explanation.ops)
        or "Unknown: this is not one of the PyTorch kernels that replay knows.",
    )
    if explanation.bound is not None:
        yield _section(
            "Bound", f"{explanation.bound}: look for a table or a dimension of that size."
        )
    if position := explanation.position:
        values = number_ranges(position.values)
        if more := position.count - len(position.values):
            values += f" and {more} more"
        yield _section("Position", f"{position.noun} {values}", position.meaning)


def _traceback_section(explanation: Explanation, blamed: Blame) -> Section:
    lines = [_VERDICTS[explanation.traceback_misleading], *_code_lines(blamed)]
    if blamed.error != explanation.failure_line:
        lines.append(blamed.error)
    return Section("Traceback", lines)


def _twin_section(twin: CpuTwin) -> Section:
    lines = [twin.error]
    if twin.blamed:
        lines += [
            "The CPU raises at the faulty op itself, so this line is exact:",
            *_code_lines(twin.blamed),
        ]
    return Section("CPU twin", lines)


def _code_lines(blamed: Blame) -> list[str]:
    lines = _place_lines("", CodeLine(blamed.file, blamed.line, blamed.source, blamed.function))
    if blamed.user:
        lines += _place_lines("called from ", blamed.user)
    if blamed.inside and (blamed.inside.source or blamed.inside.function):
        lines += ["raised further in, at", Code(blamed.inside.source or blamed.inside.function)]
    return lines


def _place_lines(lead: str, place: CodeLine) -> list[str]:
    where = place.file
    if place.line is not None and place.file.startswith(("Cell In", "Input In")):
        where += f", line {place.line}"
    elif place.line is not None:
        where = f"{place.file}:{place.line}" if place.file else f"line {place.line}"
    if place.function and not place.function.startswith("<"):
        where += f", in {place.function}"
    lines = [lead + where] if where else []
    if place.source:
        lines.append(Code(place.source))
    return lines


def _causes_section(explanation: Explanation) -> Section:
    lines = ["If there was an assert:"] if explanation.may_hide_assert else []
    for number, cause in enumerate(explanation.causes, 1):
        lines.append(f"{number}. {cause.summary}")
        if cause.evidence:
            lines.append(f"   Why: {cause.evidence}")
        lines += ["   Check:", Code(cause.check), f"   Fix: {cause.fix}"]
    return Section("Causes", lines, starts_group=True)


def _next_steps(explanation: Explanation) -> list[str]:
    if explanation.failure is None:
        return ["Check that the log holds stderr, and the output of every rank."]
    if explanation.capture_command is None:
        return [_OTHER_FAILURES[explanation.failure].next_step]
    if not explanation.in_notebook:
        lead = "Record the run, with its usual arguments, to find the module, value and sample:"
        return [lead, *_commands(explanation.capture_command, "replay diagnose")]
    find = "Find the sample on the CPU:"
    record = "Or record the cell, and run it again:"
    if explanation.is_device_assert:
        find = "CUDA is dead until the kernel restarts, but this finds the sample with no restart:"
    if explanation.is_device_assert or explanation.may_hide_assert:
        record = "Or restart the kernel, record every cell, and run them again:"
    return [find, *_commands(*_PREFLIGHT), record, *_commands(*_RECORD_CELLS)]


def _commands(*commands: str) -> list[str]:
    return [Code(printable(command)) for command in commands]
