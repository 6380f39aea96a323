"""Parse the line that a CUDA thread prints when it asserts."""

from __future__ import annotations

import re
from typing import NamedTuple


class AssertLine(NamedTuple):
    file: str  # without its folders; empty if the line was cut
    line: int | None
    function: str  # empty on Windows
    condition: str
    block: tuple[int, ...] | None
    thread: tuple[int, ...] | None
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
# A host assert closes its quote with an apostrophe, so only these two forms show a device without a thread.
_BARE_CONDITION = re.compile(
    r"Assertion `(?P<plain>.{1,600}?)` failed|Device-side assertion `(?P<hip>.{1,600}?)' fail"
)
_LOCATION = re.compile(r"(\.(?:cu|cuh|h|hpp|cpp|hip|py)|unknown|<[\w ]{1,40}>):(\d{1,7}):? ?")
_FILE_STEM = re.compile(r"[\w-]*")
_TEMPLATE_ARGUMENTS = re.compile(r"<[^<>]*>")
_CALLED_NAME = re.compile(r"(?<!\w)(\w+)\(")
_UNFINISHED = re.compile(r"\.cuh?:\d{1,7}:|block: ?\[")
_LONGEST_SIGNATURE = 2000


def parse_assert(text: str) -> AssertLine | None:
    thread = _THREAD.search(text)
    found = _CONDITION.search(text, thread.end()) if thread else _BARE_CONDITION.search(text)
    if found is None:
        return None
    end = (thread or found).start()
    before = text[max(0, end - _LONGEST_SIGNATURE) : end]
    file, line, function, opens_statement = "", None, "", False
    if locations := list(_LOCATION.finditer(before)):
        location = locations[-1]
        path = before[: location.start()]
        stem = _FILE_STEM.match(path[::-1])
        assert stem is not None
        file, line = stem.group()[::-1] + location[1], int(location[2])
        function = _short_name(before[location.end() :].strip(": "))
        opens_statement = " " not in path.removeprefix("[CUDA_KERNEL_ASSERT]").strip()
    numbers = tuple(map(int, thread.groups())) if thread else ()
    condition = found[found.lastgroup or 0].strip()
    return AssertLine(
        file, line, function, condition, numbers[:3] or None, numbers[3:] or None, opens_statement
    )


def split_thread(line: str) -> tuple[str, tuple[int, ...] | None, tuple[int, ...] | None]:
    """Return a line without its block and thread, then those two."""
    found = _THREAD.search(line)
    if found is None:
        return line, None, None
    numbers = tuple(map(int, found.groups()))
    return line[: found.start()] + line[found.end() :], numbers[:3], numbers[3:]


def is_unfinished_assert(text: str) -> bool:
    """Return whether this could be the start of an assert line that a console wrapped."""
    return len(text) < _LONGEST_SIGNATURE and _UNFINISHED.search(text) is not None


def _short_name(signature: str) -> str:
    if "operator()" in signature or "lambda" in signature:
        return "operator()"
    if "(" not in signature:
        return signature[:100]
    called = _CALLED_NAME.search(
        _TEMPLATE_ARGUMENTS.sub("", signature.replace("(anonymous namespace)", ""))
    )
    return called[1] if called else ""
