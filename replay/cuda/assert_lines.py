"""Parse the line that a CUDA thread prints when it asserts."""

from __future__ import annotations

import re
from typing import NamedTuple

_Triple = tuple[int, ...] | None


class AssertLine(NamedTuple):
    """The parts of `file:line: function: block: [..], thread: [..] Assertion ... failed.`"""

    file: str  # without its folders; empty if the line was cut
    line: int | None
    function: str  # empty on Windows
    condition: str
    block: _Triple
    thread: _Triple
    opens_statement: bool  # False when it landed at the end of another writer's line

    @property
    def is_triton(self) -> bool:
        return self.function == "unknown" or self.file.endswith(".py")

    @property
    def kernel(self) -> str | None:
        """Return a short name. Lambdas and Windows builds have none, so their file stands in."""
        if self.is_triton:
            return "triton"
        if self.function in ("", "operator()"):
            return self.file or None
        return self.function


_TRIPLE = r"\[(\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\]"
_THREAD = re.compile(rf"block: ?{_TRIPLE}, ?thread: ?{_TRIPLE}")
_CONDITION = re.compile(
    r"Assertion ?(?:failed: ?`(?P<printf>.{0,600})|`?(?P<plain>.{0,600}?)[`']? ?failed)"
)
# A host assert closes its quote with an apostrophe, so only these two forms show a device without a
# thread.
_BARE_CONDITION = re.compile(
    r"Assertion `(?P<plain>.{1,600}?)` failed|Device-side assertion `(?P<hip>.{1,600}?)' fail"
)
_LOCATION = re.compile(r"(\.(?:cu|cuh|h|hpp|cpp|hip|py)|unknown|<[\w ]{1,40}>):(\d{1,7}):? ?")
_OUTSIDE_A_STEM = re.compile(r"[^\w-]")
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_CALLED_NAME = re.compile(r"(?<!\w)(\w+)\(")
_UNFINISHED = re.compile(r"\.cuh?:\d{1,7}:|block: ?\[")
_LONGEST_SIGNATURE = 2000


def parse_assert(text: str) -> AssertLine | None:
    """Return the device's assert that a line shows, or None."""
    thread = _THREAD.search(text)
    found = _CONDITION.search(text, thread.end()) if thread else _BARE_CONDITION.search(text)
    if found is None:
        return None
    condition = found[found.lastgroup or 0].strip()
    end = (thread or found).start()
    before = text[max(0, end - _LONGEST_SIGNATURE) : end]
    locations = list(_LOCATION.finditer(before))
    if not locations:
        return AssertLine("", None, "", condition, *_block_and_thread(thread), False)
    location = locations[-1]
    path = before[: location.start()]
    file = _OUTSIDE_A_STEM.split(path)[-1] + location[1]
    function = _short_name(before[location.end() :].strip(": "))
    opens_statement = " " not in path.removeprefix("[CUDA_KERNEL_ASSERT]").strip()
    return AssertLine(
        file, int(location[2]), function, condition, *_block_and_thread(thread), opens_statement
    )


def _block_and_thread(found: re.Match[str] | None) -> tuple[_Triple, _Triple]:
    if found is None:
        return None, None
    numbers = tuple(map(int, found.groups()))
    return numbers[:3], numbers[3:]


def split_thread(line: str) -> tuple[str, _Triple, _Triple]:
    """Return a line without its block and thread, then those two."""
    found = _THREAD.search(line)
    rest = line[: found.start()] + line[found.end() :] if found else line
    return rest, *_block_and_thread(found)


def is_unfinished_assert(text: str) -> bool:
    """Return whether this could be the start of an assert line that a console wrapped."""
    return len(text) < _LONGEST_SIGNATURE and _UNFINISHED.search(text) is not None


def _short_name(signature: str) -> str:
    if "operator()" in signature or "lambda" in signature:
        return "operator()"
    if "(" not in signature:
        return signature[:100]
    plain = _TEMPLATE_ARGUMENTS.sub("", signature.replace("(anonymous namespace)", ""))
    called = _CALLED_NAME.search(plain)
    return called[1] if called else ""
